"""Resolves `fmt` from inputs that declare their format in a `format` attribute, as torchvision's `BoundingBoxes` do."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..geometry.formats import find_format
from ..utils.torch_compat import MISSING_APIS, is_functorch_active

DEFAULT_FORMAT = "xyxy"
_PLAIN_TYPES = {Tensor, np.ndarray}

# By the names of torchvision's `BoundingBoxFormat`. XYWHR starts from a corner, and has no equivalent in ioukit.
_AXIS_ALIGNED = {"XYXY": "xyxy", "XYWH": "ltwh", "CXCYWH": "cxcywh"}
_ROTATED = {"XYXYXYXY": "polygon", "CXCYWHR": "cxcywh_deg_ccw", "XYWHR": None}
_EQUIVALENTS = _AXIS_ALIGNED | _ROTATED


def resolve_format(fmt: str | None, *arrays: Any) -> tuple[str, tuple[Any, ...]]:
    """Return the name of one format for all `arrays`, and the arrays in that format.

    Raises `ValueError` if `fmt` contradicts a declared format. Without `fmt`, it also raises if one array declares a
    format other than XYXY and another declares none: the latter could be in that format or in `DEFAULT_FORMAT`.
    """
    for array in arrays:  # faster than `any`
        if (type(array) not in _PLAIN_TYPES or is_functorch_active()) and get_declared_format(array):
            return _unify_formats(fmt, arrays)
    return DEFAULT_FORMAT if fmt is None else fmt, arrays


def is_empty(array: Any) -> bool:
    """Return whether `array` is a tensor, NumPy array, list or tuple with no elements."""
    return 0 in array.shape if hasattr(array, "shape") else isinstance(array, list | tuple) and not array


def get_declared_format(array: Any) -> str | None:
    if isinstance(array, list | tuple) and array and isinstance(array[0], Tensor):
        for name in filter(None, map(get_declared_format, array)):
            raise TypeError(
                f"a list of BoundingBoxes would lose their format {name}; join them with torch.stack or torch.cat, and "
                "pass fmt or wrap the result in BoundingBoxes"
            )
    if isinstance(array, Tensor) and is_functorch_active() and not (MISSING_APIS or torch.compiler.is_compiling()):
        array = torch.func.debug_unwrap(array)  # `vmap` and `grad` wrap a subclass in a plain tensor
    declared = getattr(array, "format", None) if isinstance(array, Tensor) else None
    return None if declared is None else str(getattr(declared, "name", declared))


def _unify_formats(fmt: str | None, arrays: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """Return the result of `resolve_format` for `arrays` of which at least one declares its format."""
    names = [get_declared_format(array) for array in arrays]
    declared = sorted({name for name in names if name})
    if not any(all(name in family for name in declared) for family in (_AXIS_ALIGNED, _ROTATED)):
        raise ValueError(
            f"the boxes declare the format {' and '.join(declared)}, but all must be axis-aligned "
            f"({', '.join(_AXIS_ALIGNED)}) or all rotated ({', '.join(_ROTATED)})"
        )
    for name in declared:
        if fmt is not None and find_format(fmt).name != _EQUIVALENTS[name]:
            raise ValueError(f"the format {fmt!r} contradicts boxes that declare the format {name}; omit it")
    has_undeclared = any(name is None and not is_empty(array) for name, array in zip(names, arrays, strict=True))
    if fmt is None and has_undeclared and declared != ["XYXY"]:
        equivalent = _EQUIVALENTS[declared[0]] if len(declared) == 1 else None
        raise ValueError(
            f"some boxes declare the format {' and '.join(declared)}, and the others declare none. Wrap those in "
            "BoundingBoxes too" + (f", or pass fmt={equivalent!r} if all are in that format" if equivalent else "")
        )
    common_name = next((name for name in _EQUIVALENTS if name in declared and _EQUIVALENTS[name]), "CXCYWHR")
    converted = (
        array if name is None else _convert_boxes(array, name, common_name)
        for name, array in zip(names, arrays, strict=True)
    )
    return str(_EQUIVALENTS[common_name]), tuple(converted)


def _convert_boxes(boxes: Tensor, source: str, target: str) -> Tensor:
    """Return a plain tensor in the equivalent of torchvision's format `target`."""
    boxes = boxes[...] if torch.compiler.is_compiling() else boxes.as_subclass(Tensor)  # Dynamo lacks `as_subclass`
    if source != target:
        from torchvision.ops import box_convert

        dtype = torch.promote_types(boxes.dtype, torch.float32) if boxes.is_floating_point() else torch.float64
        boxes = box_convert(boxes.to(dtype), source.lower(), target.lower())
    return boxes.unflatten(-1, (4, 2)) if target == "XYXYXYXY" else boxes
