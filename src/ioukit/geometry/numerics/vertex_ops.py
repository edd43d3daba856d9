"""Operations along a leading axis that holds a shape's vertices, edges or faces. A kernel loops over that axis."""

from collections.abc import Callable

import torch
from torch import Tensor

from .custom_gradients import straight_through
from .vectors import Vector


def expand_outer(items: Vector, axis_count: int = 1) -> Vector:
    """Return `items` with `axis_count` (1 or 2) new axes after the first, to broadcast as in an outer product."""
    return [x.unsqueeze(1) if axis_count == 1 else x.unsqueeze(1).unsqueeze(1) for x in items]


def roll_next(items: Vector) -> Vector:
    """Return each item's cyclic successor."""
    return [x.roll(-1, 0) for x in items]


def roll_previous(items: Vector) -> Vector:
    """Return each item's cyclic predecessor."""
    return [x.roll(1, 0) for x in items]


def make_indices(count: int, like: Tensor) -> Tensor:
    """Return `arange(count)` in the dtype of `like`, along a new leading axis that broadcasts against `like`."""
    return torch.arange(count, dtype=like.dtype, device=like.device).view(-1, *[1] * like.ndim)


def reduce_max(x: Tensor, tie_weights: Tensor | float = 1) -> Tensor:
    """Return the maximum of `x` along its first axis. Ties split the gradient in proportion to `tie_weights`."""
    return _reduce_extremum(torch.amax, x, tie_weights)


def reduce_min(x: Tensor, tie_weights: Tensor | float = 1) -> Tensor:
    """Return the minimum of `x` along its first axis. Ties split the gradient in proportion to `tie_weights`."""
    return _reduce_extremum(torch.amin, x, tie_weights)


def _reduce_extremum(reduction: Callable[[Tensor, int], Tensor], x: Tensor, tie_weights: Tensor | float) -> Tensor:
    extremum = reduction(x.detach(), 0)
    weights = torch.where(x == extremum, tie_weights, torch.zeros_like(extremum))
    return straight_through((x * weights).sum(0) / weights.sum(0), extremum)
