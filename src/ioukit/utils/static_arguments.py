"""Treats non-tensor arguments as constants: as cache keys, and as static values under `torch.compile`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def make_hashable(value: Any) -> Any:
    """Return `value` with lists, NumPy arrays and tensors of 2 or more dimensions converted to nested tuples."""
    if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.ndim > 1):
        value = value.tolist()
    return tuple(map(make_hashable, value)) if isinstance(value, list | tuple) else value


def specialize_scalars(value: Any) -> Any:
    """Return `value` with its numbers as constants. `torch.compile(dynamic=True)` would trace them as symbols."""
    if not torch.compiler.is_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, tuple):
        return tuple(map(specialize_scalars, value))
    return guard_scalar(value) if isinstance(value, int | float) else value


def bypass_cache_if_compiling(cached_function: Any) -> Any:
    """Return `cached_function`, without its `lru_cache` under `torch.compile`, which would ignore that and warn."""
    return cached_function.__wrapped__ if torch.compiler.is_compiling() else cached_function
