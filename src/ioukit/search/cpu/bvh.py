"""A 64-ary bounding-volume hierarchy (BVH) of axis-aligned boxes, from which entries can be removed.

Entry 0 is the root node. Node k has the child entries 64k + 1 to 64k + 64, which are nodes or, from `first_leaf` on,
shapes. A box is its lower ends and its negated upper ends, so a node's box is the element-wise minimum of its
children's. A box with NaN intersects nothing.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from ...compiler.codegen.llvm.vector_ops import I64, VectorBuilder
from ...runtime.cpu.intrinsics import arena_allocate, define_intrinsic, jit, offset_pointer, prefetch
from ...utils.numba_compat import leading_zeros, trailing_zeros
from .structs import Float32Pointer, Int64Pointer

ARITY = 64  # children per node: one bit each of a uint64
_ONE = np.uint64(1)


class BVH(NamedTuple):
    first_leaf: int
    node_count: int
    bound_count: int  # numbers per box: 4 or 6
    child_bounds: Float32Pointer  # (node_count, bound_count, ARITY)
    child_masks: Any  # per node, one bit per child that is present
    queue: Int64Pointer  # for a breadth-first traversal
    query_limits: Float32Pointer


@jit
def allocate_bvh(next_free_address: int, leaf_count: int, bound_count: int) -> tuple[BVH, int]:
    """Return an uninitialized BVH at `next_free_address`, and the address after it."""
    first_leaf, capacity = 1, ARITY
    while capacity < leaf_count:
        first_leaf, capacity = first_leaf + capacity, capacity * ARITY
    node_count = (first_leaf + leaf_count - 2) // ARITY + 1
    child_bounds, next_free_address = arena_allocate(next_free_address, node_count * bound_count * ARITY, np.float32)
    child_masks, next_free_address = arena_allocate(next_free_address, node_count, np.uint64)
    queue, next_free_address = arena_allocate(next_free_address, node_count + leaf_count, np.int64)
    query_limits, next_free_address = arena_allocate(next_free_address, bound_count, np.float32)
    return BVH(first_leaf, node_count, bound_count, child_bounds, child_masks, queue, query_limits), next_free_address


@jit
def build_bvh(bvh: BVH, bounds: Float32Pointer, order: Int64Pointer, leaf_count: int) -> None:
    """Make box `order[i]` of `bounds` leaf i. Adjacent leaves share a node, so `order` decides the query speed."""
    for node in range(bvh.node_count):
        bvh.child_masks[node] = 0
    for leaf in range(leaf_count):
        destination = _insert_entry(bvh, bvh.first_leaf + leaf)
        source = offset_pointer(bounds, order[leaf] * bvh.bound_count)
        for i in range(bvh.bound_count):
            destination[i * ARITY] = source[i]
    for node in range(bvh.node_count - 1, 0, -1):
        if bvh.child_masks[node]:
            destination, child_count = _insert_entry(bvh, node), ARITY - np.int64(leading_zeros(bvh.child_masks[node]))
            for i in range(bvh.bound_count):
                row, minimum = offset_pointer(_get_child_bounds(bvh, node), i * ARITY), np.float32(math.inf)
                for child in range(child_count):
                    minimum = row[child] if row[child] < minimum else minimum
                destination[i * ARITY] = minimum


@jit
def clear_bvh(bvh: BVH) -> None:
    """Make `bvh` empty, for `update_leaf` to fill."""
    for node in range(bvh.node_count):
        bvh.child_masks[node] = 0
    for i in range(bvh.node_count * bvh.bound_count * ARITY):
        bvh.child_bounds[i] = math.inf


@jit
def update_leaf(bvh: BVH, leaf: int, bounds: Float32Pointer) -> None:
    """Insert `leaf` or replace its box, and grow its ancestors to contain `bounds`."""
    entry = bvh.first_leaf + leaf
    while entry:
        destination = _insert_entry(bvh, entry)
        for i in range(bvh.bound_count):
            is_replaced = (entry >= bvh.first_leaf) | (bounds[i] < destination[i * ARITY])
            destination[i * ARITY] = bounds[i] if is_replaced else destination[i * ARITY]
        entry = _locate_entry(entry)[0]


@jit
def query_overlaps(bvh: BVH, bounds: Float32Pointer) -> tuple[Int64Pointer, int]:
    """Return the leaf entries whose boxes intersect `bounds`, in ascending order, and their count."""
    dimension_count, queue, limits = bvh.bound_count // 2, bvh.queue, bvh.query_limits
    for i in range(dimension_count):
        limits[i], limits[i + dimension_count] = -bounds[i + dimension_count], -bounds[i]
    queue[0], head, tail = 0, 0, 1
    while head < tail and queue[head] < bvh.first_leaf:
        node = queue[head]
        rows = _get_child_bounds(bvh, node)
        hits = bvh.child_masks[node] & _compare_children(rows, limits, 4)
        if bvh.bound_count == 6:
            hits &= _compare_children(offset_pointer(rows, 4 * ARITY), offset_pointer(limits, 4), 2)
        while hits:
            queue[tail] = node * ARITY + 1 + np.int64(trailing_zeros(hits))
            hits &= hits - _ONE
            tail += 1
        head += 1
    return offset_pointer(queue, head), tail - head


@jit
def prefetch_parent(bvh: BVH, entry: int) -> None:
    rows = _get_child_bounds(bvh, _locate_entry(entry)[0])
    for cache_line in range(bvh.bound_count * ARITY // 16):
        prefetch(offset_pointer(rows, 16 * cache_line))


@jit
def contains_entry(bvh: BVH, entry: int) -> bool:
    parent, _, bit = _locate_entry(entry)
    return bool(bvh.child_masks[parent] & bit)


@jit
def remove_entry(bvh: BVH, entry: int) -> None:
    """Remove `entry`, and each ancestor that this leaves empty."""
    while entry:
        parent, _, bit = _locate_entry(entry)
        bvh.child_masks[parent] &= ~bit
        entry = 0 if bvh.child_masks[parent] else parent


@jit
def _insert_entry(bvh: BVH, entry: int) -> Float32Pointer:
    """Mark `entry` as present, and return a pointer to its box, whose numbers are `ARITY` apart."""
    parent, child, bit = _locate_entry(entry)
    bvh.child_masks[parent] |= bit
    return offset_pointer(_get_child_bounds(bvh, parent), child)


@jit
def _get_child_bounds(bvh: BVH, node: int) -> Float32Pointer:
    return offset_pointer(bvh.child_bounds, node * bvh.bound_count * ARITY)


@jit
def _locate_entry(entry: int) -> tuple[int, int, Any]:
    """Return the parent node of `entry`, its index among the children, and its bit in their mask."""
    child = (entry - 1) % ARITY
    return (entry - 1) // ARITY, child, _ONE << np.uint64(child)


@define_intrinsic
def _compare_children(typing_context: Any, rows: Any, limits: Any, row_count: Any) -> Any:
    """Return one bit per child: whether `rows[i][child] <= limits[i]` for all i below `row_count`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = VectorBuilder(builder, ARITY, 0)
        rows = builder.bitcast(arguments[0], ir.VectorType(ir.FloatType(), ARITY).as_pointer())
        masks = []
        for i in range(row_count.literal_value):
            limit = vectors.splat(builder.load(builder.gep(arguments[1], [I64(i)])))
            masks.append(vectors.compare("<=", builder.load(builder.gep(rows, [I64(i)]), align=64), limit))
        return builder.bitcast(reduce(builder.and_, masks), I64)

    return types.uint64(rows, limits, row_count), emit
