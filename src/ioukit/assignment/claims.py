"""Resolves the targets' claims on anchors, and turns the metrics of the positive anchors into soft labels."""

import math

import torch
from torch import Tensor

from ..runtime.compiled import TRITON
from ..runtime.dispatch import can_run_triton
from ..search.pair_scores import PairScores
from ..search.ranking import find_nonnegative, find_top_k
from .scene import BACKGROUND


def resolve_claims(claims: Tensor, priorities: Tensor, anchor_count: int) -> tuple[Tensor, Tensor]:
    """Return each anchor's claimant of the highest priority, or -1; and whether it has several. Both are `(B, A)`.

    `claims`, `(B, G, k)`, are distinct anchor indices per target. Only those with positive `priorities` count.
    """
    if claims.numel() and anchor_count and can_run_triton([claims]):
        from . import claim_kernels

        with TRITON.fall_back_on_failure(claims.get_device()):
            return claim_kernels.resolve_claims(claims, priorities, anchor_count)
    (batch_size, target_count, _), device = claims.shape, claims.device
    size = batch_size * anchor_count  # one more element receives what is discarded
    anchors = claims + anchor_count * torch.arange(batch_size, device=device)[:, None, None]
    anchors, priorities = anchors.where(priorities > 0, size).flatten(), priorities.flatten()
    targets = torch.arange(target_count, device=device)[:, None].expand_as(claims).flatten()
    highest = priorities.new_zeros(size + 1).scatter_reduce_(0, anchors, priorities, "amax")
    winners = anchors.where(priorities == highest.take(anchors), size)
    indices = claims.new_full((size + 1,), BACKGROUND).scatter_reduce_(0, winners, targets, "amin", include_self=False)
    losers = anchors.where(targets != indices.take(anchors), size)
    is_contested = claims.new_zeros(size + 1, dtype=torch.bool).index_fill_(0, losers, True)
    return indices[:-1].view(batch_size, anchor_count), is_contested[:-1].view(batch_size, anchor_count)


def reassign_contested(indices: Tensor, is_contested: Tensor, scores: PairScores) -> Tensor:
    """Return `indices`, with each contested anchor given to its target of the highest score, claimant or not."""
    best_targets = find_top_k(scores._replace(column_mask=is_contested).transpose(), 1).indices[..., 0]
    return best_targets.where(is_contested, indices)


def compute_soft_labels(
    indices: Tensor, similarities: Tensor, metrics: Tensor, target_count: int, max_positives: int | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fields of an `Assignment`, given each anchor's target, similarity and metric. It overwrites them.

    Each target keeps its `max_positives` anchors of the highest metric. Their metrics are then scaled so that the
    highest equals their highest similarity.
    """
    if indices.numel() and target_count and can_run_triton([indices]):
        from . import claim_kernels

        with TRITON.fall_back_on_failure(indices.get_device()):
            return claim_kernels.compute_soft_labels(
                indices, similarities, metrics, target_count, max_positives, epsilon
            )
    positions = find_nonnegative(indices)
    if max_positives is not None:
        positions = positions[metrics.take(positions).argsort(descending=True, stable=True)]
    groups = positions // indices.shape[1] * (target_count + 1) + indices.take(positions) + 1
    if max_positives is not None:
        groups, order = groups.sort(stable=True)
        positions, ranks = positions[order], torch.arange(len(order), device=order.device)
        is_kept = ranks - torch.searchsorted(groups, groups) < max_positives
        for field, fill in (indices, BACKGROUND), (similarities, 0), (metrics, 0):
            field.put_(positions, field.take(positions).where(is_kept, fill))
    max_similarity, max_metric = (
        x.new_zeros(len(x) * (target_count + 1)).scatter_reduce_(0, groups, x.take(positions), "amax").take(groups)
        for x in (similarities, metrics)
    )
    weights = metrics.take(positions) / (max_metric + epsilon).where(max_metric > 0, math.inf) * max_similarity
    return indices, similarities, metrics.put_(positions, weights)
