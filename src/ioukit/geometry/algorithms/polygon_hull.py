"""The area of the convex hull of two point sets, from the slopes between the points, without sorting.

A point supports the upper hull for all tangent slopes that are greater than its slope to every point on its right, and
less than its slope to every point on its left. The lower hull is the same with y negated, which `sign=-1` selects.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import permutations
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..numerics.custom_gradients import define_custom_gradient
from ..numerics.safe_math import clamp, ratio
from ..numerics.vectors import Vector, subtract, sum_components
from ..numerics.vertex_ops import expand_outer

_DISTANCE_SENTINEL = 2.0**60  # greater than any distance in a pair's unit


class PairwiseSlopes(NamedTuple):
    """Matrices whose entry [j, i] describes point j of one set, relative to point i of another."""

    slope: Tensor
    distance: Tensor  # in the L1 norm
    is_right: Tensor  # or directly above
    is_left: Tensor  # or directly below

    @classmethod
    def from_points(cls, origins: Vector, points: Vector) -> Self:
        dx, dy = subtract(expand_outer(points), origins)
        vertical = _get_vertical_slope(dx)
        slope = torch.where(dx == 0, vertical, clamp(dy / torch.where(dx == 0, 1, dx), -vertical, vertical))
        order = torch.where(dx == 0, dy, dx)
        return cls(slope, dx.abs() + dy.abs(), order > 0, order < 0)

    def get_side_mask(self, is_right: bool) -> Tensor:
        return self.is_right if is_right else self.is_left


def find_max_slope(tables: Sequence[PairwiseSlopes], is_right: bool, sign: int) -> Tensor:
    """Return each origin's maximum of `sign * slope` in all `tables`, over the points on its right or on its left."""
    sentinel = -2 * _get_vertical_slope(tables[0].slope)
    slopes = [torch.where(table.get_side_mask(is_right), sign * table.slope, sentinel) for table in tables]
    return _reduce_matrices(torch.amax, slopes)


def _compute_area(*components: Tensor) -> Tensor:
    """Return half the integral of h² - h'² over all normals, where h is the hull's support function.

    Unlike a sum over the hull's edges, it is continuous where points are collinear.
    """
    terms = []
    for (x, y), tables in _iterate_point_sets(components):
        for sign in 1, -1:
            low, high = _find_tangent_range(tables, sign)
            at_low, at_high = (
                (sign * y - slope * x) * (x + slope * sign * y) / (1 + slope * slope) for slope in (low, high)
            )
            terms.append((torch.where(low < high, at_high - at_low, 0) / _count_duplicates(tables)).sum(0))
    return (sum_components(terms) * 0.5).relu()


def _compute_partials(*components: Tensor) -> Sequence[Tensor]:
    """Return the area's partial derivatives. A hull vertex's gradient is normal to the chord between its neighbors.

    Of collinear points, either all or only the outer two can count as hull vertices. This takes the mean of both
    choices, which lies between the one-sided derivatives.
    """
    partials = []
    for _, tables in _iterate_point_sets(components):
        normals = []
        for sign in 1, -1:
            low, high = _find_tangent_range(tables, sign)
            for is_right, slope in (True, low), (False, high):
                tangent_masks = [table.get_side_mask(is_right) & (sign * table.slope == slope) for table in tables]
                farthest = torch.where(low < high, _reduce_distances(torch.amax, tables, tangent_masks, 0), 0)
                nearest = _reduce_distances(torch.amin, tables, tangent_masks, _DISTANCE_SENTINEL)
                distance_sum = farthest + torch.where((low <= high) & (nearest < _DISTANCE_SENTINEL), nearest, 0)
                dx = distance_sum / (1 + slope.abs())
                normals.append((-dx * slope, sign * dx))
        partials += [sum_components(x) * ratio(0.25, _count_duplicates(tables)) for x in zip(*normals, strict=True)]
    return partials


# Takes four tensors: the x and y of the first point set, and then those of the second.
compute_hull_area = define_custom_gradient(_compute_area, _compute_partials)


def _find_tangent_range(tables: Sequence[PairwiseSlopes], sign: int) -> tuple[Tensor, Tensor]:
    """Return the range of tangent slopes for which each origin supports the hull. It is empty for an interior point."""
    return find_max_slope(tables, is_right=True, sign=sign), -find_max_slope(tables, is_right=False, sign=-sign)


def _get_vertical_slope(like: Tensor) -> float:
    """Return a slope that `like.dtype` cannot distinguish from vertical."""
    return 16 / float(torch.finfo(like.dtype).eps)


def _iterate_point_sets(components: Vector) -> Iterator[tuple[Vector, Sequence[PairwiseSlopes]]]:
    """Yield each point set with its slopes to itself and to the other set."""
    for points, other_points in permutations((components[:2], components[2:])):
        yield points, (PairwiseSlopes.from_points(points, points), PairwiseSlopes.from_points(points, other_points))


def _reduce_distances(
    reduction: Callable[..., Tensor], tables: Sequence[PairwiseSlopes], masks: Sequence[Tensor], fill_value: float
) -> Tensor:
    distances = [torch.where(mask, table.distance, fill_value) for table, mask in zip(tables, masks, strict=True)]
    return _reduce_matrices(reduction, distances)


def _reduce_matrices(reduction: Callable[..., Tensor], matrices: Sequence[Tensor]) -> Tensor:
    combine = torch.maximum if reduction is torch.amax else torch.minimum
    return reduce(combine, [reduction(matrix, 0) for matrix in matrices])


def _count_duplicates(tables: Sequence[PairwiseSlopes]) -> Tensor:
    """Return the divisor that splits a repeated point's term: evenly between the two sets, and then within each."""
    same_set_count, other_set_count = ((table.distance == 0).to(table.distance.dtype).sum(0) for table in tables)
    return torch.where(other_set_count > 0, 2 * same_set_count, same_set_count)
