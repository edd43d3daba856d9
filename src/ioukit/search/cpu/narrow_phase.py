"""Calls the traced kernels from native code: the bounds of many shapes, and one query against its candidates."""

import math
from typing import NamedTuple

import numpy as np

from ...runtime.cpu.intrinsics import (
    arena_allocate,
    call_function,
    copy_16_bytes,
    get_address,
    get_itemsize,
    jit,
    offset_pointer,
)
from .bvh import BVH, query_overlaps
from .structs import Float32Pointer, Int64Pointer, PairKernel, RealPointer, RowKernel, ShapeArray

# Each `allocate_` function returns its buffers at `next_free_address`, and the address after them.


class KernelWorkspace(NamedTuple):
    """One thread's copy of a kernel's argument block, and the address of its scratch buffer."""

    kernel: RowKernel
    arguments: Int64Pointer
    scratch: int


class BoundsBuffer(NamedTuple):
    """Holds the bounding boxes of consecutive shapes."""

    shapes: ShapeArray
    workspace: KernelWorkspace
    kernel_output: RealPointer
    bounds: Float32Pointer


class CandidateBuffer(NamedTuple):
    """Holds the candidates of one query, contiguously, and the pair kernel's results for them."""

    workspace: KernelWorkspace
    pair_kernel: PairKernel
    width: int
    indices: Int64Pointer
    data: RealPointer
    values: RealPointer


@jit
def allocate_bounds_buffer(next_free_address: int, shapes: ShapeArray, capacity: int) -> tuple[BoundsBuffer, int]:
    workspace, next_free_address = allocate_workspace(next_free_address, shapes.bounds_kernel)
    kernel_output, next_free_address = arena_allocate(next_free_address, capacity * shapes.bound_count, shapes.data)
    bounds, next_free_address = arena_allocate(next_free_address, capacity * shapes.bound_count, np.float32)
    return BoundsBuffer(shapes, workspace, kernel_output, bounds), next_free_address


@jit
def compute_bounds(buffer: BoundsBuffer, start: int, count: int) -> RealPointer:
    """Fill `buffer.bounds` for `count` shapes from index `start` on, and return a pointer to the first of them."""
    shapes, arguments = buffer.shapes, initialize_workspace(buffer.workspace)
    data = offset_pointer(shapes.data, start * shapes.width)
    if shapes.bounds_kernel.address:
        arguments[0], arguments[1] = get_address(data), get_address(buffer.kernel_output)
        call_kernel(buffer.workspace, count)
    for i in range(count * shapes.bound_count):  # rounding to float32 is monotonic, so no intersection is lost
        buffer.bounds[i] = buffer.kernel_output[i] if shapes.bounds_kernel.address else -math.inf
    return data


@jit
def allocate_candidate_buffer(
    next_free_address: int, pair_kernel: PairKernel, shapes: ShapeArray, capacity: int
) -> tuple[CandidateBuffer, int]:
    workspace, next_free_address = allocate_workspace(next_free_address, pair_kernel.kernel)
    capacity += pair_kernel.kernel.lane_count
    indices, next_free_address = arena_allocate(next_free_address, capacity, np.int64)
    data, next_free_address = arena_allocate(next_free_address, capacity * shapes.width, shapes.data)
    values, next_free_address = arena_allocate(next_free_address, capacity, shapes.data)
    return CandidateBuffer(workspace, pair_kernel, shapes.width, indices, data, values), next_free_address


@jit
def gather_candidates(
    buffer: CandidateBuffer,
    bvh: BVH,
    order: Int64Pointer,
    shapes: RealPointer,
    query: RealPointer,
    bounds: Float32Pointer,
) -> int:
    """Copy the `shapes` whose boxes intersect `bounds` into `buffer`, set the kernel's arguments, and return the count.

    `order` is the one that built `bvh`.
    """
    entries, count = query_overlaps(bvh, bounds)
    pair_kernel, arguments = buffer.pair_kernel, buffer.workspace.arguments
    width = buffer.width
    for i in range(pad_to_lanes(buffer, count)):
        buffer.indices[i] = index = order[entries[min(i, count - 1)] - bvh.first_leaf]
        copy_item(offset_pointer(shapes, index * width), offset_pointer(buffer.data, i * width), width)
    arguments[pair_kernel.query_slot] = get_address(query)
    arguments[pair_kernel.candidates_slot] = get_address(buffer.data)
    arguments[pair_kernel.values_slot] = get_address(buffer.values)
    return count


@jit
def copy_item(source: RealPointer, destination: RealPointer, width: int) -> None:
    """Copy `width` numbers, which must fill at least 16 bytes, as those of every shape do."""
    step = 16 // get_itemsize(source)
    offset, last_offset = 0, width - step
    copy_16_bytes(offset_pointer(source, last_offset), offset_pointer(destination, last_offset))
    while offset < last_offset:
        copy_16_bytes(offset_pointer(source, offset), offset_pointer(destination, offset))
        offset += step


@jit
def pad_to_lanes(buffer: CandidateBuffer, count: int) -> int:
    """Round `count` up to whole vectors. A partial vector would take the kernel's slow path, so a shape is repeated."""
    lane_count = buffer.workspace.kernel.lane_count
    return (count + lane_count - 1) & -lane_count


@jit
def evaluate_candidates(buffer: CandidateBuffer, count: int) -> None:
    call_kernel(buffer.workspace, pad_to_lanes(buffer, count))


@jit
def initialize_workspace(workspace: KernelWorkspace) -> Int64Pointer:
    """Copy the kernel's argument template into `workspace`, and return the copy."""
    for i in range(workspace.kernel.word_count):
        workspace.arguments[i] = workspace.kernel.arguments[i]
    if workspace.kernel.scratch_offset:
        workspace.arguments[workspace.kernel.scratch_offset] = workspace.scratch
    return workspace.arguments


@jit
def call_kernel(workspace: KernelWorkspace, count: int) -> None:
    arguments = workspace.arguments
    scalars = offset_pointer(arguments, workspace.kernel.scalars_offset)
    call_function(workspace.kernel.address, (arguments, scalars, count, 1, arguments))  # one row has no row strides


@jit
def allocate_workspace(next_free_address: int, kernel: RowKernel) -> tuple[KernelWorkspace, int]:
    arguments, next_free_address = arena_allocate(next_free_address, kernel.word_count, np.int64)
    scratch, next_free_address = arena_allocate(next_free_address, kernel.scratch_bytes, np.uint8)
    return KernelWorkspace(kernel, arguments, get_address(scratch)), next_free_address
