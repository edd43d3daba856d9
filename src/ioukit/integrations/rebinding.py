"""Runs a framework's own function with some names replaced, without modifying the function, its module or its class."""

import inspect
from collections.abc import Callable
from copy import copy
from types import FunctionType
from typing import Any

import torch
from torch import Tensor


class Proxy:
    """Forwards attribute reads to `target`, except those of `attributes`."""

    def __init__(self, target: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def copy_with[T](instance: T, /, **attributes: Any) -> T:
    """Return a shallow copy of `instance` with `attributes`, which bypass the submodules of an `nn.Module`."""
    clone = copy(instance)
    vars(clone).update(attributes)
    return clone


def can_rebind(function: Callable[..., Any] | None, name: str) -> bool:
    """Return whether `function` reads the global `name`. If not, `rebind_global` would silently have no effect."""
    return function is not None and name in inspect.getclosurevars(inspect.unwrap(function)).globals


def rebind_global(function: Callable[..., Any], name: str, value: Any) -> FunctionType:
    """Return an undecorated copy of `function` in which the global `name` is `value`."""
    original = inspect.unwrap(function)
    code = original.__code__.replace()  # a copy, since `torch.compile` caches graphs per code object
    clone = FunctionType(code, original.__globals__ | {name: value}, None, original.__defaults__, original.__closure__)
    clone.__kwdefaults__ = original.__kwdefaults__
    return clone


def skip_calls(function: Any, path: str, package: str) -> Any:
    """Return a copy of `function` in which the global at the dotted `path` returns 0 without computing anything.

    A function that is not from `package` may need the result, so it is returned as it is.
    """
    if torch.compiler.is_compiling():  # it would compile every new copy
        return function
    root, *names = path.split(".")
    namespace = getattr(function, "__globals__", {})
    if not namespace.get("__name__", "").startswith(f"{package}.") or root not in function.__code__.co_names:
        return function
    return rebind_global(function, root, _stub_attribute(namespace[root], names))


def _stub_attribute(target: Any, names: list[str]) -> Any:
    return Proxy(target, **{names[0]: _stub_attribute(getattr(target, names[0]), names[1:])}) if names else _return_zero


def _return_zero(first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return first.new_zeros(())
