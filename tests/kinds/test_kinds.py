"""Each kind gives its published value and gradient."""

import math

import pytest
import torch
from torch.testing import assert_close
from torchvision import ops

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import AXIS_ALIGNED_FORMATS, AXIS_ALIGNED_KINDS, REQUIRED_OPTIONS, make_boxes, make_loss
from testing.references.published import PublishedLosses

KNOWN_LOSSES = {
    "iou": 0.823529, "giou": 0.973529, "diou": 0.927188, "ciou": 0.935523, "eiou": 1.149688, "focal-eiou": 0.482966,
    "siou": 0.957050, "miou": 1.460523, "mpdiou": 0.878529, "wiou-v1": 0.913477, "alpha-ciou": 0.995619,
    "dice": 0.7, "n-iou": 0.318182, "n-ciou": 0.430176, "piou": 0.928690, "piou-v2": 1.089793, "nwd": 0.167415,
}  # fmt: skip
KINDS_WITH_OPTIONS = [
    ("iou", {"mode": "square"}),
    ("iou", {"mode": "log"}),
    ("tversky", {"alpha": 0.2, "beta": 1.5}),
    ("n-iou", {"n": -0.9}),
    ("n-giou", {"n": 0}),
    ("n-ciou", {"n": 2.5}),
    ("riou", {"beta": 0.6}),
    ("ciou", {"journal": True}),
    ("focal-eiou", {"gamma": 2}),
    ("biou", {"gamma_x": 0.5, "gamma_y": 3}),
    ("mpdiou", {"image_size": (20, 7)}),
    ("siou", {"theta": 2.5}),
    ("shape-iou", {"scale": 1.3}),
    ("nwd", {"constant": 2}),
    ("alpha-diou", {"alpha": 0.5}),
    ("alpha-ciou", {"penalty_alpha": 1}),
    ("wiou-v2", {"gamma": 1.5}),
    ("wiou-v3", {"alpha": 1.7, "delta": 2.7}),
    ("piou-v2", {"lam": 1.1}),
]


@pytest.fixture
def pair():
    return make_boxes("xyxy", 2, 300, dtype=torch.float64)


@pytest.mark.parametrize("kind", KNOWN_LOSSES)
def test_known_values(kind, backend):
    loss = make_loss(kind)(torch.tensor([0.0, 0, 4, 2]), torch.tensor([1.0, 1, 4, 5]))
    assert loss.item() == pytest.approx(KNOWN_LOSSES[kind], abs=1e-6)


def test_known_values_of_rotated_boxes(backend):
    a, b = [0, 0, 4, 2, 0.3], [1, 0.5, 3, 2, -0.2]
    assert ioukit.iou(a, b, fmt="cxcywh_rad") == pytest.approx(0.419873, abs=1e-6)
    assert ioukit.iou(a, b, "giou", fmt="cxcywh_rad") == pytest.approx(0.282374, abs=1e-6)
    assert ioukit.iou_loss(a, b, "mgiou", fmt="cxcywh_rad") == pytest.approx(0.2076, abs=5e-5)


def test_mgiou_violates_triangle_inequality(eager):
    wide, diamond, tall = [0, 0, 4, 1, 0], [0, 0, 3, 3, math.pi / 4], [0, 0, 1, 4, 0]
    losses = make_loss("mgiou", "cxcywh_rad")([wide, wide, diamond], [tall, diamond, tall])
    assert losses == pytest.approx([0.375, 0.140554, 0.140554], abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, REQUIRED_OPTIONS.get(kind, {})) for kind in AXIS_ALIGNED_KINDS] + KINDS_WITH_OPTIONS,
    ids=str,
)
def test_value_and_gradients_match_published_formula(kind, options, pair, eager):
    expected = compute_value_and_gradients(lambda p, t: PublishedLosses(p, t)[kind](**options), *pair)
    assert_close(compute_value_and_gradients(make_loss(kind, **options), *pair), expected)


