"""The formulas that evaluate a kind on a format, with the masking and NaN propagation that all kinds share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from ..compiler.formula import Components, Formula, ItemShape
from ..compiler.hints import detach_where, mark_masked, select_fast_path, zero_where
from ..geometry.formats import Format, find_format
from ..geometry.numerics.precision import promote_to_float64
from ..geometry.numerics.vectors import all_of, dot, subtract
from ..geometry.shapes.axis_aligned import Interval
from ..geometry.shapes.projection import ProjectionPair
from ..kinds.kind import Kind, OptionValues
from ..kinds.registry import find_kind
from ..search.matrix import MatrixFormula
from ..search.pairwise import PairwiseFormula
from .faces import get_table_item_shapes
from .nonfinite import are_finite, propagate_nonfinite, sum_coordinates

# What a `PairFormula` computes. Exported programs store these strings.
Task = Literal["similarity", "matrix", "culled matrix", "loss", "statistic"]

# None, a bool or a string is the option's value, and a compile-time constant. An int is the index of the option's
# value among the run-time scalars, and a tuple holds one such index per element.
OptionSlot = None | bool | str | int | tuple[int, ...]
OptionSlots = tuple[tuple[str, OptionSlot], ...]  # with each option's name

_BOUNDS_MARGIN = 2**-20  # relative to a shape's size. It covers the rounding error of the intersection


@dataclass(frozen=True, eq=False)
class PairFormula(Formula, tag="pair"):
    """The similarity, the loss or the batch statistic of `kind` for one pair of shapes.

    The operands are the two shapes, the face tables if `fmt.has_faces`, the weight if `is_weighted`, and the mean of
    the kind's statistic if its loss needs one. The scalars are the numeric options.
    """

    kind: Kind
    fmt: Format
    option_slots: OptionSlots
    option_scalar_count: int
    task: Task
    is_weighted: bool
    target_epsilon: float | None  # unless None, a second shape that fails `fmt.is_valid_target` with it gives NaN

    @property
    def name(self) -> str:
        return f"{self.kind.name!r} on {self.fmt.name!r}"

    def get_key_arguments(self) -> tuple[Any, ...]:
        return (
            self.kind.name,
            self.fmt.name,
            self.option_slots,
            self.option_scalar_count,
            self.task,
            self.is_weighted,
            self.target_epsilon,
        )

    @classmethod
    def from_key_arguments(cls, *arguments: Any) -> Formula:
        kind, fmt, option_slots, scalar_count, task, is_weighted, *optional = arguments
        target_epsilon = optional[0] if optional else None  # the keys of stored format 1 end before it
        formulas = get_formulas(find_kind(kind), find_format(fmt), option_slots, scalar_count, target_epsilon)
        return formulas[task, is_weighted]

    @property
    def is_compilable(self) -> bool:
        return not (self.kind.is_custom and self.kind.has_changed())

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        has_mean = self.task == "loss" and self.kind.statistic is not None
        return (self.fmt.item_shape,) * 2 + get_table_item_shapes(self.fmt) + ((),) * (self.is_weighted + has_mean)

    @property
    def scalar_count(self) -> int:
        return self.option_scalar_count

    @property
    def result_count(self) -> int:
        return 2 if self.task == "statistic" else 1

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        shapes, tables, weight, mean = self._split_operands(operands)
        if weight is not None:
            shapes = _mask_padding(shapes, weight)
        input_sums = [sum_coordinates(self.fmt, shapes[0]), sum_coordinates(self.fmt, shapes[1], self.target_epsilon)]
        options = {name: get_option_value(slot, scalars) for name, slot in self.option_slots}
        if self.task == "statistic":
            return self._compute_statistic(shapes, options, input_sums, weight)
        value = propagate_nonfinite(self._compute_value(shapes, tables, options, mean), input_sums)
        if self.task == "culled matrix":
            value = zero_where(self.fmt.make_pair(*shapes).is_disjoint & are_finite(input_sums), value)
        return (value if weight is None else _apply_weight(value, weight),)

    def _split_operands(
        self, operands: Sequence[Components]
    ) -> tuple[Sequence[Components], Sequence[Components], Tensor | None, Sequence[Tensor]]:
        """Return the two shapes, the face tables, the weight or None, and a list that holds the mean or is empty."""
        tables_end = 2 + len(get_table_item_shapes(self.fmt))
        scalar_operands = [component for (component,) in operands[tables_end:]]
        weight = scalar_operands.pop(0) if self.is_weighted else None
        return operands[:2], operands[2:tables_end], weight, scalar_operands

    def _compute_statistic(
        self, shapes: Sequence[Components], options: OptionValues, input_sums: Components, weight: Tensor | None
    ) -> Components:
        """Return the kind's statistic and a count of 1. Both are 0 for a pair that is not finite or has weight 0."""
        assert self.kind.statistic
        is_counted = are_finite(input_sums) if weight is None else are_finite([*input_sums, weight]) & (weight != 0)
        statistic = self.kind.call_function(self.kind.statistic, options, self.fmt.make_pair(*shapes))
        return torch.where(is_counted, statistic, 0), is_counted.to(shapes[0][0].dtype)

    def _compute_value(
        self, shapes: Sequence[Components], tables: Sequence[Components], options: OptionValues, mean: Sequence[Tensor]
    ) -> Tensor:
        """Return the loss or similarity. If the kind allows it, a kernel keeps well-conditioned pairs in float32."""
        dtype = shapes[0][0].dtype

        def compute_promoted(shapes: Any) -> Tensor:
            return self._evaluate_kind(self.fmt.make_pair(*shapes, *tables), options, *mean).to(dtype)

        def compute_in_float32(shapes: Any) -> Any:
            pair: Any = self.fmt.construct_pair(*shapes)  # unlike `make_pair`, this does not promote to float64
            return self._evaluate_kind(pair, options), pair.is_well_conditioned

        if dtype == torch.float32 and self.fmt.name in self.kind.float32_formats:
            return select_fast_path(compute_in_float32, compute_promoted, shapes)
        return compute_promoted(shapes)

    def _evaluate_kind(self, pair: ProjectionPair, options: OptionValues, *mean: Tensor) -> Tensor:
        return (
            self.kind.compute_loss(pair, options, *mean)
            if self.task == "loss"
            else self.kind.compute_similarity(pair, options)
        )


