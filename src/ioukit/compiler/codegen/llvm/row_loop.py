"""The innermost loop, which runs along one row of elements, one block at a time. A block has one element per lane."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from llvmlite import ir

from ....utils.numba_compat import cgutils
from ...ir import Graph, Op, Variant
from ...layout import AccessPattern
from ...scheduler import Schedule
from ..loop_emitter import Index, NodeValues
from .loops import LLVMLoopEmitter
from .memory import Accessor, GatherAccessor, StructAccessor, UnrolledVertexAccessor
from .vector_ops import F64, I64, LLVM_TYPES, Value, VectorBuilder

_BOOL = ir.IntType(1)


class CodegenContext(NamedTuple):
    """The state that all rows of a kernel share."""

    vectors: VectorBuilder
    graph: Graph
    schedule: Schedule
    access_patterns: Sequence[AccessPattern]  # of the inputs, and then of the outputs
    scalar_pointer: Value
    dynamic_lengths: Mapping[int, Value]  # by axis id
    scratch: Value


class RowEmitter:
    """Emits the loop over a row of `row_length` elements, which starts at `addresses` in the kernel's arrays.

    A `valid_count` is the number of elements left in the row, or None for a block that is known to be full.
    """

    def __init__(self, context: CodegenContext, addresses: Sequence[Value], row_length: Value) -> None:
        vectors, graph, patterns = context.vectors, context.graph, context.access_patterns
        self.context, self.vectors, self.builder = context, vectors, vectors.builder
        self.access_patterns, self.row_length = patterns, row_length
        self.input_count = len(patterns) - len(graph.outputs)
        self.float_type = LLVM_TYPES[graph.nodes[graph.outputs[0][0]].dtype]
        self.pointers = [
            self.builder.inttoptr(address, (F64 if pattern.is_accumulated else self.float_type).as_pointer())
            for address, pattern in zip(addresses, patterns, strict=True)
        ]
        self.loop_invariants = self._load_loop_invariants()
        # An output item that the whole row shares has one partial sum per lane. By array index and component.
        self.accumulators = {
            i: [cgutils.alloca_once_value(self.builder, vectors.make_constant(F64, 0.0)) for _ in range(pattern.width)]
            for i, pattern in enumerate(patterns)
            if pattern.is_accumulated and not pattern.is_strided and not pattern.axis
        }

    def emit_loop(
        self, start: Value, stop: Value, load_hoisted: Callable[[Value], NodeValues] = lambda block_index: {}
    ) -> None:
        """Emit the loop from element `start` to `stop`. `load_hoisted` returns a block's precomputed fast-path nodes.

        Each block runs the first of the graph's variants that is valid for it, except that a partial block never takes
        the fast path.
        """
        builder = self.builder
        for block_index, block_start in self.iterate_blocks(start, stop):
            valid_count = builder.sub(self.row_length, block_start)
            pending_flag = cgutils.alloca_once_value(builder, _BOOL(1))
            is_full = self.vectors.is_full_block(valid_count)
            for variant in self.context.graph.variants:
                match variant.path:
                    case "skip":  # emitted twice, so that a full block has no bounds checks
                        with builder.if_else(is_full) as (full_branch, partial_branch):
                            with full_branch:
                                self._emit_guarded_path(variant, block_start, None, pending_flag, {})
                            with partial_branch:
                                self._emit_guarded_path(variant, block_start, valid_count, pending_flag, {})
                    case "fast":
                        with builder.if_then(builder.and_(builder.load(pending_flag), is_full), likely=True):
                            self._emit_guarded_path(variant, block_start, None, pending_flag, load_hoisted(block_index))
                    case "general":
                        with builder.if_then(builder.load(pending_flag)):
                            self._emit_guarded_path(variant, block_start, valid_count, pending_flag, {})
        for i, accumulators in self.accumulators.items():
            self._accumulate_lanes(self.pointers[i], [builder.load(accumulator) for accumulator in accumulators])

    def iterate_blocks(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Emit a loop from element `start` to `stop`, and yield each block's index and first element.

        Unless an output is accumulated, the row's last block overlaps the previous one, so that it is full.
        """
        vectors, builder, block_size = self.vectors, self.builder, I64(self.vectors.lane_count)
        max_start = builder.sub(self.row_length, vectors.min_index(self.row_length, block_size))
        can_overlap = not any(pattern.is_accumulated for pattern in self.access_patterns)
        with cgutils.for_range_slice(builder, start, stop, block_size) as (block_start, block_index):
            yield block_index, vectors.min_index(block_start, max_start) if can_overlap else block_start

    def emit_nodes(
        self, output_nodes: Sequence[int], block_start: Value, valid_count: Value | None, hoisted: NodeValues
    ) -> LLVMLoopEmitter:
        """Emit `output_nodes` for the block at `block_start`, and return the emitter that holds their values."""
        context, precomputed = self.context, {**self.loop_invariants, **hoisted}
        accessors = [self._create_accessor(i, block_start, valid_count) for i in range(self.input_count)]
        emitter = LLVMLoopEmitter(
            self.vectors, context.schedule, context.dynamic_lengths, context.scratch, accessors, precomputed
        )
        emitter.emit_nodes(output_nodes)
        return emitter

    def _load_loop_invariants(self) -> NodeValues:
        """Load the inputs that are constant along the row before the loop, so that LLVM hoists their dependents."""
        vectors, graph, scalar_pointer = self.vectors, self.context.graph, self.context.scalar_pointer
        locations = {i: (scalar_pointer, node.scalar_index) for i, node in graph.find_nodes(Op.SCALAR).items()}
        for i, node in graph.find_nodes(Op.COMPONENT).items():
            if not self.access_patterns[node.operand].is_strided and not node.axes:
                locations[i] = self.pointers[node.operand], node.component
        return {
            (i, ()): vectors.splat(self.builder.load(vectors.offset_pointer(pointer, offset)))
            for i, (pointer, offset) in locations.items()
        }

    def _emit_guarded_path(
        self, variant: Variant, block_start: Value, valid_count: Value | None, pending_flag: Value, hoisted: NodeValues
    ) -> None:
        """Emit `variant`. If its conditions hold in every lane, it writes the outputs and clears `pending_flag`."""
        vectors, builder, outputs = self.vectors, self.builder, variant.outputs
        emitter = self.emit_nodes(variant.output_nodes, block_start, valid_count, hoisted)
        with builder.if_then(vectors.reduce_all([emitter.get_value(i) for i in variant.conditions]), likely=True):
            for i, pattern in enumerate(self.access_patterns[self.input_count :], self.input_count):
                if outputs is None and pattern.is_accumulated:
                    continue
                accessor = self._create_accessor(i, block_start, valid_count) if pattern.is_strided else None
                for index in emitter.iterate_axis(pattern.axis):
                    if outputs is None:
                        components = [vectors.make_constant(self.float_type, 0.0)] * pattern.width
                    else:
                        components = [emitter.get_value(node_id, index) for node_id in outputs[i - self.input_count]]
                    if accessor is None:
                        self._accumulate_shared_output(i, components, index, valid_count)
                    else:
                        self._write_strided_output(accessor, components, index, pattern.is_accumulated)
            builder.store(_BOOL(0), pending_flag)

    def _write_strided_output(
        self, accessor: Accessor, components: Sequence[Value], index: Index, is_accumulated: bool
    ) -> None:
        if is_accumulated:
            pairs = zip(accessor.load_components(index), components, strict=True)
            components = [self.builder.fadd(total, self.vectors.cast(term, F64)) for total, term in pairs]
        accessor.store_components(components, index)

    def _accumulate_shared_output(
        self, array_index: int, components: Sequence[Value], index: Index, valid_count: Value | None
    ) -> None:
        """Add the valid lanes of `components` to an output item that the whole row shares."""
        vectors, builder, pattern = self.vectors, self.builder, self.access_patterns[array_index]
        masked = (x if valid_count is None else vectors.mask_lanes(x, valid_count) for x in components)
        terms = [vectors.cast(x, F64) for x in masked]
        if pattern.axis:
            offset = vectors.scale_index(index[0], pattern.width)
            self._accumulate_lanes(vectors.offset_pointer(self.pointers[array_index], offset), terms)
        else:
            for term, accumulator in zip(terms, self.accumulators[array_index], strict=True):
                builder.store(builder.fadd(builder.load(accumulator), term), accumulator)

    def _accumulate_lanes(self, pointer: Value, components: Sequence[Value]) -> None:
        """Add the horizontal sum of `components[i]` to `pointer[i]`."""
        for i, component in enumerate(components):
            address = self.vectors.offset_pointer(pointer, i)
            self.builder.store(self.vectors.reduce_sum(self.builder.load(address), component), address)

    def _create_accessor(self, array_index: int, block_start: Value, valid_count: Value | None) -> Accessor:
        vectors, builder, pattern = self.vectors, self.builder, self.access_patterns[array_index]
        vertex_count = self.context.dynamic_lengths.get(pattern.axis, I64(pattern.axis or 1))
        stride = builder.mul(vertex_count, I64(pattern.width * pattern.is_strided))
        pointer = vectors.offset_pointer(self.pointers[array_index], builder.mul(block_start, stride))
        if not pattern.axis:
            return StructAccessor(vectors, pointer, pattern.width, valid_count)
        if pattern.is_strided and self.context.schedule.is_unrolled:
            structs = StructAccessor(vectors, pointer, pattern.axis * pattern.width, valid_count)
            return UnrolledVertexAccessor(structs, pattern.width)
        return GatherAccessor(vectors, pointer, pattern.width, stride, valid_count)
