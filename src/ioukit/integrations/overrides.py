"""Installs and removes attribute overrides on one model's submodules. Classes and module globals are never modified."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from .. import IoULoss, pairwise_iou
from .config import AssignerConfig, LossConfig
from .rebinding import can_rebind, rebind_global
from .record import LossRecorder
from .state import find_instances

Overrides = dict[str, dict[str, Any]]  # submodule path -> attribute name -> new value

# Names of bookkeeping attributes on the modules. Pickles store them: do not change the values.
_ORIGINAL_ATTRIBUTES = "_ioukit_hidden"
_GUARD_HOOK = "_ioukit_guard"
_RECORD_HOOKS = "_ioukit_record_hooks"
# The assigner's overrides shadow those of the loss, whose `matcher` replaces some of the same methods.
_SHADOWED_ATTRIBUTES = "_ioukit_shadowed"
_ASSIGNER_GUARD_HOOK = "_ioukit_assigner_guard"


@dataclass(eq=False, repr=False)
class AssignerOverride:
    """Base class of the callables that `use_assigner` installs in `module`."""

    module: Any
    config: AssignerConfig

    def build_similarity(self, fmt: str) -> dict[str, Any]:
        """Return the kind, format and options. `use_loss` may install or remove a matcher at any time."""
        attributes = [*vars(self.module).values(), *vars(self.module).get(_SHADOWED_ATTRIBUTES, {}).values()]
        matchers = (x for x in find_instances(attributes, partial) if x.func is pairwise_iou)
        return self.config.build_similarity(fmt, "iou", next(matchers, None))


def apply_overrides(model: nn.Module, build_overrides: Callable[[], Overrides], config: LossConfig) -> None:
    """Replace the loss overrides of `model` with new ones, and record `config` in its state dict's metadata.

    The attributes are written to each submodule's `__dict__`, so the module tree and state-dict keys do not change.
    """
    with _suspend_assigners(model) as assigners:
        for assigner in assigners:
            assigner.config.check_matcher(config.matcher)
        overrides = build_overrides()
        remove_overrides(model)
        submodules = _set_overrides(model, overrides, _ORIGINAL_ATTRIBUTES)
        for path, submodule in submodules.items():
            if losses := list(find_instances(overrides[path].values(), IoULoss)):
                vars(submodule)[_RECORD_HOOKS] = LossRecorder(config, losses).register_hooks(submodule)
    vars(model)[_GUARD_HOOK] = model.register_forward_pre_hook(partial(_check_parts, submodules))


def remove_overrides(model: nn.Module) -> None:
    """Undo `apply_overrides` on `model` and on all its submodules."""
    with _suspend_assigners(model):
        for submodule in model.modules():
            for hook in vars(submodule).pop(_RECORD_HOOKS, ()):
                hook.remove()
        _remove_layer(model, _ORIGINAL_ATTRIBUTES, _GUARD_HOOK)


def apply_assigner_overrides(model: nn.Module, build_overrides: Callable[[], Overrides]) -> None:
    """Replace the assigner overrides of `model` with new ones."""
    with _suspend_assigners(model):
        overrides = build_overrides()
    remove_assigner_overrides(model)
    guard = partial(_check_parts, _set_overrides(model, overrides, _SHADOWED_ATTRIBUTES), component="assigner")
    vars(model)[_ASSIGNER_GUARD_HOOK] = model.register_forward_pre_hook(guard)


def remove_assigner_overrides(model: nn.Module) -> None:
    _remove_layer(model, _SHADOWED_ATTRIBUTES, _ASSIGNER_GUARD_HOOK)


@contextmanager
def _suspend_assigners(model: nn.Module) -> Iterator[list[AssignerOverride]]:
    """Yield the assigners of `model` while the attributes that they shadow are back in place."""
    suspended = {x: _restore_attributes(x, _SHADOWED_ATTRIBUTES) for x in model.modules()}
    try:
        yield list(find_instances([list(x.values()) for x in suspended.values()], AssignerOverride))
    finally:
        for submodule, attributes in suspended.items():
            if attributes:
                _set_attributes(submodule, attributes, _SHADOWED_ATTRIBUTES)


def _set_overrides(model: nn.Module, overrides: Overrides, backup_name: str) -> dict[str, nn.Module]:
    submodules = {path: model.get_submodule(path) for path in overrides}
    for path, submodule in submodules.items():
        _set_attributes(submodule, overrides[path] | {"__prepare_scriptable__": _refuse_scripting}, backup_name)
    return submodules


def _remove_layer(model: nn.Module, backup_name: str, guard_name: str) -> None:
    for submodule in model.modules():
        if guard := vars(submodule).pop(guard_name, None):
            guard.remove()
        _restore_attributes(submodule, backup_name)


def _set_attributes(module: nn.Module, attributes: dict[str, Any], backup_name: str) -> None:
    vars(module)[backup_name] = {name: vars(module).get(name) for name in attributes}
    vars(module).update(attributes)


def _restore_attributes(module: nn.Module, backup_name: str) -> dict[str, Any]:
    """Undo `_set_attributes`, and return the attributes that it had set."""
    backup = vars(module).pop(backup_name, {})
    attributes = {name: vars(module).pop(name, None) for name in backup}
    vars(module).update({name: original for name, original in backup.items() if original is not None})
    return attributes


def is_training(module: nn.Module) -> bool:
    """Return whether `module` is in training mode with gradients enabled.

    These detectors return a loss only in training mode, so users compute a validation loss there, under `no_grad`.
    """
    return module.training and torch.is_grad_enabled()


def check_method_uses(module: nn.Module, method_name: str, name: str) -> None:
    """Raise `TypeError` unless the method `method_name` of `module` refers to `name`, and so would use its override."""
    for base in type(module).__mro__:
        if method_name in vars(base):
            referenced_names = inspect.unwrap(vars(base)[method_name]).__code__.co_names
            if name in referenced_names:
                return
            if method_name not in referenced_names:  # it does not call the base class's method
                break
    raise _make_unused_name_error(module, method_name, name)


def check_method_is_original(module: nn.Module, original_class: type, method_name: str) -> None:
    """Raise `TypeError` if a subclass or a patch replaces the method of `original_class`: an override would drop it."""
    is_patched = method_name in vars(module) and method_name not in vars(module).get(_ORIGINAL_ATTRIBUTES, ())
    if is_patched or getattr(type(module), method_name, None) is not getattr(original_class, method_name):
        raise TypeError(
            f"this {type(module).__name__}'s {method_name} is not that of {original_class.__name__}, and would be "
            "discarded; call ioukit's functions in that method instead"
        )


class Rebound:  # pickled by name: do not rename or move
    """The method `method_name` of `original_class`, bound to `module`, with the global `name` set to `value`.

    Unlike the result of `rebind_global`, it can be pickled, and a deep copy is bound to the copied module.
    """

    def __init__(self, module: nn.Module, original_class: type, method_name: str, name: str, value: Any) -> None:
        check_method_is_original(module, original_class, method_name)
        method = getattr(original_class, method_name)
        if not can_rebind(method, name):
            raise _make_unused_name_error(module, method_name, name)
        self.__setstate__((module, method, name, value))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._bound_method(*args, **kwargs)

    def __getstate__(self) -> tuple[nn.Module, Callable[..., Any], str, Any]:
        return self._state

    def __setstate__(self, state: tuple[nn.Module, Callable[..., Any], str, Any]) -> None:
        module, method, name, value = self._state = state
        self._bound_method = partial(rebind_global(method, name, value), module)


def _make_unused_name_error(module: nn.Module, method_name: str, name: str) -> TypeError:
    method = f"{type(module).__name__}.{method_name}"
    return TypeError(f"{method} does not use {name}: this version or subclass is not supported")


# Pickled by name: do not rename or move.
def _check_parts(submodules: dict[str, nn.Module], model: nn.Module, _: Any, component: str = "loss") -> None:
    """Forward pre-hook that raises in training mode if one of the overridden `submodules` is no longer in `model`."""
    for path, submodule in submodules.items():
        if model.training and submodule not in model.get_submodule(path).modules():
            raise RuntimeError(
                f"the model's {path} was replaced and has the original {component}; call use_{component} again"
            )


def _refuse_scripting() -> NoReturn:  # pickled by name: do not rename or move
    raise RuntimeError(
        "TorchScript cannot compile ioukit's loss or assigner; first call restore_loss(model) and "
        "restore_assigner(model), from ioukit.integrations"
    )