def get_option_value(slot: OptionSlot, scalars: Components) -> Any:
    if isinstance(slot, tuple):
        return tuple(scalars[index] for index in slot)
    return scalars[slot] if type(slot) is int else slot


def _mask_padding(shapes: Sequence[Components], weight: Tensor) -> Sequence[Components]:
    """Return `shapes` with a zero gradient where `weight` is 0, even if they hold NaN."""
    shapes = [detach_where(shape, weight == 0) for shape in shapes]
    if not weight.requires_grad:  # the weight's gradient is the pair's loss, so a kernel could not skip the pair
        mark_masked(weight == 0)
    return shapes


def _apply_weight(value: Tensor, weight: Tensor) -> Tensor:
    """Return `weight * value`, but 0 where `weight` is 0 and `value` is not finite."""
    return weight * torch.where((weight == 0) & (value * 0 != 0), 0, value)


@dataclass(frozen=True)
class BoundsFormula(Formula, tag="bounds"):
    """A shape's axis-aligned bounding box for culling: the lower bounds, and then the negated upper bounds.

    Attributes:
        fmt: The format of the shape.
        nonfinite_overlaps_all: If True, a non-finite shape gets infinite bounds, so that its pairs in a matrix are
            NaN. If False, a non-finite or empty shape gets NaN bounds, which overlap nothing.
        cutoff_scalar_count: 2 if the scalars are the fields of a `CutoffDistance`, and otherwise 0. With a cutoff,
            the bounds cover that distance around the center, and an empty shape has bounds too.
        target_epsilon: Unless None, a shape that fails `fmt.is_valid_target` with it counts as non-finite.
    """

    fmt: Format
    nonfinite_overlaps_all: bool
    cutoff_scalar_count: int = 0
    target_epsilon: float | None = None

    @property
    def name(self) -> str:
        return f"the bounds of {self.fmt.name!r}"

    def get_key_arguments(self) -> tuple[Any, ...]:
        return self.fmt.name, self.nonfinite_overlaps_all, self.cutoff_scalar_count, self.target_epsilon

    @classmethod
    def from_key_arguments(cls, *arguments: Any) -> Formula:
        return cls(find_format(arguments[0]), *arguments[1:])

    @property
    def scalar_count(self) -> int:
        return self.cutoff_scalar_count

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return (self.fmt.item_shape,)

    @property
    def result_count(self) -> int:
        return 2 * self.fmt.dimensions

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        (shape,) = operands
        intervals = self.fmt.compute_bounds([*map(promote_to_float64, shape)])
        is_valid = are_finite([sum_coordinates(self.fmt, shape, self.target_epsilon)])
        if scalars:
            (radius_factor, length), sizes = scalars, [x.size for x in intervals]
            intervals = [
                Interval.from_center(x.center, radius_factor * dot(sizes, sizes).sqrt() + length) for x in intervals
            ]
        elif not self.nonfinite_overlaps_all:
            is_valid = all_of([is_valid, *(x.size > 0 for x in intervals)])
        margins = [x.size * _BOUNDS_MARGIN for x in intervals] * 2
        bounds = subtract([*(x.low for x in intervals), *(-x.high for x in intervals)], margins)
        invalid_bound = -math.inf if self.nonfinite_overlaps_all else math.nan
        return [torch.where(is_valid, bound, invalid_bound) for bound in bounds]


@cache
def get_formulas(
    kind: Kind, fmt: Format, option_slots: OptionSlots, scalar_count: int, target_epsilon: float | None
) -> dict[tuple[Task, bool], Formula]:
    """Return the formulas of `kind` on `fmt`, by `(task, is_weighted)`.

    Calls that differ only in the values of numeric options get the same formulas, and so the same kernels.
    """
    elementwise_tasks: tuple[Task, ...] = "similarity", "loss", "statistic"
    formulas: dict[tuple[Task, bool], Formula] = {
        (task, is_weighted): PairFormula(kind, fmt, option_slots, scalar_count, task, is_weighted, target_epsilon)
        for task in elementwise_tasks
        for is_weighted in (False, True)
    }
    culling_bounds = BoundsFormula(fmt, nonfinite_overlaps_all=True, target_epsilon=target_epsilon)
    bounds_by_task: dict[Task, BoundsFormula | None] = {"matrix": None, "culled matrix": culling_bounds}
    for task, bounds in bounds_by_task.items():
        dense = PairFormula(kind, fmt, option_slots, scalar_count, task, False, target_epsilon)
        formulas[task, False] = MatrixFormula(dense, PairwiseFormula(formulas["similarity", False], bounds))
    return formulas
