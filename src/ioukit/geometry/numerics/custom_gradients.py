"""Functions with analytic gradients, for where autograd's would be wrong at ties or take more operations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...utils.torch_compat import make_traceable
from .vectors import sum_components


def define_custom_gradient(
    compute_value: Callable[..., Tensor], compute_partials: Callable[..., Sequence[Tensor]]
) -> Callable[..., Tensor]:
    """Return `compute_value`, an area or volume, as a function whose gradient comes from `compute_partials`.

    Both take the same tensors, and `compute_partials` returns one partial derivative for each. The gradient is 0 where
    the value is 0.
    """

    class CustomGradientFunction(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Tensor) -> Tensor:
            return compute_value(*inputs)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            ctx.save_for_backward(output, *inputs)
            ctx.save_for_forward(output, *inputs)

        @staticmethod
        def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
            value, *inputs = ctx.saved_tensors
            grad_output = torch.where(value > 0, grad_output, 0)
            return tuple(grad_output * partial for partial in compute_partials(*inputs))

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
            value, *inputs = ctx.saved_tensors
            terms = [tangent * partial for tangent, partial in zip(tangents, compute_partials(*inputs), strict=True)]
            return torch.where(value > 0, sum_components([x.sum(0) if x.ndim > value.ndim else x for x in terms]), 0)

    return make_traceable(CustomGradientFunction)


def straight_through(surrogate: Tensor, value: Tensor) -> Tensor:
    """Return `value` with the gradient of `surrogate`. A kernel never computes the value of `surrogate`."""
    return _apply_straight_through(surrogate, value.detach())


def clamp_to_limit(x: Tensor, limit: Tensor) -> Tensor:
    """Return `min(x, limit)`. Where `x` exceeds `limit` only by rounding error, the gradient is still that of `x`."""
    exceeds_limit = x > limit * (1 + torch.finfo(x.dtype).eps ** 0.5)
    return torch.where(exceeds_limit, limit, straight_through(x, x.minimum(limit)))


class _StraightThroughFunction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(surrogate: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor) -> Tensor:
        return tangent


_apply_straight_through = make_traceable(_StraightThroughFunction)
