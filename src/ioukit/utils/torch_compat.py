"""Every private PyTorch API that ioukit uses, so that the removal of one disables the kernels and not the package."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

MISSING_APIS: list[str] = []


def _get_function(path: str, default_result: Any) -> Any:
    """Return `torch.<path>`. If there is none, record that and return a stub that returns `default_result`."""
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING_APIS.append(f"torch.{path}")
        return lambda *_: default_result


# The defaults report that a transform is active, which selects plain PyTorch operations everywhere.
_count_dispatch_modes = _get_function("_C._len_torch_dispatch_stack", 1)
_is_jit_tracing = _get_function("_C._is_tracing", True)
_get_function("autograd.forward_ad._current_level", None)
is_functorch_active = _get_function("_C._are_functorch_transforms_active", True)
has_storage = _get_function("_C._has_storage", False)
dispatch_below_autograd = _get_function("_C._AutoDispatchBelowAutograd", None)

get_current_node = _get_function("_C._current_autograd_node", None)
get_graph_task_id = _get_function("_C._current_graph_task_id", -1)
get_next_sequence_number = _get_function("_C._autograd._get_sequence_nr", 0)
get_saved_tensors_hooks = _get_function("_C._autograd._top_saved_tensors_default_hooks", None)


def get_current_sequence_number() -> int:
    """Return the sequence number of the autograd node that this thread is executing."""
    return int(get_current_node()._sequence_nr())


def get_cuda_stream_if_current(device_index: int) -> int | None:
    """Return the handle of that GPU's current stream, or None if another GPU is the current device."""
    return torch._C._cuda_getCurrentRawStream(device_index) if device_index == torch._C._cuda_getDevice() else None


def is_forward_ad_active() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_transforming() -> bool:
    """Return whether a `torch.func` transform or forward-mode differentiation is active."""
    return is_functorch_active() or is_forward_ad_active()


def is_tracing_or_transforming() -> bool:
    """Return whether a compiler, tracer, transform or dispatch mode must observe each operation."""
    return bool(torch.compiler.is_compiling() or is_transforming() or _count_dispatch_modes() or _is_jit_tracing())


def is_exporting_to_onnx() -> bool:
    """Return whether `torch.onnx.export` is tracing. Raise for its TorchScript exporter, which freezes Python loops."""
    is_jit_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if not ((torch.compiler.is_exporting() or is_jit_tracing) and torch.onnx.is_in_onnx_export()):
        return False
    if is_jit_tracing:
        raise NotImplementedError("ioukit does not support the TorchScript exporter; pass dynamo=True, the default")
    return True


def make_traceable(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Return `function.apply`. A custom `jvp` would break a compiled graph, so that gets a subclass without one."""
    without_jvp: Any = type(function.__name__, (function,), {"jvp": staticmethod(torch.autograd.Function.jvp)})
    return lambda *inputs: (without_jvp if torch.compiler.is_compiling() else function).apply(*inputs)
