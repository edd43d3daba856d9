"""The runtime's entry points, which select a backend for each call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..compiler.formula import Formula
from ..compiler.layout import Shape
from ..utils.torch_compat import MISSING_APIS, is_exporting_to_onnx, is_transforming
from .autograd import can_read_memory, launch_differentiably
from .backend import Backend, LaunchRequest
from .custom_ops import OPERATOR
from .devices import get_compiled_backend
from .eager_backend import EAGER


def evaluate(
    formula: Formula, operands: Sequence[Tensor], scalars: Sequence[float], output_shape: Shape | None = None
) -> Tensor:
    """Return the formula's value for each element of the operands' broadcast shape.

    If `output_shape` is not None, the values are reduced by `sum_to_size(output_shape)`.
    """
    request = LaunchRequest(formula, operands, scalars, (), False, 1, output_shape)
    return launch_differentiably(select_backend(formula, operands), request)[0]


def evaluate_sum(
    formula: Formula, operands: Sequence[Tensor], scalars: Sequence[float], divisor: int
) -> Sequence[Tensor]:
    """Return the sum of each of the formula's results over all elements, divided by `divisor`."""
    request = LaunchRequest(formula, operands, scalars, (), True, divisor)
    return launch_differentiably(select_backend(formula, operands), request)


def evaluate_stacked(formula: Formula, operands: Sequence[Tensor], scalars: Sequence[float]) -> Tensor:
    """Return each element's several results, along a last dimension."""
    backend = select_backend(formula, operands)
    backend = backend if backend.supports_multiple_outputs or is_exporting_to_onnx() else EAGER
    return launch_differentiably(backend, LaunchRequest(formula, operands, scalars))[0]


def select_backend(formula: Formula, tensors: Sequence[Tensor]) -> Backend:
    """Return the backend that can run `formula` on `tensors` now. It is `OPERATOR` while a graph is being traced."""
    first = tensors[0]
    backend = get_compiled_backend("cpu" if first.is_cpu else first.device.type)
    is_plain = can_read_memory(tensors)  # also for eager, since it raises for a freed storage
    if not is_plain and is_exporting_to_onnx():  # only the operators have translations
        return OPERATOR
    if backend is None:
        return EAGER
    if not is_plain and torch.compiler.is_compiling():
        return EAGER if is_transforming() else OPERATOR
    # With `MISSING_APIS` no call is plain, and `is_usable` reports why.
    is_usable = (is_plain or MISSING_APIS) and backend.is_usable(first.get_device())
    return backend if is_usable and formula.is_compilable else EAGER


def can_run_triton(tensors: Sequence[Tensor]) -> bool:
    """Return whether a hand-written Triton kernel that evaluates no formula can run on `tensors` now."""
    backend = get_compiled_backend(tensors[0].device.type)
    return bool(
        backend and backend.runs_triton and can_read_memory(tensors) and backend.is_usable(tensors[0].get_device())
    )


def accepts_half_precision(device: torch.device) -> bool:
    """Return whether operands on `device` need no cast. The first operand's dtype then decides the compute dtype."""
    backend = get_compiled_backend(device.type)
    return backend is not None and backend.accepts_half_precision


def current_backend(device: torch.device | str = "cpu") -> str:
    """Return the name of the backend that runs plain tensors on `device`: `"eager"` if the compiled one cannot run."""
    device = torch.device(device)
    backend = get_compiled_backend(device.type)
    if backend is None:
        return EAGER.name
    if torch.compiler.is_compiling() or (device.type == "cuda" and not torch.cuda.is_available()):
        return backend.name
    index = -1 if device.type == "cpu" else torch.cuda.current_device() if device.index is None else device.index
    return backend.name if backend.is_usable(index) else EAGER.name
