"""Converts a caller's arguments to floating-point tensors, and validates their dtype, device and shape.

No element is ever read, so validation does not synchronize with a GPU. Python overhead dominates a small call, so
several functions return early for arguments that need no conversion. A parameter `name` is for error messages.
"""

from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..compiler.formula import VARIABLE_LENGTH, get_compute_dtype, has_float64
from ..compiler.layout import broadcast_shapes, can_broadcast_to
from ..geometry.formats import FORMATS, MAX_VERTICES, Format
from ..runtime.dispatch import accepts_half_precision
from ..utils.torch_compat import is_functorch_active
from .declared_formats import DEFAULT_FORMAT, resolve_format
from .numpy_arguments import as_real_array

ArrayLike = NDArray[Any] | Sequence[Any]

_NUMPY_DTYPES_BY_CHAR = {"?": bool, "e": np.float32, "f": np.float32}  # all other dtypes convert to float64
_COMPUTE_DTYPES = (torch.float32, torch.float64)
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_REDUCTIONS = ("mean", "sum", "none")


def resolve_pair_format(fmt: str | None, a: Any, b: Any, weight: Any = None) -> tuple[str, Any, Any]:
    """Return the format of the arguments `a` and `b`, and both in that format and safe for a backward pass."""
    is_plain = type(a) is type(b) and (type(a) is Tensor or (type(a) is np.ndarray and weight is None))
    if is_plain and not is_functorch_active():
        return DEFAULT_FORMAT if fmt is None else fmt, a, b
    fmt, (a, b) = resolve_format(fmt, copy_for_backward(a, b, weight), copy_for_backward(b, a, weight))
    return fmt, a, b


def copy_for_backward(value: Any, *others: Any) -> Any:
    """Return `value`, copied if it is a NumPy array and one of `others` requires grad.

    Autograd detects a write to a tensor before the backward pass, but not one to an array that shares its memory.
    """
    is_array = hasattr(value, "shape") and not isinstance(value, Tensor)
    return (
        np.array(value, subok=True) if is_array and any(getattr(x, "requires_grad", False) for x in others) else value
    )


def prepare_shapes(value: Any, fmt: Format, name: str) -> Tensor:
    """Return `value` as a floating-point tensor of shapes in `fmt`."""
    tensor = _as_shape_tensor(value, fmt, name)
    return tensor if tensor.dtype in _COMPUTE_DTYPES else _promote_dtypes([tensor], tensor.device)[0]


def prepare_operands(a: Any, b: Any, fmt: Format, names: tuple[str, str]) -> list[Tensor]:
    """Return `a` and `b` as tensors of shapes in `fmt`, on one device and with one compute dtype."""
    if _are_prepared(a, b) and fmt.matches_shape(a.shape) and fmt.matches_shape(b.shape):
        return [a, b]
    operands = [_as_shape_tensor(a, fmt, names[0]), _as_shape_tensor(b, fmt, names[1])]
    if _are_prepared(*operands):
        return operands
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.device != b.device:
        raise ValueError(f"{names[0]} is on {a.device} and {names[1]} is on {b.device}; move them to one device")
    return _promote_dtypes(operands, operands[0 if isinstance(a, Tensor) else 1].device)


def prepare_pairs(a: Any, b: Any, fmt: Format, names: tuple[str, str]) -> tuple[list[Tensor], tuple[int, ...]]:
    """Return the result of `prepare_operands`, and the broadcast of both batch shapes, for an element-wise call."""
    if _are_prepared(a, b) and (shape := (*a.shape,)) == b.shape and fmt.matches_shape(shape):
        return [a, b], shape[: -len(fmt.item_shape)]
    first, second = prepare_operands(a, b, fmt, names)
    try:
        return [first, second], broadcast_shapes([fmt.get_batch_shape(first), fmt.get_batch_shape(second)])
    except ValueError:
        raise ValueError(
            f"the leading dimensions of {names[0]} and {names[1]} do not broadcast; got shapes {tuple(first.shape)} "
            f"and {tuple(second.shape)}. For the matrix of all pairs, use pairwise_iou"
        ) from None


def check_matrix_operands(rows: Tensor, columns: Tensor, fmt: Format) -> None:
    """Raise `ValueError` unless `rows` and `columns` are lists of shapes, or batches of lists that broadcast."""
    if rows.ndim == columns.ndim == 1 + len(fmt.item_shape):
        return
    with suppress(ValueError):
        if fmt.get_batch_shape(rows) and fmt.get_batch_shape(columns):
            broadcast_shapes([fmt.get_batch_shape(rows)[:-1], fmt.get_batch_shape(columns)[:-1]])
            return
    item_shape = _format_item_shape(fmt)
    raise ValueError(
        f"a pairwise matrix needs shapes (..., N, {item_shape}) and (..., M, {item_shape}) whose batch dimensions "
        f"broadcast; got {tuple(rows.shape)} and {tuple(columns.shape)}"
    )


