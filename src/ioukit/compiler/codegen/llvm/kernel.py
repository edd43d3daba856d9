"""Emits a graph as the LLVM function that the driver calls."""

from collections.abc import Sequence

from llvmlite import ir

from ....utils.numba_compat import cgutils
from ...ir import MAX_STATIC_AXIS_LENGTH, Graph, KernelSpec
from ...layout import AccessPattern
from ...scheduler import Schedule
from .abi import ArgumentLayout
from .row_loop import CodegenContext, RowEmitter
from .tiled_loop import emit_tiled_loop
from .vector_ops import F64, I64, Value, VectorBuilder

_BYTE, _WORD_POINTER = ir.IntType(8), I64.as_pointer()
_KERNEL_TYPE = ir.FunctionType(ir.VoidType(), [_WORD_POINTER, F64.as_pointer(), I64, I64, _WORD_POINTER])


def emit_module(
    spec: KernelSpec, graph: Graph, access_patterns: Sequence[AccessPattern], lane_count: int, segment_bytes: int
) -> tuple[str, str]:
    """Return the text of an unoptimized LLVM module, and the name of its function.

    The function takes pointers to the addresses and to the scalars of an `ArgumentLayout`, and a row's length. A tiled
    kernel also reads the last two arguments: the row count, and a pointer to each array's stride between rows.
    `lane_count` and `segment_bytes` are those of `VectorBuilder`.
    """
    module = ir.Module()
    function = ir.Function(module, _KERNEL_TYPE, "rows")
    builder = ir.IRBuilder(function.append_basic_block())
    vectors, schedule = VectorBuilder(builder, lane_count, segment_bytes), Schedule(graph)
    address_pointer, scalar_pointer, row_length, row_count, stride_pointer = function.args
    array_count, dynamic_axes = len(access_patterns), spec.dynamic_axes

    def load_words(pointer: Value, word_count: int) -> list[Value]:
        return [builder.load(vectors.offset_pointer(pointer, i)) for i in range(word_count)]

    if dynamic_axes:
        layout = ArgumentLayout(array_count, spec.scalar_count, len(dynamic_axes))
        tail = vectors.offset_pointer(scalar_pointer, layout.scratch_offset - layout.scalars_offset)
        scratch, *lengths = load_words(builder.bitcast(tail, _WORD_POINTER), layout.word_count - layout.scratch_offset)
        scratch = builder.inttoptr(scratch, _BYTE.as_pointer())
    else:
        scratch_bytes = schedule.scratch_bytes_per_vertex * lane_count * MAX_STATIC_AXIS_LENGTH
        scratch, lengths = cgutils.alloca_once(builder, _BYTE, scratch_bytes), []
        scratch.align = 64
    dynamic_lengths = dict(zip(dynamic_axes, lengths, strict=True))
    context = CodegenContext(vectors, graph, schedule, access_patterns, scalar_pointer, dynamic_lengths, scratch)
    addresses = load_words(address_pointer, array_count)
    if any(pattern.is_row_invariant for pattern in access_patterns):
        emit_tiled_loop(context, addresses, row_length, row_count, load_words(stride_pointer, array_count))
    else:
        RowEmitter(context, addresses, row_length).emit_loop(I64(0), row_length)
    builder.ret_void()
    return str(module), function.name
