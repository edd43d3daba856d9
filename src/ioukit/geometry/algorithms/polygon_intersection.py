"""The exact intersection area of two polygons, as a sum over pairs of edges, without collecting or sorting vertices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..numerics.custom_gradients import define_custom_gradient, straight_through
from ..numerics.safe_math import clamp, ratio
from ..numerics.vectors import Vector, add, cross_2d, dot, multiply, subtract
from ..numerics.vertex_ops import expand_outer, roll_next, roll_previous


def compute_signed_area(polygon: Vector) -> Tensor:
    """Return the area of `polygon`: positive if it is counterclockwise with y up, and 0 if within rounding error."""
    x, y = subtract(polygon, [x.detach().amin(0) for x in polygon])
    next_x, next_y = roll_next((x, y))
    terms = (x + next_x) * (next_y - y)
    area = terms.sum(0) * 0.5
    return straight_through(area, torch.where(area.abs() > _estimate_rounding_error(terms.abs().sum(0)), area, 0))


def _compute_area(*components: Tensor) -> Tensor:
    """A polygon is the signed sum of the vertical strips above its edges, so this sums over pairs of strips.

    Each term is the trapezoid or triangle between two edges, where the first polygon's edge has the greater y.
    """
    first, second = components[:2], components[2:]
    x, y, end_x, slope = _compute_edge_lines(first)
    other_x, other_y, other_end_x, other_slope = _compute_edge_lines(second)
    x_range = torch.minimum(other_x, other_end_x), torch.maximum(other_x, other_end_x)
    low, high, other_sign, other_x, other_y, other_slope = expand_outer(
        [*x_range, (other_end_x - other_x).sign(), other_x, other_y, other_slope]
    )
    x0, x1 = clamp(x, low, high), clamp(end_x, low, high)
    dy0, dy1 = ((y + (xi - x) * slope) - (other_y + (xi - other_x) * other_slope) for xi in (x0, x1))
    positive_dy = dy0.relu() + dy1.relu()
    terms = other_sign * (x0 - x1) * positive_dy * ratio(positive_dy, dy0.abs() + dy1.abs())
    area = terms.sum(0).sum(0) * 0.5 * _compute_winding_sign(first, second)
    return torch.where(area > _estimate_rounding_error(terms.abs().sum(0).sum(0)), area, 0)


def _compute_partials(*components: Tensor) -> Sequence[Tensor]:
    first, second = components[:2], components[2:]
    partials = [*_compute_vertex_gradients(first, second), *_compute_vertex_gradients(second, first)]
    return multiply(partials, _compute_winding_sign(first, second))


# Takes four tensors: the x and y of the first polygon, and then those of the second.
compute_intersection_area = define_custom_gradient(_compute_area, _compute_partials)


def _compute_vertex_gradients(polygon: Vector, other: Vector) -> Vector:
    """Return the area's gradient in the vertices of `polygon`, if both polygons are counterclockwise.

    It is each edge's normal velocity, integrated over the part inside `other`, which the edge's crossings delimit.
    """
    edge = subtract(roll_next(polygon), polygon)
    start, end = (subtract(expand_outer(vertices), polygon) for vertices in (other, roll_next(other)))
    start_cross, end_cross = cross_2d(edge, start), cross_2d(edge, end)
    start_dot, end_dot = dot(edge, start), dot(edge, end)
    crossing_dot = start_dot + (end_dot - start_dot) * ratio(start_cross, start_cross - end_cross)
    t = clamp(crossing_dot * ratio(1, dot(edge, edge)), 0, 1)  # the crossing's parameter along `edge`
    # A vertex on the edge's line counts as half a crossing, which gives the mean of the one-sided derivatives.
    signed_t = (end_cross.sign() - start_cross.sign()) * t
    length, moment = signed_t.sum(0) * 0.5, (signed_t * t).sum(0) * 0.25
    normal = edge[1], -edge[0]
    return add(multiply(normal, length - moment), roll_previous(multiply(normal, moment)))


def _compute_edge_lines(polygon: Vector) -> Vector:
    """Return each edge's start x, start y, end x and slope."""
    (x, y), (next_x, next_y) = polygon, roll_next(polygon)
    return x, y, next_x, ratio(next_y - y, next_x - x)


def _compute_winding_sign(first: Vector, second: Vector) -> Tensor:
    return compute_signed_area(first).sign() * compute_signed_area(second).sign()


def _estimate_rounding_error(absolute_sum: Tensor) -> Tensor:
    return 2 * torch.finfo(absolute_sum.dtype).eps * absolute_sum
