"""Stable radix sorts of indices, by key and by Hilbert index. `torch.sort` alone would add half to the time of NMS."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...runtime.cpu.intrinsics import arena_allocate, jit, offset_pointer
from ...utils.numba_compat import leading_zeros, trailing_zeros
from .bvh import ARITY
from .narrow_phase import BoundsBuffer
from .structs import Int64Pointer

_MAX_DIGIT_BITS = 12
_GRID_SIZE = 2 ** (_MAX_DIGIT_BITS // 2)  # cells per side


def _make_hilbert_indices(grid_size: int) -> Any:
    """Return each cell's index along the Hilbert curve. Its high bits are the index in a coarser grid."""
    if grid_size == 1:
        return np.zeros((1, 1), np.int16)
    half = _make_hilbert_indices(grid_size // 2)
    return np.block([[half.T, half + half.size], [half.T[::-1, ::-1] + 3 * half.size, half + 2 * half.size]])


_HILBERT_INDICES = _make_hilbert_indices(_GRID_SIZE).ravel()


class SortBuffers(NamedTuple):
    digits: Int64Pointer
    bucket_ends: Int64Pointer  # valid after a counting sort
    index_copy: Int64Pointer
    range_stack: Int64Pointer  # the start and length of each range that is still to be sorted


@jit
def allocate_sort_buffers(next_free_address: int, count: int) -> tuple[SortBuffers, int]:
    """Return buffers for `count` indices at `next_free_address`, and the address after them."""
    digits, next_free_address = arena_allocate(next_free_address, count, np.int16)
    bucket_ends, next_free_address = arena_allocate(next_free_address, 1 << _choose_digit_bits(count), np.int64)
    index_copy, next_free_address = arena_allocate(next_free_address, count, np.int64)
    range_stack, next_free_address = arena_allocate(next_free_address, 2 * (count // ARITY + 1), np.int64)
    return SortBuffers(digits, bucket_ends, index_copy, range_stack), next_free_address


@jit
def make_descending_key(score: float) -> int:
    """Return an integer that increases as `score` decreases. NaN is the highest score, as in `torch.sort`."""
    bits: int = np.float64(abs(score)).view(np.int64)  # type: ignore[assignment]
    return -(2**63 - 1) if math.isnan(score) else bits if score < 0 else -bits


@jit
def sort_by_key(buffers: SortBuffers, indices: Int64Pointer, count: int, keys: Int64Pointer) -> None:
    """Sort `indices` in place by ascending `keys[index]`. Bits in which all keys agree are skipped."""
    minimum, varying_bits = keys[0], np.uint64(0)
    for i in range(count):
        minimum = min(minimum, keys[i])
    for i in range(count):
        varying_bits |= np.uint64(keys[i]) - np.uint64(minimum)
    digit_bits = np.uint64(_choose_digit_bits(count))
    mask = (np.uint64(1) << digit_bits) - np.uint64(1)
    while varying_bits:
        shift = trailing_zeros(varying_bits)
        for i in range(count):
            buffers.digits[i] = (np.uint64(keys[indices[i]]) - np.uint64(minimum)) >> shift & mask
        _sort_by_digit(buffers, indices, count, 1 << int(digit_bits))
        varying_bits &= ~(mask << shift)


@jit
def sort_by_hilbert_index(buffers: SortBuffers, indices: Int64Pointer, count: int, bounds: BoundsBuffer) -> None:
    """Sort `indices` in place by box center. A cell of over `ARITY` shapes is sorted again on a grid of its own."""
    stack, depth = buffers.range_stack, 1 if count > ARITY else 0
    stack[0], stack[1] = 0, count
    while depth:
        depth -= 1
        start, length = stack[2 * depth], stack[2 * depth + 1]
        cell_count = _assign_cells(buffers.digits, offset_pointer(indices, start), length, bounds)
        if cell_count:
            _sort_by_digit(buffers, offset_pointer(indices, start), length, cell_count)
        cell_start = 0
        for cell in range(cell_count):
            if buffers.bucket_ends[cell] - cell_start > ARITY:
                stack[2 * depth], stack[2 * depth + 1] = start + cell_start, buffers.bucket_ends[cell] - cell_start
                depth += 1
            cell_start = buffers.bucket_ends[cell]


@jit
def _assign_cells(digits: Int64Pointer, indices: Int64Pointer, count: int, bounds: BoundsBuffer) -> int:
    """Write each shape's Hilbert index over the two widest axes. Return the cell count: 0 if all centers coincide."""
    widest = second_widest = (0.0, 0, 0.0)  # the range of the centers, the axis, and their minimum
    for axis in range(bounds.shapes.bound_count // 2):
        low, high = math.inf, -math.inf
        for i in range(count):
            center = _get_doubled_center(bounds, indices[i], axis)
            low, high = center if center < low else low, center if center > high else high
        if high - low > widest[0]:
            widest, second_widest = (high - low, axis, low), widest
        elif high - low >= second_widest[0]:
            second_widest = high - low, axis, low
    if not widest[0]:
        return 0
    scale, digit_bits = _GRID_SIZE / widest[0], _choose_digit_bits(count)
    for i in range(count):
        x = _clamp_to_grid((_get_doubled_center(bounds, indices[i], widest[1]) - widest[2]) * scale)
        y = _clamp_to_grid((_get_doubled_center(bounds, indices[i], second_widest[1]) - second_widest[2]) * scale)
        digits[i] = _HILBERT_INDICES[x * _GRID_SIZE + y] >> (_MAX_DIGIT_BITS - digit_bits)
    return 1 << digit_bits


@jit
def _get_doubled_center(bounds: BoundsBuffer, index: int, axis: int) -> float:
    """Return the sum of the box's two ends along `axis`, or NaN if that is not finite."""
    ends = offset_pointer(bounds.bounds, index * bounds.shapes.bound_count + axis)
    center: float = np.float64(ends[0]) - ends[bounds.shapes.bound_count // 2]
    return center + center * 0


@jit
def _clamp_to_grid(coordinate: float) -> int:
    """NaN becomes 0."""
    coordinate = coordinate if coordinate > 0 else 0
    return int(coordinate if coordinate < _GRID_SIZE - 1 else _GRID_SIZE - 1)


@jit
def _choose_digit_bits(count: int) -> int:
    return max(min(63 - int(leading_zeros(count)), _MAX_DIGIT_BITS), 4)


@jit
def _sort_by_digit(buffers: SortBuffers, indices: Int64Pointer, count: int, bucket_count: int) -> None:
    """One counting sort of `indices` by `buffers.digits`."""
    ends, start = buffers.bucket_ends, 0
    for bucket in range(bucket_count):
        ends[bucket] = 0
    for i in range(count):
        ends[buffers.digits[i]] += 1
        buffers.index_copy[i] = indices[i]
    for bucket in range(bucket_count):
        ends[bucket], start = start, start + ends[bucket]
    for i in range(count):
        end = offset_pointer(ends, buffers.digits[i])
        indices[end[0]], end[0] = buffers.index_copy[i], end[0] + 1
