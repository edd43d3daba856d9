"""Finds the `IoULoss` modules that an adapter installed, which are not among the model's submodules."""

from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

from torch import nn

from .. import IoULoss
from .dispatch import unwrap_model


def loss_state(model: Any) -> nn.ModuleList:
    """Return the `IoULoss` modules that `use_loss` installed in `model`.

    Use the result's `state_dict` and `load_state_dict` to save and restore Wise-IoU's running means if the checkpoint
    format drops the metadata of the model's state dict.
    """
    submodules = unwrap_model(model).modules()
    return nn.ModuleList(loss for x in submodules for loss in find_instances(vars(x).values(), IoULoss))


def find_instances[T](values: Iterable[Any], base_class: type[T]) -> Iterator[T]:
    """Yield each `base_class` in `values`, recursing only into tuples, lists and the objects of this package."""
    for value in values:
        owner = value.__self__ if isinstance(value, MethodType) else value
        if isinstance(value, base_class):
            yield value
        elif isinstance(value, tuple | list):
            yield from find_instances(value, base_class)
        elif type(owner).__module__.startswith(f"{__package__}."):
            yield from find_instances(getattr(owner, "__dict__", {}).values(), base_class)
