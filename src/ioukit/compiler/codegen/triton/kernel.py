"""Prints a graph as a Triton kernel.

Each thread writes one item of each output. If many elements are summed into an item, they are divided among
`split_count` threads, each of which writes a separate partial sum. So there are no atomics, and results are
bitwise deterministic.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from ...ir import Graph, KernelSpec, Node, Op, Outputs
from ...scheduler import Schedule
from ..loop_emitter import NodeValues
from .printer import ItemPointer, SourceBuilder, TritonLoopEmitter, format_length


class IterationSpace(NamedTuple):
    """A kernel's broadcast pattern and index width. The sizes are run-time arguments."""

    # For each dimension, innermost first: whether each operand, and lastly the outputs, have a nonzero stride.
    is_strided: tuple[tuple[bool, ...], ...]
    needs_int64: bool  # whether an offset can reach 2³¹

    @property
    def index_dtype(self) -> str:
        return "tl.int64" if self.needs_int64 else "tl.int32"

    @property
    def output_dims(self) -> list[int]:
        return [dim for dim, flags in enumerate(self.is_strided) if flags[-1]]

    @property
    def reduction_dims(self) -> list[int]:
        return [dim for dim, flags in enumerate(self.is_strided) if not flags[-1]]

    @property
    def has_reduction(self) -> bool:
        """Whether several elements are summed into one output item."""
        return bool(self.reduction_dims)


def emit_source(spec: KernelSpec, graph: Graph, space: IterationSpace, block_size: int) -> str:
    """Return the source of the function `ioukit_kernel`, each program of which has `block_size` threads."""
    inputs = [f"input{i}" for i in range(len(spec.item_shapes))]
    outputs = [f"output{i}" for i in range(len(graph.outputs))]
    sizes = [f"size{dim}" for dim in range(len(space.is_strided))]
    integers = dict.fromkeys(["output_count", "reduction_size", "split_count", "scratch_size"], space.index_dtype)
    integers |= dict.fromkeys(sizes, space.index_dtype) | list_formula_integers(spec)
    parameters = [*inputs, *outputs, "scratch", *(f"{name}: {dtype}" for name, dtype in integers.items())]
    source = SourceBuilder(block_size)
    _KernelEmitter(source, spec, graph, space).emit_body()
    return "\n".join([f"def ioukit_kernel({', '.join(parameters)}):", *source.lines, ""])


def list_formula_integers(spec: KernelSpec) -> dict[str, str]:
    """Return the names and types of the parameters for the dynamic vertex counts and for the scalars' float64 bits."""
    lengths = dict.fromkeys(map(format_length, spec.dynamic_axes), "tl.int32")
    return lengths | {f"scalar{i}": "tl.int64" for i in range(spec.scalar_count)}


def emit_scalars(source: SourceBuilder, spec: KernelSpec) -> list[str]:
    zeros, indices = source.format_constant(0, torch.int64), range(spec.scalar_count)
    return [source.assign_variable(f"({zeros} + scalar{i}).to(tl.float64, bitcast=True)") for i in indices]


def emit_variants(
    source: SourceBuilder,
    spec: KernelSpec,
    graph: Graph,
    schedule: Schedule,
    item_pointers: Sequence[ItemPointer],
    scalars: Sequence[str],
) -> Iterator[tuple[TritonLoopEmitter, Outputs | None]]:
    """Emit the graph's variants as nested `if` and `else` branches, and yield within each for its outputs' use."""
    values: NodeValues = {(i, ()): scalars[node.scalar_index] for i, node in graph.find_nodes(Op.SCALAR).items()}
    with ExitStack() as else_scopes:
        for variant in graph.variants:
            emitter = TritonLoopEmitter(source, schedule, item_pointers, spec.dtype, values)
            emitter.emit_nodes(variant.output_nodes)
            if not variant.conditions:
                yield emitter, variant.outputs
                break
            condition = " & ".join(map(emitter.get_value, variant.conditions))
            with source.open_scope(f"if tl.min(({condition}).to(tl.int32), 0) != 0"):
                yield emitter, variant.outputs
            else_scopes.enter_context(source.open_scope("else"))


