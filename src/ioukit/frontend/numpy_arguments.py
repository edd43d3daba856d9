"""Converts a caller's arguments to NumPy arrays, for code that reads their values on the CPU."""

import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

REAL_DTYPE_KINDS = "biuf"  # the values of `dtype.kind` for bool, int, unsigned int and float

_MAX_LIST_DEPTH = 8  # ends the search for a tensor in a list that contains itself


def as_array(value: Any, name: str) -> NDArray[Any]:
    """Return the argument `name` as a NumPy array, which may share memory with `value`.

    `value` may be a tensor on any device, and may require grad.
    """
    if isinstance(value, Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if _has_masked_entry(value):
        raise ValueError(
            f"{name} is a NumPy masked array with masked entries, whose mask would be ignored; remove them, or fill "
            "them and pass the function's weight or mask argument"
        )
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        if _contains_tensor(value):  # PyTorch's message recommends `.detach().numpy()`, which would drop the gradient
            raise ValueError(
                f"{name} must be one tensor; got a {type(value).__name__} of tensors. Join them with torch.stack, "
                "which keeps their gradients and device. If their lengths differ, pad them first or use torch.cat"
            ) from None
        raise ValueError(f"{name} must be one tensor or a rectangular array: {error}") from None


def as_real_array(value: Any, name: str) -> NDArray[Any]:
    """Return `as_array(value, name)`. Raises `TypeError` unless it holds booleans, integers or floats."""
    array = as_array(value, name)
    if array.dtype.kind not in REAL_DTYPE_KINDS:
        raise TypeError(f"{name} must contain real numbers; got {type(value).__name__} with dtype {array.dtype}")
    return array


def check_elements(is_invalid: NDArray[Any], name: str, problem: str) -> None:
    """Raise `ValueError` if `is_invalid` is True anywhere, with the first such index into the argument `name`."""
    if is_invalid.any():
        raise ValueError(f"{name}[{np.argwhere(is_invalid)[0, 0]}] {problem}")


def _has_masked_entry(value: Any) -> bool:
    if "numpy.ma" not in sys.modules:  # NumPy imports it on first use
        return False
    if not isinstance(value, list | tuple):
        return isinstance(value, np.ma.MaskedArray) and bool(np.ma.is_masked(value))
    # Plain rows of numbers are not searched: NumPy itself converts a masked scalar to NaN, with a warning.
    has_plain_rows = bool(value) and type(value[0]) in (list, tuple) and all(map(np.isscalar, value[0][:1]))
    container_types = (np.ma.MaskedArray,) if has_plain_rows else (np.ma.MaskedArray, list, tuple)
    has_container = any(issubclass(item_type, container_types) for item_type in set(map(type, value)))
    return has_container and any(map(_has_masked_entry, value))


def _contains_tensor(value: Any, depth: int = 0) -> bool:
    if isinstance(value, list | tuple) and depth < _MAX_LIST_DEPTH:
        return any(_contains_tensor(item, depth + 1) for item in value)
    return isinstance(value, Tensor)
