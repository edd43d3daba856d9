"""A point's depth in a shape: positive inside, 0 on the boundary, and negative outside.

Inside, it is the distance to the boundary. For an ellipse or an ellipsoid it is a lower bound of that distance.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

from .bounds import Bounds
from .numerics.vectors import Vector, cross, cross_2d, dot, is_nonzero, multiply, subtract, sum_components
from .numerics.vertex_ops import roll_next
from .shapes.cuboid import compute_mean_edges, compute_rotation_axes
from .shapes.polyhedron import Mesh, compute_face_normals
from .shapes.rotated import compute_cos_sin
from .shapes.vertices import VertexShape


def compute_aabb_depth(intervals: Bounds, point: Vector) -> Tensor:
    return _minimize(torch.minimum(x - axis.low, axis.high - x) for axis, x in zip(intervals, point, strict=True))


def compute_rotated_depth(box: Vector, point: Vector, quarter_turn: float = math.pi / 2) -> Tensor:
    return _compute_box_depth(_convert_to_rotated_frame(box, point, quarter_turn), box[2:4])


def compute_ellipse_depth(ellipse: Vector, point: Vector) -> Tensor:
    return _compute_quadric_depth(_convert_to_rotated_frame(ellipse, point, math.pi / 2), ellipse[2:4])


def compute_box3d_depth(box: Vector, point: Vector) -> Tensor:
    x, y, z, length, width, height, yaw = box
    planar_depth = compute_rotated_depth((x, y, length, width, yaw), point[:2])
    return torch.minimum(planar_depth, _compute_box_depth([point[2] - z], [height]))


def compute_cuboid_depth(cuboid: Vector, point: Vector) -> Tensor:
    return _compute_box_depth(_convert_to_cuboid_frame(cuboid, point), cuboid[3:6])


def compute_ellipsoid_depth(ellipsoid: Vector, point: Vector) -> Tensor:
    return _compute_quadric_depth(_convert_to_cuboid_frame(ellipsoid, point), ellipsoid[3:6])


def compute_corners_depth(corners: Vector, point: Vector) -> Tensor:
    """Return the depth in the least-squares parallelepiped of `corners`."""
    offset = subtract(point, [sum_components(corners[axis::3]) * 0.125 for axis in range(3)])
    a, b, c = compute_mean_edges(corners)
    normals = cross(b, c), cross(c, a), cross(a, b)
    return _minimize(
        _divide_by_norm(dot(edge, normal).abs() * 0.5 - dot(offset, normal).abs(), normal, -math.inf)
        for edge, normal in zip((a, b, c), normals, strict=True)
    )


def compute_polygon_depth(vertices: Vector, point: Vector) -> Tensor:
    """A point is inside if its winding number is not 0."""
    starts, edges = subtract(vertices, point), subtract(roll_next(vertices), vertices)
    ends = subtract(roll_next(vertices), point)
    side = cross_2d(starts, ends)
    crosses_upward, crosses_downward = (starts[1] <= 0) & (ends[1] > 0), (ends[1] <= 0) & (starts[1] > 0)
    winding = (crosses_upward & (side > 0)).to(side.dtype) - (crosses_downward & (side < 0)).to(side.dtype)
    is_beside_edge = (dot(starts, edges) < 0) & (dot(ends, edges) > 0)
    distance = torch.where(is_beside_edge, side * side / dot(edges, edges), dot(starts, starts)).amin(0).sqrt()
    return torch.where(winding.sum(0) != 0, distance, -distance)


def compute_polyhedron_depth(vertices: Vector, point: Vector, *tables: Vector) -> Tensor:
    """`tables` are the fields of the `Mesh`. A face may have either winding order."""
    origin = [x.amin(0) for x in vertices]
    shape = VertexShape(vertices, origin, torch.ones_like(origin[0]))
    normals = compute_face_normals(shape, Mesh(*tables))
    (low, high), position = shape.project_on(normals), dot(normals, subtract(point, origin))
    depth = _divide_by_norm(torch.minimum(position - low, high - position), normals, math.inf).amin(0)
    is_solid = (high - low).amax(0) > 0
    return torch.where(is_solid, depth, -math.inf)


def _convert_to_rotated_frame(box: Vector, point: Vector, quarter_turn: float) -> Vector:
    offset, direction = subtract(point, box[:2]), compute_cos_sin(box[4], quarter_turn)
    return dot(direction, offset), cross_2d(direction, offset)


def _convert_to_cuboid_frame(cuboid: Vector, point: Vector) -> Vector:
    return [dot(axis, subtract(point, cuboid[:3])) for axis in compute_rotation_axes(cuboid[6:])]


def _compute_box_depth(coordinates: Vector, sizes: Sequence[Tensor]) -> Tensor:
    return _minimize(size * 0.5 - x.abs() for x, size in zip(coordinates, sizes, strict=True))


def _compute_quadric_depth(coordinates: Vector, sizes: Sequence[Tensor]) -> Tensor:
    radii = multiply(sizes, 0.5)
    scaled, min_radius = [x / radius for x, radius in zip(coordinates, radii, strict=True)], _minimize(radii)
    return torch.where(min_radius > 0, (1 - dot(scaled, scaled).sqrt()) * min_radius, -math.inf)


def _divide_by_norm(value: Tensor, normal: Vector, default: float) -> Tensor:
    return torch.where(is_nonzero(normal), value / dot(normal, normal).sqrt(), default)


def _minimize(values: Iterable[Tensor]) -> Tensor:
    return reduce(torch.minimum, values)
