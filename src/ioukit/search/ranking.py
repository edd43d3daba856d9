"""The highest scores of each row and each column of a `PairScores`. Ties go to the lower index on every backend."""

import numpy as np
import torch
from torch import Tensor

from ..compiler.formula import get_compute_dtype
from ..runtime.compiled import NUMBA, TRITON
from ..runtime.dispatch import select_backend
from .cpu.ranking import rank_natively
from .pair_scores import MAX_KERNEL_K, Maxima, PairScores
from .tiled_ranking import rank_tiles


def find_top_k(scores: PairScores, k: int, counts: Tensor | None = None) -> Maxima:
    """Return each row's `k` highest scores in descending order, `(B, N, k)`. `counts`, `(B, N)`, lowers k per row."""
    top = rank_pairs(scores, k, False, counts)[0]
    if counts is None:
        return top
    is_excess = torch.arange(k, device=counts.device) >= counts[..., None]
    return Maxima(top.values.masked_fill(is_excess, scores.minimum), top.indices.masked_fill(is_excess, -1))


def find_column_maxima(scores: PairScores) -> Maxima:
    """Return each column's highest score, `(B, M)`."""
    return rank_pairs(scores, 0, True)[1]


def rank_pairs(scores: PairScores, k: int, needs_columns: bool, counts: Tensor | None = None) -> tuple[Maxima, Maxima]:
    """Return the results of `find_top_k` and of `find_column_maxima`, which are empty unless `needs_columns`.

    It is fastest if the columns are the longer list. Only the first `counts` results of a row are defined.
    """
    (batch_size, row_count, column_count), first = scores.shape, scores.operands[0]
    shapes = (batch_size, row_count, k), (batch_size, column_count * needs_columns)

    def allocate_outputs() -> tuple[Maxima, Maxima]:
        fills = (scores.minimum, get_compute_dtype(first)), (-1, torch.int64)
        top, columns = (Maxima(*(first.new_full(x, fill, dtype=dtype) for fill, dtype in fills)) for x in shapes)
        return top, columns

    if 0 in scores.shape:
        return allocate_outputs()
    backend = select_backend(scores.formula, scores.operands)
    if backend.has_native_kernels and k <= MAX_KERNEL_K:
        with NUMBA.fall_back_on_failure(-1):
            return rank_natively(scores, *allocate_outputs(), counts)
    if backend.runs_triton and k <= MAX_KERNEL_K:
        from .gpu import ranking_kernels

        with TRITON.fall_back_on_failure(first.get_device()):
            return ranking_kernels.rank_pairs(scores, k, needs_columns)
    return rank_tiles(scores, k, needs_columns)


def evaluate_selected(scores: PairScores, indices: Tensor) -> Tensor:
    """Return each row's scores at its unmasked columns `indices`, `(B, N, k)`; and 0 for an index of -1."""
    first = scores.operands[0]
    if 0 not in scores.shape and select_backend(scores.formula, scores.operands).runs_triton:
        from .gpu import ranking_kernels

        with TRITON.fall_back_on_failure(first.get_device()):
            return ranking_kernels.evaluate_selected(scores, indices)
    values = first.new_zeros(indices.shape, dtype=get_compute_dtype(first))
    if 0 in scores.shape:
        return values
    positions = find_nonnegative(indices)
    rows, columns = positions // indices.shape[2], indices.take(positions)
    selected = scores.gather_scores(rows // indices.shape[1], rows % indices.shape[1], columns.clamp(min=0))
    return values.put_(positions, selected.where(columns >= 0, 0))


def find_nonnegative(indices: Tensor) -> Tensor:
    """Return the flat positions of the `indices` that are not negative; or of all, where that would synchronize."""
    if indices.is_cpu:  # NumPy's `nonzero` is several times as fast
        return torch.from_numpy(np.flatnonzero(indices.numpy() >= 0))
    return torch.arange(indices.numel(), device=indices.device)
