"""An argument, mask or tensor flag that would change the result is either applied or rejected, never ignored."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ioukit
from ioukit.integrations import use_loss
from testing.assertions import compute_value_and_gradients
from testing.generators import make_boxes

BOXES, SCORES = [[0, 0, 4, 2], [0, 0, 4, 3]], [0.9, 0.8]


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        *((ioukit.soft_nms, (BOXES, SCORES), name) for name in ("sigma", "threshold", "min_score", "method")),
        (ioukit.nms, (BOXES, SCORES), "threshold"),
        (ioukit.nms, (BOXES, SCORES, 0.5), "max_kept"),
        (ioukit.optimal_match, (BOXES, BOXES), "gain"),
        (use_loss, (torch.nn.Identity(),), "gain"),
        (ioukit.greedy_match, (BOXES, BOXES, SCORES), "threshold"),
    ],
)
def test_option_shadowed_by_a_parameter_raises(function, arguments, name, eager):
    ioukit.register_kind("scaled", curve=eval(f"lambda u, *, {name}=1.0: u * {name}"))
    with pytest.raises(TypeError, match=f"{name} is both a parameter of {function.__name__} and an option"):
        function(*arguments, kind="Scaled", **{name: 0.5})
    assert ioukit.iou(*BOXES, "scaled", **{name: 1.5}) == 1
    assert ioukit.nms(BOXES, SCORES, 0.5, kind="scaled").tolist() == [0]


def test_soft_nms_rejects_the_other_methods_parameter():
    with pytest.raises(ValueError, match="threshold has no effect under method='gaussian'"):
        ioukit.soft_nms(BOXES, SCORES, threshold=0.3)
    with pytest.raises(ValueError, match="sigma has no effect under method='linear'"):
        ioukit.soft_nms(BOXES, SCORES, "linear", sigma=0.5)


@pytest.mark.slow
def test_soft_nms_rejects_negative_scores_except_padding(backend):
    with pytest.raises(ValueError, match=r"scores\[1\] is -2.*sigmoid"):
        ioukit.soft_nms(BOXES, [1, -2])
    assert ioukit.soft_nms(BOXES, [-math.inf, 1])[0].tolist() == [1]


MASKED_BOXES, MASKED_VALUES = np.ma.masked_equal(BOXES, 3), np.ma.masked_equal([1, 0], 0)


MASKED_CALLS = {
    "iou": lambda: ioukit.iou(BOXES, MASKED_BOXES),
    "iou with grad": lambda: ioukit.iou(torch.ones(2, 4, requires_grad=True), MASKED_BOXES),
    "list of rows": lambda: ioukit.pairwise_iou(BOXES, [*MASKED_BOXES]),
    "weight": lambda: ioukit.iou_loss(BOXES, BOXES, "iou", weight=MASKED_VALUES),
    "convert": lambda: ioukit.convert(MASKED_BOXES, "xyxy", "ltwh"),
    "nms scores": lambda: ioukit.nms(BOXES, MASKED_VALUES, 0.5),
    "nms labels": lambda: ioukit.nms(BOXES, SCORES, 0.5, labels=MASKED_VALUES),
    "collision mask": lambda: ioukit.collision_loss(BOXES, mask=MASKED_VALUES),
    "cost": lambda: ioukit.optimal_match(BOXES, BOXES, cost=MASKED_BOXES[:, 2:]),
    "average_precision labels": lambda: ioukit.average_precision(
        *[[{"boxes": BOXES, "scores": SCORES, "labels": MASKED_VALUES}]] * 2
    ),
}


@pytest.mark.parametrize("call", MASKED_CALLS.values(), ids=MASKED_CALLS)
def test_masked_entries_raise(call, eager):
    with pytest.raises(ValueError, match="masked array with masked entries"):
        call()


def test_masked_array_without_masked_entries_is_accepted(eager):
    assert ioukit.iou(np.ma.masked_invalid(BOXES), BOXES).tolist() == [1, 1]


OPERATIONS = {
    "loss": lambda a, b: compute_value_and_gradients(lambda pred: ioukit.iou_loss(pred, b, "giou"), a),
    "weight": lambda a, b: ioukit.iou_loss(a, a + 1, "giou", weight=b[:, 0]),
    "matrix": ioukit.pairwise_iou,
    "best_match": ioukit.best_match,
    "nms": lambda a, b: ioukit.nms(b, a[:, 0], 0.2),
    "scores": lambda a, b: ioukit.nms(a, b[:, 0], 0.2),
    "convert": lambda a, b: ioukit.convert(b, "xyxy", "ltwh"),
    "upstream gradient": lambda a, b: torch.autograd.grad(ioukit.iou(a.requires_grad_(), a.detach() + 1), a, b[:, 0]),
    "upstream scalar": lambda a, b: torch.autograd.grad(
        ioukit.iou_loss(a.requires_grad_(), a.detach() + 1, "giou"), a, b[0, 0]
    ),
}


@pytest.mark.parametrize("box_count", [1, 9])  # a column of one row is contiguous, so nothing copies it
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.slow
def test_negative_bit_and_zero_tensor_are_read_as_their_values(name, box_count, kernels):
    a, b = make_boxes("xyxy", 2, box_count)
    assert_close(OPERATIONS[name](a.clone(), torch._neg_view(-b)), OPERATIONS[name](a.clone(), b))
    zeros = torch._efficientzerotensor(b.shape)
    assert_close(OPERATIONS[name](a.clone(), zeros), OPERATIONS[name](a.clone(), torch.zeros_like(b)))


@pytest.mark.parametrize("name", ["loss", "matrix", "best_match", "nms", "convert"])
def test_freed_storage_raises(name, backend):
    a, b = make_boxes("xyxy", 9), make_boxes("xyxy", 2, 9)[1]
    b.untyped_storage().resize_(0)
    # The first message is ioukit's, and the second is PyTorch's.
    with pytest.raises((ValueError, RuntimeError), match=r"storage was freed|storage of size 0"):
        OPERATIONS[name](a, b)


def test_storage_freed_before_the_backward_pass_raises(kernels):
    pred, target = make_boxes("xyxy", 9).requires_grad_(), make_boxes("xyxy", 9)
    values = ioukit.iou(pred, target)
    target.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        values.sum().backward()


MIXED_CALLS = {
    "array target": lambda tensor, array: ioukit.iou_loss(tensor, array, "giou", reduction="none"),
    "array weight": lambda tensor, array: ioukit.iou_loss(
        tensor, tensor.detach() + 1, "giou", weight=array[:1, 0], reduction="none"
    ),
    "tensor weight": lambda tensor, array: ioukit.iou_loss(
        array, array + 1, "giou", weight=tensor[:, 0], reduction="none"
    ),
    "iou": lambda tensor, array: ioukit.iou(array, tensor),
    "pairwise_iou": lambda tensor, array: ioukit.pairwise_iou(tensor, array),
    "best_match": lambda tensor, array: ioukit.best_match(tensor, array)[1].values,
    "collision scores": lambda tensor, array: ioukit.collision_loss(tensor, scores=array[:1, 0], reduction="none"),
}


@pytest.mark.parametrize("call", MIXED_CALLS.values(), ids=MIXED_CALLS)
@pytest.mark.slow
def test_array_may_be_overwritten_before_the_backward_pass(call, backend):
    def call_and_overwrite(tensor):
        result = call(tensor, array)
        array[:] = array[::-1] * 2
        return result

    tensor, array = make_boxes("xyxy", 9), make_boxes("xyxy", 9).numpy()
    expected = compute_value_and_gradients(lambda tensor: call(tensor, array), tensor)
    assert_close(compute_value_and_gradients(call_and_overwrite, tensor), expected)
