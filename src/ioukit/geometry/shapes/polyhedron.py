"""Convex polyhedra."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.vectors import Vector, cross
from ..numerics.vertex_ops import expand_outer, make_indices, reduce_min
from .projection import ProjectionMetric, compute_edge_axis, mask_invalid_axes, select_edge_or_face_minimum
from .vertices import VertexPair, VertexShape


class Mesh(NamedTuple):
    """Index tables that the whole batch shares."""

    triangles: Vector  # three vertex indices, and the index of the face that contains the triangle
    faces: Vector  # only its length is used
    edges: Vector  # two vertex indices


class PolyhedronPair(VertexPair):
    """Two convex polyhedra. `tables` are the fields of the prediction's `Mesh` and then those of the target's."""

    def __init__(self, pred: Vector, target: Vector, *tables: Vector) -> None:
        super().__init__(pred, target)
        self._meshes = Mesh(*tables[:3]), Mesh(*tables[3:])

    @cached_property
    def normals(self) -> Sequence[Vector]:
        return list(map(compute_face_normals, self.shapes, self._meshes))

    def minimize_over_axes(self, metric: ProjectionMetric) -> Tensor:
        """The candidates are the face normals and the cross products of one edge of each polyhedron."""
        pred_edges, target_edges = (
            shape.compute_displacement(*_gather_vertices(shape, mesh.edges))
            for shape, mesh in zip(self.shapes, self._meshes, strict=True)
        )

        def evaluate_edge_axes(first_edges: Vector, second_edges: Vector) -> Tensor:
            axes, is_valid = compute_edge_axis(first_edges, second_edges)
            return mask_invalid_axes(is_valid, metric(self.project_on(axes)))

        # The search for the prediction's edge has no gradient, which would cost another loop over the vertices.
        with torch.no_grad():
            minima = evaluate_edge_axes(pred_edges, expand_outer(target_edges)).amin(0)
            index = make_indices(len(pred_edges[0]), self.unit)
            is_best = index == torch.where(minima == minima.amin(0), index, -1).amax(0)
        best_edge = [torch.where(is_best, x, 0).sum(0) for x in pred_edges]
        edge_minimum = reduce_min(evaluate_edge_axes(best_edge, target_edges))
        return select_edge_or_face_minimum(edge_minimum, super().minimize_over_axes(metric))


def compute_face_normals(shape: VertexShape, mesh: Mesh) -> Vector:
    """Return the sum of the triangles' normals for each face, which tolerates collinear and repeated vertices."""
    a, b, c = _gather_vertices(shape, mesh.triangles[:3])
    triangle_normals = cross(shape.compute_displacement(a, b), shape.compute_displacement(a, c))
    return [
        x.new_zeros((len(mesh.faces[0]), *x.shape[1:])).index_add(0, _convert_to_index(mesh.triangles[3]), x)
        for x in triangle_normals
    ]


def _gather_vertices(shape: VertexShape, indices: Vector) -> Sequence[Vector]:
    return [[x.index_select(0, index) for x in shape.input_vertices] for index in map(_convert_to_index, indices)]


def _convert_to_index(table: Tensor) -> Tensor:
    return table.long().view(-1)
