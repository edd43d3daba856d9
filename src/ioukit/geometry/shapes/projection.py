"""Projections of two shapes on an axis, which are all that MGIoU and the collision losses need."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..numerics.safe_math import ratio, root
from ..numerics.vectors import Vector, cross, dot, sum_components

_TIE_BREAK_DIRECTION = (1, 0.6180339887, 0.3660254038)  # irrational ratios, so that no likely normal is orthogonal


class AxisProjection(NamedTuple):
    """Both shapes projected on `direction`. It need not be normalized: the other fields scale with its length."""

    direction: Vector
    overlap: Tensor  # negative if there is a gap
    span: Tensor  # the length of the interval that encloses both
    forward_depth: Tensor  # how far the prediction must move along `direction` to clear the target
    backward_depth: Tensor  # the same, against `direction`

    @classmethod
    def from_centers(cls, direction: Vector, offset: Tensor, radius: Tensor, other_radius: Tensor) -> Self:
        """`offset` is the prediction's center minus the target's, and the radii are half the intervals' lengths."""
        radius_sum, mismatch = radius + other_radius, torch.maximum(offset.abs(), (radius - other_radius).abs())
        return cls(direction, radius_sum - mismatch, radius_sum + mismatch, radius_sum - offset, radius_sum + offset)

    @classmethod
    def from_endpoints(
        cls, direction: Vector, pred_low: Tensor, pred_high: Tensor, target_low: Tensor, target_high: Tensor
    ) -> Self:
        overlap = torch.minimum(pred_high, target_high) - torch.maximum(pred_low, target_low)
        span = (pred_high - pred_low) + (target_high - target_low) - overlap
        return cls(direction, overlap, span, target_high - pred_low, pred_high - target_low)

    def compute_giou(self) -> Tensor:
        """Return the 1-D GIoU of the two intervals."""
        return ratio(self.overlap, self.span)

    def compute_depth(self) -> Tensor:
        """Return the penetration depth: the shorter translation along `direction` that separates the shapes.

        At a tie, all directions choose the same half-space, so that concentric shapes get a nonzero gradient too.
        """
        forward, backward = self.forward_depth, self.backward_depth
        prefers_forward = dot(self.direction, _TIE_BREAK_DIRECTION[: len(self.direction)]) > 0
        is_forward = (forward < backward) | ((forward == backward) & prefers_forward)
        depth = ratio(torch.where(is_forward, forward, backward), root(dot(self.direction, self.direction)))
        return torch.where(self.overlap > 0, depth, 0)


ProjectionMetric = Callable[[AxisProjection], Tensor]


class ProjectionPair(ABC):
    """A batch of predictions and targets that can be projected on an axis. Each attribute has one value per pair.

    Lengths are the input's times `unit`, so a formula can square and multiply them at any scale. Sizes are never
    negative: along an axis where the input's size is negative, the shape is collapsed to its center.
    """

    @property
    @abstractmethod
    def unit(self) -> Tensor:
        """1, or the power of two that scales a very small or very large pair to a size of about 1."""

    @property
    @abstractmethod
    def projections(self) -> Sequence[AxisProjection]:
        """The projections on each normal of both shapes."""

    @property
    @abstractmethod
    def is_disjoint(self) -> Tensor:
        """A cheap, conservative test: True for most distant pairs, and never for a pair that overlaps."""

    @property
    @abstractmethod
    def negative_size_penalty(self) -> Tensor:
        """The loss term, from 0 to 1, for a prediction with a negative size."""

    @cached_property
    def shadow_gious(self) -> Sequence[Tensor]:
        """The 1-D GIoU of each of `projections`."""
        return [projection.compute_giou() for projection in self.projections]

    @cached_property
    def mgiou(self) -> Tensor:
        return sum_components(self.shadow_gious) / len(self.shadow_gious)

    def minimize_over_axes(self, metric: ProjectionMetric) -> Tensor:
        """Return the minimum of `metric` over all candidate separating axes."""
        return reduce(torch.minimum, map(metric, self.projections))


def mask_invalid_axes(is_valid: Tensor, values: Tensor) -> Tensor:
    """Return `values` where `is_valid`, and elsewhere infinity, which a minimum ignores."""
    return torch.where(is_valid, values, math.inf)


def compute_edge_axis(a: Vector, b: Vector) -> tuple[Vector, Tensor]:
    """Return the cross product of the 3-D edges `a` and `b`, and whether they are far enough from parallel for it."""
    axis = cross(a, b)
    return axis, dot(axis, axis) > torch.finfo(a[0].dtype).eps * (dot(a, a) * dot(b, b))


def select_edge_or_face_minimum(edge_minimum: Tensor, face_minimum: Tensor) -> Tensor:
    """Return the smaller one, or `face_minimum` at a near tie: the axis of nearly parallel edges is ill-conditioned."""
    tolerance = torch.finfo(face_minimum.dtype).eps ** 0.5
    return torch.where(edge_minimum < face_minimum * (1 - tolerance), edge_minimum, face_minimum)


def are_bounding_spheres_disjoint(offset: Vector, sizes: Vector) -> Tensor:
    """Return a conservative test from the `offset` between two boxes' centers and the `sizes` of both."""
    return 2 * dot(offset, offset) > dot(sizes, sizes)  # (r1 + r2)² <= 2 (r1² + r2²) avoids the square roots
