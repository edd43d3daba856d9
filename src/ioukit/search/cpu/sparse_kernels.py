"""The native routine that lists the pairs above a threshold. A BVH holds one group's rows, and its columns query it."""

import numpy as np

from ...runtime.cpu.intrinsics import arena_allocate, jit, offset_pointer
from .bvh import allocate_bvh, build_bvh
from .narrow_phase import (
    BoundsBuffer,
    allocate_bounds_buffer,
    allocate_candidate_buffer,
    compute_bounds,
    evaluate_candidates,
    gather_candidates,
    initialize_workspace,
)
from .sort import allocate_sort_buffers, sort_by_hilbert_index
from .structs import GroupedShapes, Int64Pointer, ShapeArray, SparsePairsArgs


def find_sparse_pairs(args: SparsePairsArgs, scratch: int) -> int:
    max_row_count, bound_count = args.rows.shapes.size, args.rows.shapes.bound_count
    rows, next_free_address = _allocate_group_buffer(scratch, args.rows.shapes)
    columns, next_free_address = _allocate_group_buffer(next_free_address, args.columns.shapes)
    buffer, next_free_address = allocate_candidate_buffer(
        next_free_address, args.pair_kernel, rows.shapes, max_row_count
    )
    sort_buffers, next_free_address = allocate_sort_buffers(next_free_address, max_row_count)
    order, next_free_address = arena_allocate(next_free_address, max_row_count, np.int64)
    if not scratch:
        return allocate_bvh(next_free_address, max(max_row_count, 1), bound_count)[1]

    initialize_workspace(buffer.workspace)
    pair_count = 0
    for group in range(args.group_count):
        row_count = args.rows.sizes[group]
        if not row_count:
            continue
        row_indices, column_indices = _load_group(rows, args.rows, group), _load_group(columns, args.columns, group)
        for i in range(row_count):
            order[i] = i
        sort_by_hilbert_index(sort_buffers, order, row_count, rows)
        bvh, _ = allocate_bvh(next_free_address, row_count, bound_count)
        build_bvh(bvh, rows.bounds, order, row_count)
        for column in range(args.columns.sizes[group]):
            if args.cancelled[0]:
                return 0
            query = offset_pointer(columns.shapes.data, column * columns.shapes.width)
            bounds = offset_pointer(columns.bounds, column * bound_count)
            candidate_count = gather_candidates(buffer, bvh, order, rows.shapes.data, query, bounds)
            if candidate_count:
                evaluate_candidates(buffer, candidate_count)
            for i in range(candidate_count):
                if pair_count < args.capacity:  # written before the test of its value, which would be mispredicted
                    args.pair_rows[pair_count] = row_indices[buffer.indices[i]]
                    args.pair_columns[pair_count] = column_indices[column]
                    args.pair_values[pair_count] = buffer.values[i]
                pair_count += not buffer.values[i] <= args.threshold
    return pair_count


@jit
def _allocate_group_buffer(next_free_address: int, shapes: ShapeArray) -> tuple[BoundsBuffer, int]:
    """Return a buffer for the bounds of one group, whose `shapes` are a buffer too; and the address after both."""
    data, next_free_address = arena_allocate(next_free_address, shapes.size * shapes.width, shapes.data)
    group_shapes = ShapeArray(shapes.bounds_kernel, shapes.bound_count, shapes.width, data, shapes.size)
    return allocate_bounds_buffer(next_free_address, group_shapes, shapes.size)


@jit
def _load_group(buffer: BoundsBuffer, source: GroupedShapes, group: int) -> Int64Pointer:
    """Fill `buffer` with the shapes of `group` and their bounds, and return their indices."""
    indices, width = offset_pointer(source.indices, source.starts[group]), source.shapes.width
    for i in range(source.sizes[group]):
        for j in range(width):
            buffer.shapes.data[i * width + j] = source.shapes.data[indices[i] * width + j]
    compute_bounds(buffer, 0, source.sizes[group])
    return indices
