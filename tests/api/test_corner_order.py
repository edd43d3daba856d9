"""A `corners3d` target must be a parallelepiped in the documented order, and `sort_corners` gives that order."""

from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import make_scattered_shapes, make_shapes

CUBE = ioukit.convert(torch.tensor([0.0, 0, 0, 2, 2, 2, 0]), "box3d", "corners3d")
MISORDERED_CUBE = torch.tensor([*product([-1.0, 1], repeat=3)])
FRUSTUM = CUBE * torch.tensor([[1.0, 1, 1]] * 4 + [[0.7, 0.7, 1]] * 4)
OPTIONS = {"fmt": "corners3d"}


def make_corners(sizes, count=1, distance=0):
    centers, sizes = torch.rand(count, 3) * distance, torch.tensor(sizes).expand(count, 3)
    return ioukit.convert(torch.cat([centers, sizes, torch.randn(count, 4)], 1), "cuboid", "corners3d")


def is_accepted(corners):
    return ioukit.iou(corners, corners, "mgiou", **OPTIONS).isfinite()


@pytest.mark.parametrize("kind", ["iou", "mgiou"])
@pytest.mark.slow
def test_invalid_target_gives_nan_only_in_its_pair(kind, backend):
    def compute_loss(pred, target, weight=None):
        return ioukit.iou_loss(pred, target, kind, weight=weight, reduction="none", **OPTIONS)

    pred, target = CUBE.expand(3, 8, 3) + 0.1, torch.stack([MISORDERED_CUBE, CUBE, FRUSTUM])
    for result in compute_value_and_gradients(compute_loss, pred, target):
        assert result[[0, 2]].isnan().all()
        assert result[1].isfinite().all()
    assert compute_loss(target, pred).isfinite().all()
    assert compute_loss(pred, target, torch.tensor([0.0, 1, 0])).isfinite().all()


@pytest.mark.slow
def test_invalid_target_gives_nan_at_any_distance(backend):
    pred, target = make_scattered_shapes("corners3d", 2, 20, offset_range=100)
    target[7] = FRUSTUM
    pred += torch.randn_like(pred) * 0.3
    assert ioukit.pairwise_iou(pred, target, **OPTIONS).isnan().equal((torch.arange(20) == 7).expand(20, 20))
    assert ioukit.best_match(pred, target, **OPTIONS)[1].values.isnan().nonzero().tolist() == [[7]]


def test_nms_and_collision_loss_accept_non_parallelepipeds(eager):
    frustums = torch.stack([FRUSTUM, FRUSTUM + 0.01])
    assert ioukit.nms(frustums, [1, 2], 0.5, **OPTIONS).tolist() == [1]
    assert ioukit.soft_nms(frustums, [1, 2], min_score=0.5, **OPTIONS)[0].tolist() == [1]
    assert ioukit.collision_loss(frustums, **OPTIONS) > 1.9


def test_invalid_target_raises_in_matching_and_average_precision(eager):
    pred, target = {"boxes": CUBE[None], "scores": [1], "labels": [0]}, {"boxes": MISORDERED_CUBE[None], "labels": [0]}
    with pytest.raises(ValueError, match=r"targets\[0\]\['boxes'\]\[0\] is not a cuboid.*sort_corners"):
        ioukit.average_precision([pred], [target], **OPTIONS)
    with pytest.raises(ValueError, match="sort_corners"):
        ioukit.optimal_match(pred["boxes"], target["boxes"], **OPTIONS)
    with pytest.raises(ValueError, match="sort_corners"):
        ioukit.greedy_match(pred["boxes"], target["boxes"], [1], 0.5, **OPTIONS)


@pytest.mark.parametrize("sizes", [(1.0, 1, 1), (4, 2, 0.01), (10, 0.02, 0.03)], ids=str)
@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_exactly_the_48_symmetric_orders_are_accepted(sizes, scale):
    orders = torch.tensor([*permutations(range(8))])
    assert is_accepted(make_corners(sizes)[0][orders] * scale).sum() == 48


@pytest.mark.parametrize(
    ("sizes", "decimals"), [((0.6, 0.6, 1.7), 2), ((0.9, 0.04, 2), 2), ((0.15, 0.15, 0.15), 2), ((4, 1.8, 1.5), 1)]
)
def test_rounded_annotations_are_accepted(sizes, decimals):
    assert is_accepted(make_corners(sizes, 2000, 80).round(decimals=decimals)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounding_is_accepted(dtype, backend):
    corners = make_corners((0.6, 0.1, 1.7), 500, 80).to(dtype)
    assert ioukit.iou_loss(corners.float(), corners, "mgiou", **OPTIONS).isfinite()
    assert ioukit.iou_loss(CUBE, MISORDERED_CUBE.to(dtype), "mgiou", **OPTIONS).isnan()
    image = {"boxes": make_corners((2.0, 2, 2), 20, 80).to(dtype), "scores": [1] * 20, "labels": [0] * 20}
    assert ioukit.average_precision([image], [image], **OPTIONS).ap == 1


@pytest.mark.parametrize("sizes", [(2.0, 1, 0), (2.0, 0, 0), (0.0, 0, 0), (1e-3, 1e-3, 1e-3)], ids=str)
def test_degenerate_distant_boxes_are_accepted(sizes):
    assert is_accepted(make_corners(sizes, 2000, 1e4)).all()


@given(st.tuples(*[st.floats(0.01, 10)] * 3), st.sampled_from([1e-15, 1, 1e15]), st.floats(0, 0.9))
def test_sorting_restores_any_order_of_any_parallelepiped(sizes, scale, shear):
    corners = make_corners(sizes, 20, 5).double() @ (torch.eye(3) * (1 - shear) + shear).double() * scale
    shuffled = corners.take_along_dim(torch.rand(20, 8, 1).argsort(1), 1)
    assert_close(
        ioukit.iou(corners, ioukit.sort_corners(shuffled), **OPTIONS).float(), torch.ones(20), atol=1e-3, rtol=0
    )
    assert ioukit.sort_corners(corners).equal(corners)


def test_sorting_keeps_the_input_type_batch_shape_and_gradient():
    assert ioukit.iou(CUBE.tolist(), actual := ioukit.sort_corners(MISORDERED_CUBE.tolist()), **OPTIONS) == 1
    assert isinstance(actual, np.ndarray)
    assert ioukit.sort_corners(torch.empty(2, 0, 8, 3)).shape == (2, 0, 8, 3)
    corners = make_shapes("corners3d", 3, 500)[..., torch.randperm(8), :]
    squares, gradient = compute_value_and_gradients(lambda x: ioukit.sort_corners(x).square(), corners)
    assert squares.shape == corners.shape
    assert_close(gradient, 2 * corners)
