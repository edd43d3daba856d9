"""Properties that hold for all boxes: symmetry, range, invariance and convergence."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ioukit
from testing.generators import KINDS_AND_FORMATS, make_boxes, make_loss

SYMMETRIC_KINDS = ["iou", "dice", "n-iou", "riou", "alpha-iou", "giou", "diou", "mgiou"]
SCALE_DEPENDENT_KINDS = {"nwd", "mpdiou"}

# Integer coordinates and multiples of 45° make edges coincide often.
positions = st.integers(-4, 4) | st.floats(-4, 4)
sizes = st.integers(1, 6) | st.floats(0.01, 6)
angles = st.integers(-8, 8).map(lambda k: k * math.pi / 4) | st.floats(-7, 7)
rotated_boxes = st.tuples(positions, positions, sizes, sizes, angles)
pairs = st.lists(st.tuples(rotated_boxes, rotated_boxes), min_size=2, max_size=8).map(
    lambda rows: torch.tensor(rows, dtype=torch.float64).transpose(0, 1)
)


def compute_similarities(kind, pair):
    """Return the similarities of `pair` as rotated boxes and, without their angles, as axis-aligned boxes."""
    return torch.stack([ioukit.iou(*pair, kind, fmt="cxcywh_rad"), ioukit.iou(*pair[..., :4], kind, fmt="cxcywh")])


@pytest.mark.parametrize("kind", SYMMETRIC_KINDS)
@given(pair=pairs)
@pytest.mark.slow
def test_similarity_is_symmetric_and_bounded(kind, pair):
    value = compute_similarities(kind, pair)
    assert_close(compute_similarities(kind, pair.flip(0)), value)
    assert value.max() <= 1
    assert value.min() >= (-1 if kind in ("giou", "diou", "mgiou") else 0)


@given(pair=pairs)
def test_kinds_satisfy_their_inequalities(pair):
    kinds = "giou", "diou", "iou", "dice", "n-iou"
    giou, diou, iou, dice, n_iou = (compute_similarities(kind, pair) for kind in kinds)
    for lower, higher in (giou, iou), (diou, iou), (iou, dice), (dice, n_iou):
        assert (lower <= higher + 1e-15).all()


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "mgiou"])
@given(pair=pairs, rotation=angles)
def test_similarity_is_rotation_invariant(kind, pair, rotation):
    x, y, w, h, angle = pair.unbind(-1)
    cos, sin = math.cos(rotation), math.sin(rotation)
    rotated = torch.stack([x * cos - y * sin, x * sin + y * cos, w, h, angle + rotation], -1)
    assert_close(ioukit.iou(*rotated, kind, fmt="cxcywh_rad"), ioukit.iou(*pair, kind, fmt="cxcywh_rad"))


@pytest.mark.parametrize(("kind", "fmt"), KINDS_AND_FORMATS)
def test_loss_is_translation_and_scale_invariant(kind, fmt, eager):
    pair = (make_boxes(fmt, 2, 200) * 4).round() / 4  # multiples of 0.25 stay exact at 4e6 in float32
    expected = make_loss(kind, fmt)(*pair)
    shifted = pair.clone()
    shifted[..., : 4 if fmt == "xyxy" else 2] += 4e6
    assert_close(make_loss(kind, fmt)(*shifted), expected)
    for factor in [] if kind in SCALE_DEPENDENT_KINDS else [2.0**-63, 2.0**-13, 3, 2.0**63]:
        assert_close(make_loss(kind, fmt)(*torch.cat([pair[..., :4] * factor, pair[..., 4:]], -1)), expected)


@pytest.mark.parametrize(("kind", "fmt"), [case for case in KINDS_AND_FORMATS if case[0] not in ("iof", "ios")])
@pytest.mark.slow
def test_gradient_descent_converges_to_the_target(kind, fmt):
    target = make_boxes(fmt, 40)
    size = target[:, 2:4] - target[:, :2] * (fmt == "xyxy")
    pred = target + torch.empty_like(target).uniform_(-0.25, 0.25) * size.amin(1, keepdim=True).clamp(max=1)
    optimizer = torch.optim.Adam([pred.requires_grad_()], lr=0.02)
    loss = make_loss(kind, fmt, "sum")
    for _ in range(200):
        optimizer.zero_grad()
        loss(pred, target).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.985
    assert ioukit.iou(pred, target, fmt=fmt).min() > 0.97
