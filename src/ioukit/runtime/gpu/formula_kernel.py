"""Launches a hand-written Triton kernel that evaluates a traced formula on items of its own choice."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from typing import Any

from torch import Tensor

from ...compiler.codegen.triton.device_function import emit_source
from ...compiler.formula import Formula, get_compute_dtype
from ...compiler.ir import KernelSpec
from ...compiler.layout import OperandShapes
from ...compiler.scheduler import Schedule
from ...compiler.tracer import trace_kernel
from ..thread_pool import submit
from .loader import Kernel, define_function
from .triton_function import TritonFunction, bitcast_to_int64, get_warp_size


class FormulaKernel:
    """Wraps `body(evaluate_formula, formula_arguments, block_size, *helpers, *tensors, *integers)`. See `emit_source`.

    A block has one element per thread. Each integer parameter is annotated with its Triton type. `helpers` are
    further Triton functions. If the body `has_grid_stride_loop`, fewer programs may run, to limit scratch memory.
    """

    def __init__(
        self,
        body: Callable[..., None],
        warp_count: int,
        helpers: tuple[Callable[..., Any], ...] = (),
        has_grid_stride_loop: bool = False,
    ) -> None:
        self._functions, self._warp_count = (body, *helpers), warp_count
        self._has_grid_stride_loop = has_grid_stride_loop

    def launch(
        self,
        program_count: int,
        formula: Formula,
        operands: Sequence[Tensor],
        scalars: Sequence[float],
        tensors: Sequence[Tensor],
        integers: Sequence[int],
        index_slots: tuple[int | None, ...] = (0, 1),
    ) -> None:
        """`operands` are contiguous, and an item's index is its position among their flattened batch dimensions."""
        first, shapes = operands[0], OperandShapes.from_shapes(formula, [operand.shape for operand in operands])
        spec = KernelSpec(formula, get_compute_dtype(first), (), False, shapes.axes)
        kernel = _load_kernel(self._functions, spec, index_slots, self._warp_count, get_warp_size(first.get_device()))
        scratch_size = kernel.get_scratch_size(shapes)
        if self._has_grid_stride_loop:
            program_count = kernel.limit_program_count(program_count, scratch_size)
        scratch = kernel.allocate_scratch(first, program_count * scratch_size)
        formula_integers = *shapes.dynamic_lengths, *bitcast_to_int64(scalars[: formula.scalar_count]), scratch_size
        kernel.function.launch(program_count, (*operands, scratch, *tensors), (*integers, *formula_integers))


@cache
def _load_kernel(
    functions: tuple[Callable[..., Any], ...],
    spec: KernelSpec,
    index_slots: tuple[int | None, ...],
    warp_count: int,
    warp_size: int,
) -> Kernel:
    import triton.language as tl

    graph, block_size = submit(lambda: trace_kernel(spec)).result(), warp_count * warp_size
    body, helpers = functions[0], {f"helper{i}": helper for i, helper in enumerate(functions[1:])}
    parameters = {
        name: f"tl.{parameter.annotation}" if isinstance(parameter.annotation, tl.dtype) else None
        for name, parameter in list(signature(body).parameters.items())[3 + len(helpers) :]
    }
    source = emit_source(spec, graph, block_size, [*helpers], parameters, index_slots)
    function = define_function(spec, graph, source, body=body, **helpers)
    return Kernel(TritonFunction(function, warp_count), block_size, Schedule(graph))
