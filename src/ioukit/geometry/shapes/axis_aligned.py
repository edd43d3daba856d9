"""Axis-aligned boxes."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...compiler.hints import where_likely
from ..numerics.precision import MAX_UNSCALED_SIZE, MIN_UNSCALED_SIZE, compute_unit
from ..numerics.safe_math import clamp_nonnegative, divide_lengths, get_underflow_threshold, guard_denominator, ratio
from ..numerics.vectors import multiply
from .pair import Areas, EnclosurePair, compute_negative_size_penalty
from .projection import AxisProjection

# Keeps the enclosure's area from overflowing. Boxes that are further apart cover a negligible fraction of it.
_MAX_ENCLOSURE_SIDE = 2.0**60


class Interval(NamedTuple):
    """A box along one axis. `size` is negative where `high < low`."""

    low: Tensor
    high: Tensor
    center: Tensor
    size: Tensor

    @classmethod
    def from_endpoints(cls, low: Tensor, high: Tensor) -> Self:
        return cls(low, high, (low + high) * 0.5, high - low)

    @classmethod
    def from_low(cls, low: Tensor, size: Tensor) -> Self:
        return cls(low, low + size, low + size * 0.5, size)

    @classmethod
    def from_center(cls, center: Tensor, size: Tensor) -> Self:
        half_size = size * 0.5
        return cls(center - half_size, center + half_size, center, size)

    def clamp_negative_size(self) -> "Interval":
        """Return the interval, collapsed to its center where `size` is not positive."""
        low, high = (where_likely(self.size > 0, endpoint, self.center) for endpoint in (self.low, self.high))
        return Interval(low, high, self.center, clamp_nonnegative(self.size))


class IntervalPair:
    """The prediction and the target along one axis, in the input's units."""

    def __init__(self, pred: Interval, target: Interval) -> None:
        self.signed_pred_size = pred.size
        self.pred, self.target = pred.clamp_negative_size(), target.clamp_negative_size()
        # From the endpoints, as the overlap is, so that rounding never makes the overlap the longer one.
        self.pred_length, self.target_length = self.pred.high - self.pred.low, self.target.high - self.target.low

    @cached_property
    def span(self) -> Tensor:
        """The length of the interval that encloses both."""
        return self.pred_length + self.target_length - self.signed_overlap

    @cached_property
    def signed_overlap(self) -> Tensor:
        return torch.minimum(self.pred.high, self.target.high) - torch.maximum(self.pred.low, self.target.low)

    @cached_property
    def overlap(self) -> Tensor:
        return self.signed_overlap.relu()

    @cached_property
    def is_unscaled(self) -> Tensor:
        # Tests the sizes, not the span, so that a pairwise kernel tests each box once.
        pred, target = self.pred.size, self.target.size
        return (pred > MIN_UNSCALED_SIZE) & (pred < MAX_UNSCALED_SIZE) & (target < MAX_UNSCALED_SIZE)

    @cached_property
    def unit(self) -> Tensor:
        """The power of two by which `scaled_lengths` are multiplied."""
        return compute_unit(self.span, self.is_unscaled)

    @cached_property
    def scaled_lengths(self) -> tuple[Tensor, ...]:
        """The lengths of the prediction, the target and the overlap, times this axis's `unit`."""
        return tuple(length * self.unit for length in (self.pred_length, self.target_length, self.overlap))

    def scale_intervals(self, factor: Tensor) -> "IntervalPair":
        """Return the pair with each interval scaled by `factor` about its own center."""
        offset = self.compute_center_offset()
        return IntervalPair(
            Interval.from_center(torch.zeros_like(offset), self.pred.size * factor),
            Interval.from_center(-offset, self.target.size * factor),
        )

    def compute_relative_endpoints(self) -> list[Tensor]:
        """Return the prediction's `low` and `high` and then the target's, relative to the prediction's `low`."""
        endpoints = self.pred.low, self.pred.high, self.target.low, self.target.high
        return [endpoint - self.pred.low.detach() for endpoint in endpoints]

    def compute_center_offset(self) -> Tensor:
        """Return the prediction's center minus the target's, by differences that are exact far from the origin."""
        return ((self.pred.low - self.target.low) + (self.pred.high - self.target.high)) * 0.5


class Size(NamedTuple):
    w: Tensor
    h: Tensor


