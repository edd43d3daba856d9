"""The maxima and the top k of a pairwise matrix, without storing it. To `torch.compile` each is one operator."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..compiler.formula import get_compute_dtype
from ..compiler.layout import Shape, broadcast_shapes
from ..runtime.compiled import NUMBA
from ..runtime.custom_ops import OPERATOR
from ..runtime.dispatch import evaluate_stacked, select_backend
from ..utils.errors import BackendError
from .cpu.culling import CulledPairwiseLauncher
from .pair_scores import Axis, Culling, PairScores
from .pairwise import PairwiseFormula
from .ranking import find_top_k, rank_pairs


def find_best_matches(pairwise: PairwiseFormula, operands: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor]:
    """Return the row maxima, their indices, the column maxima and their indices, for the first two `operands`.

    Against an empty list, the value is 0 and the index -1. If `pairwise` has bounds, no value may be negative.
    """
    backend, (a, b, *_) = select_backend(pairwise.formula, operands), operands
    if backend is OPERATOR:
        outputs: list[Tensor] = _best_match_operator(*pairwise.keys, list(operands), list(scalars))
        return outputs
    if not (a.numel() and b.numel()):
        return _make_unmatched_outputs(pairwise, a, b)
    if backend.has_native_kernels and pairwise.bounds:
        try:
            return CulledPairwiseLauncher(pairwise, a, b, scalars).find_best_matches()
        except BackendError as error:
            NUMBA.report_failure(-1, error)
    scores, batch_shape = _make_scores(pairwise, operands, scalars)
    is_tall = scores.shape[1] > scores.shape[2]
    maxima = rank_pairs(scores.transpose() if is_tall else scores, 1, True)
    return [
        x.reshape(*batch_shape, -1)
        for values, indices in (maxima[::-1] if is_tall else maxima)
        for x in (values, indices.clamp(min=0))  # if all values are -inf, the first is the maximum
    ]


def find_top_k_matches(
    pairwise: PairwiseFormula, operands: Sequence[Tensor], scalars: Sequence[float], k: int
) -> list[Tensor]:
    """Return each row's `k` highest values and their indices. A pair with disjoint bounds must be at most 0."""
    if select_backend(pairwise.formula, operands) is OPERATOR:
        outputs: list[Tensor] = _top_k_operator(*pairwise.keys, list(operands), list(scalars), k)
        return outputs
    scores, batch_shape = _make_scores(pairwise, operands, scalars)
    values, indices = find_top_k(scores, k)
    return [x.reshape(*batch_shape, *x.shape[1:]) for x in (values, indices.clamp(min=0))]


def _make_scores(
    pairwise: PairwiseFormula, operands: Sequence[Tensor], scalars: Sequence[float]
) -> tuple[PairScores, Shape]:
    """Return the matrix with its batch dimensions flattened, and their shape."""
    (formula, bounds), dim, (a, b, *tables) = pairwise, pairwise.shape_dim, operands
    batch_shape = broadcast_shapes([a.shape[:dim], b.shape[:dim]])
    batch_size = math.prod(batch_shape)
    a, b = (
        x.reshape(1, *x.shape[dim:])
        if math.prod(x.shape[:dim]) == 1
        else x.expand(*batch_shape, *x.shape[dim:]).reshape(batch_size, *x.shape[dim:])
        for x in (a, b)
    )

    def compute_culling() -> Culling:
        assert bounds
        return Culling(evaluate_stacked(bounds, [a], ()), evaluate_stacked(bounds, [b], ()), 0)

    axes, shape = [Axis.ROW, Axis.COLUMN, *[Axis.SHARED] * len(tables)], (batch_size, a.shape[1], b.shape[1])
    scores = PairScores(formula, [a, b, *tables], axes, scalars, shape)
    return scores._replace(compute_culling=compute_culling if bounds else None), batch_shape


def _make_unmatched_outputs(pairwise: PairwiseFormula, a: Tensor, b: Tensor) -> list[Tensor]:
    dim = pairwise.shape_dim
    batch_shape, fills = (
        broadcast_shapes([a.shape[:dim], b.shape[:dim]]),
        ((0, get_compute_dtype(a)), (-1, torch.int64)),
    )
    return [a.new_full((*batch_shape, x.shape[dim]), fill, dtype=dtype) for x in (a, b) for fill, dtype in fills]


@torch.library.custom_op("ioukit::best", mutates_args=())
def _best_match_operator(key: str, bounds: str | None, operands: list[Tensor], scalars: list[float]) -> list[Tensor]:
    return find_best_matches(PairwiseFormula.from_keys(key, bounds), operands, scalars)


@_best_match_operator.register_fake
def _(key: str, bounds: str | None, operands: list[Tensor], scalars: list[float]) -> list[Tensor]:
    return _make_unmatched_outputs(PairwiseFormula.from_keys(key, bounds), *operands[:2])


@torch.library.custom_op("ioukit::top_k", mutates_args=())
def _top_k_operator(key: str, bounds: str | None, operands: list[Tensor], scalars: list[float], k: int) -> list[Tensor]:
    return find_top_k_matches(PairwiseFormula.from_keys(key, bounds), operands, scalars, k)


@_top_k_operator.register_fake
def _(key: str, bounds: str | None, operands: list[Tensor], scalars: list[float], k: int) -> list[Tensor]:
    outputs = _make_unmatched_outputs(PairwiseFormula.from_keys(key, bounds), *operands[:2])
    return [x.new_empty(*x.shape, k) for x in outputs[:2]]
