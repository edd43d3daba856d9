"""Polygons."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Self

import torch
from torch import Tensor

from ..algorithms.polygon_hull import compute_hull_area
from ..algorithms.polygon_intersection import compute_intersection_area, compute_signed_area
from ..numerics.custom_gradients import clamp_to_limit
from ..numerics.precision import is_well_conditioned
from ..numerics.safe_math import ratio
from ..numerics.vectors import Vector, add, all_of, cross_2d, dot, multiply, subtract, sum_components
from ..numerics.vertex_ops import expand_outer, reduce_max, roll_next
from .pair import Areas, EnclosurePair
from .vertices import VertexPair, VertexShape


class PolygonPair(VertexPair, EnclosurePair):
    """Two polygons of either winding order. A self-intersecting one weights each region by its winding number."""

    @cached_property
    def normals(self) -> Sequence[Vector]:
        return [(polygon.edges[1], -polygon.edges[0]) for polygon in self.shapes]

    @cached_property
    def is_well_conditioned(self) -> Tensor:
        conditions = [self.unit == 1]
        for area, lower, upper in zip(self.polygon_areas, self._lower_bounds, self._upper_bounds, strict=True):
            length = sum_components(subtract(upper, lower))
            conditions.append(is_well_conditioned([4 * area / length], length))
        return all_of(conditions)

    @cached_property
    def polygon_areas(self) -> Sequence[Tensor]:
        """The prediction's area and the target's. Unlike `areas`, it does not compute the intersection."""
        return [compute_signed_area(polygon.vertices).abs() for polygon in self.shapes]

    @cached_property
    def areas(self) -> Areas:
        pred, target = self.polygon_areas
        intersection = compute_intersection_area(*self._components)
        return Areas(pred, target, clamp_to_limit(intersection, torch.minimum(pred, target)))

    @cached_property
    def enclosure_area(self) -> Tensor:
        """The area of the convex hull."""
        return self.areas.clamp_hull_area(compute_hull_area(*self._components))

    @cached_property
    def distance_squared(self) -> Tensor:
        """Between the centroids, capped at `diameter_squared`: a self-intersecting polygon's can lie anywhere."""
        offset = subtract(*self._centroids)
        return torch.minimum(dot(offset, offset), self.diameter_squared)

    @cached_property
    def diameter_squared(self) -> Tensor:
        """The largest squared distance between any two vertices."""
        pred, between, target = (
            _compute_max_distance_squared(*polygons) for polygons in combinations_with_replacement(self.shapes, 2)
        )
        return torch.maximum(torch.maximum(pred, target), between)

    @cached_property
    def concavity_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """`(left_sums, right_sums, edge_count)` of the prediction, without its padding.

        For each edge, a sum adds the distances of the vertices on that side of its line, times the edge's length.
        """
        pred = self.shapes[0]
        *vertices, is_distinct = expand_outer([*pred.vertices, pred.is_distinct])
        # Not `pred.edges`: with the same rounded vertices, an edge's own endpoints have a distance of exactly 0.
        edges = subtract(roll_next(pred.vertices), pred.vertices)
        distances = torch.where(is_distinct, cross_2d(edges, subtract(vertices, pred.vertices)), 0)
        return distances.relu().sum(0), (-distances).relu().sum(0), pred.is_distinct.to(distances.dtype).sum(0)

    def scale_shapes(self, factor: Tensor) -> Self:
        pred, target = (
            add(centroid, multiply(subtract(polygon.vertices, centroid), factor))
            for polygon, centroid in zip(self.shapes, self._centroids, strict=True)
        )
        return type(self)(pred, target)

    @cached_property
    def _components(self) -> Vector:
        return [x for polygon in self.shapes for x in polygon.vertices]

    @cached_property
    def _centroids(self) -> Sequence[Vector]:
        return [_compute_centroid(polygon) for polygon in self.shapes]


def _compute_centroid(polygon: VertexShape) -> Vector:
    """Return the centroid of the area of `polygon`, or the mean of its vertices if that area is 0."""
    mean = [(x * polygon.weights).sum(0) / polygon.weights.sum(0) for x in polygon.vertices]
    starts = subtract(polygon.vertices, mean)
    ends = roll_next(starts)
    normalizer = ratio(1, 6 * compute_signed_area(polygon.vertices))
    return add(mean, [(x * cross_2d(starts, ends)).sum(0) * normalizer for x in add(starts, ends)])


def _compute_max_distance_squared(first: VertexShape, second: VertexShape) -> Tensor:
    *vertices, weights = expand_outer([*first.vertices, first.weights])
    offsets = subtract(vertices, second.vertices)
    return reduce_max(reduce_max(dot(offsets, offsets), weights), second.weights)
