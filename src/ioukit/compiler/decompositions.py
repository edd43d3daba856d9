"""ATen operators, forward and backward, in terms of the IR's primitives and the transcendental functions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None:
        x = torch.maximum(x, torch.as_tensor(min, dtype=x.dtype))
    return x if max is None else torch.minimum(x, torch.as_tensor(max, dtype=x.dtype))


def _sign(x: Tensor) -> Tensor:
    return torch.where(x > 0, 1, torch.where(x < 0, -1, torch.zeros_like(x)))


def _pow(base: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, Tensor) and exponent in range(-8, 9):
        product: Tensor = math.prod([base] * abs(int(exponent)), start=torch.ones_like(base))
        return product if exponent >= 0 else 1 / product
    dtype = torch.result_type(base, exponent)
    base, exponent = torch.as_tensor(base, dtype=dtype), torch.as_tensor(exponent, dtype=dtype)
    magnitude = torch.where((exponent == 0) | (base == 1), 1, (exponent * base.abs().log()).exp())
    half = exponent * 0.5
    is_even, is_integer = half.floor() == half, exponent.floor() == exponent
    signed = torch.where(is_even, magnitude, torch.where(is_integer, -magnitude, math.nan))
    return torch.where(base < 0, signed, magnitude)


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    smaller, larger = torch.minimum(x.abs(), y.abs()), torch.maximum(x.abs(), y.abs())
    return larger * (1 + torch.where(smaller == larger, 1, smaller / larger) ** 2).sqrt()


def _log1p(x: Tensor) -> Tensor:
    """Return log(1 + x) by Kahan's method: the rounding error of 1 + x cancels between logarithm and divisor."""
    rounded = (1 + x) - 1
    return torch.where(rounded == 0, x, (1 + x).log() * torch.where(rounded == x, 1, x / rounded))


def _tanh(x: Tensor) -> Tensor:
    t = (-2 * x.abs()).expm1()
    return x.sign() * -t / (2 + t)


# By ATen name. Each takes that operator's arguments, and may use other decomposed operators.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha: x + alpha * y,
    "sub": lambda x, y, alpha: x - alpha * y,
    "rsub": lambda x, y, alpha=1: torch.sub(y, x if alpha == 1 else alpha * x),
    "reciprocal": lambda x: torch.ones_like(x) / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "ceil": lambda x: -(-x).floor(),
    "trunc": lambda x: x.sign() * x.abs().floor(),
    "abs": lambda x: torch.where(x < 0, -x, x),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "pow": _pow,
    "hypot": _hypot,
    "sign": _sign,
    "sgn": _sign,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "relu": lambda x: _clamp(x, 0),
    "threshold_backward": lambda grad, x, threshold: torch.where(x <= threshold, 0, grad),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "isnan": lambda x: x != x,
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "logical_xor": lambda x, y: x.bool() ^ y.bool(),
    "logical_not": lambda x: ~x.bool(),
    "log2": lambda x: x.log() / math.log(2),
    "log1p": _log1p,
    "tan": lambda x: x.sin() / x.cos(),
    "asin": lambda x: torch.atan2(x, ((1 - x) * (1 + x)).sqrt()),
    "acos": lambda x: torch.atan2(((1 - x) * (1 + x)).sqrt(), x),
    "tanh": _tanh,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "sigmoid_backward": lambda grad, y: grad * y * (1 - y),
    "softplus": lambda x, beta=1, threshold=20: torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta),
    "softplus_backward": lambda grad, x, beta, limit: grad * torch.where(x * beta > limit, 1, (x * beta).sigmoid()),
}
