"""3-D boxes that rotate only about z: a rotated footprint times an interval in z."""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Self

import torch
from torch import Tensor

from ..numerics.safe_math import clamp_nonnegative
from ..numerics.vectors import Vector, multiply
from .axis_aligned import Interval, IntervalPair
from .pair import Areas, EnclosurePair, compute_negative_size_penalty
from .projection import AxisProjection
from .rotated import RotatedBox, RotatedPair


class Box3dPair(EnclosurePair):
    """Two boxes, each as the components x, y, z of its center, and its length, width, height and yaw."""

    def __init__(self, pred: Vector, target: Vector) -> None:
        self._pred, self._target = pred, target
        self._dz, self._heights = pred[2] - target[2], (clamp_nonnegative(pred[5]), clamp_nonnegative(target[5]))
        pred_footprint, target_footprint = (
            RotatedBox(x, y, length, width, yaw) for x, y, _, length, width, _, yaw in (pred, target)
        )
        self._footprints = RotatedPair(pred_footprint, target_footprint, extra_lengths=(self._dz.abs(), *self._heights))

    @cached_property
    def unit(self) -> Tensor:
        return self._footprints.unit

    @cached_property
    def _z(self) -> IntervalPair:
        dz, pred_height, target_height = multiply((self._dz, *self._heights), self.unit)
        pred = Interval.from_center(torch.zeros_like(dz), pred_height)
        return IntervalPair(pred, Interval.from_center(-dz, target_height))

    @cached_property
    def projections(self) -> Sequence[AxisProjection]:
        """z is a normal of both boxes, so it appears twice, as it does for two cuboids."""
        zero = torch.zeros_like(self._dz)
        dz, pred_height, target_height = multiply((self._dz, *self._heights), self.unit)
        vertical = AxisProjection.from_centers((zero, zero, zero + 1), dz, pred_height * 0.5, target_height * 0.5)
        return [*self._footprints.projections, vertical, vertical]

    @cached_property
    def is_disjoint(self) -> Tensor:
        return self._footprints.is_disjoint

    @cached_property
    def negative_size_penalty(self) -> Tensor:
        return compute_negative_size_penalty(self._pred[3:6], [clamp_nonnegative(size) for size in self._target[3:6]])

    @cached_property
    def distance_squared(self) -> Tensor:
        return self._footprints.distance_squared + (self._dz * self.unit) ** 2

    @cached_property
    def diameter_squared(self) -> Tensor:
        pred_height, target_height = self._heights
        max_dz = self._dz.abs() + (pred_height + target_height) * 0.5
        z_distances = multiply((pred_height, target_height, max_dz), self.unit)
        xy_squares = self._footprints.corner_distances_squared
        return reduce(torch.maximum, [square + dz * dz for square, dz in zip(xy_squares, z_distances, strict=True)])

    @cached_property
    def areas(self) -> Areas:
        heights = self._z.pred_length, self._z.target_length, self._z.overlap
        return Areas(*(area * height for area, height in zip(self._footprints.areas, heights, strict=True)))

    @cached_property
    def enclosure_area(self) -> Tensor:
        """The area of the footprints' convex hull, times the span in z."""
        return self.areas.clamp_hull_area(self._footprints.enclosure_area * self._z.span)

    def scale_shapes(self, factor: Tensor) -> Self:
        return type(self)(*([*box[:3], *multiply(box[3:6], factor), box[6]] for box in (self._pred, self._target)))
