"""The compiler's input: a formula, which is branch-free PyTorch on one tensor per coordinate."""

from ast import literal_eval
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

Components = Sequence[Tensor]  # one tensor per coordinate: a structure of arrays
ItemShape = tuple[int, ...]  # the trailing dimensions of an operand that hold one item, such as (4,) for a box

VARIABLE_LENGTH = -1  # in the item shape (VARIABLE_LENGTH, k): any number of vertices, each of k components

_DEVICE_TYPES_WITHOUT_FLOAT64 = {"mps"}
_CLASSES_BY_TAG: dict[str, type["Formula"]] = {}
_parse_key = lru_cache(1024)(literal_eval)


class Formula:
    """An element-wise function of several operands, which runs eagerly or is compiled to a kernel.

    The components of a variable-length operand have a leading vertex axis. A formula may broadcast such axes against
    each other, and use `sum`, `amax`, `amin`, `roll`, `index_select` and `index_add` along them. It may use an axis's
    `len` only to create another axis of that length.

    Kernels are cached by the formula's hash, so equal formulas must compute the same function. A subclass that passes
    `tag=` can be rebuilt from its `key`, which is how exported programs refer to it.
    """

    tag: ClassVar[str]

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if tag is not None:
            cls.tag, _CLASSES_BY_TAG[tag] = tag, cls

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        """Return the `result_count` results. `scalars` are 0-d tensors, so they do not promote the operands' dtype."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        """What log and error messages call it."""
        raise NotImplementedError

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        """The trailing shape of each operand. The dimensions before it broadcast."""
        raise NotImplementedError

    @property
    def scalar_count(self) -> int:
        """The number of run-time scalars. Changing their values compiles nothing."""
        return 0

    @property
    def result_count(self) -> int:
        """The number of results per element. A sum reduction of several results has no gradient."""
        return 1

    @property
    def is_compilable(self) -> bool:
        """False if a kernel could disagree with eager, because a value that its trace holds as a constant changed."""
        return True

    @property
    def key(self) -> str:
        """The `repr` of a tuple: `tag`, and then `get_key_arguments()`."""
        if not hasattr(self, "tag"):
            raise NotImplementedError(f"{self.name} cannot be exported. Call it outside the exported model")
        return repr((self.tag, *self.get_key_arguments()))

    def get_key_arguments(self) -> tuple[Any, ...]:
        """Return the literals from which `from_key_arguments` rebuilds this formula."""
        return ()

    @classmethod
    def from_key_arguments(cls, *arguments: Any) -> "Formula":
        return cls(*arguments)

    @staticmethod
    def from_key(key: str) -> "Formula":
        tag, *arguments = _parse_key(key)
        return _CLASSES_BY_TAG[tag].from_key_arguments(*arguments)


def get_result_shape(formula: Formula) -> ItemShape:
    """Return the trailing shape of the formula's output, which is also that of its `grad_output`."""
    return (formula.result_count,) * (formula.result_count > 1)


def get_compute_dtype(first_operand: Tensor) -> torch.dtype:
    """Return the dtype of all components: float64 if the first operand has it, and otherwise float32."""
    return torch.float64 if first_operand.dtype == torch.float64 else torch.float32


def has_float64(device: torch.device) -> bool:
    return device.type not in _DEVICE_TYPES_WITHOUT_FLOAT64
