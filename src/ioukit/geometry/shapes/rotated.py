"""Oriented 2-D shapes: rotated boxes (OBBs) and ellipses."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..algorithms.rectangle_hull import compute_hull_area
from ..algorithms.rectangle_intersection import compute_intersection_area
from ..numerics.precision import compute_unit, is_well_conditioned
from ..numerics.safe_math import clamp_nonnegative, root
from ..numerics.vectors import Vector, all_of, cross_2d, dot, is_nonzero, sum_components
from .axis_aligned import Size
from .pair import Areas, EnclosurePair, compute_negative_size_penalty
from .projection import (
    AxisProjection,
    ProjectionMetric,
    ProjectionPair,
    are_bounding_spheres_disjoint,
    mask_invalid_axes,
)
from .relative_pose import RelativePose


class RotatedBox(NamedTuple):
    x: Tensor
    y: Tensor
    w: Tensor
    h: Tensor
    angle: Tensor


class OrientedPair(ProjectionPair):
    """Two shapes, each given by a rotated box. Differences are the prediction minus the target.

    `quarter_turn` is the angle of the rotation from +x to +y, as the boxes measure angles: π/2, 90 or -90.
    `extra_lengths` are further lengths that the scale factor `unit` must keep in range.
    """

    def __init__(
        self, pred: RotatedBox, target: RotatedBox, quarter_turn: float = math.pi / 2, extra_lengths: Vector = ()
    ) -> None:
        self._signed_pred_size = pred.w, pred.h
        self._pred, self._target = (
            box._replace(w=clamp_nonnegative(box.w), h=clamp_nonnegative(box.h)) for box in (pred, target)
        )
        self._offset = pred.x - target.x, pred.y - target.y
        self._quarter_turn, self._extra_lengths = quarter_turn, extra_lengths

    @cached_property
    def unit(self) -> Tensor:
        """The power of two by which the pair's lengths are multiplied: 1, unless it is very small or very large."""
        (dx, dy), pred, target = self._offset, self._pred, self._target
        lengths = dx.abs(), dy.abs(), pred.w, pred.h, target.w, target.h, *self._extra_lengths
        return compute_unit(sum_components(lengths))

    @cached_property
    def pred(self) -> Size:
        return Size(self._pred.w * self.unit, self._pred.h * self.unit)

    @cached_property
    def target(self) -> Size:
        return Size(self._target.w * self.unit, self._target.h * self.unit)

    @cached_property
    def dx(self) -> Tensor:
        return self._offset[0] * self.unit

    @cached_property
    def dy(self) -> Tensor:
        return self._offset[1] * self.unit

    @cached_property
    def distance_squared(self) -> Tensor:
        return self.dx * self.dx + self.dy * self.dy

    @cached_property
    def relative_pose(self) -> RelativePose:
        """The target in the prediction's frame."""
        cos, sin = compute_cos_sin(self._pred.angle, self._quarter_turn)
        x, y = -(self.dx * cos + self.dy * sin), self.dx * sin - self.dy * cos
        rotation = compute_cos_sin(self._target.angle - self._pred.angle, self._quarter_turn)
        return RelativePose(
            self.pred.w * 0.5, self.pred.h * 0.5, x, y, *rotation, self.target.w * 0.5, self.target.h * 0.5
        )

    @cached_property
    def is_disjoint(self) -> Tensor:
        return are_bounding_spheres_disjoint(self._offset, (*self._signed_pred_size, self._target.w, self._target.h))

    @cached_property
    def is_well_conditioned(self) -> Tensor:
        conditions = [x.abs() < 2**14 for x in self._offset]  # so that `unit` is 1
        conditions += [is_well_conditioned((box.w, box.h), box.w + box.h) for box in (self._pred, self._target)]
        return all_of(conditions)

    @cached_property
    def negative_size_penalty(self) -> Tensor:
        return compute_negative_size_penalty(self._signed_pred_size, (self._target.w, self._target.h))

    def _make_projections(self, pred_axes: Sequence[Vector], target_axes: Sequence[Vector]) -> Sequence[AxisProjection]:
        """Return the projections on both shapes' axes, from triples like those of `RelativePose.project_on_axes`."""
        cos, sin = self.relative_pose.cos, self.relative_pose.sin
        one, zero = torch.ones_like(cos), torch.zeros_like(cos)
        # The prediction's axes are negated, because its triples hold the target's center minus the prediction's.
        directions = (-one, zero), (zero, -one), (cos, sin), (-sin, cos)
        return [
            AxisProjection.from_centers(direction, offset, radius, other_radius)
            for direction, (radius, offset, other_radius) in zip(directions, (*pred_axes, *target_axes), strict=True)
        ]


