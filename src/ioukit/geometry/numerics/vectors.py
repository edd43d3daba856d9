"""2-D and 3-D vectors, each stored as one tensor per coordinate."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

Vector = Sequence[Tensor]


def sum_components(components: Sequence[Tensor]) -> Tensor:
    return sum(components[1:], components[0])


def all_of(conditions: Sequence[Tensor]) -> Tensor:
    return reduce(torch.bitwise_and, conditions)


def add(a: Vector, b: Vector) -> Vector:
    return [x + y for x, y in zip(a, b, strict=True)]


def subtract(a: Vector, b: Vector) -> Vector:
    return [x - y for x, y in zip(a, b, strict=True)]


def multiply(a: Vector, factor: Tensor | float) -> Vector:
    return [x * factor for x in a]


def dot(a: Vector, b: Sequence[Any]) -> Tensor:
    return sum_components([x * y for x, y in zip(a, b, strict=True)])


def cross_2d(a: Vector, b: Vector) -> Tensor:
    """Return the 2-D cross product. No fused multiply-add is used, so it is exactly 0 where `a` equals `b`."""
    return a[0] * b[1] - a[1] * b[0]


def cross(a: Vector, b: Vector) -> Vector:
    return [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]


def l1_norm(a: Vector) -> Tensor:
    return sum_components([x.abs() for x in a])


def is_nonzero(a: Vector) -> Tensor:
    return reduce(torch.bitwise_or, [x != 0 for x in a])
