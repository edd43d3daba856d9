"""Control of rounding error and overflow: exact scaling by powers of two, and promotion to float64."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compiler.formula import has_float64
from ...compiler.hints import where_likely
from ...utils.torch_compat import make_traceable
from .vectors import all_of

MIN_UNSCALED_SIZE, MAX_UNSCALED_SIZE = 2**-12, 2**16  # both exclusive
_MAX_FLOAT32_ASPECT_RATIO = 64
_EXPONENT_MASKS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}


def compute_unit(size: Tensor, is_unscaled: Tensor | None = None) -> Tensor:
    """Return 1 where `is_unscaled`, and elsewhere the power of two that scales `size` to about 1 without rounding.

    `is_unscaled` defaults to `MIN_UNSCALED_SIZE < size < MAX_UNSCALED_SIZE`.
    """
    size = size.detach()
    inverse = _InvertExponentFunction.apply(size)
    if is_unscaled is None:
        is_unscaled = (size > MIN_UNSCALED_SIZE) & (size < MAX_UNSCALED_SIZE)
    smallest_normal = torch.finfo(size.dtype).tiny
    return where_likely(is_unscaled, torch.ones_like(size), torch.where(size > smallest_normal, inverse, 1))


def is_well_conditioned(widths: Sequence[Tensor], length: Tensor) -> Tensor:
    """Return whether float32 suffices for a shape: none of `widths` is thin beside `length`, and `length**4` fits."""
    return all_of([length > 2**-10, length < 2**14, *(width * _MAX_FLOAT32_ASPECT_RATIO > length for width in widths)])


def get_half_epsilon(array: Any) -> float:
    """Return the machine epsilon of `array` if it is a half-precision tensor or NumPy array, and otherwise 0."""
    dtype = getattr(array, "dtype", None)
    if dtype is torch.bfloat16:
        return 2**-7
    return 2**-10 if getattr(dtype, "itemsize", 0) == 2 and "float" in str(dtype) else 0.0


def promote_to_float64(x: Tensor) -> Tensor:
    """Return `x` in float64, or unchanged if its device has no float64."""
    return x if x.dtype == torch.float64 or not has_float64(x.device) else _apply_promotion(x)


class _InvertExponentFunction(torch.autograd.Function):
    """Has its own `vmap` rule, because in torch 2.11 `vmap` cannot view a tensor as another dtype."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        integer_dtype, exponent_mask = _EXPONENT_MASKS[x.dtype]
        return (~x.view(integer_dtype) & exponent_mask).view(x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[Tensor, int]:
        return _InvertExponentFunction.apply(x), in_dims[0]


class _PromoteFunction(torch.autograd.Function):
    """Casts to float64. A finite gradient that is too large for float32 saturates; an infinite one stays infinite."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.double()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        saturated = torch.where(grad_output.abs() < math.inf, grad_output.clamp(-1e30, 1e30), grad_output)
        return where_likely(grad_output.abs() < 1e30, grad_output, saturated).float()

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.double()


_apply_promotion = make_traceable(_PromoteFunction)
