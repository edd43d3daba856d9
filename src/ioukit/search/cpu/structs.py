"""The argument structs of the native search routines.

In memory, a struct is its fields in order, 8 bytes each. A field with an `Annotated` type is a pointer to that dtype.
"""

from typing import Annotated, Any, NamedTuple

Int64Pointer = Annotated[Any, "int64"]
UInt64Pointer = Annotated[Any, "uint64"]
BoolPointer = Annotated[Any, "uint8"]
Float32Pointer = Annotated[Any, "float32"]
Float64Pointer = Annotated[Any, "float64"]
RealPointer = Annotated[Any, "real"]  # to the dtype of the shapes


class RowKernel(NamedTuple):
    """A traced kernel, and a template of its argument block as `ArgumentLayout` defines it."""

    address: int
    arguments: Int64Pointer
    word_count: int
    scalars_offset: int
    scratch_offset: int  # or 0
    scratch_bytes: int
    lane_count: int


class ShapeArray(NamedTuple):
    """Contiguous shapes, and the kernel that computes their bounding boxes."""

    bounds_kernel: RowKernel  # with an address of 0, every bounding box is infinite
    bound_count: int  # numbers per bounding box: 4 or 6
    width: int  # numbers per shape
    data: RealPointer
    size: int  # shapes per batch


class PairKernel(NamedTuple):
    """A kernel that evaluates one query shape against a row of candidates, and the indices of its array arguments."""

    kernel: RowKernel
    query_slot: int
    candidates_slot: int
    values_slot: int  # holds `grad_output` in a backward kernel, whose gradients take the slots after it


class TileRange(NamedTuple):
    """One thread's work: every query against a range of the tiles into which the candidates are split."""

    pair_kernel: PairKernel
    queries: ShapeArray
    candidates: ShapeArray
    tile_size: int
    start_tile: int
    stop_tile: int
    cancelled: Int64Pointer  # another thread sets it to 1 to end the routine early


class StridedMatrix(NamedTuple):
    data: RealPointer
    batch_stride: int
    query_stride: int
    candidate_stride: int


class ForwardArgs(NamedTuple):
    tiles: TileRange
    values: StridedMatrix  # initially zero


class BackwardArgs(NamedTuple):
    """The routine adds to the gradients. A slot of 0 marks one that is not required."""

    tiles: TileRange
    grad_output: StridedMatrix
    query_gradients: Float64Pointer
    query_gradient_slot: int
    candidate_gradients: Float64Pointer
    candidate_gradient_slot: int


class BestMatchArgs(NamedTuple):
    """All four outputs are initially zero."""

    tiles: TileRange
    query_values: RealPointer
    query_indices: Int64Pointer
    candidate_values: RealPointer
    candidate_indices: Int64Pointer


class StridedLookup(NamedTuple):
    table: RealPointer  # or null
    batch_stride: int
    row_stride: int
    column_stride: int
    class_stride: int
    class_count: int
    labels: Int64Pointer
    label_batch_stride: int
    label_row_stride: int
    label_column_stride: int


class BatchedBounds(NamedTuple):
    data: Float32Pointer  # or null
    batch_stride: int
    bound_count: int


class RankingArgs(NamedTuple):
    """A `PairScores`, and one thread's range of the rows of all batches. The outputs start as if no pair counted."""

    kernel: RowKernel
    operands: Int64Pointer  # four numbers each: its address, its batch stride, its width, and whether it is per column
    operand_count: int
    lookup: StridedLookup
    row_count: int
    column_count: int
    start_row: int
    stop_row: int
    k: int
    row_bounds: BatchedBounds
    column_bounds: BatchedBounds
    limit: float
    cancelled: Int64Pointer
    row_mask: BoolPointer  # or null, as the next two may be
    column_mask: BoolPointer
    counts: Int64Pointer
    top_values: RealPointer
    top_indices: Int64Pointer
    column_values: RealPointer  # or null
    column_indices: Int64Pointer


class GroupedShapes(NamedTuple):
    shapes: ShapeArray  # whose `size` is that of the largest group
    indices: Int64Pointer  # into `shapes`, with each group's adjacent
    starts: Int64Pointer  # each group's first position in `indices`
    sizes: Int64Pointer


class SparsePairsArgs(NamedTuple):
    """The routine returns the number of pairs above `threshold`. It has written them all if they fit `capacity`."""

    pair_kernel: PairKernel
    rows: GroupedShapes
    columns: GroupedShapes
    group_count: int
    threshold: float
    capacity: int
    pair_rows: Int64Pointer
    pair_columns: Int64Pointer
    pair_values: RealPointer
    cancelled: Int64Pointer


class MergeArgs(NamedTuple):
    """A `MergeRequest` of float64 shapes, and then the arrays of its `MergeState`."""

    pair_kernel: PairKernel
    combine_kernel: RowKernel
    shapes: ShapeArray
    threshold: float
    is_fusion: int
    cancelled: Int64Pointer
    labels: Int64Pointer
    leaders: Int64Pointer
    merged_shapes: Float64Pointer
    weight_sums: Float64Pointer
    member_counts: Int64Pointer


class MatchArgs(NamedTuple):
    """The arrays of `match_greedily`, with one bit per level. The last three are initially zero."""

    pair_count: int
    order: Int64Pointer
    rows: Int64Pointer
    columns: Int64Pointer
    is_reusable: BoolPointer
    allowed_bits: UInt64Pointer
    matched_bits: UInt64Pointer
    row_bits: UInt64Pointer  # the levels at which each row is taken
    column_bits: UInt64Pointer


class NmsArgs(NamedTuple):
    """An `NmsRequest`. The routine returns the number of indices that it has written to `kept`."""

    pair_kernel: PairKernel
    shapes: ShapeArray
    float64_scores: Float64Pointer  # exactly one of these two is not null
    float32_scores: Float32Pointer
    labels: Int64Pointer  # or null
    threshold: float
    max_kept: int
    kept: Int64Pointer
    decayed_scores: Float64Pointer  # receives every shape's score under Soft-NMS, and is null otherwise
    cancelled: Int64Pointer  # another thread sets it to 1 to end the routine early
