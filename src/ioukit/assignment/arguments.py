"""Validates the assigners' scalar arguments."""

from typing import Any, Literal

from ..kinds.options import NonNegative, Option


def validate_numbers(constraint: Any = NonNegative, /, **arguments: float) -> dict[str, Any]:
    """Return `arguments` as floats, or raise unless each satisfies `constraint`."""
    return {name: Option(name, 0.0, constraint).validate_value(value) for name, value in arguments.items()}


def validate_flag(name: str, value: bool) -> bool:
    return bool(Option(name, False, bool).validate_value(value))


def validate_choice(name: str, value: str | None, *choices: str) -> Any:
    return Option(name, choices[0], Literal[choices]).validate_value(value)
