"""Selects the implementation of a merge, and launches the native one."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from ...compiler.formula import Formula
from ...runtime.compiled import NUMBA
from ...runtime.dispatch import select_backend
from ...runtime.thread_pool import CancelFlag, run_parallel
from ...utils.errors import BackendError
from ..cpu.launcher import KERNEL_ROW, SearchKernels
from ..cpu.structs import MergeArgs
from ..pairwise import PairwiseFormula
from .request import MergeRequest, MergeState
from .windowed import merge_in_windows


def run_merge(request: MergeRequest) -> MergeState:
    """Return the state after the last shape."""
    count = len(request.shapes)
    state = MergeState(np.arange(count), request.shapes.copy(), request.weights.copy(), np.ones(count, np.int64))
    if not count:
        return state
    if select_backend(request.pairwise.formula, [torch.from_numpy(request.shapes)]).has_native_kernels:
        try:
            _merge_natively(request, state)
            return state
        except BackendError as error:
            NUMBA.report_failure(-1, error)
    merge_in_windows(request, state)
    return state


class _MergeKernels(SearchKernels):
    def __init__(self, pairwise: PairwiseFormula, scalars: Sequence[float], combine: Formula, width: int) -> None:
        super().__init__(pairwise, torch.float64, [(width,)] * 2, scalars, 0, ())
        operand_shapes = (*KERNEL_ROW, width), (*KERNEL_ROW, width), KERNEL_ROW
        self.combine_kernel, _ = self._load_kernel(combine, (), (), *[(shape, 0) for shape in operand_shapes])


_get_merge_kernels = lru_cache(1024)(_MergeKernels)


def _merge_natively(request: MergeRequest, state: MergeState) -> None:
    count, width = request.shapes.shape
    kernels = _get_merge_kernels(request.pairwise, tuple(request.scalars), request.combine, width)

    def run_thread(_: int, cancelled: CancelFlag) -> None:
        shapes = kernels.describe_shapes(0, torch.from_numpy(request.shapes), count)
        inputs = kernels.pair_kernel, kernels.combine_kernel, shapes, request.threshold, int(request.is_fusion)
        addresses = (array.ctypes.data for array in (request.labels, *state))
        kernels.call_routine(MergeArgs(*inputs, cancelled.buffer_info()[0], *addresses))

    run_parallel(run_thread, 1, count * count // 2 * kernels.operations_per_pair)