class _KernelEmitter:
    def __init__(self, source: SourceBuilder, spec: KernelSpec, graph: Graph, space: IterationSpace) -> None:
        self.source, self.spec, self.graph, self.space, self.schedule = source, spec, graph, space, Schedule(graph)
        self.output_axes = [spec.axes[i] for i in spec.grad_operand_indices] or [0] * len(graph.outputs)
        self.output_pointers: list[ItemPointer] = []
        self.accumulators: list[list[str]] = []  # per output and component
        self.scalars = emit_scalars(source, spec)

    def emit_body(self) -> None:
        source, block_size = self.source, self.source.block_size
        thread_count, lanes = "output_count * split_count", f"tl.arange(0, {block_size})"
        source.add_line(f"program = tl.program_id(0).to({self.space.index_dtype})")
        with ExitStack() as scopes:
            start = f"program * {block_size}"
            if self.schedule.needs_scratch:  # scratch limits the program count, so each program runs several blocks
                source.add_line(f"thread_scratch = scratch + program * scratch_size + {lanes}")
                grid_stride = f"tl.num_programs(0) * {block_size}"
                start = scopes.enter_context(source.emit_range_loop(start, thread_count, grid_stride))
            # An out-of-bounds thread repeats the last valid thread's work, so that loads need no mask.
            source.add_line(f"thread_mask = {start} + {lanes} < {thread_count}")
            source.add_line(f"thread = tl.minimum({start} + {lanes}, {thread_count} - 1)")
            for i, (output, axis) in enumerate(zip(self.graph.outputs, self.output_axes, strict=True)):
                pointer = source.assign_variable(f"output{i} + thread * ({len(output)} * {format_length(axis)})")
                self.output_pointers.append(ItemPointer(pointer, len(output)))
            if self.space.has_reduction:
                self._emit_reduction_loop()
            else:
                self._emit_element(self._unravel_index("thread", self.space.output_dims))

    def _emit_reduction_loop(self) -> None:
        source, space = self.source, self.space
        output_coordinates = self._unravel_index(source.assign_variable("thread % output_count"), space.output_dims)
        # An output with a vertex axis accumulates in its zero-initialized array, and any other in registers.
        self.accumulators = [
            [] if axis else [source.assign_variable(source.format_constant(0.0, torch.float64)) for _ in output]
            for output, axis in zip(self.graph.outputs, self.output_axes, strict=True)
        ]
        source.add_line("split = thread // output_count")
        with source.emit_range_loop(f"tl.full([], 0, {space.index_dtype})", "reduction_size", "split_count") as offset:
            source.add_line(f"element_mask = thread_mask & (split + {offset} < reduction_size)")
            reduction_index = source.assign_variable(f"tl.minimum(split + {offset}, reduction_size - 1)")
            self._emit_element(output_coordinates | self._unravel_index(reduction_index, space.reduction_dims))
        for pointer, accumulators in zip(self.output_pointers, self.accumulators, strict=True):
            for component, accumulator in enumerate(accumulators):
                self._store_output(pointer.format_address(component, ()), accumulator, "thread_mask")

    def _unravel_index(self, flat_index: str, dims: Sequence[int]) -> dict[int, str]:
        """Return the coordinates of `flat_index` along `dims`, which are ordered innermost first."""
        coordinates = {}
        for dim in dims[:-1]:
            coordinates[dim] = self.source.assign_variable(f"{flat_index} % size{dim}")
            flat_index = self.source.assign_variable(f"{flat_index} // size{dim}")
        return coordinates | dict.fromkeys(dims[-1:], flat_index)

    def _emit_element(self, coordinates: dict[int, str]) -> None:
        """Emit the formula for each thread's element at `coordinates`."""
        pointers = [self._emit_item_pointer(operand, coordinates) for operand in range(len(self.spec.axes))]
        for emitter, outputs in emit_variants(
            self.source, self.spec, self.graph, self.schedule, pointers, self.scalars
        ):
            self._write_outputs(emitter, outputs)

    def _emit_item_pointer(self, operand: int, coordinates: dict[int, str]) -> ItemPointer:
        item_index = "thread * 0"
        for dim, flags in reversed(list(enumerate(self.space.is_strided))):
            if flags[operand]:
                item_index = f"({item_index}) * size{dim} + {coordinates[dim]}"
        width, length = self.spec.count_components(operand), format_length(self.spec.axes[operand])
        pointer = self.source.assign_variable(f"input{operand} + ({item_index}) * ({width} * {length})")
        return ItemPointer(pointer, width)

    def _write_outputs(self, emitter: TritonLoopEmitter, outputs: Outputs | None) -> None:
        """Store or accumulate `outputs`, or zeros if it is None."""
        source, has_reduction = self.source, self.space.has_reduction
        if has_reduction and outputs is None:
            source.add_line("pass")
            return
        zeros = source.format_constant(0.0, self.spec.dtype)
        for i, (pointer, axis) in enumerate(zip(self.output_pointers, self.output_axes, strict=True)):
            for index in emitter.iterate_axis(axis):
                for component in range(pointer.width):
                    value = zeros if outputs is None else emitter.get_value(outputs[i][component], index)
                    address = pointer.format_address(component, index)
                    if not has_reduction:
                        self._store_output(address, value, "thread_mask")
                    elif axis:
                        total = f"{source.emit_load(address, torch.float64)} + {value}"
                        self._store_output(address, total, "element_mask")
                    else:
                        term = f"tl.where(element_mask, {value}.to(tl.float64), 0.0)"
                        source.add_line(f"{self.accumulators[i][component]} += {term}")

    def _store_output(self, address: str, value: str, mask: str) -> None:
        if self.spec.reduce_sum:  # the last scalar is the divisor
            inputs = [f"{value}.to(tl.float64)", self.scalars[-1]]
            value = self.source.emit_operation(Node(Op.DIV, torch.float64), inputs)
        self.source.emit_store(address, value, mask)
