"""Plans how a kernel iterates over operands that broadcast, without expanding any of them."""

import math
import struct
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Self

import torch
from torch import SymInt

from .formula import VARIABLE_LENGTH, Formula, get_result_shape
from .ir import MAX_STATIC_AXIS_LENGTH

Shape = tuple[int, ...]


class AccessPattern(NamedTuple):
    """How the innermost loop, which runs along one row of elements, accesses one contiguous array."""

    width: int  # components per item, or per vertex of a variable-length item
    axis: int  # the id of its vertex axis, or 0
    is_strided: bool  # False if the whole row shares one item
    is_accumulated: bool  # a float64 output to which several elements are added
    is_row_invariant: bool  # strided, and the same in the next row, as the shapes of a matrix's columns are


class ArraySpec(NamedTuple):
    """One input or output of a kernel."""

    batch_shape: Shape
    item_shape: Shape = ()
    axis: int = 0
    is_accumulated: bool = False


class Layout(NamedTuple):
    """The access patterns, which select a kernel, and the sizes and strides, which it reads at run time."""

    access_patterns: tuple[AccessPattern, ...]
    stride_table: bytes  # int64: the dimension count; then, innermost first, each one's size and each array's stride


class OperandShapes(NamedTuple):
    """The shapes of a formula's operands, followed by that of `grad_output` if there is one."""

    batch_shapes: tuple[Shape, ...]
    item_shapes: tuple[Shape, ...]
    lengths: tuple[int, ...]  # of each one's vertex axis, or 0

    @classmethod
    def from_shapes(cls, formula: Formula, shapes: Sequence[Shape]) -> Self:
        batch_shapes, item_shapes, lengths = [], [], []
        for shape, declared in zip(map(tuple, shapes), (*formula.item_shapes, get_result_shape(formula)), strict=False):
            batch_rank = len(shape) - len(declared)
            batch_shapes.append(shape[:batch_rank])
            item_shapes.append(shape[batch_rank:])
            lengths.append(shape[batch_rank] if VARIABLE_LENGTH in declared else 0)
        return cls(tuple(batch_shapes), tuple(item_shapes), tuple(lengths))

    @property
    def broadcast_shape(self) -> Shape:
        return broadcast_shapes(self.batch_shapes)

    @property
    def dynamic_lengths(self) -> list[int]:
        """The vertex counts that are run-time arguments: all if any exceeds `MAX_STATIC_AXIS_LENGTH`, else none."""
        return [length for length in self.lengths if length] if max(self.lengths) > MAX_STATIC_AXIS_LENGTH else []

    @property
    def axes(self) -> tuple[int, ...]:
        """Each operand's axis id: a static axis's length, or a distinct placeholder length for a dynamic one."""
        placeholders = (length and MAX_STATIC_AXIS_LENGTH + 1 + i for i, length in enumerate(self.lengths))
        return tuple(placeholders) if self.dynamic_lengths else self.lengths

    @property
    def element_cost(self) -> int:
        """The approximate cost of one element, relative to that of a pair of boxes."""
        return max(self.lengths) ** 2 // 8 or 1


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    """Return the broadcast of `shapes`, or raise `ValueError`. `torch.broadcast_shapes` takes 1 s to import SymPy."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if type(size) is SymInt:  # type: ignore[comparison-overlap]
                return _broadcast_symbolic_shapes(shapes)
            if size != 1:
                if result[dim] not in (1, size):
                    raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
                result[dim] = size
    return tuple(result)


def _broadcast_symbolic_shapes(shapes: Sequence[Shape]) -> Shape:
    """Comparing a dynamic size with 1 would fix it in an ONNX model whose example input has size 1."""
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def can_broadcast_to(shape: Sequence[int], target_shape: Sequence[int]) -> bool:
    """Return whether `shape` broadcasts to `target_shape` without enlarging it."""
    sizes = zip(shape[::-1], target_shape[::-1], strict=False)
    return len(shape) <= len(target_shape) and all(size in (1, target_size) for size, target_size in sizes)


def coalesce_dimensions(shape: Shape, batch_shapes: Sequence[Shape]) -> list[tuple[int, tuple[bool, ...]]]:
    """Return each dimension of `shape`, innermost first, as its size and which arrays have a nonzero stride along it.

    Dimensions of size 1 are dropped, and adjacent ones with the same flags are merged.
    """
    padded = [(1,) * (len(shape) - len(batch_shape)) + tuple(batch_shape) for batch_shape in batch_shapes]
    dims = [dim for dim in reversed(range(len(shape))) if shape[dim] != 1]
    groups = groupby(dims, lambda dim: tuple(batch_shape[dim] != 1 for batch_shape in padded))
    return [(math.prod(shape[dim] for dim in group), is_strided) for is_strided, group in groups]


def plan_layout(shape: Shape, arrays: Sequence[ArraySpec], itemsize: int) -> Layout:
    """Return the layout for iterating over `shape`, to which the batch shapes of `arrays` broadcast."""
    dimensions = coalesce_dimensions(shape, [array.batch_shape for array in arrays])
    dimensions = dimensions or [(1, tuple(not array.is_accumulated for array in arrays))]
    strides = [math.prod(array.item_shape) * (8 if array.is_accumulated else itemsize) for array in arrays]
    table = [len(dimensions)]
    for size, flags in dimensions:
        table += [size, *(stride * is_strided for stride, is_strided in zip(strides, flags, strict=True))]
        strides = [stride * size if is_strided else stride for stride, is_strided in zip(strides, flags, strict=True)]
    inner_flags, outer_flags = dimensions[0][1], dimensions[:2][-1][1]
    access_patterns = (
        AccessPattern(
            item_shape[1] if axis else math.prod(item_shape), axis, inner, is_accumulated, inner and not outer
        )
        for (_, item_shape, axis, is_accumulated), inner, outer in zip(arrays, inner_flags, outer_flags, strict=True)
    )
    return Layout(tuple(access_patterns), struct.pack(f"{len(table)}q", *table))