class UprightPair(EnclosurePair):
    """Two axis-aligned boxes. Differences are the prediction minus the target."""

    def __init__(self, x: IntervalPair, y: IntervalPair) -> None:
        self._x, self._y = x, y

    @cached_property
    def unit(self) -> Tensor:
        """The power of two by which the pair's lengths are multiplied: 1, unless it is very small or very large."""
        span = torch.maximum(self._x.span, self._y.span)
        return compute_unit(span, self._x.is_unscaled & self._y.is_unscaled & (span < MAX_UNSCALED_SIZE))

    @cached_property
    def pred(self) -> Size:
        return self._scale_size(self._x.pred.size, self._y.pred.size)

    @cached_property
    def target(self) -> Size:
        return self._scale_size(self._x.target.size, self._y.target.size)

    @cached_property
    def overlap(self) -> Size:
        """The sides of the intersection."""
        return self._scale_size(self._x.overlap, self._y.overlap)

    @cached_property
    def enclosure(self) -> Size:
        """The sides of the smallest box that encloses both."""
        return self._scale_size(self._x.span, self._y.span)

    @cached_property
    def dx(self) -> Tensor:
        return self._x.compute_center_offset() * self.unit

    @cached_property
    def dy(self) -> Tensor:
        return self._y.compute_center_offset() * self.unit

    @cached_property
    def edge_gaps(self) -> tuple[Tensor, ...]:
        """The signed differences of the left, top, right and bottom edges."""
        low_differences = [axis.pred.low - axis.target.low for axis in (self._x, self._y)]
        high_differences = [axis.pred.high - axis.target.high for axis in (self._x, self._y)]
        return tuple(difference * self.unit for difference in low_differences + high_differences)

    @cached_property
    def aspect_gap(self) -> Tensor:
        """The signed difference of `atan(w / h)`. A point counts as a square."""
        sizes = (self._x.pred.size, self._y.pred.size), (self._x.target.size, self._y.target.size)
        pred, target = (divide_lengths(w - h, w + h) for w, h in sizes)  # tan(atan(w / h) - π/4)
        return pred.atan() - target.atan()

    @cached_property
    def distance_squared(self) -> Tensor:
        return self.dx * self.dx + self.dy * self.dy

    @cached_property
    def diameter_squared(self) -> Tensor:
        w, h = self.enclosure
        return w * w + h * h

    @cached_property
    def areas(self) -> Areas:
        # Each axis has its own unit, so that the area of a very thin box does not underflow.
        return Areas(*(w * h for w, h in zip(self._x.scaled_lengths, self._y.scaled_lengths, strict=True)))

    @cached_property
    def enclosure_area(self) -> Tensor:
        w, h = ((axis.span * axis.unit).clamp(max=_MAX_ENCLOSURE_SIDE) for axis in (self._x, self._y))
        return w * h

    @cached_property
    def iou(self) -> Tensor:
        union = self.areas.union  # at least the prediction's area, so the fast path needs no guard
        is_unscaled = self._x.is_unscaled & self._y.is_unscaled
        return self.areas.overlap / where_likely(is_unscaled, union, guard_denominator(union))

    @cached_property
    def iof(self) -> Tensor:
        # Per axis, because the area of a very small box in a very large target underflows in the pair's unit.
        x, y = (divide_lengths(axis.overlap, axis.pred_length) for axis in (self._x, self._y))
        return x * y

    @cached_property
    def ios(self) -> Tensor:
        # One division is exact for a value such as 0.5, which a threshold can equal. See `iof` for the other form.
        smaller_area = torch.minimum(self.areas.pred, self.areas.target)
        x, y = (divide_lengths(axis.overlap, axis.target_length) for axis in (self._x, self._y))
        is_normal = smaller_area > get_underflow_threshold(smaller_area)
        return where_likely(is_normal, ratio(self.areas.overlap, smaller_area), torch.maximum(self.iof, x * y))

    @cached_property
    def projections(self) -> Sequence[AxisProjection]:
        one = torch.ones_like(self.unit)
        return [
            AxisProjection.from_endpoints([one], *multiply(axis.compute_relative_endpoints(), self.unit))
            for axis in (self._x, self._y)
        ]

    @cached_property
    def is_disjoint(self) -> Tensor:
        return (self._x.signed_overlap < 0) | (self._y.signed_overlap < 0)

    @cached_property
    def shadow_gious(self) -> Sequence[Tensor]:
        # In the input's units, because the width of a very thin box underflows in the pair's.
        return [divide_lengths(axis.signed_overlap, axis.span) for axis in (self._x, self._y)]

    @cached_property
    def negative_size_penalty(self) -> Tensor:
        x, y = self._x, self._y
        return compute_negative_size_penalty((x.signed_pred_size, y.signed_pred_size), (x.target.size, y.target.size))

    def scale_shapes(self, factor: Tensor) -> Self:
        return type(self)(self._x.scale_intervals(factor), self._y.scale_intervals(factor))

    def _scale_size(self, w: Tensor, h: Tensor) -> Size:
        return Size(w * self.unit, h * self.unit)
