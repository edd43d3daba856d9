"""Allocates a Triton kernel's outputs and launches it. Nothing here synchronizes with the device."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ...compiler.codegen.triton.kernel import IterationSpace
from ...compiler.formula import Formula, get_compute_dtype
from ...compiler.ir import KernelSpec
from ...compiler.layout import OperandShapes, Shape, coalesce_dimensions
from ..backend import LaunchRequest
from .loader import load_kernel
from .triton_function import bitcast_to_int64, get_warp_size

_THREAD_COUNT = 2**18  # fills a large GPU. It is fixed so that the rounding of a sum does not depend on the device
_MAX_PARTIAL_SUM_VALUES = 32 * _THREAD_COUNT
_MAX_PROGRAM_COUNT = 2**31 - 1


def launch(request: LaunchRequest) -> list[Tensor]:
    """Return the outputs of `request`, which may ask for a sum or for gradients but not for both."""
    inputs, scalars = request.get_kernel_inputs()
    inputs = [tensor.contiguous() for tensor in inputs]
    first, shapes = inputs[0], [tensor.shape for tensor in inputs]
    options = request.needs_grad, request.reduce_sum, request.output_shape
    plans = _get_plans(request.formula, get_compute_dtype(first), first.get_device(), *options, *shapes)
    if len(plans) == 1:
        return plans[0].run(inputs, scalars)
    outputs = [output for plan in plans for output in plan.run(inputs, scalars)]
    gradients = dict(zip((i for plan in plans for i in plan.spec.grad_operand_indices), outputs, strict=True))
    return [gradients[i] for i in sorted(gradients)]


@lru_cache(4096)
def _get_plans(
    formula: Formula,
    dtype: torch.dtype,
    device_index: int,
    needs_grad: tuple[bool, ...],
    reduce_sum: bool,
    output_shape: Shape | None,
    *input_shapes: Shape,
) -> list["LaunchPlan"]:
    """Return one plan per batch shape among the outputs."""
    shapes = OperandShapes.from_shapes(formula, input_shapes)
    grad_indices: dict[Shape, list[int]] = {}
    for i, flag in enumerate(needs_grad):
        if flag:
            grad_indices.setdefault(shapes.batch_shapes[i], []).append(i)
    value_shape = () if reduce_sum else shapes.broadcast_shape if output_shape is None else output_shape
    return [
        LaunchPlan(KernelSpec(formula, dtype, tuple(indices), reduce_sum, shapes.axes), shapes, shape, device_index)
        for shape, indices in (grad_indices or {value_shape: []}).items()
    ]


class LaunchPlan:
    """One launch, whose outputs all have `batch_shape`."""

    def __init__(self, spec: KernelSpec, shapes: OperandShapes, batch_shape: Shape, device_index: int) -> None:
        self.spec, self.element_count = spec, math.prod(shapes.broadcast_shape)
        item_shapes = [shapes.item_shapes[i] for i in spec.grad_operand_indices] or [()] * spec.formula.result_count
        self.output_shapes = [(*batch_shape, *item_shape) for item_shape in item_shapes]
        if not self.element_count:
            return
        dimensions = coalesce_dimensions(shapes.broadcast_shape, [*shapes.batch_shapes, batch_shape])
        dimensions = dimensions or [(1, (*[True] * len(shapes.batch_shapes), not spec.reduce_sum))]
        output_count, max_width = math.prod(batch_shape), max(map(math.prod, shapes.item_shapes))
        reduction_size = self.element_count // output_count
        # Each output is split into as many partial sums as keep the threads busy.
        max_split_count = min(_THREAD_COUNT // output_count, _MAX_PARTIAL_SUM_VALUES // (output_count * max_width))
        self.split_count = min(reduction_size, max_split_count) or 1
        needs_int64 = (self.element_count + 2 * _THREAD_COUNT) * max_width >= 2**31
        space = IterationSpace(tuple(is_strided for _, is_strided in dimensions), needs_int64)
        self.kernel = kernel = load_kernel(spec, space, get_warp_size(device_index))
        block_count = -(-output_count * self.split_count // kernel.block_size)
        self.scratch_size = kernel.get_scratch_size(shapes)
        self.program_count = kernel.limit_program_count(block_count, self.scratch_size)
        if self.program_count > _MAX_PROGRAM_COUNT:
            raise ValueError(f"{output_count:,} results exceed the limit of one launch")
        # The gradient of a variable-length operand is accumulated in memory, and all others in registers.
        self.accumulates_in_memory = [space.has_reduction and bool(spec.axes[i]) for i in spec.grad_operand_indices]
        self.accumulates_in_memory = self.accumulates_in_memory or [False] * len(item_shapes)
        sizes = [size for size, _ in dimensions]
        self.integers = (
            output_count,
            reduction_size,
            self.split_count,
            self.scratch_size,
            *sizes,
            *shapes.dynamic_lengths,
        )

    def run(self, inputs: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor]:
        spec, first = self.spec, inputs[0]
        dtypes = [inputs[i].dtype for i in spec.grad_operand_indices] or [spec.dtype] * len(self.output_shapes)
        if not self.element_count:
            return [
                first.new_zeros(shape, dtype=dtype) for shape, dtype in zip(self.output_shapes, dtypes, strict=True)
            ]
        layouts = zip(self.output_shapes, dtypes, self.accumulates_in_memory, strict=True)
        outputs = [self._allocate_output(first, *layout) for layout in layouts]
        scratch = self.kernel.allocate_scratch(first, self.program_count * self.scratch_size)
        integers = *self.integers, *bitcast_to_int64(scalars)
        self.kernel.function.launch(self.program_count, (*inputs, *outputs, scratch), integers)
        if self.split_count > 1:
            outputs = [partial_sums.sum(0) for partial_sums in outputs]
        return [x if x.dtype is dtype else x.to(dtype) for x, dtype in zip(outputs, dtypes, strict=True)]

    def _allocate_output(self, template: Tensor, shape: Shape, dtype: torch.dtype, is_accumulated: bool) -> Tensor:
        if self.split_count > 1:
            shape, dtype = (self.split_count, *shape), self.spec.dtype
        if is_accumulated:
            return template.new_zeros(shape, dtype=torch.float64)
        return template.new_empty(shape, dtype=dtype)
