"""The Gaussian kinds' closed forms match the papers' matrix formulas, in which p is the prediction and g the target."""

import pytest
import torch
from torch.linalg import det, inv
from torch.nn.functional import smooth_l1_loss
from torch.testing import assert_close

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import GAUSSIAN_KINDS, make_boxes, make_loss

PRED, TARGET = [0, 0, 4, 2, 0.3], [1, 0.5, 3, 2, -0.2]


def compute_covariance(box, divisor, added_variance=0):
    cos, sin = box[:, 4].cos(), box[:, 4].sin()
    rotation = torch.stack([cos, -sin, sin, cos], -1).view(-1, 2, 2)
    return rotation @ torch.diag_embed(box[:, 2:4] ** 2 / divisor + added_variance) @ rotation.mT


def trace(matrix):
    return matrix.diagonal(0, -2, -1).sum(-1)


def mahalanobis_squared(p, g, matrix):
    offset = (p - g)[:, :2, None]
    return (offset.mT @ inv(matrix) @ offset).flatten()


def convert_distance_to_loss(distance, fun, tau):
    loss = {"log1p": torch.log1p, "sqrt": torch.sqrt, "none": torch.clone}[fun](distance)
    return 1 - 1 / (tau + loss) if tau >= 1 else loss


def gwd(p, g, normalize=True, fun="log1p", tau=0):
    a, b = compute_covariance(p, 4), compute_covariance(g, 4)
    covariance_term = trace(a + b) - 2 * (trace(a @ b) + 2 * det(a @ b).sqrt()).sqrt()
    distance = ((p - g)[:, :2].square().sum(1) + covariance_term).sqrt()
    return convert_distance_to_loss(distance / ((p * g)[:, 2:4].prod(1) ** 0.25 if normalize else 1), fun, tau)


def kld(p, g, direction="pred-target", factor=1, sqrt=False, fun="log1p", tau=1):
    def divergence(p, g):
        a, b = compute_covariance(p, 4), compute_covariance(g, 4)
        return (mahalanobis_squared(p, g, b) + trace(inv(b) @ a) + (det(b) / det(a)).log()) / 2 - 1

    divergences = torch.stack([divergence(p, g), divergence(g, p)])
    distances = {
        "pred-target": divergences[0],
        "target-pred": divergences[1],
        "mean": divergences.mean(0),
        "max": divergences.amax(0),
        "min": divergences.amin(0),
    }
    return convert_distance_to_loss((factor * distances[direction]) ** (0.5 if sqrt else 1), fun, tau)


def kfiou(p, g, fun="none"):
    a, b = compute_covariance(p, 4), compute_covariance(g, 4)
    pred, target, product = (4 * det(x).sqrt() for x in (a, b, a - a @ inv(a + b) @ a))
    u, offset = product / (pred + target - product), (p - g)[:, :2] / target.sqrt()[:, None]
    center_loss = smooth_l1_loss(offset, torch.zeros_like(offset), beta=1 / 9, reduction="none").sum(1)
    return center_loss + {"none": 1 - u, "ln": -(u + 1e-6).log(), "exp": (1 - u).exp() - 1}[fun]


def probiou(p, g, mode="hellinger", added_variance=0):
    a, b = compute_covariance(p, 12, added_variance), compute_covariance(g, 12, added_variance)
    distance = mahalanobis_squared(p, g, (a + b) / 2) / 8 + (det((a + b) / 2) / det(a @ b).sqrt()).log() / 2
    return distance if mode == "bhattacharyya" else (1 - (-distance).exp()).sqrt()


