"""Centrally symmetric 3-D shapes in any pose: cuboids and ellipsoids."""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import product
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...compiler.hints import where_likely
from ..algorithms.cuboid_intersection import compute_volume_in_cube
from ..numerics.custom_gradients import clamp_to_limit, straight_through
from ..numerics.precision import compute_unit, is_well_conditioned
from ..numerics.safe_math import clamp_nonnegative, ratio, root
from ..numerics.vectors import Vector, add, all_of, cross, dot, is_nonzero, l1_norm, multiply, subtract, sum_components
from ..numerics.vertex_ops import expand_outer, make_indices, reduce_max
from .pair import Areas, Pair, compute_negative_size_penalty
from .projection import (
    AxisProjection,
    ProjectionMetric,
    ProjectionPair,
    are_bounding_spheres_disjoint,
    compute_edge_axis,
    mask_invalid_axes,
    select_edge_or_face_minimum,
)

# Each corner's sign along the three axes, in PyTorch3D's order.
CORNER_SIGNS = [(x, y, z) for z in (-1, 1) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]


class SymmetricShape(NamedTuple):
    """A 3-D shape relative to its center. Its k-th half-edge or semi-axis is `half_sizes[k] * axes[k]`."""

    axes: Sequence[Vector]
    normals: Sequence[Vector]
    half_sizes: Vector

    def project_half_edges(self, direction: Vector) -> Vector:
        return [size * dot(axis, direction) for size, axis in zip(self.half_sizes, self.axes, strict=True)]

    def compute_half_edges(self) -> Sequence[Vector]:
        return [multiply(axis, size) for size, axis in zip(self.half_sizes, self.axes, strict=True)]


class SymmetricPair(ProjectionPair):
    """Two symmetric shapes in one coordinate frame. `offset` is the prediction's center minus the target's."""

    def __init__(
        self,
        pred: SymmetricShape,
        target: SymmetricShape,
        offset: Vector,
        unit: Tensor,
        is_disjoint: Tensor,
        negative_size_penalty: Tensor,
    ) -> None:
        self._pred, self._target, self._offset = pred, target, offset
        self._unit, self._is_disjoint, self._negative_size_penalty = unit, is_disjoint, negative_size_penalty

    @classmethod
    def from_quaternions(cls, pred: Vector, target: Vector) -> Self:
        """Each argument holds a center, three sizes and a quaternion (w, x, y, z).

        The pair is in the target's frame, where equal orientations give exactly parallel faces.
        """
        offset = subtract(pred[:3], target[:3])
        sizes = [clamp_nonnegative(size) for size in (*pred[3:6], *target[3:6])]
        unit = compute_unit(sum_components([l1_norm(offset), *sizes]))
        half_sizes = multiply(sizes, unit * 0.5)
        pred_quaternion, target_quaternion = _replace_zero_quaternion(pred[6:]), _replace_zero_quaternion(target[6:])
        relative_axes = compute_rotation_axes(_compute_relative_quaternion(pred_quaternion, target_quaternion))
        pred_axes = [[_snap_to_zero(x) for x in axis] for axis in relative_axes]
        target_axes = [[torch.full_like(unit, i == j) for j in range(3)] for i in range(3)]
        return cls(
            SymmetricShape(pred_axes, pred_axes, half_sizes[:3]),
            SymmetricShape(target_axes, target_axes, half_sizes[3:]),
            [dot(axis, offset) * unit for axis in compute_rotation_axes(target_quaternion)],
            unit,
            are_bounding_spheres_disjoint(offset, sizes),
            compute_negative_size_penalty(pred[3:6], sizes[3:]),
        )

    @cached_property
    def unit(self) -> Tensor:
        return self._unit

    @cached_property
    def is_disjoint(self) -> Tensor:
        return self._is_disjoint

    @cached_property
    def negative_size_penalty(self) -> Tensor:
        return self._negative_size_penalty

    @cached_property
    def projections(self) -> Sequence[AxisProjection]:
        return [self.project_on(normal) for normal in (*self._pred.normals, *self._target.normals)]

    def project_on(self, direction: Vector) -> AxisProjection:
        radii = (self.compute_radius(shape.project_half_edges(direction)) for shape in (self._pred, self._target))
        return AxisProjection.from_centers(direction, dot(self._offset, direction), *radii)

    @staticmethod
    def compute_radius(projected_half_edges: Vector) -> Tensor:
        """Return the half-length of a shape's projection."""
        return l1_norm(projected_half_edges)


