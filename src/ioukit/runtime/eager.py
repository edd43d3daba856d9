"""Evaluates a formula as plain PyTorch operations, on all elements at once."""

import math
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from ..compiler.formula import VARIABLE_LENGTH, Components, Formula, ItemShape, get_compute_dtype, has_float64
from ..compiler.layout import Shape


def evaluate(
    formula: Formula, operands: Sequence[Tensor], scalars: Sequence[float], output_shape: Shape | None = None
) -> Tensor:
    """Return each element's results, along a last dimension if there are several.

    If `output_shape` is not None, the values are reduced by `sum_to_size(output_shape)`.
    """
    results = _call_formula(formula, operands, scalars)
    values = torch.stack([*results], -1) if len(results) > 1 else results[0]
    return values.squeeze(0) if output_shape is None else values.sum_to_size(output_shape)


def evaluate_sum(formula: Formula, operands: Sequence[Tensor], scalars: Sequence[float], divisor: int) -> list[Tensor]:
    """Return the sum of each result over all elements, divided by `divisor`."""
    return [values.sum() / divisor for values in _call_formula(formula, operands, scalars)]


def compute_vjp(
    formula: Formula,
    operands: Sequence[Tensor],
    scalars: Sequence[float],
    needs_grad: Sequence[bool],
    grad_output: Tensor,
) -> list[Tensor]:
    """Return the gradients of the operands that `needs_grad` flags. They are differentiable if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        operands = [operand.view_as(operand) for operand in operands]  # one tensor may be passed as two operands
        values = evaluate(formula, operands, scalars)
    inputs = list(compress(operands, needs_grad))
    return list(torch.autograd.grad(values, inputs, grad_output.expand_as(values), create_graph=create_graph))


def _call_formula(formula: Formula, operands: Sequence[Tensor], scalars: Sequence[float]) -> Components:
    items = list(zip(operands, formula.item_shapes, strict=True))
    # Add a leading dimension, so that no component is 0-d: a float64 scalar promotes a 0-d float32 tensor to float64.
    rank = 1 + max(operand.ndim - len(item_shape) for operand, item_shape in items)
    dtype = get_compute_dtype(operands[0])
    components = [_split_components(operand.to(dtype), item_shape, rank) for operand, item_shape in items]
    scalar_dtype = torch.float64 if has_float64(operands[0].device) else torch.float32
    return formula(components, [torch.tensor(scalar, dtype=scalar_dtype, device="cpu") for scalar in scalars])


def _split_components(operand: Tensor, item_shape: ItemShape, rank: int) -> Components:
    """Return one tensor per coordinate, with its batch shape padded to `rank` and any vertex axis in front of that."""
    batch_shape = operand.shape[: operand.ndim - len(item_shape)]
    padded_shape = (*[1] * (rank - len(batch_shape)), *batch_shape)
    if VARIABLE_LENGTH in item_shape:
        return operand.reshape(*padded_shape, *operand.shape[-2:]).movedim((-1, -2), (0, 1)).contiguous().unbind()
    return operand.reshape(*padded_shape, math.prod(item_shape)).unbind(-1)
