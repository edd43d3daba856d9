"""The arguments and the result that both matching functions share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..compiler.layout import can_broadcast_to
from ..frontend.arguments import convert_to_input_type
from ..frontend.numpy_arguments import as_real_array

UNMATCHED = -1
NAN_CAUSES = "a shape is not finite, or the target's corners3d do not form a cuboid in that order (see sort_corners)"


def broadcast_argument(
    value: Any,
    name: str,
    shape: tuple[int, ...],
    core_ndim: int = 1,
    to_array: Callable[[Any, str], NDArray[Any]] = as_real_array,
) -> NDArray[Any]:
    """Return the argument `name` broadcast to `shape`. Its last `core_ndim` dimensions must match exactly."""
    array = to_array(value, name)
    if array.shape[-core_ndim:] != shape[-core_ndim:] or not can_broadcast_to(array.shape, shape):
        raise ValueError(f"{name} has shape {array.shape}, but pred and target need {shape}")
    return np.broadcast_to(array, shape)


def get_per_target_shape(matrix_shape: tuple[int, ...]) -> tuple[int, ...]:
    return *matrix_shape[:-2], matrix_shape[-1]


def prepare_target_mask(mask: Any, matrix_shape: tuple[int, ...]) -> NDArray[Any]:
    shape = get_per_target_shape(matrix_shape)
    return np.ones(shape, bool) if mask is None else broadcast_argument(mask, "mask", shape)


def convert_matches(matches: NDArray[np.int64], *arguments: Any) -> Any:
    """Return `matches` on the device of the first tensor in `arguments`, or as NumPy if there is none."""
    device = next((argument.device for argument in arguments if isinstance(argument, Tensor)), "cpu")
    return convert_to_input_type(torch.from_numpy(matches).to(device), *arguments)
