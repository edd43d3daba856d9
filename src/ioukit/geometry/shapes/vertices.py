"""What polygons and polyhedra have in common. Each of their components has a leading vertex axis."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor

from ..numerics.precision import compute_unit
from ..numerics.safe_math import ratio
from ..numerics.vectors import Vector, dot, is_nonzero, multiply, subtract, sum_components
from ..numerics.vertex_ops import expand_outer, reduce_max, reduce_min, roll_next
from .projection import AxisProjection, ProjectionMetric, ProjectionPair, mask_invalid_axes

_PADDING_WEIGHT = 1e-30  # not 0, so that the weights have a positive sum if all vertices are equal


class VertexShape:
    """One shape of a pair. `vertices` are its `input_vertices` relative to `origin`, times `unit`."""

    def __init__(self, input_vertices: Vector, origin: Vector, unit: Tensor) -> None:
        self.input_vertices, self.unit = input_vertices, unit
        self.vertices = multiply(subtract(input_vertices, origin), unit)

    @cached_property
    def edges(self) -> Vector:
        """The vector from each vertex to the next."""
        return self.compute_displacement(self.input_vertices, roll_next(self.input_vertices))

    @cached_property
    def is_distinct(self) -> Tensor:
        """False for padding, which is all but the last of a run of equal vertices."""
        return is_nonzero(self.edges)

    @cached_property
    def weights(self) -> Tensor:
        """1 for a distinct vertex, and negligible for padding, so that padding takes no gradient at a tie."""
        return torch.where(self.is_distinct, 1, torch.full_like(self.unit, _PADDING_WEIGHT))

    def compute_displacement(self, start: Vector, end: Vector) -> Vector:
        """Return `(end - start) * unit`, for `start` and `end` taken from `input_vertices`.

        Differences of `vertices` would lose the edge directions of a very small shape beside a very large one.
        """
        return multiply(subtract(end, start), self.unit)

    def project_on(self, directions: Vector) -> tuple[Tensor, Tensor]:
        """Return the low and high endpoints of the projection on each of `directions`, which have 1 or 2 extra axes."""
        *vertices, weights = expand_outer([*self.vertices, self.weights], directions[0].ndim - self.unit.ndim)
        projections = dot(vertices, directions)
        return reduce_min(projections, weights), reduce_max(projections, weights)


class VertexPair(ProjectionPair):
    """Two shapes, each given by its vertices."""

    def __init__(self, pred: Vector, target: Vector) -> None:
        self._inputs = pred, target
        self._lower_bounds, self._upper_bounds = (
            [[reduction(x.detach(), 0) for x in shape] for shape in self._inputs]
            for reduction in (torch.amin, torch.amax)
        )

    @property
    @abstractmethod
    def normals(self) -> Sequence[Vector]:
        """The prediction's normals and the target's, each along a leading axis. A zero normal is padding."""

    @cached_property
    def unit(self) -> Tensor:
        upper, lower = list(map(torch.maximum, *self._upper_bounds)), list(map(torch.minimum, *self._lower_bounds))
        return compute_unit(sum_components(subtract(upper, lower)))

    @cached_property
    def shapes(self) -> Sequence[VertexShape]:
        """The prediction and the target, relative to the low corner of the prediction's bounding box."""
        return [VertexShape(vertices, self._lower_bounds[0], self.unit) for vertices in self._inputs]

    @cached_property
    def is_disjoint(self) -> Tensor:
        has_gap = map(torch.gt, map(torch.maximum, *self._lower_bounds), map(torch.minimum, *self._upper_bounds))
        return reduce(torch.bitwise_or, has_gap)

    @cached_property
    def negative_size_penalty(self) -> Tensor:
        """0, because both winding orders are valid."""
        return torch.zeros_like(self.unit)

    @cached_property
    def projections(self) -> Sequence[AxisProjection]:
        """One entry per shape, with that shape's normals along a leading axis."""
        return [self.project_on(normals) for normals in self.normals]

    @cached_property
    def mgiou(self) -> Tensor:
        normal_count = sum_components([is_nonzero(normals).to(self.unit.dtype).sum(0) for normals in self.normals])
        giou_sum = sum_components([projection.compute_giou().sum(0) for projection in self.projections])
        return ratio(giou_sum, normal_count)

    def minimize_over_axes(self, metric: ProjectionMetric) -> Tensor:
        pred_minimum, target_minimum = (
            reduce_min(mask_invalid_axes(is_nonzero(projection.direction), metric(projection)))
            for projection in self.projections
        )
        return torch.minimum(pred_minimum, target_minimum)

    def project_on(self, directions: Vector) -> AxisProjection:
        pred, target = self.shapes
        return AxisProjection.from_endpoints(directions, *pred.project_on(directions), *target.project_on(directions))