class RotatedPair(OrientedPair, EnclosurePair):
    """Two rotated boxes (OBBs). Differences are the prediction minus the target."""

    @cached_property
    def projections(self) -> Sequence[AxisProjection]:
        pose = self.relative_pose
        return self._make_projections(pose.project_on_axes(), pose.invert().project_on_axes())

    @cached_property
    def corner_distances_squared(self) -> tuple[Tensor, Tensor, Tensor]:
        """The largest squared distances between corners: within the prediction, within the target, and between them."""
        pose = self.relative_pose
        farthest_offsets = [Size(x.abs() + pose.half_w, y.abs() + pose.half_h) for x, y in pose.compute_other_corners()]
        pred, target, *between = (dot(size, size) for size in (self.pred, self.target, *farthest_offsets))
        return pred, target, reduce(torch.maximum, between)

    @cached_property
    def diameter_squared(self) -> Tensor:
        return reduce(torch.maximum, self.corner_distances_squared)

    @cached_property
    def areas(self) -> Areas:
        pred_area, target_area = self.pred.w * self.pred.h, self.target.w * self.target.h
        return Areas(pred_area, target_area, compute_intersection_area(*self.relative_pose))

    @cached_property
    def enclosure_area(self) -> Tensor:
        """The area of the convex hull."""
        return self.areas.clamp_hull_area(compute_hull_area(self.relative_pose))

    def scale_shapes(self, factor: Tensor) -> Self:
        pred, target = (box._replace(w=box.w * factor, h=box.h * factor) for box in (self._pred, self._target))
        return type(self)(pred, target, self._quarter_turn)


class EllipsePair(OrientedPair):
    """The ellipses inscribed in two rotated boxes."""

    @classmethod
    def from_components(cls, pred: Vector, target: Vector) -> Self:
        return cls(RotatedBox(*pred), RotatedBox(*target))

    @cached_property
    def projections(self) -> Sequence[AxisProjection]:
        pred_axes, target_axes = (
            [
                (pose.half_w, pose.x, _compute_other_radius(pose, (pose.cos, pose.sin))),
                (pose.half_h, pose.y, _compute_other_radius(pose, (pose.sin, pose.cos))),
            ]
            for pose in (self.relative_pose, self.relative_pose.invert())
        )
        return self._make_projections(pred_axes, target_axes)

    def minimize_over_axes(self, metric: ProjectionMetric) -> Tensor:
        """The candidates are the principal axes and the line through both centers."""
        pose = self.relative_pose
        line, rotation = (pose.x, pose.y), (pose.cos, pose.sin)
        pred_radius = _compute_other_radius(pose.invert(), line)
        target_radius = _compute_other_radius(pose, (dot(rotation, line), cross_2d(rotation, line)))
        line_value = metric(AxisProjection.from_centers(line, -dot(line, line), pred_radius, target_radius))
        return torch.minimum(super().minimize_over_axes(metric), mask_invalid_axes(is_nonzero(line), line_value))


def _compute_other_radius(pose: RelativePose, direction: Vector) -> Tensor:
    """Return the half-length of the other ellipse's projection on `direction`, which is in that ellipse's frame."""
    semi_axes = pose.other_half_w * direction[0], pose.other_half_h * direction[1]
    return root(dot(semi_axes, semi_axes))


def compute_cos_sin(angle: Tensor, quarter_turn: float) -> tuple[Tensor, Tensor]:
    """Return the cosine and sine of `angle`. They are exact at multiples of `quarter_turn`, to keep edges parallel."""
    quarter_count = (angle.detach() * (1 / quarter_turn)).round()
    remainder = (angle - quarter_count * quarter_turn) * (math.pi / 2 / quarter_turn)
    cos, sin = remainder.cos(), remainder.sin()
    quadrant = quarter_count - 4 * (quarter_count * 0.25).floor()
    is_odd, sign = (quadrant == 1) | (quadrant == 3), torch.where(quadrant >= 2, -1, torch.ones_like(quarter_count))
    return sign * torch.where(is_odd, -sin, cos), sign * torch.where(is_odd, cos, sin)
