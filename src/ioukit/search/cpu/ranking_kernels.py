"""The native routine for the top k of each row and the maximum of each column."""

import math
from typing import NamedTuple

import numpy as np

from ...runtime.cpu.intrinsics import arena_allocate, get_address, get_itemsize, jit, make_pointer, offset_pointer
from .bvh import allocate_bvh, build_bvh, query_overlaps
from .narrow_phase import KernelWorkspace, allocate_workspace, call_kernel, copy_item, initialize_workspace
from .structs import Int64Pointer, RankingArgs, RealPointer, StridedLookup

_CHUNK_SIZE = 512  # pairs per call of the kernel: a multiple of every lane count, whose operands fit in the L1 cache


class _Chunk(NamedTuple):
    """The buffers for the pairs of one row with up to `_CHUNK_SIZE` columns."""

    workspace: KernelWorkspace
    columns: Int64Pointer
    operands: RealPointer
    values: RealPointer


def rank_pairs(args: RankingArgs, scratch: int) -> int:
    """Each row takes the scores above `args.limit` from a BVH query. Only if they are too few does it scan them all."""
    has_bounds, column_count = get_address(args.row_bounds.data) != 0, args.column_count
    total_width = 1  # for the lookup
    for i in range(args.operand_count):
        total_width += args.operands[4 * i + 2]
    bvh, next_free_address = allocate_bvh(scratch, column_count if has_bounds else 1, args.row_bounds.bound_count)
    workspace, next_free_address = allocate_workspace(next_free_address, args.kernel)
    unmasked, next_free_address = arena_allocate(next_free_address, column_count, np.int64)
    columns, next_free_address = arena_allocate(next_free_address, _CHUNK_SIZE, np.int64)
    operands, next_free_address = arena_allocate(next_free_address, _CHUNK_SIZE * total_width, args.top_values)
    values, next_free_address = arena_allocate(next_free_address, _CHUNK_SIZE, args.top_values)
    if not scratch:
        return int(next_free_address)
    initialize_workspace(workspace)
    chunk, unmasked_count, indexed_batch = _Chunk(workspace, columns, operands, values), 0, -1
    is_batched = args.column_bounds.batch_stride != 0 or get_address(args.column_mask) != 0
    for position in range(args.start_row, args.stop_row):
        if get_address(args.row_mask) and not args.row_mask[position]:
            continue
        batch, row = divmod(position, args.row_count)
        if indexed_batch < 0 or (is_batched and batch != indexed_batch):
            indexed_batch, unmasked_count = batch, _list_unmasked_columns(args, batch, unmasked)
            if has_bounds:
                bounds = offset_pointer(args.column_bounds.data, batch * args.column_bounds.batch_stride)
                build_bvh(bvh, bounds, unmasked, unmasked_count)
        k = args.counts[position] if get_address(args.counts) else args.k
        entries, count = unmasked, 0
        if has_bounds:
            offset = batch * args.row_bounds.batch_stride + row * bvh.bound_count
            entries, count = query_overlaps(bvh, offset_pointer(args.row_bounds.data, offset))
        for is_scan in range(2):
            start, stop = 0, unmasked_count if is_scan else count
            while start < stop and not args.cancelled[0]:
                size = min(stop - start, _CHUNK_SIZE)
                if is_scan and has_bounds:
                    if not (k and args.top_values[position * args.k + k - 1] < args.limit):
                        break
                    size = min(size, start + args.kernel.lane_count)  # the first few often reach the limit
                for i in range(size):
                    columns[i] = unmasked[start + i if is_scan else entries[start + i] - bvh.first_leaf]
                _evaluate_chunk(args, chunk, size, batch, row)
                _update_top_k(args, chunk, size, position, k, has_bounds, is_scan)
                if get_address(args.column_values):
                    _update_column_maxima(args, chunk, size, batch, row)
                start += size
    return 0


