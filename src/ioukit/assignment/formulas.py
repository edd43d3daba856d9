"""Makes a formula of a function that scores one anchor against one target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..compiler.formula import Components, Formula, ItemShape
from ..compiler.hints import zero_where
from ..frontend.containment import is_inside
from ..frontend.faces import get_table_item_shapes
from ..frontend.formulas import OptionSlots, PairFormula, get_option_value
from ..geometry.formats import Format


class Candidate:
    """One anchor and one target within a formula. Each named operand and each option is an attribute."""

    regions = min_strides = None
    margin, include_boundary = 0, False

    def __init__(self, formula: PairFormula, tables: Sequence[Components], scalars: Components, **inputs: Any) -> None:
        self._formula, self._tables, self._scalars = formula, tables, scalars
        vars(self).update(inputs)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the formula has no operand or option {name!r}")

    @cached_property
    def similarity(self) -> Tensor:
        """That of `anchors` to `targets`, with 0 for a negative value or NaN."""
        (value,) = self._formula([self.anchors, self.targets, *self._tables], self._scalars)
        return keep_positive(value)

    @cached_property
    def is_inside(self) -> Tensor:
        """Whether `points` lie in `regions`, or else in `targets`, and their `strides` reach any `min_strides`."""
        shape = self.regions or self.targets
        mask = is_inside(self._formula.fmt, shape, self.points, self._tables[3:], self.include_boundary, self.margin)
        return mask if self.min_strides is None else mask & (self.strides >= self.min_strides)


@dataclass(frozen=True)
class CandidateFormula(Formula):
    """Calls `function` with a `Candidate`.

    The operands are `named_items`, the face tables of `similarity`, and the class score if `has_class_score`.
    The scalars are those of `similarity`, and then the numeric options.
    """

    function: Callable[[Candidate], Tensor]
    similarity: PairFormula
    named_items: tuple[tuple[str, ItemShape], ...]
    has_class_score: bool
    option_slots: OptionSlots

    @property
    def name(self) -> str:
        return f"the assignment by {self.similarity.name}"

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        table_shapes = get_table_item_shapes(self.similarity.fmt)
        return *(shape for _, shape in self.named_items), *table_shapes, *[()] * self.has_class_score

    @property
    def scalar_count(self) -> int:
        return self.similarity.scalar_count + sum(type(slot) is int for _, slot in self.option_slots)

    @property
    def is_compilable(self) -> bool:
        return self.similarity.is_compilable

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        split, tables = self.similarity.scalar_count, list(operands[len(self.named_items) :])
        inputs = {name: get_option_value(slot, scalars[split:]) for name, slot in self.option_slots}
        inputs |= {name: x if shape else x[0] for (name, shape), x in zip(self.named_items, operands, strict=False)}
        if self.has_class_score:
            (inputs["class_score"],) = tables.pop()
        return (self.function(Candidate(self.similarity, tables, scalars[:split], **inputs)),)


@dataclass(frozen=True)
class CenterFormula(Formula):
    """The center of a shape's bounding box."""

    fmt: Format

    @property
    def name(self) -> str:
        return f"the center of {self.fmt.name!r}"

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return (self.fmt.item_shape,)

    @property
    def result_count(self) -> int:
        return self.fmt.dimensions

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        return [interval.center for interval in self.fmt.compute_bounds(operands[0])]


def keep_positive(x: Tensor) -> Tensor:
    """Return `x`, with 0 for a negative value or NaN."""
    return torch.where(x > 0, x, 0)


def get_similarity(pair: Candidate) -> Tensor:
    return pair.similarity


def get_similarity_inside(pair: Candidate) -> Tensor:
    return zero_where(~pair.is_inside, pair.similarity)


def replace_nan(score: Tensor) -> Tensor:
    """Return `score` with -inf for NaN, which a search would rank highest."""
    return torch.where(score == score, score, -math.inf)
