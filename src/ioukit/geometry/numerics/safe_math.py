"""Arithmetic with finite values and gradients. Its thresholds guard against underflow: none is a geometric epsilon."""

import math
from typing import Any

import torch
from torch import Tensor

from ...compiler.hints import where_likely

MAX_QUOTIENT = 1e6


def clamp_nonnegative(size: Tensor) -> Tensor:
    """Return `size` where it is positive, and 0 elsewhere."""
    return where_likely(size > 0, size, 0)


def clamp(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Return `x` clamped to [`low`, `high`]. Where `x` equals a limit, it receives the whole gradient."""
    x = torch.where(x < low, low, x)
    return torch.where(x > high, high, x)


def get_underflow_threshold(x: Tensor) -> float:
    """Return the magnitude that counts as 0 in `x.dtype`. Its reciprocal leaves headroom for a gradient to grow."""
    return float(torch.finfo(x.dtype).tiny ** 0.6)


def ratio(numerator: Any, denominator: Any) -> Tensor:
    """Return `numerator / denominator`, or 0 where `denominator` underflows. Lengths must be in the pair's unit."""
    quotient: Tensor = numerator / guard_denominator(_convert_to_tensor(denominator, numerator))
    return quotient


def guard_denominator(x: Tensor) -> Tensor:
    """Return `x`, with infinity where it underflows, so that a quotient and its gradient are 0 there."""
    return torch.where(x.abs() > get_underflow_threshold(x), x, math.inf)


def divide_lengths(shorter: Tensor, longer: Tensor) -> Tensor:
    """Return `shorter / longer`, or 0 where both are 0. It works at any scale, as `abs(shorter) <= longer`."""
    return shorter / where_likely(longer > torch.finfo(longer.dtype).tiny, longer, math.inf)


def saturating(numerator: Any, denominator: Any) -> Tensor:
    """Return `numerator / denominator` of non-negative numbers, capped at 1e6. Use it where a quotient is unbounded."""
    denominator = _convert_to_tensor(denominator, numerator)
    is_saturated = numerator > MAX_QUOTIENT * denominator
    return torch.where(is_saturated, MAX_QUOTIENT, ratio(numerator, torch.where(is_saturated, 0, denominator)))


def root(x: Tensor) -> Tensor:
    """Return the square root of `x`, with a gradient of 0 at 0."""
    is_positive = x > get_underflow_threshold(x)
    return torch.where(is_positive, torch.where(is_positive, x, 1).sqrt(), 0)


def power(x: Tensor, exponent: Tensor | float) -> Tensor:
    """Return `x ** exponent` of non-negative numbers, with a gradient of 0 where `x` is 0."""
    is_positive, exponent = x > get_underflow_threshold(x), _convert_to_tensor(exponent, x)
    result = (exponent * torch.where(is_positive, x, 1).log()).exp()
    return torch.where(is_positive, result, (exponent == 0).to(x.dtype))


def _convert_to_tensor(x: Tensor | float, like: Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else torch.full_like(like, x)
