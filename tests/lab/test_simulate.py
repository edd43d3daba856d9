"""The regression simulation and its two update rules."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import ioukit
from ioukit.lab.common.loss_spec import LossSpec
from ioukit.lab.experiments import simulate, simulation
from ioukit.lab.experiments.updates import create_update
from testing.references.published import PublishedLosses

pytestmark = pytest.mark.usefixtures("eager")

ASPECT_RATIOS, AREAS = [1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4], [0.5, 0.67, 0.75, 1, 1.33, 1.5, 2]


def create_reference(pred, target):
    """Return the reference losses of `cxcywh` boxes."""
    return PublishedLosses(*(torch.cat([x[:, :2] - x[:, 2:] / 2, x[:, :2] + x[:, 2:] / 2], 1) for x in (pred, target)))


def compute_gradient(function, pred):
    pred = pred.clone().requires_grad_()
    return torch.autograd.grad(function(pred).sum(), pred)[0]


def compute_update(update, kind, pred, target, fmt="cxcywh", learning_rate=1.0):
    """Return the change of `pred` in one update, divided by `learning_rate`."""
    updated = pred.clone()
    create_update(update, LossSpec.from_string(kind), fmt)(updated, target, learning_rate)
    return (updated - pred) / learning_rate


def sample_box_pairs():
    return (torch.rand(2, 500, 4, dtype=torch.float64) * 2 + torch.tensor([0, 0, 0.3, 0.3])).unbind()


def test_published_update_reproduces_paper_errors():
    result = simulate("ciou,n-ciou", update="published").summary()
    assert result["ciou"]["final_error"] == pytest.approx(8.07, rel=0.05)
    assert result["n-ciou"]["final_error"] == pytest.approx(1.09, rel=0.05)
    assert result["ciou"]["unconverged"] == result["n-ciou"]["unconverged"] == 0
    sweep_errors = {row["n"]: row["final_error"] for row in result["n-ciou"]["sweep"]}
    assert (sweep_errors[0], sweep_errors[9]) == (result["ciou"]["final_error"], result["n-ciou"]["final_error"])


@pytest.mark.parametrize("n", [1, 9])
def test_gradient_update_matches_reference_simulation(n):
    result = simulate(f"ciou:n={n}", points=1, sweep_points=0)
    (point,), (run,) = result.points.tolist(), result.runs
    pred, target = torch.tensor(
        [
            [[*point, (area * aspect) ** 0.5, (area / aspect) ** 0.5], [3, 3, target_aspect**0.5, target_aspect**-0.5]]
            for target_aspect, area, aspect in product(ASPECT_RATIOS, AREAS, ASPECT_RATIOS)
        ]
    ).unbind(1)
    errors = [(pred - target).abs().sum(1)]
    for learning_rate in [0.1] * 160 + [0.01] * 20 + [0.001] * 20:
        gradient = compute_gradient(lambda x: create_reference(x, target).n_ciou(n), pred)
        pred = pred - learning_rate * (2 - create_reference(pred, target).u[:, None]) * gradient
        errors.append((pred - target).abs().sum(1))
    expected = torch.stack(errors).sum(1).double()
    assert_close(run.errors[:10], expected[:10], rtol=1e-4, atol=0)
    assert_close(run.errors, expected, rtol=0.1, atol=0)  # oscillation at the optimum amplifies rounding errors
    assert run.median_error == pytest.approx(errors[-1].median().item(), rel=0.2)
    assert run.unconverged_fraction == pytest.approx((errors[-1] > 0.05).float().mean().item(), abs=0.04)


@pytest.mark.parametrize(
    ("kind", "compute_loss"),
    [
        ("iou", lambda x: 1 - x.u),
        ("dice:n=2", lambda x: 1 - 2 / (1 + 1 / (1 - x.n_iou(2)))),
        ("n-iou", lambda x: x.n_iou(9)),
        ("alpha-iou:n=4", lambda x: 1 - (1 - x.n_iou(4)) ** 3),
        ("giou", lambda x: 1 - x.u + 1 - (x.area + x.target_area - x.signed_overlap.prod(1)) / x.span.prod(1)),
    ],
)
def test_published_update_doubles_size_gradient(kind, compute_loss):
    pred, target = sample_box_pairs()
    gradient = compute_gradient(lambda x: compute_loss(create_reference(x, target)), pred).nan_to_num()
    expected = -(2 - create_reference(pred, target).u[:, None]) * (gradient * torch.tensor([1, 1, 2, 2]))
    assert_close(compute_update("published", kind, pred, target), expected)


def test_published_update_matches_diou_and_ciou_penalty_formulas():
    pred, target = sample_box_pairs()
    x, size = create_reference(pred, target), pred[:, 2:]
    above, below = (x.pred[:, 2:] > x.target[:, 2:]).double(), (x.pred[:, :2] < x.target[:, :2]).double()
    tau, span_factor = (above + below) / 2, (2 * x.rho2 / x.c2**2)[:, None]
    center_step = -2 * x.offset / x.c2[:, None] - span_factor * x.span.sum(1, keepdim=True) * (above - below)
    size_step = span_factor * (x.span * torch.where(tau == 1, -1, tau) + x.span.flip(1) * tau)
    distance = torch.cat([center_step, size_step], 1)
    aspect = -compute_gradient(lambda p: create_reference(p, target).r_v, pred) * size.square().sum(1, keepdim=True)
    weight = 2 - x.u[:, None]
    iou, diou, ciou = (compute_update("published", kind, pred, target) / weight for kind in ("iou", "diou", "ciou"))
    assert_close((diou - iou, ciou - diou), (distance, aspect), atol=1e-5, rtol=1e-5)


def test_result_is_independent_of_batch_size(monkeypatch):
    expected = simulate("ciou", points=5, update="published", sweep_points=0).runs[0]
    monkeypatch.setattr(simulation, "_POINTS_PER_BATCH", 2)
    actual = simulate("ciou", points=5, update="published", sweep_points=0).runs[0]
    assert_close((actual.errors, actual.point_errors), (expected.errors, expected.point_errors), rtol=1e-5, atol=0)


def test_cuboid_update_matches_box3d_update():
    pred, target = torch.tensor([[[0.2, 0.1, 0, 2, 1, 1, 0.3]], [[0, 0, 0, 2, 1, 1.2, 0]]], dtype=torch.float64)
    cuboids = [ioukit.convert(x, "box3d", "cuboid") for x in (pred, target)]
    expected = pred + 1e-3 * compute_update("gradient", "iou", pred, target, "box3d", 1e-3)
    actual = cuboids[0] + 1e-3 * compute_update("gradient", "iou", *cuboids, "cuboid", 1e-3)
    assert_close(actual, ioukit.convert(expected, "box3d", "cuboid"), atol=1e-8, rtol=0)


@given(st.integers(-9, 9), st.floats(-0.7, 0.7))
def test_rotated_box_error_is_invariant_to_parameterization(right_angle_count, angle):
    box = [1, 0, *[2.5, 1][:: (-1) ** (right_angle_count % 2)], angle + right_angle_count * math.pi / 2]
    error = simulation.compute_errors(torch.tensor([box]), torch.tensor([[0.0, 0, 2, 1, 0]]), "cxcywh_rad")
    assert error[0].tolist() == pytest.approx([1, 0, 0.5, 0, abs(angle)], abs=1e-5)


@given(st.integers(0, 23), st.tuples(*[st.floats(-0.3, 0.3)] * 3))
def test_cuboid_error_is_invariant_to_parameterization(symmetry_index, rotation_vector):
    symmetry = Rotation.create_group("O")[symmetry_index]
    quaternion = (Rotation.from_rotvec(rotation_vector) * symmetry).as_quat()[[3, 0, 1, 2]]
    box = torch.tensor([[0, 0, 1, *abs(symmetry.inv().apply([1, 2, 3.5])), *quaternion]]).float()
    error = simulation.compute_errors(box, torch.tensor([[0.0, 0, 0, 1, 2, 3, 1, 0, 0, 0]]), "cuboid")
    assert error[0].tolist() == pytest.approx([0, 0, 1, 0, 0, 0.5, math.hypot(*rotation_vector)], abs=1e-5)


def test_kld_converges_except_for_angle_of_square_target():
    (run,) = simulate("kld", fmt="cxcywh_deg", points=1).runs
    assert run.median_error < 0.01
    assert run.unconverged_fraction == pytest.approx(1 / 7, abs=0.03)


def test_3d_cases_have_protocol_volumes():
    pred, target = simulation.create_cases(torch.ones(2, 3), "cuboid", torch.Generator())
    assert pred.shape == target.shape == (686, 10)
    assert pred[:49:7, 3:6].prod(1).tolist() == pytest.approx(AREAS)
    assert_close(target[:, 3:6].prod(1), torch.ones(686))
