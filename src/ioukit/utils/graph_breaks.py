"""Keeps a function out of `torch.compile`'s graphs."""

from collections.abc import Callable
from functools import wraps

import torch


def run_uncompiled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return `function` as a graph break. As a decorator, `torch.compiler.disable` would import Dynamo with ioukit."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        uncompiled: Callable[P, R] = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return uncompiled(*args, **kwargs)

    return call_function
