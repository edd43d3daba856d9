"""A shape's axis-aligned bounding box (AABB), as one interval per axis. Shapes with disjoint AABBs do not intersect."""

import math
from collections.abc import Sequence

from .numerics.vectors import Vector, l1_norm, multiply, sum_components
from .shapes.axis_aligned import Interval
from .shapes.cuboid import compute_mean_edges, compute_rotation_axes
from .shapes.rotated import compute_cos_sin

Bounds = Sequence[Interval]


def compute_rotated_aabb(box: Vector, quarter_turn: float = math.pi / 2) -> Bounds:
    cos, sin = compute_cos_sin(box[4], quarter_turn)
    return _compute_parallelotope_aabb(box[:2], (multiply((cos, sin), box[2]), multiply((-sin, cos), box[3])))


def compute_vertices_aabb(vertices: Vector) -> Bounds:
    return [Interval.from_endpoints(x.amin(0), x.amax(0)) for x in vertices]


def compute_box3d_aabb(box: Vector) -> Bounds:
    x, y, z, length, width, height, yaw = box
    return [*compute_rotated_aabb((x, y, length, width, yaw)), Interval.from_center(z, height)]


def compute_cuboid_aabb(cuboid: Vector) -> Bounds:
    return _compute_parallelotope_aabb(cuboid[:3], list(map(multiply, compute_rotation_axes(cuboid[6:]), cuboid[3:6])))


def compute_corners_aabb(corners: Vector) -> Bounds:
    """Return the AABB of the least-squares parallelepiped of `corners`, which can extend beyond them."""
    center = [sum_components(corners[axis::3]) * 0.125 for axis in range(3)]
    return _compute_parallelotope_aabb(center, compute_mean_edges(corners))


def _compute_parallelotope_aabb(center: Vector, edges: Sequence[Vector]) -> Bounds:
    return [Interval.from_center(x, l1_norm(extents)) for x, *extents in zip(center, *edges, strict=True)]
