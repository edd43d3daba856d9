"""The dtypes, containers, strides and shapes of inputs; weights and reductions."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import AXIS_ALIGNED_KINDS, make_boxes, make_loss

BOX_A, BOX_B, EXPECTED_IOU = [0, 0, 4, 2], [1, 1, 4, 5], 3 / 17


@pytest.mark.parametrize(
    ("dtype_a", "dtype_b", "expected_dtype"),
    [
        ("float16", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("uint8", "uint8", "float64"),
        ("float32", "int64", "float64"),
    ],
)
def test_result_dtype(dtype_a, dtype_b, expected_dtype, backend):
    a, b = torch.tensor(BOX_A, dtype=getattr(torch, dtype_a)), torch.tensor(BOX_B, dtype=getattr(torch, dtype_b))
    assert_close(ioukit.iou(a, b), torch.tensor(EXPECTED_IOU, dtype=getattr(torch, expected_dtype)))


def test_large_integers_are_not_rounded(backend):
    assert ioukit.iou(torch.tensor(BOX_A) + 2**40, torch.tensor(BOX_B) + 2**40) == EXPECTED_IOU


def test_half_precision_gradient_keeps_its_dtype(backend):
    pair = make_boxes("xyxy", 2, 9).half()
    value, gradient, _ = compute_value_and_gradients(make_loss("ciou"), *pair)
    expected = compute_value_and_gradients(make_loss("ciou"), *pair.float())
    assert_close((value, gradient), (expected[0], expected[1].half()), rtol=0, atol=0)


INPUT_FACTORIES = {
    "list": list,
    "int64": np.array,
    "big-endian": lambda rows: np.array(rows, ">f4"),
    "uint64": lambda rows: np.array(rows, np.uint64),
    "longdouble": lambda rows: np.array(rows, np.longdouble),
    "Fortran order": lambda rows: np.asfortranarray(rows, np.float16),
    "negative stride": lambda rows: np.array(rows, float)[::-1],
    "zero stride": lambda rows: np.broadcast_to(np.array(rows[0], float), (2, 4)),
}


@pytest.mark.parametrize("make_input", INPUT_FACTORIES.values(), ids=INPUT_FACTORIES)
def test_numpy_and_list_inputs_return_numpy(make_input, backend):
    a, b = make_input([BOX_A, BOX_A]), make_input([BOX_B, BOX_B])
    for actual in ioukit.iou(a, b), ioukit.pairwise_iou(a, b), 1 - ioukit.iou_loss(a, b, "iou", reduction="none"):
        assert isinstance(actual, np.ndarray)
        assert actual == pytest.approx(EXPECTED_IOU)
    assert isinstance(ioukit.iou(a, torch.tensor(BOX_B)), torch.Tensor)


def test_noncontiguous_inputs_are_read_and_not_modified(backend):
    storage = torch.cat([make_boxes("xyxy", 2, 14), torch.rand(2, 14, 2)], -1)
    original = storage.clone()
    a, b = storage[0, ::2, :4], storage[1, :7, :4].T.contiguous().T
    assert_close(ioukit.iou(a, b, "ciou"), ioukit.iou(a.contiguous(), b.contiguous(), "ciou"))
    assert storage.equal(original)


@pytest.mark.parametrize(("batch_shape_a", "batch_shape_b"), [((5,), (3,)), ((2, 5), (2, 3)), ((4, 1, 5), (2, 1))])
def test_pairwise_iou_matches_elementwise_iou(batch_shape_a, batch_shape_b, backend):
    a, b = make_boxes("xyxy", *batch_shape_a), make_boxes("xyxy", *batch_shape_b)
    expected_rows = [
        torch.stack([ioukit.iou(box_a, box_b, "iof") for box_b in b.unbind(-2)], -1) for box_a in a.unbind(-2)
    ]
    assert_close(ioukit.pairwise_iou(a, b, "iof"), torch.stack(expected_rows, -2))


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (2, 3)])
def test_weight_broadcasts_under_each_reduction(shape, backend):
    pair, weight = make_boxes("xyxy", 2, 2, 3), torch.rand(shape)
    per_pair = (1 - ioukit.iou(*pair, "giou")) * weight
    for reduction, expected in ("none", per_pair), ("sum", per_pair.sum()), ("mean", per_pair.sum() / 6):
        assert_close(ioukit.iou_loss(*pair, "giou", weight=weight, reduction=reduction), expected)


@pytest.mark.parametrize("weight", [[1, 0], np.array([True, False]), torch.tensor([True, False]), 0.5])
def test_weight_accepts_lists_arrays_masks_and_numbers(weight, backend):
    pred, target = torch.tensor([BOX_A, BOX_A]).float(), torch.tensor(BOX_B).float()
    loss = ioukit.iou_loss(pred, target, "iou", weight=weight)
    assert_close(loss, torch.tensor((1 - EXPECTED_IOU) / 2))


@pytest.mark.parametrize("batch_shape", [(0,), (3, 0), (0, 3)])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_empty_batch_gives_a_differentiable_zero(batch_shape, reduction, backend):
    for kind in AXIS_ALIGNED_KINDS if backend == "eager" else ["ciou", "focal-eiou", "wiou-v3"]:
        loss, *gradients = compute_value_and_gradients(
            make_loss(kind, reduction=reduction), make_boxes("xyxy", *batch_shape), make_boxes("xyxy")
        )
        assert loss == 0
        assert_close(gradients, [torch.zeros(*batch_shape, 4), torch.zeros(4)])


def test_pairwise_iou_accepts_empty_arguments(backend):
    assert ioukit.pairwise_iou([], [BOX_A, BOX_B]).shape == (0, 2)
    value, gradient, _ = compute_value_and_gradients(ioukit.pairwise_iou, make_boxes("xyxy", 2), make_boxes("xyxy", 0))
    assert value.shape == (2, 0)
    assert gradient.equal(torch.zeros(2, 4))


def test_options_accept_numpy_values_and_lists(eager):
    expected = ioukit.iou(BOX_A, BOX_B, "mpdiou", image_size=(10, 20), n=2)
    for size in [10, 20], np.array([10, 20]), torch.Size([10, 20]):
        assert ioukit.iou(BOX_A, BOX_B, "MPDIoU", fmt="XYXY", image_size=size, n=np.float32(2)) == expected