@pytest.mark.parametrize("fmt", ["cxcywh_rad", "ellipse"])
@pytest.mark.parametrize(
    ("reference", "options"),
    [
        *[(reference, {}) for reference in (gwd, kld, kfiou, probiou)],
        (gwd, {"normalize": False, "fun": "none", "tau": 2}),
        (gwd, {"fun": "sqrt", "tau": 1}),
        (kld, {"factor": 2}),
        (kld, {"direction": "target-pred", "sqrt": True, "tau": 0}),
        *[(kld, {"direction": direction}) for direction in ("mean", "max", "min")],
        *[(kfiou, {"fun": fun}) for fun in ("ln", "exp")],
        (probiou, {"mode": "bhattacharyya"}),
        (probiou, {"added_variance": 0.01}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_value_and_gradients_match_matrix_formula(reference, options, fmt, eager):
    pair = make_boxes("cxcywh_rad", 2, 200, dtype=torch.float64)
    expected = compute_value_and_gradients(lambda p, g: reference(p, g, **options), *pair)
    assert_close(compute_value_and_gradients(make_loss(reference.__name__, fmt, **options), *pair), expected)


def test_known_values(backend):
    def compute_loss(kind, **options):
        return make_loss(kind, "cxcywh_rad", **options)(PRED, TARGET)

    actual = [
        compute_loss("gwd"),
        compute_loss("gwd", normalize=False, fun="none") ** 2,
        compute_loss("kld", fun="none", tau=0),
        compute_loss("kld", fun="none", tau=0, direction="target-pred"),
        *(ioukit.iou(PRED, TARGET, kind, fmt="cxcywh_rad") for kind in ("kfiou", "probiou")),
    ]
    assert actual == pytest.approx([0.404155, 1.718466, 0.702278, 0.345365, 0.306313, 0.544149], abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in GAUSSIAN_KINDS), ("kld", {"sqrt": True})], ids=str
)
def test_float32_matches_float64_at_any_aspect_ratio(kind, options, kernels):
    """Aspect ratios range from 1 to 1e5, and errors from 1e-7 to 1 times the box's size."""
    target = make_boxes("cxcywh_rad", 4000)
    target[:, 3] *= torch.logspace(-5, 0, 4000)
    error_scales = torch.cat([target[:, 3:4].expand(-1, 2), target[:, 2:4], target[:, 3:4] / target[:, 2:3]], 1)
    pred = target + error_scales * (torch.rand(4000, 5) - 0.5) * 10 ** -(torch.rand(4000, 1) * 7)
    loss = make_loss(kind, "cxcywh_rad", **options)
    with ioukit.backend("eager"):
        expected = loss(pred.double(), target.double()).float()
    assert_close(loss(pred, target), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kind", ["kfiou", "probiou"])
def test_empty_box_has_zero_similarity(kind, eager):
    line, point = [0, 0, 2, 0, 0.3], [0, 0, 0, 0, 0]
    assert not ioukit.iou([line, line, point, point], [line, PRED, point, PRED], kind, fmt="cxcywh_rad").any()


@pytest.mark.parametrize("kind", GAUSSIAN_KINDS)
def test_float32_matches_float64_for_mixed_scales_and_distances(kind, kernels):
    pair = make_boxes("cxcywh_rad", 2, 4000)
    pair[..., :2] *= 2 ** (torch.rand(2, 4000, 1) * 16)
    pair[..., 2:4] *= 2 ** (torch.rand(2, 4000, 1) * 24 - 12)
    pair[0, :1000, :2], pair[1, :1000, :2], pair[:, :1000, 2:4] = 0, 50_000, torch.rand(2, 1000, 2) * 1e-3 + 1e-3
    loss = make_loss(kind, "cxcywh_rad")
    actual, expected = (compute_value_and_gradients(loss, *x) for x in (pair, pair.double()))
    assert_close(actual[0].double(), expected[0], rtol=1e-5, atol=1e-5)
    # Multiplying by the size gives the derivative for a relative change of it.
    for boxes, actual_grad, expected_grad in zip(pair, actual[1:], expected[1:], strict=True):
        assert_close((actual_grad * boxes)[:, 2:4].double(), (expected_grad * boxes)[:, 2:4], rtol=1e-3, atol=1e-4)
