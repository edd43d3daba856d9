"""The native routine for a `MergeRequest`. A BVH holds one label's groups, each at the leaf of its leader."""

import math

import numpy as np

from ...runtime.cpu.intrinsics import arena_allocate, get_address, jit, offset_pointer
from .bvh import allocate_bvh, clear_bvh, update_leaf
from .narrow_phase import (
    CandidateBuffer,
    KernelWorkspace,
    allocate_bounds_buffer,
    allocate_candidate_buffer,
    allocate_workspace,
    call_kernel,
    compute_bounds,
    evaluate_candidates,
    gather_candidates,
    initialize_workspace,
)
from .sort import allocate_sort_buffers, sort_by_hilbert_index, sort_by_key
from .structs import Float64Pointer, MergeArgs, ShapeArray


def merge_shapes(args: MergeArgs, scratch: int) -> int:
    shapes, count, width, bound_count = args.shapes, args.shapes.size, args.shapes.width, args.shapes.bound_count
    group_data = args.merged_shapes if args.is_fusion else shapes.data
    group_shapes = ShapeArray(shapes.bounds_kernel, bound_count, width, group_data, count)
    sort_buffers, next_free_address = allocate_sort_buffers(scratch, count)
    shape_bounds, next_free_address = allocate_bounds_buffer(next_free_address, shapes, count)
    group_bounds, next_free_address = allocate_bounds_buffer(next_free_address, group_shapes, 1)
    buffer, next_free_address = allocate_candidate_buffer(next_free_address, args.pair_kernel, shapes, count)
    workspace, next_free_address = allocate_workspace(next_free_address, args.combine_kernel)
    combine_buffer, next_free_address = arena_allocate(next_free_address, 1 + width, np.float64)
    label_order, next_free_address = arena_allocate(next_free_address, count, np.int64)
    spatial_order, next_free_address = arena_allocate(next_free_address, count, np.int64)
    leaf_indices, next_free_address = arena_allocate(next_free_address, count, np.int64)
    if not scratch:
        return allocate_bvh(next_free_address, count, bound_count)[1]

    initialize_workspace(buffer.workspace)
    initialize_workspace(workspace)
    compute_bounds(shape_bounds, 0, count)
    for i in range(count):
        label_order[i] = i
    sort_by_key(sort_buffers, label_order, count, args.labels)

    start = 0
    while start < count:
        indices, size = offset_pointer(label_order, start), 0
        while start + size < count and args.labels[indices[size]] == args.labels[indices[0]]:
            spatial_order[size] = indices[size]
            size += 1
        sort_by_hilbert_index(sort_buffers, spatial_order, size, shape_bounds)
        for i in range(size):
            leaf_indices[spatial_order[i]] = i
        bvh, _ = allocate_bvh(next_free_address, size, bound_count)
        clear_bvh(bvh)
        for i in range(size):
            if args.cancelled[0]:
                return 0
            leader = index = indices[i]
            shape = offset_pointer(shapes.data, index * width)
            bounds = offset_pointer(shape_bounds.bounds, index * bound_count)
            candidate_count = gather_candidates(buffer, bvh, spatial_order, group_data, shape, bounds)
            if candidate_count:
                leader = _choose_leader(args, buffer, candidate_count, index)
            if leader != index:
                _add_member(args, workspace, combine_buffer, leader, index)
                if not args.is_fusion:
                    continue
                compute_bounds(group_bounds, leader, 1)
                bounds = group_bounds.bounds
            update_leaf(bvh, leaf_indices[leader], bounds)
        start += size
    return 0


@jit
def _choose_leader(args: MergeArgs, buffer: CandidateBuffer, candidate_count: int, index: int) -> int:
    """Return the leader of the candidate group that shape `index` joins, or else `index`."""
    evaluate_candidates(buffer, candidate_count)
    leader, best_priority = index, -math.inf
    for i in range(candidate_count):
        if buffer.values[i] > args.threshold:
            priority = buffer.values[i] if args.is_fusion else 0.0
            if priority > best_priority or (priority == best_priority and buffer.indices[i] < leader):
                leader, best_priority = buffer.indices[i], priority
    return leader


@jit
def _add_member(args: MergeArgs, workspace: KernelWorkspace, buffer: Float64Pointer, leader: int, index: int) -> None:
    """`buffer` holds the kernel's fraction operand, and then its output."""
    width, weight = args.shapes.width, args.weight_sums[index]
    args.leaders[index] = leader
    args.weight_sums[leader] += weight
    args.member_counts[leader] += 1
    buffer[0] = weight / args.weight_sums[leader] if args.weight_sums[leader] > 0 else 1 / args.member_counts[leader]
    merged_shape, output = offset_pointer(args.merged_shapes, leader * width), offset_pointer(buffer, 1)
    workspace.arguments[0] = get_address(merged_shape)
    workspace.arguments[1] = get_address(offset_pointer(args.shapes.data, index * width))
    workspace.arguments[2], workspace.arguments[3] = get_address(buffer), get_address(output)
    call_kernel(workspace, 1)
    for i in range(width):
        merged_shape[i] = output[i]
