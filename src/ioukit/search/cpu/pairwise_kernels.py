"""Native routines for a matrix that is 0 wherever bounding boxes are disjoint: values, gradients and best matches."""

from typing import Any, NamedTuple

import numpy as np

from ...runtime.cpu.intrinsics import arena_allocate, get_address, jit, offset_pointer
from .bvh import allocate_bvh, build_bvh
from .narrow_phase import (
    CandidateBuffer,
    allocate_bounds_buffer,
    allocate_candidate_buffer,
    compute_bounds,
    evaluate_candidates,
    gather_candidates,
    initialize_workspace,
    pad_to_lanes,
)
from .structs import BackwardArgs, BestMatchArgs, ForwardArgs, Int64Pointer, RealPointer, StridedMatrix, TileRange


class _SparseRow(NamedTuple):
    """One query, and its candidates within one tile."""

    batch_index: int
    query_index: int
    tile_start: int  # the index of the tile's first shape within the batch
    buffer: CandidateBuffer
    length: int
    gradients: RealPointer  # scratch for each candidate's gradient


def compute_values(args: ForwardArgs, scratch: int) -> int:
    return _visit_rows(args.tiles, scratch, _write_row_values, args)


def compute_gradients(args: BackwardArgs, scratch: int) -> int:
    return _visit_rows(args.tiles, scratch, _add_row_gradients, args)


def find_best_matches(args: BestMatchArgs, scratch: int) -> int:
    return _visit_rows(args.tiles, scratch, _update_best_matches, args)


@jit
def _visit_rows(tiles: TileRange, scratch: int, visit: Any, args: Any) -> int:
    """Call `visit(args, row)` for each query and tile with candidates.

    The BVH keeps the candidates in their given order. That is fast enough at its arity, and ties go to the lower index.
    """
    queries, candidates, tile_size = tiles.queries, tiles.candidates, tiles.tile_size
    bvh, next_free_address = allocate_bvh(scratch, tile_size, candidates.bound_count)
    query_bounds, next_free_address = allocate_bounds_buffer(next_free_address, queries, queries.size)
    tile_bounds, next_free_address = allocate_bounds_buffer(next_free_address, candidates, tile_size)
    buffer, next_free_address = allocate_candidate_buffer(next_free_address, tiles.pair_kernel, candidates, tile_size)
    order, next_free_address = arena_allocate(next_free_address, tile_size, np.int64)
    gradient_count = (tile_size + tiles.pair_kernel.kernel.lane_count) * candidates.width
    gradients, next_free_address = arena_allocate(next_free_address, gradient_count, candidates.data)
    if not scratch:
        return int(next_free_address)
    initialize_workspace(buffer.workspace)
    for i in range(tile_size):
        order[i] = i
    for tile in range(tiles.start_tile, tiles.stop_tile):
        batch_index, tile_index = divmod(tile, (candidates.size + tile_size - 1) // tile_size)
        tile_start, count = tile_index * tile_size, min(tile_size, candidates.size - tile_index * tile_size)
        query_data = compute_bounds(query_bounds, batch_index * queries.size, queries.size)
        tile_data = compute_bounds(tile_bounds, batch_index * candidates.size + tile_start, count)
        build_bvh(bvh, tile_bounds.bounds, order, count)
        for query_index in range(queries.size):
            if tiles.cancelled[0]:
                return 0
            query = offset_pointer(query_data, query_index * queries.width)
            bounds = offset_pointer(query_bounds.bounds, query_index * queries.bound_count)
            length = gather_candidates(buffer, bvh, order, tile_data, query, bounds)
            if length:
                visit(args, _SparseRow(batch_index, query_index, tile_start, buffer, length, gradients))
    return 0


@jit
def _write_row_values(args: ForwardArgs, row: _SparseRow) -> None:
    evaluate_candidates(row.buffer, row.length)
    values = _get_row_pointer(args.values, row)
    for i in range(row.length):
        values[row.buffer.indices[i] * args.values.candidate_stride] = row.buffer.values[i]


@jit
def _add_row_gradients(args: BackwardArgs, row: _SparseRow) -> None:
    queries, candidates, buffer = args.tiles.queries, args.tiles.candidates, row.buffer
    grad_output, arguments = _get_row_pointer(args.grad_output, row), buffer.workspace.arguments
    for i in range(pad_to_lanes(buffer, row.length)):
        buffer.values[i] = grad_output[buffer.indices[i] * args.grad_output.candidate_stride] if i < row.length else 0
    if args.query_gradient_slot:
        query = row.batch_index * queries.size + row.query_index
        arguments[args.query_gradient_slot] = get_address(offset_pointer(args.query_gradients, query * queries.width))
    if args.candidate_gradient_slot:
        arguments[args.candidate_gradient_slot] = get_address(row.gradients)
    evaluate_candidates(buffer, row.length)
    for i in range(row.length if args.candidate_gradient_slot else 0):
        candidate = row.batch_index * candidates.size + row.tile_start + buffer.indices[i]
        for j in range(candidates.width):
            args.candidate_gradients[candidate * candidates.width + j] += row.gradients[i * candidates.width + j]


@jit
def _update_best_matches(args: BestMatchArgs, row: _SparseRow) -> None:
    evaluate_candidates(row.buffer, row.length)
    query = row.batch_index * args.tiles.queries.size + row.query_index
    batch_start = row.batch_index * args.tiles.candidates.size
    for i in range(row.length):
        value, candidate_index = row.buffer.values[i], row.tile_start + row.buffer.indices[i]
        _update_argmax(args.query_values, args.query_indices, query, value, candidate_index)
        _update_argmax(
            args.candidate_values, args.candidate_indices, batch_start + candidate_index, value, row.query_index
        )


@jit
def _update_argmax(values: RealPointer, indices: Int64Pointer, position: int, value: float, index: int) -> None:
    """The first NaN is the maximum, as in `torch.max`."""
    if not value <= values[position] and values[position] == values[position]:
        values[position], indices[position] = value, index


@jit
def _get_row_pointer(matrix: StridedMatrix, row: _SparseRow) -> RealPointer:
    offset = row.batch_index * matrix.batch_stride + row.query_index * matrix.query_stride
    return offset_pointer(matrix.data, offset + row.tile_start * matrix.candidate_stride)
