"""A cache-blocked 2-D loop, for operands that every row reads, such as the second list of shapes of a pairwise matrix.

A block is `lane_count` consecutive columns: one SIMD vector. A tile is a range of blocks. A slot is the stack memory
that caches one hoisted (row-invariant) value for one block.
"""

from collections.abc import Sequence
from itertools import product

import torch
from llvmlite import ir

from ....utils.numba_compat import cgutils
from ..loop_emitter import NodeValues
from .row_loop import CodegenContext, RowEmitter
from .vector_ops import I64, LLVM_TYPES, Value

_COLUMN_TILE_BYTES = 2**15  # the size of an L1 cache
_MIN_BLOCKS_PER_TILE = 16  # amortizes each row's setup, which every tile repeats


def emit_tiled_loop(
    context: CodegenContext, addresses: Sequence[Value], row_length: Value, row_count: Value, strides: Sequence[Value]
) -> None:
    """Emit a loop over tiles of columns, and within it a loop over `row_count` rows that are `strides` bytes apart.

    Fast-path nodes that depend only on row-invariant operands are computed once per tile, and reused by every row.
    """
    vectors, builder, nodes = context.vectors, context.vectors.builder, context.graph.nodes
    invariant_operands = {i for i, pattern in enumerate(context.access_patterns) if pattern.is_row_invariant}
    hoisted_ids = context.schedule.find_hoistable_nodes(context.graph.fast_variant.output_nodes, invariant_operands)
    # One slot per hoisted node and index along that node's vertex axes.
    slot_keys = [(node_id, index) for node_id in hoisted_ids for index in product(*map(range, nodes[node_id].axes))]
    dtypes = [torch.int32 if nodes[node_id].dtype == torch.bool else nodes[node_id].dtype for node_id, _ in slot_keys]
    block_bytes = vectors.lane_count * sum(dtype.itemsize for dtype in dtypes)
    blocks_per_tile = max(_COLUMN_TILE_BYTES // (block_bytes or _COLUMN_TILE_BYTES), _MIN_BLOCKS_PER_TILE)
    block_type = ir.LiteralStructType([ir.VectorType(LLVM_TYPES[dtype], vectors.lane_count) for dtype in dtypes])
    column_tile = cgutils.alloca_once(builder, block_type, blocks_per_tile)
    tile_length = I64(blocks_per_tile * vectors.lane_count)

    def get_slot_pointers(block_index: Value) -> NodeValues:
        return {
            key: cgutils.gep_inbounds(builder, vectors.offset_pointer(column_tile, block_index), 0, i)
            for i, key in enumerate(slot_keys)
        }

    def load_hoisted(block_index: Value) -> NodeValues:
        slots = get_slot_pointers(block_index)
        return {key: vectors.load_slot(slot, nodes[key[0]].dtype) for key, slot in slots.items()}

    with cgutils.for_range_slice(builder, I64(0), row_length, tile_length) as (start, _):
        stop = vectors.min_index(builder.add(start, tile_length), row_length)
        first_row = RowEmitter(context, addresses, row_length)
        for block_index, block_start in first_row.iterate_blocks(start, stop):
            with builder.if_then(vectors.is_full_block(builder.sub(row_length, block_start))):
                emitter = first_row.emit_nodes(hoisted_ids, block_start, None, {})
                for key, slot in get_slot_pointers(block_index).items():
                    vectors.store_slot(emitter.get_value(*key), slot)
        with cgutils.for_range(builder, row_count) as row:
            pairs = zip(addresses, strides, strict=True)
            row_addresses = [builder.add(address, builder.mul(row.index, stride)) for address, stride in pairs]
            RowEmitter(context, row_addresses, row_length).emit_loop(start, stop, load_hoisted)
