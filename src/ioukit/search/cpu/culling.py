"""Launches the routines that evaluate only the pairs whose bounding boxes intersect."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ...compiler.layout import Shape, broadcast_shapes
from ...runtime.backend import LaunchRequest
from ...runtime.cpu.huge_pages import advise_huge_pages
from ...runtime.thread_pool import CancelFlag, run_parallel
from ..pairwise import PairwiseFormula
from .launcher import get_search_kernels
from .structs import BackwardArgs, BestMatchArgs, ForwardArgs, StridedMatrix, TileRange

_MAX_TILE_SIZE = 4096  # shapes, whose BVH fits in the CPU cache
_MIN_PAIRS_PER_THREAD = 2**18


class CulledPairwiseLauncher:
    """Searches `a`, `(..., N, *item)`, against `b`, `(..., M, *item)`. Neither may be empty.

    The shorter list supplies the queries. The longer one, the candidates, is split into tiles with one BVH each.
    """

    def __init__(self, pairwise: PairwiseFormula, a: Tensor, b: Tensor, scalars: Sequence[float]) -> None:
        dim = pairwise.shape_dim
        self.pairwise, self.scalars = pairwise, scalars
        self.batch_shape = batch_shape = broadcast_shapes([a.shape[:dim], b.shape[:dim]])
        self.sizes = a.shape[dim], b.shape[dim]
        self.operands = [(x.expand(*batch_shape, *x.shape[dim:]) if batch_shape else x).contiguous() for x in (a, b)]
        self.query_index, self.candidate_index = (0, 1) if self.sizes[0] <= self.sizes[1] else (1, 0)
        batch_count, candidate_count = math.prod(batch_shape), max(self.sizes)
        self.pair_count = batch_count * math.prod(self.sizes)
        thread_count = min(torch.get_num_threads(), self.pair_count // _MIN_PAIRS_PER_THREAD) or 1
        self.tile_size = min(-(-batch_count * candidate_count // thread_count), candidate_count, _MAX_TILE_SIZE)
        self.tile_count = batch_count * -(-candidate_count // self.tile_size)
        self.thread_count = min(thread_count, self.tile_count)

    def compute_values(self) -> Tensor:
        values = advise_huge_pages(self.operands[0].new_empty(*self.batch_shape, *self.sizes)).zero_()
        self._run(lambda tiles, _: ForwardArgs(tiles, self._describe_matrix(values)))
        return values

    def compute_gradients(self, request: LaunchRequest) -> list[Tensor]:
        """Return the gradients that `request` asks for, in the shapes of its operands."""
        assert request.grad_output is not None
        needs_grad = request.needs_grad
        grad_output = request.grad_output.expand(*self.batch_shape, *self.sizes).reshape(-1, *self.sizes)
        sums = [self._allocate_zeros(i, self.operands[i].shape, torch.float64) if needs_grad[i] else [] for i in (0, 1)]

        def make_arguments(tiles: TileRange, thread_index: int) -> BackwardArgs:
            # A slot is an index into the kernel's array arguments. `grad_output` is at `values_slot`, and the required
            # gradients follow it in operand order. A gradient that is not required gets slot 0.
            slots = [(tiles.pair_kernel.values_slot + sum(needs_grad[: i + 1])) * needs_grad[i] for i in (0, 1)]
            queries, candidates = (
                (_get_thread_address(sums[i], thread_index), slots[i]) for i in (self.query_index, self.candidate_index)
            )
            return BackwardArgs(tiles, self._describe_matrix(grad_output), *queries, *candidates)

        self._run(make_arguments, needs_grad, request.divisor)
        column_dim = len(self.batch_shape) + 1
        return [
            reduce(torch.add, sums[i]).unsqueeze(column_dim - i).sum_to_size(operand.shape).to(operand.dtype)
            for i, operand in enumerate(request.operands[:2])
            if needs_grad[i]
        ]

    def find_best_matches(self) -> list[Tensor]:
        """Return the row maxima, their indices, the column maxima and their indices. No value may be negative."""
        dtypes = self.operands[0].dtype, torch.int64
        outputs = [
            [self._allocate_zeros(i, (*self.batch_shape, self.sizes[i]), dtype) for dtype in dtypes] for i in (0, 1)
        ]
        buffers = *outputs[self.query_index], *outputs[self.candidate_index]
        self._run(lambda tiles, index: BestMatchArgs(tiles, *(_get_thread_address(x, index) for x in buffers)))
        if self.thread_count > 1:
            values, indices = map(torch.stack, outputs[self.query_index])
            values, thread_indices = values.max(0)
            outputs[self.query_index] = [[values], [indices.gather(0, thread_indices[None])[0]]]
        return [per_thread[0] for operand_outputs in outputs for per_thread in operand_outputs]

    def _run(
        self,
        make_arguments: Callable[[TileRange, int], tuple[Any, ...]],
        needs_grad: tuple[bool, ...] = (),
        divisor: int = 1,
    ) -> None:
        scalars = (*self.scalars, divisor) if needs_grad else self.scalars
        kernels = get_search_kernels(self.pairwise, self.operands, scalars, self.query_index, needs_grad)
        shapes = [
            kernels.describe_shapes(i, self.operands[i], self.sizes[i])
            for i in (self.query_index, self.candidate_index)
        ]

        def run_thread(thread_index: int, cancelled: CancelFlag) -> None:
            start, stop = (self.tile_count * i // self.thread_count for i in (thread_index, thread_index + 1))
            tiles = TileRange(
                kernels.pair_kernel, shapes[0], shapes[1], self.tile_size, start, stop, cancelled.buffer_info()[0]
            )
            kernels.call_routine(make_arguments(tiles, thread_index))

        run_parallel(run_thread, self.thread_count, self.pair_count * kernels.operations_per_pair)

    def _allocate_zeros(self, operand_index: int, shape: Shape, dtype: torch.dtype) -> list[Tensor]:
        """Return one buffer per thread for the queries, or a single shared buffer for the candidates.

        Every thread writes to all queries, but only to the candidates in its own tiles.
        """
        buffer_count = self.thread_count if operand_index == self.query_index else 1
        return [self.operands[0].new_zeros(shape, dtype=dtype) for _ in range(buffer_count)]

    def _describe_matrix(self, matrix: Tensor) -> StridedMatrix:
        """The batch dimensions of `matrix` must flatten into one stride."""
        strides = matrix.stride()
        batch_stride = strides[-3] if self.batch_shape else 0
        return StridedMatrix(
            matrix.data_ptr(), batch_stride, strides[self.query_index - 2], strides[self.candidate_index - 2]
        )


def _get_thread_address(buffers: Sequence[Tensor], thread_index: int) -> int:
    return buffers[thread_index % len(buffers)].data_ptr() if buffers else 0
