"""Polygons: the exact intersection and hull, their gradients, padding, and large vertex counts."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

import ioukit
from ioukit.runtime.cpu import jit
from testing.assertions import (
    assert_backends_agree,
    assert_matches_finite_differences,
    assert_matches_reference,
    compute_value_and_gradients,
)
from testing.generators import make_boxes, make_loss, make_shapes, make_star_polygons
from testing.pair_scenarios import CONCAVE_POLYGON_SCENARIOS, RECTANGLE_SCENARIOS
from testing.references import exact

REFERENCES = {"iou": exact.iou, "giou": exact.hull_giou, "diou": exact.diou, "mgiou": exact.mgiou}
SQUARE = torch.tensor([[0.0, 0], [4, 0], [4, 4], [0, 4]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("scenario", RECTANGLE_SCENARIOS)
def test_quadrilateral_iou_matches_reference(scenario, dtype, kernels):
    pair = RECTANGLE_SCENARIOS[scenario](make_boxes("cxcywh_rad", 60, dtype=torch.float64))
    a, b = (ioukit.convert(x, "cxcywh_rad", "polygon").to(dtype) for x in pair)
    assert_matches_reference("iou", exact.iou, a, b, "polygon")


@pytest.mark.parametrize("kind", ["giou", "mgiou"])
@pytest.mark.parametrize("scenario", RECTANGLE_SCENARIOS)
def test_quadrilateral_kinds_match_reference(scenario, kind, kernels):
    pair = RECTANGLE_SCENARIOS[scenario](make_boxes("cxcywh_rad", 60, dtype=torch.float64))
    a, b = (ioukit.convert(x, "cxcywh_rad", "polygon").float() for x in pair)
    # In float32, some very thin rectangles collapse to a line.
    has_area = torch.tensor([exact.compute_signed_area(exact.compute_corners(x, "polygon")) > 0 for x in a.tolist()])
    assert_matches_reference(kind, REFERENCES[kind], a[has_area], b[has_area], "polygon", atol=3e-6)


@pytest.mark.parametrize("kind", REFERENCES)
@pytest.mark.parametrize("scenario", CONCAVE_POLYGON_SCENARIOS)
def test_concave_polygons_match_reference(scenario, kind, kernels):
    a, b = CONCAVE_POLYGON_SCENARIOS[scenario](make_star_polygons(60))
    assert_matches_reference(kind, REFERENCES[kind], a, b, "polygon")


point_lists = st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3)), min_size=3, max_size=9)


@given(a=point_lists, b=point_lists)
def test_arbitrary_vertex_lists_follow_winding_rule(a, b):
    """A self-intersecting polygon weights each region by its winding number, and the intersection is then clamped."""
    p, q = exact.compute_corners(a, "polygon"), exact.compute_corners(b, "polygon")
    p_area, q_area, hull_area = map(exact.compute_signed_area, (p, q, exact.compute_convex_hull(p + q)))
    intersection = max(0, min(exact.compute_intersection_area(p, q), p_area, q_area))
    union = p_area + q_area - intersection
    assume(union)
    with ioukit.backend("eager"):
        assert ioukit.iou(a, b, fmt="polygon") == pytest.approx(intersection / union, abs=1e-12)
        expected_giou = intersection / union - 1 + min(1, union / hull_area)
        assert ioukit.iou(a, b, "giou", fmt="polygon") == pytest.approx(expected_giou)


def test_disjoint_polygons_have_exactly_zero_iou(backend):
    a, b = make_star_polygons(2, 300)
    b += 3
    expected = torch.tensor([exact.iou(p, q, "polygon") == 0 for p, q in zip(a.tolist(), b.tolist(), strict=True)])
    assert (ioukit.iou(a, b, fmt="polygon") == 0).equal(expected)


@pytest.mark.parametrize("kind", [*REFERENCES, "iof", "ios", "mgiou+"])
def test_gradients_of_concave_and_self_intersecting_polygons(kind, eager):
    loss = make_loss(kind, "polygon")
    assert_matches_finite_differences(loss, make_star_polygons(60), make_star_polygons(60, vertex_count=5))
    self_intersecting = make_star_polygons(60)[:, [0, 2, 1, 3, 4, 5, 6]]
    assert_matches_finite_differences(loss, self_intersecting, make_star_polygons(60, vertex_count=5))


@pytest.mark.parametrize("is_rounded", [False, True], ids=["parallel", "coincident"])
@pytest.mark.parametrize("kind", ["iou", "giou", "diou"])
@pytest.mark.slow
def test_gradients_of_axis_aligned_rectangles(kind, is_rounded, backend):
    pair = make_boxes("xyxy", 2, 200, dtype=torch.float64)
    pair = (pair * 2).round() if is_rounded else pair
    loss = make_loss(kind, "polygon")
    if is_rounded:  # perturb entire edges: for a single vertex, the one-sided derivatives do not bound the gradient
        assert_matches_finite_differences(lambda *x: loss(*ioukit.convert(torch.stack(x), "xyxy", "polygon")), *pair)
    else:
        assert_matches_finite_differences(loss, *ioukit.convert(pair, "xyxy", "polygon"))


@pytest.mark.parametrize("kind", [*REFERENCES, "mgiou+"])
def test_loss_is_invariant_to_padding_winding_and_first_vertex(kind, eager):
    loss, pair = make_loss(kind, "polygon"), (make_star_polygons(2, 50, vertex_count=5) * 4).round()
    expected = compute_value_and_gradients(loss, *pair)
    for order in [0, 1, 2, 3, 4, 4, 4], [0, 1, 1, 2, 3, 4, 0], [2, 1, 0, 4, 3]:
        assert_close(compute_value_and_gradients(lambda a, b, order=order: loss(a[:, order], b), *pair), expected)
        assert_close(compute_value_and_gradients(lambda a, b, order=order: loss(a, b[:, order]), *pair), expected)


@pytest.mark.parametrize("kind", [*REFERENCES, "mgiou+"])
@pytest.mark.slow
def test_new_vertex_counts_do_not_recompile(kind):
    loss = make_loss(kind, "polygon", "sum")
    assert_backends_agree(loss, make_star_polygons(11, vertex_count=9), make_star_polygons(11, vertex_count=9))
    kernel_count = len(jit._compiled)
    for pred_count, target_count in (10, 3), (4, 33), (130, 64):
        pred, target = make_star_polygons(5, vertex_count=pred_count), make_star_polygons(5, vertex_count=target_count)
        assert_backends_agree(loss, pred, target)
    assert len(jit._compiled) == kernel_count


def test_iou_at_max_vertex_count(threads, kernels):
    threads(2)
    angles = torch.arange(1024, dtype=torch.float64) * (2 * torch.pi / 1024)
    circle = torch.stack([angles.cos(), angles.sin()], -1)
    lens_area = 2 * torch.pi / 3 - 3**0.5 / 2
    actual = ioukit.iou(circle.expand(17, -1, -1), circle + torch.tensor([1, 0]), fmt="polygon")
    assert_close(actual, torch.full_like(actual, lens_area / (2 * torch.pi - lens_area)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("vertices", [4, 12])
@pytest.mark.slow
def test_pairwise_iou_and_its_gradients(vertices, kernels):
    a, b = make_shapes("polygon", 2, 5, vertex_count=vertices), make_shapes("polygon", 19, vertex_count=3)
    grad_output = torch.randn(2, 5, 19)
    assert_backends_agree(lambda a, b: ioukit.pairwise_iou(a, b, fmt="polygon") * grad_output, a, b)
    assert_close(ioukit.pairwise_iou(a, b, fmt="polygon")[1, 3], ioukit.iou(a[1, 3], b, fmt="polygon"))


def test_self_intersecting_polygon_iou_is_in_range(backend):
    value, *gradients = compute_value_and_gradients(
        lambda a, b: ioukit.iou(a, b, fmt="polygon"), *torch.rand(2, 3000, 6, 2)
    )
    assert value.equal(value.clamp(0, 1))
    assert torch.stack(gradients).isfinite().all()
    assert ioukit.iou(SQUARE[[0, 2, 1, 3]], SQUARE, fmt="polygon") == 0  # the two lobes have opposite winding