class EllipsoidPair(SymmetricPair):
    @staticmethod
    def compute_radius(projected_half_edges: Vector) -> Tensor:
        return root(dot(projected_half_edges, projected_half_edges))

    def minimize_over_axes(self, metric: ProjectionMetric) -> Tensor:
        """The candidates are the principal axes and the line through both centers."""
        principal_minimum = super().minimize_over_axes(metric)
        line_value = mask_invalid_axes(is_nonzero(self._offset), metric(self.project_on(self._offset)))
        return torch.minimum(principal_minimum, line_value)


class CuboidPair(SymmetricPair, Pair):
    def minimize_over_axes(self, metric: ProjectionMetric) -> Tensor:
        """The candidates are the face normals and the cross products of one edge of each cuboid."""
        edge_axes = (compute_edge_axis(*edges) for edges in product(self._pred.axes, self._target.axes))
        values = [mask_invalid_axes(is_valid, metric(self.project_on(axis))) for axis, is_valid in edge_axes]
        return select_edge_or_face_minimum(reduce(torch.minimum, values), super().minimize_over_axes(metric))

    @cached_property
    def distance_squared(self) -> Tensor:
        return dot(self._offset, self._offset)

    @cached_property
    def diameter_squared(self) -> Tensor:
        """The largest squared distance between any two of the 16 corners."""
        pred, target = _compute_corners(self._pred), _compute_corners(self._target)
        offsets = subtract(expand_outer(add(pred, self._offset)), target)
        diagonal_squared = torch.maximum(reduce_max(dot(pred, pred)), reduce_max(dot(target, target))) * 4
        return torch.maximum(diagonal_squared, reduce_max(reduce_max(dot(offsets, offsets))))

    @cached_property
    def areas(self) -> Areas:
        """The volumes after the affine map that takes the target to the cube [-1, 1]³."""
        target, pred_edges = self._target, self._pred.compute_half_edges()
        has_volume = ~(_is_degenerate(target.compute_half_edges()) | _is_degenerate(pred_edges))
        inverse = [
            multiply(normal, ratio(1, torch.where(has_volume, dot(normal, edge), 0)))
            for normal, edge in zip(target.normals, target.compute_half_edges(), strict=True)
        ]
        center, a, b, c = ([dot(row, vector) for row in inverse] for vector in (self._offset, *pred_edges))
        pred_volume = 8 * dot(a, cross(b, c)).abs()
        cube_volume = torch.full_like(pred_volume, 8)
        intersection = compute_volume_in_cube(*center, *a, *b, *c)
        return Areas(pred_volume, cube_volume, clamp_to_limit(intersection, pred_volume.minimum(cube_volume)))

    def scale_shapes(self, factor: Tensor) -> Self:
        pred, target = (x._replace(half_sizes=multiply(x.half_sizes, factor)) for x in (self._pred, self._target))
        return type(self)(pred, target, self._offset, self._unit, self._is_disjoint, self._negative_size_penalty)


class CornersPair(CuboidPair):
    @classmethod
    def from_corners(cls, pred: Vector, target: Vector) -> Self:
        """Each argument holds the 24 coordinates of 8 corners, and becomes the least-squares parallelepiped."""
        offset = [sum_components(subtract(pred[i::3], target[i::3])) * 0.125 for i in range(3)]
        edges = [*compute_mean_edges(pred), *compute_mean_edges(target)]
        lengths = [l1_norm(vector) for vector in (offset, *edges)]
        unit = compute_unit(sum_components(lengths))
        shapes = []
        for shape_edges in edges[:3], edges[3:]:
            a, b, c = axes = [multiply(edge, unit * 0.5) for edge in shape_edges]
            shapes.append(SymmetricShape(axes, (cross(b, c), cross(c, a), cross(a, b)), [torch.ones_like(unit)] * 3))
        # Sums the lengths, because with non-orthogonal edges a diagonal can exceed their root sum of squares.
        is_disjoint = 4 * dot(offset, offset) > sum_components(lengths[1:]) ** 2
        return cls(shapes[0], shapes[1], multiply(offset, unit), unit, is_disjoint, torch.zeros_like(unit))

    @cached_property
    def is_well_conditioned(self) -> Tensor:
        conditions = [self.unit == 1]
        for axes, normals, _ in self._pred, self._target:
            volume, length = dot(axes[0], normals[0]).abs(), sum_components([l1_norm(axis) for axis in axes])
            thickness = 4 * volume / reduce(torch.maximum, map(l1_norm, normals))
            conditions.append(is_well_conditioned([thickness], length))
        return all_of(conditions)


