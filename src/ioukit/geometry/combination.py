"""Combines two shapes into one: their weighted mean, or a shape that encloses both."""

import math

import torch
from torch import Tensor

from .bounds import compute_rotated_aabb
from .formats import AxisAlignedFormat, Format, RotatedFormat
from .numerics.vectors import Vector, cross_2d, dot
from .shapes.axis_aligned import Interval
from .shapes.rotated import RotatedBox, compute_cos_sin

COMBINABLE_FAMILIES = "upright", "rotated", "box3d"
_YAW_QUARTER_TURN = math.pi / 2


def interpolate_shapes(fmt: Format, a: Vector, b: Vector, fraction: Tensor) -> Vector:
    """Return the mean of `a` and `b`, in which `b` has the weight `fraction`. Its angle is near that of `a`."""
    if isinstance(fmt, RotatedFormat):
        b = _align_box(RotatedBox(*a), RotatedBox(*b), fmt.quarter_turn)
    elif not fmt.is_axis_aligned:
        footprint, vertical = _split_box3d(b)
        b = _join_box3d(_align_box(_split_box3d(a)[0], footprint, _YAW_QUARTER_TURN), vertical)
    return [start + fraction * (end - start) for start, end in zip(a, b, strict=True)]


def enclose_shapes(fmt: Format, a: Vector, b: Vector) -> Vector:
    """Return the smallest box that contains `a` and `b`, and is parallel to one of them."""
    if isinstance(fmt, AxisAlignedFormat):
        intervals = list(map(_enclose_intervals, fmt.compute_bounds(a), fmt.compute_bounds(b)))
        return [getattr(interval, field) for field in fmt.interval_fields for interval in intervals]
    if isinstance(fmt, RotatedFormat):
        return _enclose_rotated(RotatedBox(*a), RotatedBox(*b), fmt.quarter_turn)
    (footprint, vertical), (other_footprint, other_vertical) = _split_box3d(a), _split_box3d(b)
    footprint = _enclose_rotated(footprint, other_footprint, _YAW_QUARTER_TURN)
    return _join_box3d(footprint, _enclose_intervals(vertical, other_vertical))


def _align_box(reference: RotatedBox, box: RotatedBox, quarter_turn: float) -> RotatedBox:
    """Return the encoding of `box` whose corners are nearest to those of `reference`, in the least-squares sense.

    A rectangle is unchanged by a half turn, and by a quarter turn that swaps its sides.
    """
    difference = box.angle - reference.angle
    cos, sin = compute_cos_sin(difference, quarter_turn)
    sizes = reference.w, reference.h
    is_swapped = dot(sizes, (box.h, box.w)) * sin.abs() > dot(sizes, (box.w, box.h)) * cos.abs()
    difference = torch.where(is_swapped, difference - quarter_turn, difference)
    difference = difference - 2 * quarter_turn * (difference / (2 * quarter_turn)).round()
    w, h = torch.where(is_swapped, box.h, box.w), torch.where(is_swapped, box.w, box.h)
    return RotatedBox(box.x, box.y, w, h, reference.angle + difference)


def _enclose_rotated(a: RotatedBox, b: RotatedBox, quarter_turn: float) -> RotatedBox:
    b = _align_box(a, b, quarter_turn)
    first, second = _extend_box(a, b, quarter_turn), _extend_box(b, a, quarter_turn)
    is_second_smaller = second.w * second.h < first.w * first.h
    return RotatedBox(*(torch.where(is_second_smaller, y, x) for x, y in zip(first, second, strict=True)))


def _extend_box(box: RotatedBox, other: RotatedBox, quarter_turn: float) -> RotatedBox:
    """Return `box`, with its sides moved outward until it contains `other`."""
    cos, sin = direction = compute_cos_sin(box.angle, quarter_turn)
    offset = other.x - box.x, other.y - box.y
    local_box = dot(direction, offset), cross_2d(direction, offset), other.w, other.h, other.angle - box.angle
    u, v = (
        _enclose_intervals(Interval.from_center(torch.zeros_like(size), size), interval)
        for size, interval in zip((box.w, box.h), compute_rotated_aabb(local_box, quarter_turn), strict=True)
    )
    x, y = box.x + (cos * u.center - sin * v.center), box.y + (sin * u.center + cos * v.center)
    return RotatedBox(x, y, u.size, v.size, box.angle)


def _enclose_intervals(a: Interval, b: Interval) -> Interval:
    return Interval.from_endpoints(torch.minimum(a.low, b.low), torch.maximum(a.high, b.high))


def _split_box3d(box: Vector) -> tuple[RotatedBox, Interval]:
    x, y, z, length, width, height, yaw = box
    return RotatedBox(x, y, length, width, yaw), Interval.from_center(z, height)


def _join_box3d(footprint: RotatedBox, vertical: Interval) -> Vector:
    return footprint.x, footprint.y, vertical.center, footprint.w, footprint.h, vertical.size, footprint.angle
