"""Gradients match finite differences, which are independent of autograd."""

import math

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.assertions import assert_matches_finite_differences, compute_value_and_gradients
from testing.generators import KINDS_AND_FORMATS, make_boxes, make_loss

# These detach a factor by definition. test_kinds.py checks their gradients against the published formulas.
KINDS_WITH_DETACH = {"ciou", "n-ciou", "alpha-ciou", "miou", "focal-eiou", "wiou-v1", "wiou-v2", "wiou-v3"}


@pytest.mark.parametrize(("kind", "fmt"), [case for case in KINDS_AND_FORMATS if case[0] not in KINDS_WITH_DETACH])
def test_gradients_in_general_position(kind, fmt, eager):
    assert_matches_finite_differences(make_loss(kind, fmt), *make_boxes(fmt, 2, 200, dtype=torch.float64))


@pytest.mark.parametrize("angle", [0, 0.7, math.pi / 2])
@pytest.mark.parametrize("quarter_turn_count", [0, 1, 2, -1])
@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "mgiou"])
@pytest.mark.slow
def test_gradients_with_parallel_edges(kind, quarter_turn_count, angle, backend):
    pred, target = make_boxes("cxcywh_rad", 2, 100, dtype=torch.float64)
    pred[:, 4], target[:, 4] = angle, angle + quarter_turn_count * math.pi / 2
    assert_matches_finite_differences(make_loss(kind, "cxcywh_rad"), pred, target)


@pytest.mark.parametrize("fmt", ["cxcywh", "cxcywh_deg"])
@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "mgiou"])
@pytest.mark.slow
def test_gradients_with_coincident_edges(kind, fmt, backend):
    pair = make_boxes(fmt, 2, 400, dtype=torch.float64).round()
    pair[..., 4:] = (pair[..., 4:] / 90).round() * 90
    loss = make_loss(kind, fmt)

    def compute_loss_at_fixed_angles(*boxes):
        angles = (original[:, 4:].expand(*x.shape[:-1], -1) for original, x in zip(pair, boxes, strict=True))
        return loss(*(torch.cat(components, -1) for components in zip(boxes, angles, strict=True)))

    # MGIoU's terms have both convex and concave non-differentiable points in the angle here, so the one-sided
    # derivatives of their sum do not bound its gradient.
    if kind == "mgiou":
        assert_matches_finite_differences(compute_loss_at_fixed_angles, *pair[..., :4])
    else:
        assert_matches_finite_differences(loss, *pair)


@pytest.mark.parametrize(("kind", "fmt"), KINDS_AND_FORMATS)
def test_perfect_prediction_has_minimum_loss_and_zero_gradient(kind, fmt, eager):
    box = make_boxes(fmt, 50, dtype=torch.float64)
    loss, gradient, _ = compute_value_and_gradients(make_loss(kind, fmt), box, box)
    assert_close(loss, torch.full_like(loss, 2 / 3 if kind == "kfiou" else 0))
    if kind not in ("iof", "ggiou"):  # their one-sided derivatives at a perfect match are not symmetric
        assert_close(gradient, torch.zeros_like(gradient))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_weight_gradient_is_per_pair_loss(reduction, backend):
    pred, target = make_boxes("xyxy", 2, 9)
    weight = torch.rand(9).where(torch.arange(9) > 2, 0)
    gradient = compute_value_and_gradients(make_loss("giou", reduction=reduction), pred, target, weight)[3]
    assert_close(gradient * (9 if reduction == "mean" else 1), 1 - ioukit.iou(pred, target, "giou"))
