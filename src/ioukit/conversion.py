"""Conversion between coordinate formats."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, overload

import torch
from numpy.typing import NDArray
from torch import Tensor

from .compiler.formula import VARIABLE_LENGTH, Components, Formula, ItemShape, get_compute_dtype
from .frontend.arguments import ArrayLike, convert_to_input_type, prepare_shapes
from .frontend.declared_formats import resolve_format
from .geometry.algorithms.corner_order import find_corner_order
from .geometry.algorithms.min_area_rectangle import compute_box_on_edge, find_min_area_edge
from .geometry.conversions import CONVERSIONS, Conversion
from .geometry.formats import FORMATS, Format, RotatedFormat, find_format
from .geometry.numerics.precision import promote_to_float64
from .runtime.dispatch import evaluate, evaluate_stacked
from .utils.static_arguments import bypass_cache_if_compiling


@overload
def convert(shapes: Tensor, source: str | None, target: str) -> Tensor: ...
@overload
def convert(shapes: ArrayLike, source: str | None, target: str) -> NDArray[Any]: ...
def convert(shapes: Any, source: str | None, target: str) -> Any:
    """Return `shapes` converted from the coordinate format `source` to `target`.

    This is torchvision's `box_convert` for axis-aligned boxes, rotated boxes (OBB), polygons and 3-D boxes. A polygon
    converts to its minimum-area rotated rectangle, as with OpenCV's `minAreaRect`.

    Args:
        shapes: A tensor, a NumPy array or a list of shapes, with any leading dimensions.
        source: The format of `shapes`: one of `list_formats()`. None selects the format of torchvision
            `BoundingBoxes`, and `"xyxy"` for any other input.
        target: The format of the result.

    Returns:
        A new, differentiable tensor with the same leading dimensions, or a NumPy array if `shapes` is not a tensor.

    Raises:
        ValueError: For any other conversion that would change a shape, such as from rotated to axis-aligned boxes.

    Examples:
        >>> ioukit.convert(torch.tensor([1.0, 2, 5, 8]), "xyxy", "cxcywh")
        tensor([3., 5., 4., 6.])
    """
    source, (shapes,) = resolve_format(source, shapes)
    source_format = find_format(source)
    converter = bypass_cache_if_compiling(_get_converter)(source_format, find_format(target))
    tensor = prepare_shapes(shapes, source_format, "shapes")
    converted = converter(tensor if tensor.itemsize > 2 else tensor.to(get_compute_dtype(tensor)))
    return convert_to_input_type(converted, shapes)


@overload
def sort_corners(corners: Tensor) -> Tensor: ...
@overload
def sort_corners(corners: ArrayLike) -> NDArray[Any]: ...
def sort_corners(corners: Any) -> Any:
    """Return the eight corners of each 3-D box in an order that the format `"corners3d"` accepts.

    Args:
        corners: `(..., 8, 3)`. The order may differ from box to box. Each box's first corner stays first.

    Returns:
        A new, differentiable tensor of the same shape, or a NumPy array if `corners` is not a tensor.
    """
    tensor = prepare_shapes(corners, FORMATS["corners3d"], "corners")
    return convert_to_input_type(tensor.gather(-2, find_corner_order(tensor)[..., None].expand_as(tensor)), corners)


@dataclass(frozen=True, eq=False)
class _ConversionFormula(Formula, tag="conversion"):
    """One shape in the format `source`, converted to `target` and flattened."""

    conversion: Conversion
    source: Format
    target: Format

    @property
    def name(self) -> str:
        return f"{self.source.name!r} to {self.target.name!r}"

    def get_key_arguments(self) -> tuple[Any, ...]:
        return self.source.name, self.target.name

    @classmethod
    @cache  # formulas of this class are equal only if identical
    def from_key_arguments(cls, *arguments: Any) -> Formula:
        source, target = map(find_format, arguments)
        return cls(CONVERSIONS[source.conversion_key, target.conversion_key], source, target)

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return (self.source.item_shape,)

    @property
    def result_count(self) -> int:
        return math.prod(self._result_shape)

    @property
    def _result_shape(self) -> ItemShape:
        """The target's item shape. In a variable-length format, a box has 4 or 8 vertices."""
        return tuple(2**self.target.dimensions if size == VARIABLE_LENGTH else size for size in self.target.item_shape)

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        (shape,) = operands
        components = shape if self.source.is_axis_aligned else [*map(promote_to_float64, shape)]
        return [x.to(shape[0].dtype) for x in self.conversion(components, self.source, self.target)]

    def convert_shapes(self, shapes: Tensor) -> Tensor:
        converted = evaluate_stacked(self, (shapes,), ())
        return converted if len(self.target.item_shape) == 1 else converted.unflatten(-1, self._result_shape)


@dataclass(frozen=True)
class _BestEdgeFormula(Formula, tag="best edge"):
    """The code of the edge of a polygon's convex hull on which its minimum-area rectangle lies."""

    @property
    def name(self) -> str:
        return "the best edge of 'polygon'"

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return ((VARIABLE_LENGTH, 2),)

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        return (find_min_area_edge(operands[0]),)


@dataclass(frozen=True)
class _BoxOnEdgeFormula(Formula, tag="box on edge"):
    """A polygon's bounding rectangle on the edge from `_BestEdgeFormula`. The scalar is 90° in the angle's unit."""

    @property
    def name(self) -> str:
        return "the minimum-area rectangle of 'polygon'"

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return (VARIABLE_LENGTH, 2), ()

    @property
    def scalar_count(self) -> int:
        return 1

    @property
    def result_count(self) -> int:
        return 5

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        return compute_box_on_edge(operands[0], operands[1][0], scalars[0])


def _find_min_area_rectangle(polygons: Tensor, quarter_turn: float) -> Tensor:
    """Return rotated boxes with the longer side first, and an angle of magnitude at most `abs(quarter_turn)`."""
    edge_codes = evaluate(_BestEdgeFormula(), [polygons.detach()], ())
    return evaluate_stacked(_BoxOnEdgeFormula(), [polygons, edge_codes], [quarter_turn])


@cache
def _get_converter(source: Format, target: Format) -> Callable[[Tensor], Tensor]:
    """Return the function that converts `source` to `target`. Raises `ValueError` if there is none."""
    if converter := _make_converter(source, target):
        return converter
    supported = [repr(name) for name, fmt in FORMATS.items() if fmt is not source and _make_converter(source, fmt)]
    hint = f"convert to {', '.join(supported)}" if supported else "no other format can"
    raise ValueError(f"{target.name!r} cannot represent every shape that {source.name!r} can; {hint}")


def _make_converter(source: Format, target: Format) -> Callable[[Tensor], Tensor] | None:
    key = source.conversion_key, target.conversion_key
    if source is target or key == ("corners3d", "polyhedron"):
        return torch.clone
    if source.conversion_key == "polygon" and isinstance(target, RotatedFormat):
        return partial(_find_min_area_rectangle, quarter_turn=target.quarter_turn)
    conversion = CONVERSIONS.get(key)
    return None if conversion is None else _ConversionFormula(conversion, source, target).convert_shapes
