"""Eager evaluation in chunks, where all elements at once would take memory out of proportion to the operands."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.formula import Formula, get_compute_dtype, has_float64
from ..compiler.layout import OperandShapes, Shape
from ..utils.torch_compat import is_tracing_or_transforming
from . import eager

Chunk = tuple[slice, ...]  # one slice per dimension of the broadcast shape


class _ChunkPlan(NamedTuple):
    shape: Shape
    max_element_count: int

    def iterate_chunks(self) -> Iterator[Chunk]:
        slices: list[list[slice]] = []
        remaining_count = self.max_element_count
        for size in reversed(self.shape):
            step = min(size, remaining_count)
            slices.insert(0, [slice(start, start + step) for start in range(0, size, step)])
            remaining_count //= step
        return product(*slices)


def evaluate(
    formula: Formula, operands: Sequence[Tensor], scalars: Sequence[float], output_shape: Shape | None
) -> Tensor:
    """Return what `eager.evaluate` does."""
    if not (plan := _plan_chunks(formula, operands)):
        return eager.evaluate(formula, operands, scalars, output_shape)
    output_shape = plan.shape if output_shape is None else output_shape
    values: Tensor = _ChunkedFunction.apply((formula, scalars, output_shape, plan), *operands)
    return values


def evaluate_sum(formula: Formula, operands: Sequence[Tensor], scalars: Sequence[float], divisor: int) -> list[Tensor]:
    """Return what `eager.evaluate_sum` does."""
    if _plan_chunks(formula, operands):
        return [evaluate(formula, operands, scalars, ()) / divisor]
    return eager.evaluate_sum(formula, operands, scalars, divisor)


class _ChunkedFunction(torch.autograd.Function):
    """Saves only the operands. The backward pass recomputes each chunk."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Formula, Sequence[float], Shape, _ChunkPlan], *operands: Tensor) -> Tensor:
        formula, scalars, output_shape, plan = ctx.call = call
        ctx.save_for_backward(*operands)
        sum_dtype = torch.float64 if has_float64(operands[0].device) else torch.float32
        values = operands[0].new_zeros(output_shape, dtype=sum_dtype)
        for chunk in plan.iterate_chunks():
            view = _slice_tensor(values, chunk)
            view += eager.evaluate(formula, _slice_operands(formula, operands, chunk), scalars, view.shape)
        return values.to(get_compute_dtype(operands[0]))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (formula, scalars, _, plan), operands, needs_grad = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        gradients = [torch.zeros_like(operand) for operand in operands]
        for chunk in plan.iterate_chunks():
            with torch.enable_grad():
                sliced_operands = _slice_operands(formula, operands, chunk)
            terms = eager.compute_vjp(formula, sliced_operands, scalars, needs_grad, _slice_tensor(grad_output, chunk))
            for view, term in zip(compress(_slice_operands(formula, gradients, chunk), needs_grad), terms, strict=True):
                view += term
        return None, *(gradient if flag else None for gradient, flag in zip(gradients, needs_grad, strict=True))


def _plan_chunks(formula: Formula, operands: Sequence[Tensor]) -> _ChunkPlan | None:
    """Return None if all elements are to be evaluated at once."""
    if formula.result_count > 1 or is_tracing_or_transforming():
        return None
    shapes = OperandShapes.from_shapes(formula, [operand.shape for operand in operands])
    max_cost = 2**14 if operands[0].is_cpu else 2**20  # each unit of cost holds a few kB until the backward pass
    proportionate_cost = 4 * max(map(math.prod, shapes.batch_shapes))
    if math.prod(shapes.broadcast_shape) * shapes.element_cost <= max(max_cost, proportionate_cost):
        return None
    return _ChunkPlan(shapes.broadcast_shape, max_cost // shapes.element_cost or 1)


def _slice_operands(formula: Formula, tensors: Sequence[Tensor], chunk: Chunk) -> list[Tensor]:
    return [
        _slice_tensor(x, chunk, len(item_shape)) for x, item_shape in zip(tensors, formula.item_shapes, strict=True)
    ]


def _slice_tensor(tensor: Tensor, chunk: Chunk, item_rank: int = 0) -> Tensor:
    """Return the view of `tensor` that `chunk` reads. Dimensions along which it broadcasts are not sliced."""
    slices = chunk[len(chunk) - (tensor.ndim - item_rank) :]
    return tensor[tuple(x if size > 1 else slice(None) for x, size in zip(slices, tensor.shape, strict=False))]
