"""Detects a keyword argument that a function's own parameter would take from a custom kind's option of that name."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from .registry import KINDS


def reject_shadowed_options[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return `function`, wrapped to raise `TypeError` for a keyword that is both its parameter and a kind's option."""
    parameters = inspect.signature(function).parameters
    kind_index = list(parameters).index("kind")

    @wraps(function)
    def check_and_call(*args: P.args, **kwargs: P.kwargs) -> R:
        name: Any = args[kind_index] if len(args) > kind_index else kwargs.get("kind")
        if isinstance(name, str) and (kind := KINDS.get(name.lower())) and kind.is_custom:
            for keyword in kwargs.keys() & kind.options.keys() & parameters.keys():
                raise TypeError(
                    f"{keyword} is both a parameter of {function.__qualname__} and an option of the kind {name!r}; "
                    "rename the option"
                )
        return function(*args, **kwargs)

    return check_and_call
