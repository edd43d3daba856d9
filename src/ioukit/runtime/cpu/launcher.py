"""Allocates a CPU kernel's outputs and runs it, on several threads if the launch is large."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ...compiler.codegen.llvm.abi import DriverHeader
from ...compiler.formula import Formula, get_result_shape
from ...compiler.ir import MAX_STATIC_AXIS_LENGTH, KernelSpec
from ...compiler.layout import ArraySpec, OperandShapes, Shape, plan_layout
from ..backend import LaunchRequest
from ..thread_pool import MAX_UNINTERRUPTIBLE_OPERATIONS, CancelFlag, run_parallel
from .huge_pages import advise_huge_pages
from .loader import load_kernel

_MIN_COST_PER_THREAD = 32768  # below this, waking a thread costs more than it saves
# `empty_like` and `new_empty` allocate faster than `torch.empty`.
_SCALAR_TEMPLATES = {dtype: torch.empty((), dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float64)}


def launch(request: LaunchRequest) -> list[Tensor]:
    """Return the outputs of `request`, from one dense kernel."""
    formula, _, _, needs_grad, reduce_sum, _, output_shape, _ = request
    inputs, scalars = request.get_kernel_inputs()
    dtype, arrays, shapes = inputs[0].dtype, [], []
    for tensor in inputs:
        arrays.append(tensor.contiguous())
        shapes.append(tensor.shape)
    plan = _get_plan(formula, dtype, needs_grad, reduce_sum, output_shape, *shapes)
    for index in plan.grad_operand_indices:
        arrays.append(torch.empty_like(arrays[index]))
    if reduce_sum:
        arrays += map(torch.empty_like, plan.sum_templates)
    elif not plan.grad_operand_indices:
        arrays.append(_SCALAR_TEMPLATES[dtype].new_empty(plan.output_shape))
    outputs = arrays[len(inputs) :]
    if not plan.element_count:
        return [output.zero_() for output in outputs]
    if plan.is_chunked:
        for output in outputs:  # every large launch is chunked
            advise_huge_pages(output)
        plan.run_chunks(arrays, scalars)
    else:
        plan.run_range(arrays, scalars, 0, plan.element_count)
    return outputs


class LaunchPlan:
    """Everything that follows from a request's options and the shapes of its inputs."""

    def __init__(
        self,
        formula: Formula,
        dtype: torch.dtype,
        needs_grad: tuple[bool, ...],
        reduce_sum: bool,
        output_shape: Shape | None,
        *input_shapes: Shape,
    ) -> None:
        shapes = OperandShapes.from_shapes(formula, input_shapes)
        self.grad_operand_indices = tuple(i for i, flag in enumerate(needs_grad) if flag)
        spec = KernelSpec(formula, dtype, self.grad_operand_indices, reduce_sum, shapes.axes)
        values = ArraySpec(output_shape or shapes.broadcast_shape, get_result_shape(formula))
        self.output_shape = values.batch_shape + values.item_shape
        self.sum_templates = [_SCALAR_TEMPLATES[dtype]] * spec.sum_count
        self.element_count, self.dynamic_lengths = math.prod(shapes.broadcast_shape), shapes.dynamic_lengths
        if not self.element_count:  # an image with no objects must not stall training with a compile
            return

        inputs = list(map(ArraySpec, shapes.batch_shapes, shapes.item_shapes, spec.axes))
        outputs = [inputs[i] for i in self.grad_operand_indices] if needs_grad or reduce_sum else [values]
        outputs = [x._replace(is_accumulated=math.prod(x.batch_shape) != self.element_count) for x in outputs]
        arrays = inputs + outputs + [ArraySpec((), is_accumulated=True)] * spec.sum_count
        self.access_patterns, self._stride_table = plan_layout(shapes.broadcast_shape, arrays, dtype.itemsize)
        self.kernel = load_kernel(spec, self.access_patterns)
        max_length = max(self.dynamic_lengths, default=0)
        self.scratch_bytes = self.kernel.scratch_bytes_per_vertex * max_length
        self._prepare_packing(spec)

        self.operations_per_element = sum(
            count * math.prod(max_length if axis > MAX_STATIC_AXIS_LENGTH else axis for axis in axes)
            for axes, count in self.kernel.node_counts.items()
        )
        self._operation_count = self.element_count * self.operations_per_element
        max_chunk_count = self.element_count // 8  # so that a chunk fills the vector lanes
        self._max_thread_count = (
            min(self.element_count * shapes.element_cost // _MIN_COST_PER_THREAD, max_chunk_count) or 1
        )
        self._min_chunk_count = min(self._operation_count // MAX_UNINTERRUPTIBLE_OPERATIONS, max_chunk_count) + 1
        is_long = self._operation_count > MAX_UNINTERRUPTIBLE_OPERATIONS
        self.is_chunked = self._max_thread_count > 1 or is_long or any(output.is_accumulated for output in outputs)

    def run_range(self, arrays: Sequence[Tensor], scalars: Sequence[float], start: int, stop: int) -> None:
        """Run the elements from `start` to `stop` on this thread."""
        if self.dynamic_lengths:
            scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device="cpu")
            scalars = (*scalars, scratch.data_ptr(), *self.dynamic_lengths)
        addresses = map(Tensor.data_ptr, arrays)
        self.kernel.run_driver(self._pack(start, stop, self._constant_header, *addresses, *scalars, self._stride_table))

    def run_chunks(self, arrays: Sequence[Tensor], scalars: Sequence[float]) -> None:
        """Run all elements. Each thread takes consecutive chunks, and can be cancelled between them.

        An accumulated array has a partial sum per thread. A full reduction has one per chunk: the driver overwrites it.
        """
        thread_count = min(torch.get_num_threads(), self._max_thread_count)
        chunks_per_thread = -(-self._min_chunk_count // thread_count)
        chunk_count, first_sum = thread_count * chunks_per_thread, len(arrays) - len(self.sum_templates)
        partial_sums = {
            i: [torch.zeros_like(arrays[i], dtype=torch.float64) for _ in range(thread_count)]
            if i < first_sum
            else [torch.zeros_like(arrays[i]) for _ in range(chunk_count)]
            for i, pattern in enumerate(self.access_patterns)
            if pattern.is_accumulated and (i < first_sum or chunk_count > 1)
        }

        def run_thread(thread_index: int, cancelled: CancelFlag) -> None:
            for chunk_index in range(thread_index * chunks_per_thread, (thread_index + 1) * chunks_per_thread):
                if cancelled[0]:
                    return
                chunk_arrays = list(arrays)
                for i, sums in partial_sums.items():
                    chunk_arrays[i] = sums[thread_index if i < first_sum else chunk_index]
                start, stop = (self.element_count * i // chunk_count for i in (chunk_index, chunk_index + 1))
                self.run_range(chunk_arrays, scalars, start, stop)

        run_parallel(run_thread, thread_count, self._operation_count)
        for i, (first, *others) in partial_sums.items():
            arrays[i].copy_(sum(others, first.double()))

    def _prepare_packing(self, spec: KernelSpec) -> None:
        layout = self.kernel.argument_layout
        _, _, *constants = DriverHeader(
            start=0,
            stop=0,
            kernel_address=self.kernel.address,
            array_count=layout.array_count,
            sum_count=spec.sum_count,
            scalars_offset=layout.scalars_offset,
            scalar_count=layout.scalar_count,
            stride_table_offset=layout.word_count,
            itemsize=spec.dtype.itemsize,
            is_tiled=any(pattern.is_row_invariant for pattern in self.access_patterns),
        )
        self._constant_header = header = struct.pack(f"{len(constants)}q", *constants)
        self._pack = struct.Struct(f"2q{len(header)}s{layout.struct_format}{len(self._stride_table)}s").pack


_get_plan = lru_cache(4096)(LaunchPlan)
