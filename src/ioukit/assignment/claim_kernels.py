"""The functions of `claims` in Triton, in which they take a few launches and not dozens."""

import math

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.gpu.triton_function import TritonFunction, bitcast_to_int64

_BLOCK_SIZE, _INFINITY = tl.constexpr(256), tl.constexpr(math.inf)


def resolve_claims(claims: Tensor, priorities: Tensor, anchor_count: int) -> tuple[Tensor, Tensor]:
    batch_size, target_count, k = claims.shape
    dtypes = priorities.dtype, torch.int64, torch.bool
    highest, indices, is_contested = (claims.new_empty(batch_size, anchor_count, dtype=dtype) for dtype in dtypes)
    tensors = claims.contiguous(), priorities.contiguous(), highest, indices, is_contested
    for phase, count in enumerate((indices.numel(), claims.numel(), claims.numel())):
        RESOLVE_CLAIMS.launch(-(-count // _BLOCK_SIZE.value), tensors, (phase, count, target_count, k, anchor_count))
    return indices, is_contested


def compute_soft_labels(
    indices: Tensor, similarities: Tensor, metrics: Tensor, target_count: int, max_positives: int | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    integers = target_count, indices.shape[1], max_positives or 0, *bitcast_to_int64([epsilon])
    COMPUTE_SOFT_LABELS.launch(len(indices) * target_count, (indices, similarities, metrics), integers)
    return indices, similarities, metrics


def _resolve_claims(
    claims: tl.tensor,
    priorities: tl.tensor,
    highest: tl.tensor,
    indices: tl.tensor,
    is_contested: tl.tensor,
    phase: tl.int32,
    count: tl.int64,
    target_count: tl.int64,
    k: tl.int64,
    anchor_count: tl.int64,
) -> None:
    """Phase 0 initializes the anchors, 1 finds each one's highest priority, and 2 its first claimant with that one.

    The atomics are a maximum and a minimum, so the result does not depend on the order of the threads.
    """
    positions = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    if phase == 0:
        tl.store(highest + positions, 0, positions < count)
        tl.store(indices + positions, -1, positions < count)
        tl.store(is_contested + positions, 0, positions < count)
    else:
        priority = tl.load(priorities + positions, positions < count, 0)
        is_claim, targets = priority > 0, positions // k % target_count
        anchors = positions // k // target_count * anchor_count + tl.load(claims + positions, is_claim, 0)
        if phase == 1:
            tl.atomic_max(highest + anchors, priority, is_claim, sem="relaxed")
        else:
            is_highest = is_claim & (priority == tl.load(highest + anchors, is_claim, 0))
            unsigned_indices = indices.to(tl.pointer_type(tl.uint64))  # so that -1 is above every index
            previous = tl.atomic_min(unsigned_indices + anchors, targets.to(tl.uint64), is_highest, sem="relaxed")
            is_only_claim = is_highest & (previous.to(tl.int64) < 0)
            tl.store(is_contested + anchors, 1, is_claim & (is_only_claim == 0))


def _compute_soft_labels(
    indices: tl.tensor,
    similarities: tl.tensor,
    metrics: tl.tensor,
    target_count: tl.int64,
    anchor_count: tl.int64,
    max_positives: tl.int64,
    epsilon_bits: tl.int64,
) -> None:
    """One program per target, which scans the anchors of its image. A `max_positives` of 0 means no limit."""
    target, lanes = tl.program_id(0) % target_count, tl.arange(0, _BLOCK_SIZE)
    first = tl.program_id(0).to(tl.int64) // target_count * anchor_count
    stop, zeros = first + anchor_count, tl.full([_BLOCK_SIZE], 0, metrics.dtype.element_ty)

    # Each scan finds the next anchor by descending metric. The last one found is the last to be kept.
    last_metric, last_anchor = tl.where(max_positives > 0, _INFINITY, -1.0).to(zeros.dtype), first
    rank = tl.full([], 0, tl.int64)
    while (rank < max_positives) & (last_metric >= 0):
        next_metrics, next_anchors, start = zeros - 1, first + lanes, first
        while start < stop:
            anchors = start + lanes
            metric = tl.load(metrics + anchors, tl.load(indices + anchors, anchors < stop, -1) == target, -1)
            is_later = (metric < last_metric) | ((metric == last_metric) & (anchors > last_anchor))
            is_next = is_later & (metric > next_metrics)
            next_metrics, next_anchors = (
                tl.where(is_next, metric, next_metrics),
                tl.where(is_next, anchors, next_anchors),
            )
            start += _BLOCK_SIZE
        last_metric = tl.max(next_metrics, 0)
        last_anchor = tl.min(tl.where(next_metrics == last_metric, next_anchors, stop), 0)
        rank += 1

    # The first scan finds the maxima of the kept anchors, and the second writes the results.
    epsilon = (tl.full([], 0, tl.int64) + epsilon_bits).to(tl.float64, bitcast=True).to(zeros.dtype)
    max_metrics, max_similarities = zeros, zeros
    for is_writing in tl.static_range(2):
        start = first
        while start < stop:
            anchors = start + lanes
            is_own = tl.load(indices + anchors, anchors < stop, -1) == target
            metric = tl.load(metrics + anchors, is_own, 0)
            is_kept = is_own & ((metric > last_metric) | ((metric == last_metric) & (anchors <= last_anchor)))
            metric = tl.where(is_kept, metric, 0)
            if is_writing:
                quotient = metric.to(tl.float64) / tl.where(max_metrics > 0, max_metrics + epsilon, 1).to(tl.float64)
                tl.store(metrics + anchors, quotient.to(zeros.dtype) * max_similarities, is_own)
                tl.store(similarities + anchors, 0, is_own & (is_kept == 0))
                tl.store(indices + anchors, -1, is_own & (is_kept == 0))
            else:
                max_metrics = tl.maximum(max_metrics, metric)
                max_similarities = tl.maximum(max_similarities, tl.load(similarities + anchors, is_kept, 0))
            start += _BLOCK_SIZE
        max_metrics, max_similarities = zeros + tl.max(max_metrics, 0), zeros + tl.max(max_similarities, 0)


# With 4 warps, even those of 64 threads, no element is held by two threads.
RESOLVE_CLAIMS, COMPUTE_SOFT_LABELS = (TritonFunction(x, warp_count=4) for x in (_resolve_claims, _compute_soft_labels))
