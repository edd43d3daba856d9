"""exp, log, sin, cos and atan as polynomials in primitive operations. A call into libm would not be vectorized."""

import math
from collections.abc import Callable
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from .hints import where_likely

_INTEGER_DTYPES = {torch.float32: torch.int32, torch.float64: torch.int64}
_MANTISSA_BITS = {torch.float32: 23, torch.float64: 52}
_EXPONENT_BIASES = {torch.float32: 127, torch.float64: 1023}

# For Cody-Waite range reduction: each term but the last has so few bits that its integer multiples are exact.
_LN2_TERMS = (0.693359375, -2.1219444005469057e-4)
_HALF_PI_TERMS = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)

# Each power series: its k-th coefficient, and the domain that it must cover.
_POWER_SERIES: dict[str, tuple[Callable[[int], float], tuple[float, float]]] = {
    "exp": (lambda k: 1 / math.factorial(k), (-0.35, 0.35)),
    "expm1": (lambda k: 1 / math.factorial(k + 1), (-0.35, 0.35)),
    "log": (lambda k: 2 / (2 * k + 1), (0, 0.03)),
    "sin": (lambda k: (-1) ** k / math.factorial(2 * k + 1), (0, 0.62)),
    "cos": (lambda k: (-1) ** k / math.factorial(2 * k), (0, 0.62)),
}


def exp(x: Tensor) -> Tensor:
    """Return e to the power `x`. Subnormal results are flushed to zero."""
    bits, bias = _MANTISSA_BITS[x.dtype], _EXPONENT_BIASES[x.dtype]
    in_range = x < bias * math.log(2)
    x = where_likely(in_range, x, x.clamp(max=(bias + 2) * math.log(2))).clamp(min=-bias * math.log(2))
    shift = 1.5 * 2**bits + bias  # adding it rounds to an integer, and leaves the biased exponent in the low bits
    shifted = _add_product(shift, x, 1 / math.log(2))
    series = _evaluate_series("exp", _subtract_multiple(x, shifted - shift, _LN2_TERMS))
    exponent = where_likely(in_range, shifted, shifted - 1).view(_INTEGER_DTYPES[x.dtype])
    return where_likely(in_range, series, series * 2) * torch.bitwise_left_shift(exponent, bits).view(x.dtype)


def expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.35, x * _evaluate_series("expm1", x), x.exp() - 1)


def log(x: Tensor) -> Tensor:
    bits, integer_dtype = _MANTISSA_BITS[x.dtype], _INTEGER_DTYPES[x.dtype]
    is_normal = (x >= torch.finfo(x.dtype).tiny) & (x < math.inf)
    encoding = where_likely(is_normal, x, x * 2.0**bits).view(integer_dtype)
    exponent = torch.bitwise_right_shift(encoding - torch.full_like(x, math.sqrt(0.5)).view(integer_dtype), bits)
    mantissa = (encoding - torch.bitwise_left_shift(exponent, bits)).view(x.dtype)  # from sqrt(1/2) to sqrt(2)
    float_exponent = where_likely(is_normal, exponent, exponent - bits).to(torch.int32).to(x.dtype)
    s = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 atanh(s)
    value = _add_product(float_exponent * math.log(2), s, _evaluate_series("log", s * s))
    special_value = torch.where(x == 0, -math.inf, torch.where(x > 0, x, math.nan))
    return where_likely(is_normal, value, torch.where((x > 0) & (x < 1), value, special_value))


