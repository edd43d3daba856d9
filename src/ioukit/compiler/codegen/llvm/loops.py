"""The loop emitter for LLVM."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from llvmlite import ir

from ....utils.numba_compat import cgutils
from ...ir import Node
from ...scheduler import Schedule
from ..loop_emitter import Index, LoopEmitter, NodeValues, Vertex
from .memory import Accessor
from .vector_ops import I32, I64, LLVM_TYPES, Value, VectorBuilder


class LLVMLoopEmitter(LoopEmitter):
    """Loads each operand through its entry of `accessors`. `dynamic_lengths` has the length of each dynamic axis."""

    def __init__(
        self,
        vectors: VectorBuilder,
        schedule: Schedule,
        dynamic_lengths: Mapping[int, Value],
        scratch: Value,
        accessors: Sequence[Accessor],
        precomputed: NodeValues,
    ) -> None:
        super().__init__(schedule, precomputed)
        self.vectors, self.builder = vectors, vectors.builder
        self.dynamic_lengths, self.scratch = dynamic_lengths, scratch
        self._load_components = cache(lambda operand, index: accessors[operand].load_components(index))

    def emit_operation(self, node: Node, inputs: Sequence[Value]) -> Value:
        return self.vectors.emit_operation(node, inputs)

    def load_component(self, operand: int, component: int, index: Index) -> Value:
        return self._load_components(operand, index)[component]

    @contextmanager
    def emit_loop(self, axis: int) -> Iterator[Vertex]:
        with cgutils.for_range(self.builder, self._get_length(axis)) as loop:
            yield loop.index

    def convert_to_value(self, vertex: Vertex, dtype: torch.dtype) -> Value:
        scalar = I32(vertex) if isinstance(vertex, int) else self.builder.trunc(vertex, I32)
        return self.vectors.cast(self.vectors.splat(scalar), LLVM_TYPES[dtype])

    def convert_to_vertex(self, value: Value) -> Vertex:
        return self.builder.extract_element(value, I32(0))

    def shift_vertex(self, vertex: Vertex, shift: int, axis: int) -> Vertex:
        builder, last = self.builder, self.builder.sub(self._get_length(axis), I64(1))
        boundary, wrapped = (last, I64(0)) if shift > 0 else (I64(0), last)
        return builder.select(builder.icmp_signed("==", vertex, boundary), wrapped, builder.add(vertex, I64(shift)))

    def create_variable(self, initial_value: Value) -> Value:
        return cgutils.alloca_once_value(self.builder, initial_value)

    def read_variable(self, variable: Value) -> Value:
        return self.builder.load(variable)

    def write_variable(self, variable: Value, value: Value) -> None:
        self.builder.store(value, variable)

    def load_scratch(self, node_id: int, vertex: Vertex) -> Value:
        return self.vectors.load_slot(self._get_slot_pointer(node_id, vertex), self.nodes[node_id].dtype)

    def store_scratch(self, node_id: int, vertex: Vertex, value: Value) -> None:
        self.vectors.store_slot(value, self._get_slot_pointer(node_id, vertex))

    def _get_length(self, axis: int) -> Value:
        return self.dynamic_lengths.get(axis, I64(axis))

    def _get_slot_pointer(self, node_id: int, vertex: Vertex) -> Value:
        """Return a pointer into scratch, where the slots of one vertex are contiguous."""
        builder, schedule, lane_count = self.builder, self.schedule, self.vectors.lane_count
        dtype = self.nodes[node_id].dtype
        element_type = ir.IntType(schedule.slot_bytes * 8) if dtype == torch.bool else LLVM_TYPES[dtype]
        slot_offset = I64(schedule.slots[node_id] * schedule.slot_bytes)
        offset = builder.mul(
            builder.add(builder.mul(vertex, I64(schedule.scratch_bytes_per_vertex)), slot_offset), I64(lane_count)
        )
        pointer = self.vectors.offset_pointer(self.scratch, offset)
        return builder.bitcast(pointer, ir.VectorType(element_type, lane_count).as_pointer())
