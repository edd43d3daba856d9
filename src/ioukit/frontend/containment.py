"""The formula that tests whether a shape contains a point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..compiler.formula import Components, Formula, ItemShape
from ..geometry.formats import Format, find_format
from ..geometry.numerics.precision import promote_to_float64
from ..geometry.numerics.vectors import sum_components
from .faces import get_table_item_shapes
from .nonfinite import are_finite, sum_coordinates


def is_inside(
    fmt: Format,
    shape: Components,
    point: Components,
    tables: Sequence[Components],
    include_boundary: bool,
    margin: Tensor | float = 0,
) -> Tensor:
    """Return where `point` is more than `margin` inside `shape`, or at least that far if `include_boundary`."""
    is_finite = are_finite([sum_coordinates(fmt, shape), sum_components(point)])
    if not fmt.is_axis_aligned:
        shape, point = [*map(promote_to_float64, shape)], [*map(promote_to_float64, point)]
    depth = fmt.compute_depth(shape, point, *tables)
    return is_finite & (depth >= margin if include_boundary else depth > margin)


@dataclass(frozen=True)
class ContainmentFormula(Formula, tag="contains"):
    """1 if the shape contains the point, and otherwise 0. The shape's face tables follow those two operands."""

    fmt: Format
    include_boundary: bool

    @property
    def name(self) -> str:
        return f"contains_points on {self.fmt.name!r}"

    def get_key_arguments(self) -> tuple[Any, ...]:
        return self.fmt.name, self.include_boundary

    @classmethod
    def from_key_arguments(cls, *arguments: Any) -> Formula:
        return cls(find_format(arguments[0]), *arguments[1:])

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return self.fmt.item_shape, (self.fmt.dimensions,), *get_table_item_shapes(self.fmt)[:3]

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        shape, point, *tables = operands
        return (is_inside(self.fmt, shape, point, tables, self.include_boundary).to(point[0].dtype),)
