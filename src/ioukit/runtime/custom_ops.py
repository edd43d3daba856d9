"""A launch as the operator `ioukit::launch`, which `torch.compile` and `torch.export` keep whole in their graphs.

It is registered by hand, since the wrappers that `torch.library.custom_op` adds take longer than a small kernel.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..compiler.formula import Formula, get_compute_dtype, get_result_shape
from ..compiler.layout import OperandShapes
from ..utils.torch_compat import MISSING_APIS, dispatch_below_autograd, is_transforming
from .autograd import can_read_memory, launch_differentiably
from .backend import LaunchRequest
from .compiled import NUMBA
from .devices import get_compiled_backend
from .eager_backend import EAGER

# Exported programs store this schema. `grad_output`, if given, ends `operands`. `divisor` has one entry or none.
_library = torch.library.Library("ioukit", "FRAGMENT")
_library.define(
    "launch(str key, Tensor[] operands, float[] scalars, SymInt[] divisor, bool[] needs, bool total, SymInt[]? onto)"
    " -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
_operator = torch.ops.ioukit.launch.default


class OperatorBackend:
    """The `Backend` of a graph that is being traced. The operator selects the real backend when the graph runs."""

    name = "operator"
    is_differentiable = True
    fuses_sum_gradient = True
    bypasses_dispatcher = supports_multiple_outputs = accepts_half_precision = has_native_kernels = runs_triton = False

    def launch(self, request: LaunchRequest) -> list[Tensor]:
        formula, _, scalars, needs_grad, reduce_sum, _, output_shape, _ = request
        operands, kernel_scalars = request.get_kernel_inputs()
        arguments = list(operands), list(scalars), list(kernel_scalars[len(scalars) :]), list(needs_grad)
        outputs: list[Tensor] = _operator(formula.key, *arguments, reduce_sum, output_shape)
        return outputs


class _BelowAutogradBackend(OperatorBackend):
    """Continues the operator's dispatch from its autograd kernel."""

    is_differentiable = False

    def launch(self, request: LaunchRequest) -> list[Tensor]:
        if MISSING_APIS or can_read_memory(request.get_kernel_inputs()[0]):  # no dispatch key is left to handle
            return _run_on_device(request)
        with dispatch_below_autograd():
            return super().launch(request)


OPERATOR, _BELOW_AUTOGRAD = OperatorBackend(), _BelowAutogradBackend()


def _run_on_device(request: LaunchRequest) -> list[Tensor]:
    first = request.operands[0]
    backend = get_compiled_backend(first.device.type)
    if backend and request.reduce_sum and request.needs_grad and not backend.fuses_sum_gradient:
        backend = NUMBA  # CPU tensors in Triton's interpreter
    if backend and request.formula.result_count > 1 and not (request.reduce_sum or backend.supports_multiple_outputs):
        backend = None  # only ONNX export records such a launch
    if backend and backend.is_usable(first.get_device()) and request.formula.is_compilable:
        return backend.launch(request)
    return [output.contiguous() for output in EAGER.launch(request)]


def _run_with_autograd(request: LaunchRequest) -> list[Tensor]:
    if request.needs_grad:
        return _BELOW_AUTOGRAD.launch(request)
    if MISSING_APIS:  # the probe reports them, and eager is differentiable
        return _run_on_device(request)
    return launch_differentiably(EAGER if is_transforming() else _BELOW_AUTOGRAD, request)


def _make_fake_outputs(request: LaunchRequest) -> list[Tensor]:
    formula, operands, output_shape = request.formula, request.operands, request.output_shape
    make_output = partial(operands[0].new_empty, dtype=get_compute_dtype(operands[0]))
    if request.reduce_sum or request.needs_grad:
        gradients = [operand.new_empty(operand.shape) for operand in compress(operands, request.needs_grad)]
        return gradients + [make_output(()) for _ in range(formula.result_count * request.reduce_sum)]
    shapes = OperandShapes.from_shapes(formula, [operand.shape for operand in operands])
    return [
        make_output((*shapes.broadcast_shape, *get_result_shape(formula)) if output_shape is None else output_shape)
    ]


def _adapt_to_schema(run: Callable[[LaunchRequest], list[Tensor]]) -> Callable[..., list[Tensor]]:
    def kernel(
        key: str, operands: Any, scalars: Any, divisor: Any, needs_grad: Any, reduce_sum: bool, shape: Any
    ) -> Any:
        operands, grad_output = (operands[:-1], operands[-1]) if needs_grad and not reduce_sum else (operands, None)
        options = tuple(needs_grad), reduce_sum, divisor[0] if divisor else 1, None if shape is None else tuple(shape)
        return run(LaunchRequest(Formula.from_key(key), operands, scalars, *options, grad_output))

    return kernel


torch.library.impl("ioukit::launch", ("cpu", "cuda"), _adapt_to_schema(_run_on_device), lib=_library)
torch.library.impl("ioukit::launch", "Autograd", _adapt_to_schema(_run_with_autograd), lib=_library)
torch.library.register_fake("ioukit::launch", _adapt_to_schema(_make_fake_outputs), lib=_library)
