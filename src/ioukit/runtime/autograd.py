"""Autograd functions around the launch of a backend that autograd cannot record by itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.formula import get_result_shape
from ..utils.torch_compat import has_storage, is_forward_ad_active, is_tracing_or_transforming, is_transforming
from . import eager
from .backend import Backend, LaunchRequest

_DEFAULT_DISPATCH = Tensor.__torch_dispatch__


def launch_differentiably(backend: Backend, request: LaunchRequest) -> list[Tensor]:
    """Return the outputs of `request`, which asks for no gradients, as part of the autograd graph."""
    for operand in request.operands:  # faster than `any`
        if operand.requires_grad and torch.is_grad_enabled() and not backend.is_differentiable:
            function: Any = _SumFunction if request.reduce_sum else _ElementwiseFunction
            return [function.apply((backend, request), *request.operands)]
    return backend.launch(request)


def can_read_memory(tensors: Sequence[Tensor]) -> bool:
    """Return whether a kernel may read `tensors` through their data pointers, bypassing PyTorch's dispatcher.

    Raises `ValueError` if the storage of one was freed.
    """
    if is_tracing_or_transforming():
        return False
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not _DEFAULT_DISPATCH or tensor.is_neg():
            return False
        try:
            address = tensor.untyped_storage().data_ptr()
        except RuntimeError:  # a ZeroTensor, or a batched tensor
            return False
        if not address and tensor.numel() and (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no data, because its storage was freed")
    return True


class _ElementwiseFunction(torch.autograd.Function):
    """The backward pass recomputes the formula, since a saved Jacobian would take memory for every pair."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Backend, LaunchRequest], *operands: Tensor) -> Tensor:
        backend, request = call
        ctx.backend, ctx.formula, ctx.scalars, ctx.divisor = backend, request.formula, request.scalars, 1
        ctx.save_for_backward(*operands)
        return backend.launch(request)[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return _align_gradients(ctx, _compute_vjp(ctx, grad_output))


class _SumFunction(torch.autograd.Function):
    """On the CPU, one pass returns the sum and its gradients, which the backward pass only has to scale.

    On a GPU, scaling would cost a launch too, and a half-precision gradient would have underflowed before it.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Backend, LaunchRequest], *operands: Tensor) -> Tensor:
        backend, request = call
        formula, _, scalars, _, _, divisor, _, _ = request
        ctx.backend, ctx.formula, ctx.scalars, ctx.divisor = backend, formula, scalars, divisor
        ctx.save_for_backward(*operands)
        if backend.fuses_sum_gradient and operands[0].is_cpu:
            request = LaunchRequest(formula, operands, scalars, ctx.needs_input_grad[1:], True, divisor)
        ctx.gradients = outputs = backend.launch(request)
        return outputs.pop()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # autograd takes them over, so a second pass recomputes them
        if not gradients or torch.is_grad_enabled():
            gradients = _compute_vjp(ctx, grad_output)
        elif not (ctx.backend.bypasses_dispatcher and _is_plain_scalar(grad_output)):
            gradients = [gradient * grad_output for gradient in gradients]
        elif grad_output.item() != 1:
            for gradient in gradients:
                gradient.mul_(grad_output)
        return _align_gradients(ctx, gradients)


def _compute_vjp(ctx: Any, grad_output: Tensor) -> list[Tensor]:
    """Return the required gradients: from a kernel, or from eager if they must be differentiable or observable."""
    backend: Backend = ctx.backend
    formula, operands, needs_grad = ctx.formula, ctx.saved_tensors, ctx.needs_input_grad[1:]
    can_launch = can_read_memory((*operands, grad_output)) if backend.bypasses_dispatcher else not is_transforming()
    if torch.is_grad_enabled() or not can_launch:
        return eager.compute_vjp(formula, operands, ctx.scalars, needs_grad, grad_output / ctx.divisor)
    if not grad_output.is_contiguous():  # undo an `expand`, as in the gradient of a sum, so that nothing is copied
        strides = grad_output.stride()[: grad_output.ndim - len(get_result_shape(formula))]
        grad_output = grad_output[tuple(slice(None if stride else 1) for stride in strides)]
    request = LaunchRequest(formula, operands, ctx.scalars, needs_grad, divisor=ctx.divisor, grad_output=grad_output)
    return backend.launch(request)


def _is_plain_scalar(tensor: Tensor) -> bool:
    """Return whether `item` gives all of `tensor`: it is not batched, and carries no tangent."""
    return type(tensor) is Tensor and has_storage(tensor) and not is_forward_ad_active()


def _align_gradients(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Return one entry per input of `forward`: the next of `gradients`, or None if it needs none."""
    return tuple([gradients.pop(0) if flag else None for flag in ctx.needs_input_grad])