@jit
def _list_unmasked_columns(args: RankingArgs, batch: int, unmasked: Int64Pointer) -> int:
    count = 0
    for column in range(args.column_count):
        unmasked[count] = column
        count += not get_address(args.column_mask) or args.column_mask[batch * args.column_count + column] != 0
    return count


@jit
def _evaluate_chunk(args: RankingArgs, chunk: _Chunk, size: int, batch: int, row: int) -> None:
    """Write the scores of the first `size` of `chunk.columns`, which ascend, to `chunk.values`."""
    arguments, columns, buffer = chunk.workspace.arguments, chunk.columns, chunk.operands
    padded_size = (size + args.kernel.lane_count - 1) & -args.kernel.lane_count  # a partial vector is slow
    for i in range(size, padded_size):
        columns[i] = columns[size - 1]
    is_contiguous = size == padded_size and columns[size - 1] - columns[0] == size - 1
    for operand in range(args.operand_count):
        entry = offset_pointer(args.operands, 4 * operand)
        data, width, is_column = offset_pointer(make_pointer(entry[0], buffer), batch * entry[1]), entry[2], entry[3]
        if is_contiguous or not is_column:
            arguments[operand] = get_address(offset_pointer(data, (columns[0] if is_column else row) * width))
            continue
        if width * get_itemsize(data) >= 16:
            for i in range(padded_size):
                copy_item(offset_pointer(data, columns[i] * width), offset_pointer(buffer, i * width), width)
        else:
            for j in range(width):
                for i in range(padded_size):
                    buffer[i * width + j] = data[columns[i] * width + j]
        arguments[operand], buffer = get_address(buffer), offset_pointer(buffer, _CHUNK_SIZE * width)
    slot = args.operand_count
    if get_address(args.lookup.table):
        for i in range(padded_size):
            buffer[i] = _look_up(args.lookup, batch, row, columns[i])
        arguments[slot], slot = get_address(buffer), slot + 1
    arguments[slot] = get_address(chunk.values)
    call_kernel(chunk.workspace, padded_size)


@jit
def _look_up(lookup: StridedLookup, batch: int, row: int, column: int) -> float:
    offset = batch * lookup.label_batch_stride + row * lookup.label_row_stride + column * lookup.label_column_stride
    label = lookup.labels[offset]
    offset = batch * lookup.batch_stride + row * lookup.row_stride + column * lookup.column_stride
    return lookup.table[offset + label * lookup.class_stride] if 0 <= label < lookup.class_count else math.nan


@jit
def _update_top_k(
    args: RankingArgs, chunk: _Chunk, size: int, position: int, k: int, has_bounds: bool, is_scan: int
) -> None:
    """With bounds, the BVH query contributes only the scores above `args.limit`, and the scan only the others."""
    values, indices = (
        offset_pointer(args.top_values, position * args.k),
        offset_pointer(args.top_indices, position * args.k),
    )
    for i in range(size if k else 0):
        value = chunk.values[i]
        if _is_greater(value, values[k - 1]) and not (has_bounds and (value <= args.limit) != is_scan):
            rank = k - 1
            while rank and _is_greater(value, values[rank - 1]):
                values[rank], indices[rank] = values[rank - 1], indices[rank - 1]
                rank -= 1
            values[rank], indices[rank] = value, chunk.columns[i]


@jit
def _update_column_maxima(args: RankingArgs, chunk: _Chunk, size: int, batch: int, row: int) -> None:
    for i in range(size):
        position = batch * args.column_count + chunk.columns[i]
        value, maximum, index = chunk.values[i], args.column_values[position], args.column_indices[position]
        is_greater = _is_greater(value, maximum)  # selects, since a branch would often be mispredicted
        args.column_values[position] = value if is_greater else maximum
        args.column_indices[position] = index + (row - index) * is_greater


@jit
def _is_greater(value: float, other: float) -> bool:
    """The first NaN is the maximum, as in `torch.max`."""
    return (not value <= other) & (other == other)
