"""A custom kind has the same API, guards and kernels as a built-in one."""

import math

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import make_boxes, make_loss
from testing.operations import ELEMENTWISE_OPERATIONS, register_elementwise_kind
from testing.references.published import PublishedLosses

CAPTURED_TENSOR = torch.tensor(2.0)
QUARTER_IOU_PAIR, DISJOINT_PAIR = [[0.0, 0, 1, 1], [0, 0, 2, 2]], [[0.0, 0, 1, 1], [5, 5, 6, 6]]


def test_custom_penalty_has_options_modifiers_and_guards(backend):
    def compute_penalty(pair, *, strength=2.0):
        return strength * ioukit.ratio(pair.distance_squared, pair.diameter_squared)

    ioukit.register_kind("Pull", penalty=compute_penalty)
    pair = make_boxes("xyxy", 2, 50)
    reference = PublishedLosses(*pair)
    assert_close(ioukit.iou_loss(*pair, "pull", reduction="none", n=3), reference.n_iou(3) + 2 * reference.r_d)
    pair[0, 0, 0], pair[0, 1] = math.nan, pair[0, 1].flip(0)
    actual, expected = (
        compute_value_and_gradients(loss, *pair) for loss in (make_loss("pull", strength=1), make_loss("diou"))
    )
    assert_close(actual, expected, equal_nan=True)
    assert "pull" in ioukit.list_kinds("cxcywh_rad")


def test_registering_again_replaces_the_kernel():
    for factor in 2, 3:
        ioukit.register_kind("scaled", curve=lambda u, factor=factor: u * factor)
        assert ioukit.iou([0, 0, 1, 1], [0, 0, 1, 1], "scaled") == factor


@pytest.mark.parametrize("name", ELEMENTWISE_OPERATIONS)
def test_operations_are_lowered(name, kernels):
    register_elementwise_kind(ELEMENTWISE_OPERATIONS[name])
    loss, pair = make_loss("custom", reduction="sum"), make_boxes("xyxy", 2, 500, dtype=torch.float64)
    with ioukit.backend("eager"):
        expected = compute_value_and_gradients(loss, *pair)
    assert_close(compute_value_and_gradients(loss, *pair), expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x.erfinv(), "'erfinv' is not supported"),
        (lambda x, y: x - x.mean(), "'mean'"),
        (lambda x, y: x[0] + y, "'select'"),
        (lambda x, y: x.long() // 2, "'floor_divide'"),
        (lambda x, y: torch.stack([x, y]).amax(0), "'stack' is not supported"),
        (lambda x, y: x + torch.rand_like(x), "'rand_like'"),
        (lambda x, y: x if x > 0 else y, "reads a value.*torch.where"),
        (lambda x, y: x * CAPTURED_TENSOR, "captured tensor"),
        (lambda x, y: x.half(), "float16"),
    ],
)
def test_lowering_error_names_unsupported_operation(function, message):
    register_elementwise_kind(function)
    with pytest.raises(ValueError, match=f"'custom' on 'xyxy' cannot be compiled.*{message}.*eager"):
        ioukit.iou(*make_boxes("xyxy", 2, 3), "custom")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("CIoU", {"curve": torch.sqrt}, "built in"),
        ("custom", {}, "pass either similarity"),
        ("custom", {"similarity": abs, "penalty": abs}, "pass either similarity"),
        ("custom", {"penalty": 3}, "functions"),
        ("custom", {"penalty": lambda pair, *, weight=1: 0}, "rename.*weight"),
        ("custom", {"penalty": lambda pair, *, n=1: 0}, "'n' of 'custom' is declared twice"),
        ("custom", {"penalty": lambda pair: 0, "shapes": "uprigt"}, "Did you mean 'upright'"),
    ],
)
def test_invalid_registration_raises(name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ioukit.register_kind(name, **arguments)


def test_torch_builtin_works_as_curve(backend):
    ioukit.register_kind("rooted", curve=torch.sqrt)
    assert ioukit.iou([0, 0, 1, 1], [0, 0, 2, 2], "rooted") == 0.5


def test_safe_math_accepts_python_numbers(backend):
    def compute_similarity(pair):
        u = pair.iou
        return ioukit.power(u, 1.5) + ioukit.ratio(u, 2) + ioukit.ratio(1, u) + ioukit.saturating(u, 4) + ioukit.root(u)

    ioukit.register_kind("safe", similarity=compute_similarity)
    value, *gradients = compute_value_and_gradients(
        lambda a, b: ioukit.iou(a, b, "safe"), *torch.tensor([QUARTER_IOU_PAIR, DISJOINT_PAIR]).unbind(1)
    )
    assert_close(value, torch.tensor([0.125 + 0.125 + 4 + 0.0625 + 0.5, 0]))
    assert torch.stack(gradients).isfinite().all()


def test_missing_pair_attribute_raises_with_hint(backend):
    ioukit.register_kind("flat", penalty=lambda pair: pair.enclosure.h)
    with pytest.raises(ValueError, match=r"'enclosure'.*shapes='upright'"):
        ioukit.iou(*make_boxes("cxcywh_rad", 2, 3), "flat", fmt="cxcywh_rad")
