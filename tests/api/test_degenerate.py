"""Boxes with zero or negative sizes, and with extreme or non-finite coordinates."""

import math

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.assertions import assert_all_finite, compute_value_and_gradients
from testing.extreme_pairs import make_extreme_box_pairs
from testing.generators import (
    AXIS_ALIGNED_FORMATS,
    KINDS_AND_FORMATS,
    REQUIRED_OPTIONS,
    ROTATED_FORMATS,
    make_boxes,
    make_loss,
)


def make_box_at_origin(fmt, size, angle):
    return torch.tensor([0.0, 0, *size] if fmt in AXIS_ALIGNED_FORMATS else [0.0, 0, *size, angle])


@pytest.mark.parametrize(("kind", "fmt"), KINDS_AND_FORMATS)
def test_finite_input_gives_finite_value_and_gradients(kind, fmt, backend):
    assert_all_finite(make_loss(kind, fmt), make_extreme_box_pairs(fmt))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fmt", [*AXIS_ALIGNED_FORMATS, "cxcywh_deg"])
def test_results_are_finite_in_every_format_and_dtype(fmt, dtype, eager):
    pair = make_extreme_box_pairs(fmt, 5000).to(dtype)
    for kind in ioukit.list_kinds(fmt):
        assert_all_finite(make_loss(kind, fmt), pair)
    iou = ioukit.iou(*pair, fmt=fmt)
    assert iou.equal(iou.clamp(0, 1))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("iou", {"mode": "log"}),
        ("alpha-ciou", {"alpha": 0.1}),
        ("n-ciou", {"n": -0.999999}),
        ("n-ciou", {"n": 1e6}),
        ("ciou", {"inner": 1.5, "focaler": True}),
        ("tversky", {"alpha": 0, "beta": 0}),
        ("shape-iou", {"scale": 0.1}),
        ("siou", {"theta": 0.5}),
        ("ggiou", {"alpha": 0.95}),
        ("nwd", {"constant": 1e-3}),
    ],
    ids=str,
)
def test_results_are_finite_for_extreme_options(kind, options, eager):
    assert_all_finite(make_loss(kind, "cxcywh", **options), make_extreme_box_pairs("cxcywh"))


@pytest.mark.parametrize("fmt", ["ltwh", "cxcywh", *ROTATED_FORMATS])
@pytest.mark.parametrize("size", [(0, 0), (0, 2), (2, 0), (-1, 2), (-1, -1)])
def test_empty_box_has_zero_iou(size, fmt, backend):
    empty, outer = make_box_at_origin(fmt, size, angle=0.5), make_box_at_origin(fmt, (9, 9), angle=0.5)
    assert ioukit.iou(torch.stack([empty, empty, outer]), torch.stack([empty, outer, empty]), fmt=fmt).eq(0).all()


@pytest.mark.parametrize(("kind", "fmt"), KINDS_AND_FORMATS)
@pytest.mark.parametrize("size", [(-1, 1), (-1, -2), (0, 0)])
def test_gradient_increases_nonpositive_sizes(size, kind, fmt, eager):
    fmt = "cxcywh" if fmt == "xyxy" else fmt
    pred, target = make_box_at_origin(fmt, size, angle=0), make_box_at_origin(fmt, (4, 4), angle=0)
    gradient = compute_value_and_gradients(make_loss(kind, fmt), pred, target)[1]
    assert (gradient[2:4][pred[2:4] <= 0] < 0).all()


def test_negative_size_penalty_is_relative_to_pair_size(backend):
    assert ioukit.iou_loss([3.0, 0, 1, 1], [0.0, 0, 4, 2], "iou") == pytest.approx(1 + 2 / (2 + 4 + 2))


@pytest.mark.parametrize(("kind", "fmt"), KINDS_AND_FORMATS)
@pytest.mark.slow
def test_nonfinite_coordinate_affects_only_its_pair(kind, fmt, backend):
    component_count = make_boxes(fmt, 1).shape[-1]
    finite_pair = make_boxes(fmt, 2, 6 * component_count + 5)
    pair = finite_pair.clone()
    for row in range(6 * component_count):
        pair[row % 2, row, row // 6] = (math.nan, math.inf, -math.inf)[row % 3]
    results = (compute_value_and_gradients(make_loss(kind, fmt), *x) for x in (pair, finite_pair))
    for actual, expected in zip(*results, strict=True):
        assert actual[:-5].isnan().all()
        assert actual[-5:].equal(expected[-5:])
    if kind not in ("wiou-v2", "wiou-v3"):
        with ioukit.backend("eager"):
            assert ioukit.iou(*pair, kind, fmt=fmt, **REQUIRED_OPTIONS.get(kind, {}))[:-5].isnan().all()


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize(("kind", "fmt"), [("ciou", "xyxy"), ("focal-eiou", "ltwh"), ("iou", "cxcywh_rad")])
@pytest.mark.slow
def test_zero_weight_padding_does_not_contribute(kind, fmt, reduction, backend):
    pair, weight = make_boxes(fmt, 2, 6), torch.tensor([0, 0, 0, 1, 2, 0.5])
    padded = pair.clone()
    padded[0, 0], padded[1, 1, 2], padded[:, 2] = math.nan, math.inf, 0
    loss = make_loss(kind, fmt, reduction)
    value, pred_grad, target_grad, weight_grad = compute_value_and_gradients(loss, *padded, weight)
    assert_close((value, pred_grad, target_grad), compute_value_and_gradients(loss, *pair, weight)[:3], rtol=0, atol=0)
    assert not pred_grad[:3].any()
    assert weight_grad.isfinite().all()


@pytest.mark.parametrize("scale", [1, 1e-25, 1e-35])
def test_negative_size_penalty_is_scale_invariant(scale, backend):
    pred, target = torch.tensor([[0.0, 0, -1, 2], [0, 0, 2, 2]]) * scale
    assert ioukit.iou_loss(pred, target, "iou", fmt="ltwh").item() == pytest.approx(1 + 1 / 5)