def compute_rotation_axes(quaternion: Vector) -> Sequence[Vector]:
    """Return the x, y and z axes rotated by `quaternion`. It need not be normalized, and 0 is the identity."""
    w, x, y, z = quaternion
    scale = ratio(2, dot(quaternion, quaternion))
    return (
        (1 - scale * (y * y + z * z), scale * (x * y + w * z), scale * (x * z - w * y)),
        (scale * (x * y - w * z), 1 - scale * (x * x + z * z), scale * (y * z + w * x)),
        (scale * (x * z + w * y), scale * (y * z - w * x), 1 - scale * (x * x + y * y)),
    )


def compute_mean_edges(corners: Vector) -> Sequence[Vector]:
    """Return the mean of the four edges along each axis, from the 24 coordinates of 8 `corners`.

    It subtracts before it sums, which avoids cancellation far from the origin.
    """
    edges = []
    for axis in range(3):
        # Sorting by the other two signs pairs each corner of one face with its neighbor on the opposite face.
        low_face, high_face = (
            sorted((signs[:axis] + signs[axis + 1 :], i) for i, signs in enumerate(CORNER_SIGNS) if signs[axis] == sign)
            for sign in (-1, 1)
        )
        offsets = [(3 * low, 3 * high) for (_, low), (_, high) in zip(low_face, high_face, strict=True)]
        edges.append(
            [sum_components([corners[high + i] - corners[low + i] for low, high in offsets]) * 0.25 for i in range(3)]
        )
    return edges


def _replace_zero_quaternion(quaternion: Vector) -> Vector:
    """Return `quaternion`, or the identity where it is 0."""
    w, *vector = quaternion
    return where_likely(is_nonzero(quaternion), w, 1), *vector


def _compute_relative_quaternion(quaternion: Vector, frame: Vector) -> Vector:
    """Return `conjugate(frame) * quaternion`, in an order whose vector part is exactly 0 where the two are equal."""
    difference = subtract(multiply(quaternion[1:], frame[0]), multiply(frame[1:], quaternion[0]))
    vector = subtract(difference, cross(frame[1:], quaternion[1:]))
    return dot(quaternion, frame), *vector


def _snap_to_zero(cosine: Tensor) -> Tensor:
    """Return 0 where `cosine` is rounding error: a 90° rotation has no exact quaternion, but has parallel faces."""
    return straight_through(cosine, torch.where(cosine.abs() < 4 * torch.finfo(cosine.dtype).eps, 0, cosine))


def _is_degenerate(edges: Sequence[Vector]) -> Tensor:
    """Return whether the determinant of the three `edges` is within its own rounding error of 0."""
    a, b, c = edges
    abs_a, abs_b, abs_c = ([x.abs() for x in edge] for edge in edges)
    cofactor_bounds = [abs_b[i] * abs_c[j] + abs_b[j] * abs_c[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return dot(a, cross(b, c)).abs() <= 8 * torch.finfo(a[0].dtype).eps * dot(abs_a, cofactor_bounds)


def _compute_corners(shape: SymmetricShape) -> Vector:
    """Return the 8 corners of `shape` relative to its center, along a leading axis."""
    index = make_indices(8, shape.half_sizes[0])
    # The three bits of `index`, as -1 or 1.
    signs = [2 * ((index * step).floor() - 2 * (index * (step / 2)).floor()) - 1 for step in (1, 0.5, 0.25)]
    return [dot(signs, coordinates) for coordinates in zip(*shape.compute_half_edges(), strict=True)]
