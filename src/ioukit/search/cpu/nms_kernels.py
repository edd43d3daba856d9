"""The native routine for hard and soft NMS. A BVH holds the shapes of one label that are neither kept nor removed."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...runtime.cpu.intrinsics import arena_allocate, get_address, jit, offset_pointer, prefetch
from .bvh import BVH, allocate_bvh, build_bvh, contains_entry, prefetch_parent, remove_entry
from .narrow_phase import (
    CandidateBuffer,
    allocate_bounds_buffer,
    allocate_candidate_buffer,
    compute_bounds,
    evaluate_candidates,
    gather_candidates,
    initialize_workspace,
)
from .sort import allocate_sort_buffers, make_descending_key, sort_by_hilbert_index, sort_by_key
from .structs import Float32Pointer, Int64Pointer, NmsArgs

_FINISHED_KEY = 2**63 - 1  # the sort key of a shape that is kept or removed


class _LabelGroup(NamedTuple):
    """The shapes of one label. The last three arrays are indexed by shape, and shared by all groups."""

    size: int
    score_order: Int64Pointer
    spatial_order: Int64Pointer
    bvh: BVH
    buffer: CandidateBuffer
    bounds: Float32Pointer
    bvh_entries: Int64Pointer
    keep_mask: Any


def run_nms(args: NmsArgs, scratch: int) -> int:
    shapes, count, score_order = args.shapes, args.shapes.size, args.kept
    is_soft, has_labels = get_address(args.decayed_scores) != 0, get_address(args.labels) != 0
    sort_buffers, next_free_address = allocate_sort_buffers(scratch, count)
    bounds, next_free_address = allocate_bounds_buffer(next_free_address, shapes, count)
    buffer, next_free_address = allocate_candidate_buffer(next_free_address, args.pair_kernel, shapes, count)
    keys, next_free_address = arena_allocate(next_free_address, count, np.int64)
    label_order, next_free_address = arena_allocate(next_free_address, count, np.int64)
    spatial_order, next_free_address = arena_allocate(next_free_address, count, np.int64)
    bvh_entries, next_free_address = arena_allocate(next_free_address, count, np.int64)
    keep_mask, next_free_address = arena_allocate(next_free_address, count, np.uint8)
    tournament_tree, next_free_address = arena_allocate(next_free_address, 2 * count * is_soft, np.int64)
    if not scratch:
        return allocate_bvh(next_free_address, count, shapes.bound_count)[1]

    initialize_workspace(buffer.workspace)
    compute_bounds(bounds, 0, count)
    for i in range(count):
        score = args.float32_scores[i] if get_address(args.float32_scores) else args.float64_scores[i]
        score_order[i], keys[i] = i, make_descending_key(score)
        if is_soft:
            args.decayed_scores[i] = score
    sort_by_key(sort_buffers, score_order, count, keys)
    for i in range(count):
        label_order[i], keep_mask[i] = score_order[i], False
    if has_labels:
        sort_by_key(sort_buffers, label_order, count, args.labels)

    start = 0
    while start < count:
        members, size = offset_pointer(label_order, start), 1 if has_labels else count
        while start + size < count and args.labels[members[size]] == args.labels[members[0]]:
            size += 1
        bvh, _ = allocate_bvh(next_free_address, size, shapes.bound_count)
        for i in range(size):
            spatial_order[i] = members[i]
        sort_by_hilbert_index(sort_buffers, spatial_order, size, bounds)
        build_bvh(bvh, bounds.bounds, spatial_order, size)
        for i in range(size):
            bvh_entries[spatial_order[i]] = bvh.first_leaf + i
        group = _LabelGroup(size, members, spatial_order, bvh, buffer, bounds.bounds, bvh_entries, keep_mask)
        if is_soft:
            _decay_group(args, group, keys, tournament_tree)
        else:
            _suppress_group(args, group)
        start += size

    if is_soft:
        for i in range(count):
            score_order[i], keys[i] = i, make_descending_key(args.decayed_scores[i])
        sort_by_key(sort_buffers, score_order, count, keys)
    kept_count = 0
    for i in range(count):
        args.kept[kept_count] = index = score_order[i]
        kept_count += keep_mask[index] & (keys[index] != make_descending_key(-math.inf))  # that is padding
    return min(kept_count, args.max_kept)


@jit
def _suppress_group(args: NmsArgs, group: _LabelGroup) -> None:
    kept_count = 0
    for rank in range(group.size):
        index = group.score_order[rank]
        if kept_count < args.max_kept and contains_entry(group.bvh, group.bvh_entries[index]) and not args.cancelled[0]:
            kept_count += 1
            _prefetch_next_shapes(args, group, rank)
            for i in range(_keep_shape(args, group, index)):
                if group.buffer.values[i] > args.threshold:
                    remove_entry(group.bvh, group.bvh_entries[group.buffer.indices[i]])


@jit
def _prefetch_next_shapes(args: NmsArgs, group: _LabelGroup, rank: int) -> None:
    """Visiting shapes by score accesses memory at random, which the hardware prefetcher cannot predict."""
    near_index = group.score_order[min(rank + 2, group.size - 1)]
    far_index = group.score_order[min(rank + 6, group.size - 1)]
    prefetch(offset_pointer(group.bvh_entries, far_index))
    prefetch(offset_pointer(group.bounds, near_index * group.bvh.bound_count))
    prefetch(offset_pointer(args.shapes.data, near_index * args.shapes.width))
    prefetch_parent(group.bvh, group.bvh_entries[near_index])


@jit
def _decay_group(args: NmsArgs, group: _LabelGroup, keys: Int64Pointer, tournament_tree: Int64Pointer) -> None:
    """A tournament tree finds the highest score. Scores only decrease, so a key is updated lazily, at the root."""
    scores, size, kept_count = args.decayed_scores, group.size, 0
    for i in range(size):
        tournament_tree[size + i] = group.spatial_order[i]
    for node in range(size - 1, 0, -1):
        _update_node(tournament_tree, keys, node)
    while kept_count < args.max_kept and keys[tournament_tree[1]] != _FINISHED_KEY and not args.cancelled[0]:
        index = tournament_tree[1]
        if scores[index] <= args.threshold:
            keys[index] = _FINISHED_KEY
        elif keys[index] != make_descending_key(scores[index]):
            keys[index] = make_descending_key(scores[index])
        else:
            keys[index], kept_count = _FINISHED_KEY, kept_count + 1
            for i in range(_keep_shape(args, group, index)):
                candidate = group.buffer.indices[i]
                scores[candidate] *= group.buffer.values[i]
                if scores[candidate] <= args.threshold:
                    remove_entry(group.bvh, group.bvh_entries[candidate])
        node = (size + group.bvh_entries[index] - group.bvh.first_leaf) // 2
        while node:
            _update_node(tournament_tree, keys, node)
            node //= 2


@jit
def _update_node(tournament_tree: Int64Pointer, keys: Int64Pointer, node: int) -> None:
    """Store the child with the lower key at `node`. Ties go to the lower index."""
    a, b = tournament_tree[2 * node], tournament_tree[2 * node + 1]
    tournament_tree[node] = a if (keys[a] < keys[b]) | ((keys[a] == keys[b]) & (a < b)) else b


@jit
def _keep_shape(args: NmsArgs, group: _LabelGroup, index: int) -> int:
    """Keep shape `index`, evaluate it against its remaining candidates into `group.buffer`, and return their count."""
    group.keep_mask[index] = True
    remove_entry(group.bvh, group.bvh_entries[index])
    shapes = args.shapes
    query = offset_pointer(shapes.data, index * shapes.width)
    bounds = offset_pointer(group.bounds, index * shapes.bound_count)
    count = gather_candidates(group.buffer, group.bvh, group.spatial_order, shapes.data, query, bounds)
    if count:
        evaluate_candidates(group.buffer, count)
    return count
