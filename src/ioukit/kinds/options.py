"""A kind's options, which are the keyword-only parameters of its functions, and their validation."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import numpy as np

OptionValue = None | bool | str | float | tuple[float, ...]

REQUIRED = inspect.Parameter.empty


class Constraint(NamedTuple):
    """The valid values of a numeric option. Put it in the parameter's `Annotated` type."""

    expected: str  # describes the valid values in error messages
    is_satisfied: Callable[..., bool] = lambda *_: True
    length: int | None = None  # of a tuple; None for a single number
    value_if_true: OptionValue = None  # replaces the argument `True`


# The type is `Any` because a formula receives these options as tensors, while their defaults are Python numbers.
Positive = Annotated[Any, Constraint("a positive number", lambda x: x > 0)]
NonNegative = Annotated[Any, Constraint("a non-negative number", lambda x: x >= 0)]
UnitInterval = Annotated[Any, Constraint("a number from 0 to 1", lambda x: 0 <= x <= 1)]


class Option(NamedTuple):
    """One option. A number is a run-time argument of the kernel; each bool or string value compiles its own kernel."""

    name: str
    default: Any
    annotation: Any

    def validate_value(self, value: Any) -> OptionValue:
        """Return `value` in canonical form. Raises `TypeError` or `ValueError` if it is invalid."""
        if value is None and self.default is None:
            return None
        if get_origin(self.annotation) is Literal:
            if not isinstance(value, str) or value.lower() not in get_args(self.annotation):
                raise ValueError(f"{self.name} must be one of {get_args(self.annotation)}; got {value!r}")
            return value.lower()
        if isinstance(self.default, bool | str):
            if not isinstance(value, bool | np.bool_ if isinstance(self.default, bool) else str):
                raise TypeError(f"{self.name} must be a {type(self.default).__name__}; got {value!r}")
            return bool(value) if isinstance(self.default, bool) else str(value)
        constraint = self.get_constraint()
        if value is True and constraint.value_if_true:
            return constraint.value_if_true
        numbers = value if constraint.length and isinstance(value, tuple) else (value,)
        if len(numbers) != (constraint.length or 1) or not all(map(_is_number, numbers)):
            description = "a tensor" if hasattr(value, "requires_grad") else repr(value)
            raise TypeError(f"{self.name} must be {constraint.expected}; got {description}")
        if not all(map(math.isfinite, numbers)) or not constraint.is_satisfied(*numbers):
            raise ValueError(f"{self.name} must be {constraint.expected}; got {value!r}")
        return tuple(map(float, numbers)) if constraint.length else float(value)

    def get_constraint(self) -> Constraint:
        """Return the constraint in `annotation`, or else one that accepts as many finite numbers as `default` has."""
        for metadata in get_args(self.annotation):
            if isinstance(metadata, Constraint):
                return metadata
        if isinstance(self.default, tuple):
            return Constraint(f"{len(self.default)} numbers", length=len(self.default))
        return Constraint("a finite number")


def read_options(function: Callable[..., Any]) -> dict[str, Option]:
    """Return the keyword-only parameters of `function`, by name."""
    parameters = () if inspect.isbuiltin(function) else inspect.signature(function).parameters.values()
    return {p.name: Option(p.name, p.default, p.annotation) for p in parameters if p.kind is p.KEYWORD_ONLY}


def _is_number(x: Any) -> bool:
    return type(x) is float or (isinstance(x, Real) and not isinstance(x, bool))
