"""A Triton function with a low-overhead launch. It holds all uses of Triton's internals."""

import struct
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import raise_as_backend_error
from ...utils.torch_compat import get_cuda_stream_if_current


class TritonFunction:
    """A kernel that takes tensors and then typed integers, and is specialized only on the tensors' dtypes.

    Triton compiles it at its first launch, and keeps its own disk cache.
    """

    def __init__(self, function: Callable[..., None], warp_count: int) -> None:
        import triton

        names = list(signature(function).parameters)
        self._jit_function = triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)
        # Fused multiply-adds would break the exact ties of coinciding edges.
        self._options = {"num_warps": warp_count, "enable_fp_fusion": False}
        self._compiled_kernels: dict[tuple[Any, ...], Any] = {}

    def launch(self, program_count: int, tensors: Sequence[Tensor], integers: Sequence[int]) -> None:
        """Later launches bypass Triton's dispatch, except in its interpreter, which has no compiled kernel."""
        device_index = tensors[0].get_device()
        key = device_index, *[tensor.dtype for tensor in tensors]
        kernel = self._compiled_kernels.get(key)
        if kernel is not None and (stream := get_cuda_stream_if_current(device_index)) is not None:
            kernel[program_count, 1, 1](*tensors, *integers, stream=stream)
        else:
            with raise_as_backend_error(), torch.cuda.device_of(tensors[0]):
                self._compiled_kernels[key] = self._jit_function[program_count,](*tensors, *integers, **self._options)


@raise_as_backend_error()
def get_warp_size(device_index: int) -> int:
    """Return the threads per warp of that GPU: 32 on NVIDIA's, and 32 or 64 on AMD's."""
    import triton

    if triton.knobs.runtime.interpret:
        return 32
    with torch.cuda.device(device_index):
        return int(triton.runtime.driver.active.get_current_target().warp_size)


def bitcast_to_int64(scalars: Sequence[float]) -> tuple[int, ...]:
    """Return the bits of float64 `scalars`. Triton would round a float argument to float32."""
    return struct.unpack(f"{len(scalars)}q", struct.pack(f"{len(scalars)}d", *scalars))