@pytest.mark.parametrize(("kind", "name"), [("giou", "generalized"), ("diou", "distance"), ("ciou", "complete")])
def test_matches_torchvision(kind, name, pair, backend):
    pred, target = pair
    pred[:50, 0] = target[:50, 0] = pred[:50, 0].minimum(target[:50, 0])  # shared edges
    loss, pairwise = getattr(ops, f"{name}_box_iou_loss"), getattr(ops, f"{name}_box_iou")
    assert_close(
        compute_value_and_gradients(make_loss(kind), *pair),
        compute_value_and_gradients(lambda p, t: loss(p, t, eps=1e-30), *pair),
    )
    assert_close(ioukit.pairwise_iou(pred, target[:7], kind), pairwise(pred, target[:7]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("fmt", AXIS_ALIGNED_FORMATS)
@pytest.mark.parametrize("kind", AXIS_ALIGNED_KINDS)
def test_loss_is_invariant_to_axis_aligned_format(kind, fmt, pair, eager):
    assert_close(make_loss(kind, fmt)(*ioukit.convert(pair, "xyxy", fmt)), make_loss(kind)(*pair))


# The kinds of "box3d" are exactly those that support both axis-aligned and rotated boxes. GIoU and DIoU differ by
# design: they use the enclosing box for axis-aligned boxes, and the convex hull for rotated ones.
@pytest.mark.parametrize("kind", sorted(set(ioukit.list_kinds("box3d")) - {"giou", "n-giou", "diou", "n-diou"}))
def test_rotated_boxes_at_zero_angle_match_axis_aligned_boxes(kind, pair, eager):
    assert_close(make_loss(kind, "cxcywh_deg")(*ioukit.convert(pair, "xyxy", "cxcywh_deg")), make_loss(kind)(*pair))


@pytest.mark.parametrize("kind", ["iou", "giou", "ciou", "siou"])
def test_modifiers_replace_only_the_overlap_term(kind, pair, eager):
    reference = PublishedLosses(*pair)
    scaled_boxes = ioukit.convert(pair, "xyxy", "cxcywh") * torch.tensor([1, 1, 0.75, 0.75])
    inner = PublishedLosses(*ioukit.convert(scaled_boxes, "cxcywh", "xyxy")).u
    focaler = ((inner - 0.1) / 0.3).clamp(0, 1)
    for options, overlap in [
        ({"inner": 0.75}, inner),
        ({"focaler": True}, (reference.u / 0.95).clamp(max=1)),
        ({"n": 3}, 1 - reference.n_iou(3)),
        ({"inner": 0.75, "focaler": (0.1, 0.4), "n": 1}, 2 * focaler / (1 + focaler)),
    ]:
        assert_close(make_loss(kind, **options)(*pair), reference[kind]() + reference.u - overlap)


def test_inner_scales_rotated_boxes(eager):
    pair = make_boxes("cxcywh_rad", 2, 100)
    scaled_pair = pair * torch.tensor([1, 1, 1.25, 1.25, 1])
    assert_close(ioukit.iou(*pair, fmt="cxcywh_rad", inner=1.25), ioukit.iou(*scaled_pair, fmt="cxcywh_rad"))


def test_similarity_is_one_minus_unweighted_loss(pair, eager):
    reference = PublishedLosses(*pair)
    assert_close(ioukit.iou(*pair, "N-CIoU"), 1 - reference.n_ciou())
    assert_close(ioukit.iou(*pair, "mgiou"), 1 - 2 * reference.mgiou())
    assert_close(ioukit.iou(*pair, "focal-eiou"), 1 - reference.eiou())


def test_focal_eiou_mean_is_normalized_by_focal_weights(pair, backend):
    def compute_expected(pred, target):
        reference = PublishedLosses(pred, target)
        return reference.focal_eiou().sum() / reference.u.detach().sqrt().sum()

    assert_close(
        compute_value_and_gradients(make_loss("focal-eiou", reduction="mean"), *pair),
        compute_value_and_gradients(compute_expected, *pair),
    )
    assert_close(ioukit.iou_loss(*pair, "focal-eiou", normalize=False), PublishedLosses(*pair).focal_eiou().mean())
    assert ioukit.iou_loss(pair[0], pair[1] + 100, "focal-eiou") == 0
