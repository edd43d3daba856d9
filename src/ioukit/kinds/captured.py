"""Detects changes to the Python values that a user's functions read, which a trace holds as constants."""

import dis
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, MutableSet
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from inspect import getattr_static
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_LIBRARY_NAMES = {"ioukit", "numpy", "torch", *sys.stdlib_module_names}  # whose functions are not inspected
_SCALAR_TYPES = int, float, str, bytes, type(None), np.generic
_UNSET = object()
# Python and PyTorch look these up without a function naming them.
_IMPLICIT_ATTRIBUTES = "__call__", "__getattr__", "__getitem__", "_modules", "forward", "setup_context", "backward"


class CapturedValues:
    """The globals, closure variables, attributes and container items that `functions` can reach, as they are now."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._guards: list[tuple[str, Callable[[], Any], Any]] = []  # a name, its getter, and the expected value
        self._attribute_names = set(_IMPLICIT_ATTRIBUTES)
        self._visited: dict[int, tuple[str, Any]] = {}
        self._guarded_attributes: set[tuple[int, str]] = set()
        for function in functions:
            self._visit("a function", function)
        # One function may pass an object to another, so any name in any code may be an attribute of any object.
        visited_count = None
        while visited_count != len(self._visited):
            visited_count = len(self._visited)
            for name, value in list(self._visited.values()):
                self._guard_attributes(name, value)

    def find_change(self) -> str | None:
        """Return the name of a value that has changed since construction, or None."""
        for name, get_value, expected in self._guards:
            if not _is_same(get_value(), expected):
                return name
        return None

    def _guard(self, name: str, get_value: Callable[[], Any]) -> None:
        value = get_value()
        self._guards.append((name, get_value, value))
        self._visit(name, value)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, _SCALAR_TYPES) or value is _UNSET or id(value) in self._visited:
            return
        self._visited[id(value)] = name, value
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._visit(name, (value.__func__, value.__self__))
        elif isinstance(value, partial):
            self._visit(name, (value.func, value.args, value.keywords))
        elif isinstance(value, property | staticmethod | classmethod):
            self._visit(name, value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, ContextVar):
            self._guard(name, partial(value.get, _UNSET))
        elif isinstance(value, np.ndarray):
            self._guard(name, value.tobytes)
        elif isinstance(value, Mapping):
            self._guard(name, lambda: (*value.keys(), *value.values()))
        elif isinstance(value, MutableSequence | MutableSet):
            self._guard(name, partial(tuple, value))
        elif isinstance(value, tuple):
            for item in value:
                self._visit(name, item)

    def _visit_function(self, function: FunctionType) -> None:
        if _is_from_library(function.__globals__.get("__name__")):
            self._visit(function.__name__, getattr(function, "__wrapped__", None))  # as under `torch.no_grad()`
            return
        code_objects = list(_iterate_code_objects(function.__code__))
        names = {name for code in code_objects for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
        for module in (x for code in code_objects for x in _import_modules(code, function.__globals__)):
            self._visit(module.__name__, module)
        self._attribute_names |= names
        for name in sorted(names & function.__globals__.keys()):
            self._guard(name, partial(function.__globals__.get, name, _UNSET))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._guard(name, partial(_read_cell, cell))
        self._visit(f"a default of {function.__name__}", (function.__defaults__, function.__kwdefaults__))

    def _guard_attributes(self, name: str, value: Any) -> None:
        is_library_module = isinstance(value, ModuleType) and _is_from_library(value.__name__)
        if isinstance(value, Tensor | np.ndarray) or (is_library_module and value.__name__ != "os"):  # for `environ`
            return
        for attribute in sorted(self._attribute_names):
            static_value = getattr_static(value, attribute, _UNSET)
            if static_value is _UNSET or (id(value), attribute) in self._guarded_attributes:
                continue
            self._guarded_attributes.add((id(value), attribute))
            is_descriptor = hasattr(type(static_value), "__get__")
            if isinstance(static_value, FunctionType | MemberDescriptorType) or not is_descriptor:
                self._guard(f"{name}.{attribute}", partial(getattr, value, attribute, _UNSET))
            else:  # a property may have side effects, so what its code reads is guarded instead
                self._visit(f"{name}.{attribute}", static_value)


def _is_same(actual: Any, expected: Any) -> bool:
    if actual is expected:
        return True
    if type(actual) is tuple is type(expected):
        return len(actual) == len(expected) and all(map(_is_same, actual, expected))
    is_comparable = isinstance(actual, (*_SCALAR_TYPES, MethodType)) and type(actual) is type(expected)
    return is_comparable and bool(actual == expected)


def _is_from_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARY_NAMES


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and that of the functions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _import_modules(code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """Yield the modules that the import statements in `code` bind."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for level, names, statement in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if statement.opname == "IMPORT_NAME":
            with suppress(ImportError):
                yield __import__(statement.argval, namespace, None, names.argval or (), level.argval)


def _read_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return _UNSET