def sin(x: Tensor, quadrant_offset: int = 0) -> Tensor:
    """Return sin(x + quadrant_offset * pi / 2), for a `quadrant_offset` of 0 or 1.

    It is accurate for |x| up to 1e6. Beyond that, the angle is off by one float64 ulp and the result stays bounded.
    """
    is_small = x.abs() < 0.79  # needs no range reduction
    multiple = torch.where(is_small, 0, (x.double() * (2 / math.pi)).round())
    remainder = _subtract_multiple(x.double(), multiple, _HALF_PI_TERMS).clamp(-0.79, 0.79).to(x.dtype)
    r = where_likely(is_small, x, remainder)
    sine, cosine = r * _evaluate_series("sin", r * r), _evaluate_series("cos", r * r)
    quadrant = multiple + quadrant_offset - 4 * ((multiple + quadrant_offset) * 0.25).floor()
    value = torch.where((quadrant == 1) | (quadrant == 3), cosine, sine)
    return where_likely(is_small, cosine if quadrant_offset else sine, torch.where(quadrant >= 2, -value, value))


def atan(x: Tensor) -> Tensor:
    in_range = x.abs() <= 1
    angle = _atan_reduced(where_likely(in_range, x, -1 / x))
    return where_likely(in_range, angle, torch.where(x > 0, angle + math.pi / 2, angle - math.pi / 2))


def atan2(y: Tensor, x: Tensor) -> Tensor:
    is_swapped = y.abs() > x.abs()
    smaller, larger = torch.where(is_swapped, x.abs(), y.abs()), torch.where(is_swapped, y.abs(), x.abs())
    angle = _atan_reduced(smaller / torch.where(larger == 0, 1, larger))
    angle = torch.where(is_swapped, math.pi / 2 - angle, angle)
    angle = torch.where(x.view(_INTEGER_DTYPES[x.dtype]) < 0, math.pi - angle, angle)
    return torch.where(y.view(_INTEGER_DTYPES[y.dtype]) < 0, -angle, angle)


def _atan_reduced(x: Tensor) -> Tensor:
    """Return atan(x) for `x` in [-1, 1]."""
    return x * _evaluate_series("atan", x * x)


def _evaluate_series(name: str, x: Tensor) -> Tensor:
    constant, *terms = _compute_coefficients(name, x.dtype)
    power = x
    while len(terms) > 1:  # Estrin's scheme, which has a shorter dependency chain than Horner's
        pairs = zip_longest(terms[::2], terms[1::2])
        terms, power = [low if high is None else _add_product(low, power, high) for low, high in pairs], power * power
    return _add_product(constant, x, terms[0])


@cache
def _compute_coefficients(name: str, dtype: torch.dtype) -> tuple[Any, ...]:
    """Return the coefficients of the series `name`, by ascending degree: enough for `dtype` within its domain."""
    if name == "atan":  # its power series barely converges at 1, but its Chebyshev series has a closed form
        terms = [k % 2 * (-1) ** (k // 2) * 2 * (math.sqrt(2) - 1) ** k / (k or 1) for k in range(50)]
        return 1, *Chebyshev(terms).trim(torch.finfo(dtype).eps / 16).convert(kind=Polynomial).coef[3::2].tolist()
    coefficient, domain = _POWER_SERIES[name]
    # Truncation in the Chebyshev basis needs the fewest terms. It excludes the constant term, to be exact at 0.
    tail = Polynomial([coefficient(k) for k in range(1, 24)]).convert(domain, Chebyshev)
    return coefficient(0), *tail.trim(torch.finfo(dtype).eps / 2 / domain[1]).convert(kind=Polynomial).coef.tolist()


def _subtract_multiple(x: Tensor, multiple: Tensor, terms: tuple[float, ...]) -> Tensor:
    """Return `x - multiple * sum(terms)`, computed term by term."""
    for term in terms:
        x = _add_product(x, multiple, -term)
    return x


def _add_product(addend: Tensor | float, x: Tensor, factor: Tensor | float) -> Tensor:
    """Return `addend + x * factor`, as a fused multiply-add where the processor has one."""
    return torch.addcmul(torch.as_tensor(addend, dtype=x.dtype), x, torch.as_tensor(factor, dtype=x.dtype))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "sin": sin,
    "cos": lambda x: sin(x, quadrant_offset=1),
    "atan": atan,
    "atan2": atan2,
}
