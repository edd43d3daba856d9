"""What the searches know of a shape: a formula of two shapes, and one that bounds a shape."""

from typing import NamedTuple, Self

from ..compiler.formula import Formula


class PairwiseFormula(NamedTuple):
    """A formula of two shapes, and optionally one that bounds a single shape.

    `bounds` returns the lower ends of an axis-aligned box and then its negated upper ends. A pair whose boxes are
    disjoint may be culled: in a matrix, its value and gradients are 0. The scalars of `bounds` follow those of
    `formula`.
    """

    formula: Formula
    bounds: Formula | None

    @property
    def keys(self) -> tuple[str, str | None]:
        return self.formula.key, None if self.bounds is None else self.bounds.key

    @classmethod
    def from_keys(cls, key: str, bounds_key: str | None) -> Self:
        return cls(Formula.from_key(key), None if bounds_key is None else Formula.from_key(bounds_key))

    @property
    def shape_dim(self) -> int:
        """The negative index of the dimension that lists the shapes, in an operand of shape `(..., N, *item)`."""
        return -1 - len(self.formula.item_shapes[0])