def prepare_points(shapes: Any, points: Any, fmt: Format) -> list[Tensor]:
    """Return `shapes` in `fmt` and `points` as `prepare_operands` does. Their leading dimensions must broadcast."""
    first, second = _as_shape_tensor(shapes, fmt, "shapes"), _as_tensor(points, "points")
    second = second.reshape(0, fmt.dimensions) if second.shape == (0,) else second
    if second.shape[-1:] != (fmt.dimensions,):
        raise ValueError(f"points has shape {tuple(second.shape)}, but {fmt.name!r} needs (..., {fmt.dimensions})")
    if isinstance(shapes, Tensor):
        as_auxiliary_tensor(points, "points", first)
    try:
        broadcast_shapes([fmt.get_batch_shape(first), second.shape[:-1]])
    except ValueError:
        raise ValueError(
            f"the leading dimensions of shapes and points do not broadcast; got shapes {tuple(first.shape)} and "
            f"{tuple(second.shape)}. For all pairs, pass shapes[:, None]"
        ) from None
    return _promote_dtypes([first, second], (first if isinstance(shapes, Tensor) else second).device)


def cast_for_kernel(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` in the compute dtype `dtype`, or unchanged if a kernel can read its half precision as that."""
    is_readable = dtype is torch.float32 and tensor.dtype in _HALF_DTYPES and accepts_half_precision(tensor.device)
    return tensor if is_readable or tensor.dtype is dtype else tensor.to(dtype)


def validate_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise unless it is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")
    return int(value)


def check_reduction(reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none'; got {reduction!r}")


def prepare_weight(weight: Any, batch_shape: tuple[int, ...], shapes: Tensor) -> Tensor:
    """Return `weight` as a tensor that broadcasts to `batch_shape`, and that a kernel can read along with `shapes`."""
    if isinstance(weight, int | float):  # a copy to a GPU would synchronize
        return shapes.new_full((), weight, dtype=get_compute_dtype(shapes))
    tensor = as_auxiliary_tensor(weight, "weight", shapes)
    if tensor.shape != batch_shape and not can_broadcast_to(tensor.shape, batch_shape):
        raise ValueError(
            f"weight has shape {tuple(tensor.shape)}, but the pairs have shape {tuple(batch_shape)}; pass one weight "
            "per pair, or a shape that broadcasts to the pairs without enlarging them"
        )
    if tensor.dtype is not shapes.dtype and not (
        tensor.dtype in (*_HALF_DTYPES, torch.bool) and accepts_half_precision(shapes.device)
    ):
        tensor = tensor.to(get_compute_dtype(shapes))
    return tensor.to(shapes.device)


def prepare_agent_values(value: Any, name: str, batch_shape: tuple[int, ...], shapes: Tensor) -> Tensor:
    """Return `value` as a tensor that broadcasts to `batch_shape`, with the compute dtype and device of `shapes`.

    It must have every dimension, because broadcasting from the right could mistake time steps for agents.
    """
    tensor = as_auxiliary_tensor(value, name, shapes)
    if tensor.ndim != len(batch_shape) or not can_broadcast_to(tensor.shape, batch_shape):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but shapes has the leading dimensions {tuple(batch_shape)}; "
            f"{name} needs {len(batch_shape)} dimensions, each of the same size or of size 1"
        )
    return tensor.to(get_compute_dtype(shapes)).to(shapes.device)


def prepare_scored_shapes(shapes: Any, scores: Any, fmt: Format) -> tuple[Tensor, Tensor]:
    """Return one list of `shapes` and their floating-point `scores`, both detached, for NMS."""
    are_prepared = _are_prepared(shapes, scores)
    shapes = shapes if are_prepared and fmt.matches_shape(shapes.shape) else prepare_shapes(shapes, fmt, "shapes")
    scores = scores if are_prepared else as_auxiliary_tensor(scores, "scores", shapes)
    if scores.ndim != 1 or fmt.get_batch_shape(shapes) != scores.shape:
        raise ValueError(
            f"expected shapes (N, {_format_item_shape(fmt)}) and scores (N,); got {tuple(shapes.shape)} and "
            f"{tuple(scores.shape)}. For a batch, concatenate the images and use a distinct label per image and class"
        )
    if not are_prepared:
        uses_float32 = scores.dtype in (*_HALF_DTYPES, torch.float32) or not has_float64(shapes.device)
        scores = scores.to(torch.float32 if uses_float32 else torch.float64).to(shapes.device)
    return shapes.detach() if shapes.requires_grad else shapes, scores.detach() if scores.requires_grad else scores


def as_auxiliary_tensor(value: Any, name: str, shapes: Tensor) -> Tensor:
    """Return `value` as a tensor. If it is one already, it must be 0-d or on the device of `shapes`."""
    if isinstance(value, Tensor) and value.ndim and value.device != shapes.device:
        raise ValueError(f"{name} is on {value.device} and the shapes are on {shapes.device}; move them to one device")
    return _as_tensor(value, name)


def convert_to_input_type(result: Tensor, *arguments: Any) -> Any:
    """Return `result` as a tensor if any of the caller's `arguments` is one, and otherwise as NumPy."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            return result
    return result.numpy()[()]


def _promote_dtypes(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Return `tensors` on `device`: as float32 if all are floats of at most 32 bits, and otherwise as float64.

    Half precision is kept if the device's kernels can read it.
    """
    fits_float32 = all(x.dtype.is_floating_point and x.dtype is not torch.float64 for x in tensors)
    if fits_float32 and accepts_half_precision(device):
        return [_cast_tensor(x, x.dtype if x.dtype in _HALF_DTYPES else torch.float32, device) for x in tensors]
    dtype = torch.float32 if fits_float32 or not has_float64(device) else torch.float64
    return [_cast_tensor(x, dtype, device) for x in tensors]


def _cast_tensor(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Even a `to` that changes nothing takes microseconds.
    tensor = tensor if tensor.dtype is dtype else tensor.to(dtype=dtype)
    return tensor if tensor.device == device else tensor.to(device)


def _are_prepared(a: Any, b: Any) -> bool:
    """Return whether `a` and `b` are dense tensors on one device, and both float32 or both float64."""
    return (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and a.dtype is b.dtype
        and a.dtype in _COMPUTE_DTYPES
        and a.layout is b.layout is torch.strided
        and ((a.is_cpu and b.is_cpu) or a.device == b.device)
    )


def _as_tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        array = value if type(value) is np.ndarray and value.dtype.char in "fd" else as_real_array(value, name)
        array = array.astype(_NUMPY_DTYPES_BY_CHAR.get(array.dtype.char, np.float64), copy=not array.flags.writeable)
        try:
            return torch.from_numpy(array)
        except ValueError:  # strides that PyTorch does not support, such as negative ones
            return torch.from_numpy(array.copy())
    if value.is_complex() or value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name} must be a dense tensor of real numbers; got {value.dtype} with layout {value.layout}")
    return value


def _as_shape_tensor(value: Any, fmt: Format, name: str) -> Tensor:
    """Return `value` as a tensor whose trailing dimensions are `fmt.item_shape`."""
    is_array_of_shapes = isinstance(value, np.ndarray) and value.ndim > 1
    if is_array_of_shapes and not fmt.matches_shape(value.shape):  # checked before the array is copied
        raise _make_shape_error(value.shape, name, fmt)
    tensor = _as_tensor(value, name)
    if tensor.dtype is torch.bool:
        raise TypeError(f"{name} must contain coordinates; got booleans")
    if is_array_of_shapes or fmt.matches_shape(tensor.shape):
        return tensor
    if tensor.shape == (0,):  # an empty list
        return tensor.reshape(0, *(4 if size == VARIABLE_LENGTH else size for size in fmt.item_shape))
    raise _make_shape_error(tensor.shape, name, fmt)


def _make_shape_error(shape: tuple[int, ...], name: str, fmt: Format) -> ValueError:
    message = f"{name} has shape {tuple(shape)}, but {fmt.name!r} needs (..., {_format_item_shape(fmt)})"
    if fmt.has_variable_length:
        message += f" with V from {fmt.item_shape[1] + 1} to {MAX_VERTICES:,}"
    hint = _suggest_format(shape)
    return ValueError(f"{message}. {hint}" if hint else message)


def _suggest_format(shape: tuple[int, ...]) -> str | None:
    """Return a sentence that says how to pass an array of `shape`, or None if no format fits it."""
    if shape[-1:] == (8,):
        return "For that shape, use 'polygon', with the eight coordinates reshaped to (4, 2)"
    if shape[-1:] == (9,):
        return "For 3-D boxes that end in two velocity columns, as in nuScenes, slice them to [..., :7] and use 'box3d'"
    names = ", ".join(repr(fmt.name) for fmt in FORMATS.values() if fmt.matches_shape(shape))
    return f"For that shape, use {names}" if names else None


def _format_item_shape(fmt: Format) -> str:
    return ", ".join("V" if size == VARIABLE_LENGTH else str(size) for size in fmt.item_shape)
