"""Validates a polyhedron's `faces`, and converts them to the index tables that its formulas read."""

from functools import lru_cache
from itertools import pairwise
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..compiler.formula import VARIABLE_LENGTH, ItemShape, get_compute_dtype
from ..geometry.formats import MAX_VERTICES, Format
from ..utils.static_arguments import bypass_cache_if_compiling, make_hashable, specialize_scalars
from ..utils.torch_compat import is_tracing_or_transforming

CUBOID_FACES = ((0, 3, 2, 1), (4, 5, 6, 7), (0, 1, 5, 4), (1, 2, 6, 5), (2, 3, 7, 6), (3, 0, 4, 7))
"""The option `faces` for a `"polyhedron"` whose eight vertices are in the order of `"corners3d"`."""

_MAX_TRIANGLES = 4 * MAX_VERTICES  # twice what a convex polyhedron needs
_TABLE_ITEM_SHAPES = ((VARIABLE_LENGTH, 4), (VARIABLE_LENGTH, 1), (VARIABLE_LENGTH, 2)) * 2
_EXPECTED_FACES = (
    "a list of faces, each of which lists its vertex indices in order around the face; or two such lists, one per "
    "argument"
)


class Faces:
    """The face tables of both shape arguments. `faces` is a tuple of faces that they share, or one per argument."""

    def __init__(self, faces: Any) -> None:
        is_per_argument = _get_nesting_depth(faces) == 3
        if is_per_argument and len(faces) != 2:
            raise ValueError(f"faces must be one list of faces, or two lists, one per argument; got {len(faces)} lists")
        first, second = faces if is_per_argument else (faces, faces)
        first_name, second_name = ("faces[0]", "faces[1]") if is_per_argument else ("faces", "faces")
        self._tables = _build_tables(first, first_name) + _build_tables(second, second_name)
        self._max_indices = [max(map(max, first)), max(map(max, second))]
        self.is_shared = first == second
        self._tensor_cache: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}

    def get_tables(self, *shapes: Tensor) -> list[Tensor]:
        """Return three tables for each of the two `shapes`. Raises `ValueError` if a vertex index is out of range."""
        tensors, result = self._get_tensors(shapes[0]), []
        for polyhedra, tables, max_index in zip(shapes, (tensors[:3], tensors[3:]), self._max_indices, strict=True):
            if not polyhedra.numel():  # an empty list has an arbitrary vertex count
                tables = [table * 0 for table in tables]
            elif max_index >= polyhedra.shape[-2]:
                raise ValueError(
                    f"faces contains the vertex index {max_index}, but the polyhedra have {polyhedra.shape[-2]} "
                    "vertices. Indices start at 0"
                )
            result += tables
        return result

    def _get_tensors(self, shapes: Tensor) -> list[Tensor]:
        """Return the tables on the device of `shapes`. They are cached, because a copy to a GPU synchronizes."""
        device, dtype = key = shapes.device, get_compute_dtype(shapes)
        if is_tracing_or_transforming():  # a traced or wrapped tensor is invalid in a later call
            return [torch.tensor(table, dtype=dtype, device=device) for table in self._tables]
        if key not in self._tensor_cache:
            with torch.inference_mode(False):
                self._tensor_cache[key] = [torch.tensor(table, dtype=dtype, device=device) for table in self._tables]
        return self._tensor_cache[key]


_make_faces = lru_cache(64)(Faces)


def get_table_item_shapes(fmt: Format) -> tuple[ItemShape, ...]:
    """Return the item shapes of the operands from `Faces.get_tables`, or `()` if `fmt` has no faces."""
    return _TABLE_ITEM_SHAPES if fmt.has_faces else ()


def parse_faces(fmt: Format, value: Any) -> Faces:
    """Return the validated tables for `value`, the caller's option `faces`, which `fmt` requires."""
    if value is None:
        raise TypeError(f"{fmt.name!r} needs the option faces: {_EXPECTED_FACES}")
    check_face_count(value)
    value = specialize_scalars(make_hashable(value))
    if _get_nesting_depth(value) not in (2, 3):
        raise TypeError(f"faces must be nested lists of integers: {_EXPECTED_FACES}")
    faces: Faces = bypass_cache_if_compiling(_make_faces)(value)
    return faces


def check_face_count(value: Any) -> None:
    """Raise `ValueError` if the option `value` has too many faces, without iterating over them."""
    for faces in value if _get_length(value) == 2 else [value]:
        if _get_length(faces) > _MAX_TRIANGLES:
            raise ValueError(f"got {len(faces):,} faces, but the limit is {_MAX_TRIANGLES:,} triangles")


def _get_length(value: Any) -> int:
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else 0


def _build_tables(faces: tuple[tuple[int, ...], ...], name: str) -> list[Any]:
    """Return the fields of `Mesh`: the triangles, one row per face, and the edges. Errors call the argument `name`."""
    if len(faces) < 4:
        raise ValueError(f"{name} must contain at least 4 faces; got {len(faces)}")
    for index, face in enumerate(faces):
        if len(face) < 3 or min(face) < 0:
            raise ValueError(
                f"{name}[{index}] must contain at least 3 non-negative vertex indices; got {face}. "
                "To pad a face, repeat an index."
            )
    if (triangle_count := sum(len(face) - 2 for face in faces)) > _MAX_TRIANGLES:
        raise ValueError(f"{name} triangulates to {triangle_count:,} triangles, but the limit is {_MAX_TRIANGLES:,}")
    triangles = [(face[0], b, c, index) for index, face in enumerate(faces) for b, c in pairwise(face[1:])]
    edges = sorted({(min(edge), max(edge)) for face in faces for edge in pairwise((*face, face[0]))})
    return [triangles, [(0,)] * len(faces), edges]


def _get_nesting_depth(value: Any) -> int | None:
    """Return how many levels of tuples enclose the integers in `value`, or None if that varies or a leaf is no int."""
    if not isinstance(value, tuple):
        return 0 if isinstance(value, Integral) else None
    depth, *other_depths = set(map(_get_nesting_depth, value)) or {0}
    return None if other_depths or depth is None else depth + 1
