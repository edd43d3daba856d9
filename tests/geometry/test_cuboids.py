"""The exact intersection of cuboids, and its gradients."""

import math

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.assertions import assert_matches_finite_differences, assert_matches_reference, compute_value_and_gradients
from testing.generators import make_loss, make_shapes
from testing.pair_scenarios import (
    CUBOID_FORMATS,
    CUBOID_SCENARIOS,
    convert_cuboids_to_box3d,
    make_log_range,
    transform_cuboids,
)
from testing.references import exact3d

PAIR_COUNT = 12


def make_pairs(scenario, fmt, dtype):
    if fmt != "box3d":
        pair = CUBOID_SCENARIOS[scenario](make_shapes("cuboid", PAIR_COUNT, dtype=torch.float64))
        return [ioukit.convert(x, "cuboid", fmt).to(dtype) for x in pair]
    boxes = make_shapes("box3d", PAIR_COUNT, dtype=torch.float64)
    pair = CUBOID_SCENARIOS[scenario](ioukit.convert(boxes, "box3d", "cuboid"))
    return [convert_cuboids_to_box3d(x).to(dtype) for x in pair]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fmt", CUBOID_FORMATS)
@pytest.mark.parametrize("scenario", CUBOID_SCENARIOS)
def test_iou_matches_reference(scenario, fmt, dtype, kernels):
    assert_matches_reference("iou", exact3d.iou, *make_pairs(scenario, fmt, dtype), fmt)


@pytest.mark.parametrize("fmt", CUBOID_FORMATS)
@pytest.mark.slow
def test_diou_matches_reference(fmt, kernels):
    assert_matches_reference("diou", exact3d.diou, *make_pairs("general", fmt, torch.float64), fmt)


def test_iof_of_tiny_contained_cuboid_is_one(backend):
    outer, inner = make_pairs("tiny inside", "cuboid", torch.float64)
    assert_close(ioukit.iou(inner, outer, "iof", fmt="cuboid"), torch.ones(PAIR_COUNT).double())


def test_box3d_enclosure_is_footprint_hull_times_z_span(backend):
    # The footprints' hull is a 3 by 3 square minus two corners of area 1/2, and the span in z is 3.
    actual = ioukit.iou([0, 0, 0, 2, 2, 2, 0], [1, 1, 1, 2, 2, 2, 0], "giou", fmt="box3d")
    assert actual == pytest.approx(1 / 15 - 1 + 15 / 24)


def test_corners_are_fitted_by_mean_center_and_mean_edges(eager):
    a, b = make_shapes("corners3d", 2, PAIR_COUNT, dtype=torch.float64)
    pred, target = a + torch.randn_like(a) * 0.2, b[:, [4, 5, 6, 7, 0, 1, 2, 3]]
    expected = [float(exact3d.iou(*pair, "corners3d")) for pair in zip(pred.tolist(), target.tolist(), strict=True)]
    assert ioukit.iou(pred, target, fmt="corners3d").tolist() == pytest.approx(expected, abs=1e-7)
    gradient = compute_value_and_gradients(make_loss("iou", "corners3d"), a, a * 0.9)[1]
    assert (gradient.abs().sum(-1) > 0).all()


@pytest.mark.parametrize("fmt", CUBOID_FORMATS)
@pytest.mark.slow
def test_disjoint_cuboids_have_exactly_zero_iou(fmt, backend):
    a, b = make_shapes(fmt, 2, 1000, dtype=torch.float64)
    is_disjoint = ioukit.collision_loss(torch.stack([a, b]), fmt=fmt, dim=0, reduction="none")[0] == 0
    assert (ioukit.iou(a, b, fmt=fmt) == 0).equal(is_disjoint)
    assert is_disjoint.any()


@pytest.mark.parametrize("fmt", ["cuboid", "corners3d"])
@pytest.mark.parametrize("kind", ["iou", "diou", "mgiou"])
@pytest.mark.parametrize(
    "rotation", [(0, 0, 0), (0, 0, 0.7), (math.pi / 2, 0, 0)], ids=["parallel", "one axis", "quarter"]
)
@pytest.mark.slow
def test_gradients_with_parallel_faces(rotation, kind, fmt, backend):
    a = make_shapes("cuboid", 40, dtype=torch.float64)
    a[:20, 6:] = torch.tensor([1, 0, 0, 0])
    b = transform_cuboids(a, torch.rand(40, 3) - 0.5, torch.rand(40, 3) + 0.5, rotation)
    if (kind, fmt) == ("mgiou", "corners3d"):  # rounded corners are parallel only when axis-aligned
        a, b = a[:20], b[:20]
    assert_matches_finite_differences(make_loss(kind, fmt), *(ioukit.convert(x, "cuboid", fmt) for x in (a, b)))


@pytest.mark.parametrize("fmt", CUBOID_FORMATS)
def test_gradients_with_coplanar_faces_match_axis_aligned_formula(fmt, backend):
    def convert_boxes(boxes):
        return ioukit.convert(torch.cat([boxes, boxes[:, :1] * 0], -1), "box3d", fmt)

    def compute_axis_aligned_iou(a, b):
        lows, highs = (torch.stack([x[:, :3] + sign * x[:, 3:] / 2 for x in (a, b)]) for sign in (-1, 1))
        intersection = (highs.amin(0) - lows.amax(0)).relu().prod(-1)
        return intersection / (a[:, 3:].prod(-1) + b[:, 3:].prod(-1) - intersection)

    pair = make_shapes("box3d", 2, 300, dtype=torch.float64)[..., :6].ceil()
    actual = compute_value_and_gradients(lambda a, b: ioukit.iou(convert_boxes(a), convert_boxes(b), fmt=fmt), *pair)
    assert_close(actual, compute_value_and_gradients(compute_axis_aligned_iou, *pair))


def test_iou_is_invariant_to_quaternion_norm_and_sign(backend):
    a, b = make_shapes("cuboid", 2, PAIR_COUNT, dtype=torch.float64)
    rescaled = torch.cat([a[:, :6], -a[:, 6:] * make_log_range(PAIR_COUNT, 1e-20, 1e20)], -1)
    assert_close(ioukit.iou(rescaled, b, fmt="cuboid"), ioukit.iou(a, b, fmt="cuboid"))
    zero, identity = (torch.cat([a[:, :6], torch.tensor([w, 0, 0, 0]).expand(PAIR_COUNT, 4)], -1) for w in (0, 1))
    assert_close(ioukit.iou(zero, b, fmt="cuboid"), ioukit.iou(identity, b, fmt="cuboid"))
