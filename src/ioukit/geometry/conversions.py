"""Conversions between formats. Each takes a shape's components, their format, and the target format."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compiler.formula import Components
from .formats import AxisAlignedFormat, Format, RotatedFormat
from .numerics.safe_math import clamp_nonnegative, ratio, root
from .numerics.vectors import Vector, add, cross, dot, is_nonzero, multiply, sum_components
from .shapes.cuboid import CORNER_SIGNS, compute_mean_edges, compute_rotation_axes
from .shapes.rotated import compute_cos_sin

Conversion = Callable[[Components, Any, Any], Components]

_CORNER_SIGNS_2D = [signs[:2] for signs in CORNER_SIGNS[:4]]


def _convert_axis_aligned(box: Components, source: AxisAlignedFormat, target: AxisAlignedFormat) -> Components:
    intervals = source.compute_bounds(box)
    return [getattr(interval, field) for field in target.interval_fields for interval in intervals]


def _convert_axis_aligned_to_rotated(box: Components, source: AxisAlignedFormat, target: RotatedFormat) -> Components:
    x, y = source.compute_bounds(box)
    return x.center, y.center, x.size, y.size, torch.zeros_like(x.size)


def _convert_axis_aligned_to_polygon(box: Components, source: AxisAlignedFormat, target: Format) -> Components:
    x, y = (interval.clamp_negative_size() for interval in source.compute_bounds(box))
    return x.low, y.low, x.high, y.low, x.high, y.high, x.low, y.high


def _convert_angle_unit(box: Components, source: RotatedFormat, target: RotatedFormat) -> Components:
    return *box[:4], box[4] * (target.quarter_turn / source.quarter_turn)


def _convert_rotated_to_polygon(box: Components, source: RotatedFormat, target: Format) -> Components:
    x, y, w, h, angle = box
    cos, sin = compute_cos_sin(angle, source.quarter_turn)
    return _compute_corners((x, y), ((cos, sin), (-sin, cos)), (w, h), _CORNER_SIGNS_2D)


def _convert_box3d_to_cuboid(box: Components, source: Format, target: Format) -> Components:
    half_yaw, zero = box[6] * 0.5, torch.zeros_like(box[6])
    return *box[:6], half_yaw.cos(), zero, zero, half_yaw.sin()


def _convert_box3d_to_corners(box: Components, source: Format, target: Format) -> Components:
    (cos, sin), zero = compute_cos_sin(box[6], math.pi / 2), torch.zeros_like(box[6])
    axes = (cos, sin, zero), (-sin, cos, zero), (zero, zero, zero + 1)
    return _compute_corners(box[:3], axes, box[3:6], CORNER_SIGNS)


def _convert_cuboid_to_corners(cuboid: Components, source: Format, target: Format) -> Components:
    return _compute_corners(cuboid[:3], compute_rotation_axes(cuboid[6:]), cuboid[3:6], CORNER_SIGNS)


def _convert_corners_to_cuboid(corners: Components, source: Format, target: Format) -> Components:
    edges = compute_mean_edges(corners)
    sizes = [root(dot(edge, edge)) for edge in edges]
    a, b, c = (multiply(edge, ratio(1, size)) for edge, size in zip(edges, sizes, strict=True))
    c = [torch.where(dot(a, cross(b, c)) < 0, -x, x) for x in c]  # makes the axes right-handed
    # Where one size is 0, that axis is the cross product of the other two.
    axes = [
        [torch.where(is_nonzero(axis), x, y) for x, y in zip(axis, cross(*other_axes), strict=True)]
        for axis, *other_axes in ((a, b, c), (b, c, a), (c, a, b))
    ]
    return *(sum_components(corners[axis::3]) / 8 for axis in range(3)), *sizes, *_compute_quaternion(axes)


# The keys are the `conversion_key` of the source format and that of the target format.
CONVERSIONS: dict[tuple[str, str], Conversion] = {
    ("upright", "upright"): _convert_axis_aligned,
    ("upright", "rotated"): _convert_axis_aligned_to_rotated,
    ("upright", "polygon"): _convert_axis_aligned_to_polygon,
    ("rotated", "rotated"): _convert_angle_unit,
    ("rotated", "polygon"): _convert_rotated_to_polygon,
    ("box3d", "cuboid"): _convert_box3d_to_cuboid,
    ("box3d", "corners3d"): _convert_box3d_to_corners,
    ("box3d", "polyhedron"): _convert_box3d_to_corners,
    ("cuboid", "corners3d"): _convert_cuboid_to_corners,
    ("cuboid", "polyhedron"): _convert_cuboid_to_corners,
    ("corners3d", "cuboid"): _convert_corners_to_cuboid,
}


def _compute_corners(
    center: Vector, axes: Sequence[Vector], sizes: Vector, corner_signs: Sequence[Sequence[int]]
) -> Components:
    """Return the coordinates of a box's corners, one corner after another."""
    half_sizes = (clamp_nonnegative(size) * 0.5 + size.detach() * 0 for size in sizes)  # the clamp would hide a NaN
    half_edges = [multiply(axis, half_size) for axis, half_size in zip(axes, half_sizes, strict=True)]
    offsets = ([dot(coordinates, signs) for coordinates in zip(*half_edges, strict=True)] for signs in corner_signs)
    return [x for offset in offsets for x in add(center, offset)]


def _compute_quaternion(axes: Sequence[Vector]) -> Vector:
    """Return the unit quaternion, with w >= 0, that rotates x, y and z to `axes`."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = axes
    # Each row is a multiple of the quaternion. The one with the largest diagonal entry is the most accurate.
    rows: list[Vector] = [
        (1 + xx + yy + zz, yz - zy, zx - xz, xy - yx),
        (yz - zy, 1 + xx - yy - zz, xy + yx, zx + xz),
        (zx - xz, xy + yx, 1 - xx + yy - zz, yz + zy),
        (xy - yx, zx + xz, yz + zy, 1 - xx - yy + zz),
    ]
    best_row, max_diagonal = rows[0], rows[0][0]
    for i, row in enumerate(rows[1:], 1):
        best_row = [torch.where(row[i] > max_diagonal, x, y) for x, y in zip(row, best_row, strict=True)]
        max_diagonal = torch.maximum(row[i], max_diagonal)
    norm = dot(best_row, best_row).sqrt()  # at least 1, because the diagonal sums to 4
    return multiply(best_row, 1 / torch.where(best_row[0] < 0, -norm, norm))
