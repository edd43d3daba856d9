"""Non-maximum suppression over tiles of the similarity matrix, for any backend."""

import math

import numpy as np
import torch
from torch import Tensor

from ..compiler.formula import get_compute_dtype, has_float64
from ..runtime.compiled import TRITON
from ..runtime.dispatch import select_backend
from ..utils.errors import BackendError
from .nms_request import NmsRequest
from .tiles import TileEvaluator


def run_tiled_nms(request: NmsRequest) -> Tensor:
    """Return the kept indices.

    Each iteration runs NMS on the `tile_size` highest-scoring candidates, and then removes every remaining candidate
    that one of the newly kept shapes suppresses.
    """
    tiles, shapes = TileEvaluator(request.pairwise, request.operands, request.scalars), request.operands[0]
    labels, threshold = request.labels, request.threshold
    if get_compute_dtype(shapes) == torch.float32 and float(np.float32(threshold)) > threshold:
        threshold = float(np.nextafter(np.float32(threshold), -np.inf))  # as if compared in float64

    def compute_suppression_mask(candidates: Tensor, suppressors: Tensor) -> Tensor:
        mask = tiles.compute_matrix(shapes.index_select(0, candidates), shapes.index_select(0, suppressors)) > threshold
        return mask if labels is None else mask & (labels[candidates, None] == labels[suppressors])

    def suppress_tile(indices: Tensor) -> Tensor:
        if select_backend(tiles.formula, [indices]).runs_triton:
            from .gpu import nms_kernels

            tile_shapes = shapes.index_select(0, indices)
            try:
                return nms_kernels.suppress_tile(
                    tiles.compute_matrix(tile_shapes, tile_shapes), indices, labels, threshold
                )
            except BackendError as error:
                TRITON.report_failure(indices.get_device(), error)
        return indices[_compute_keep_mask(compute_suppression_mask(indices, indices).tril(-1))]

    remaining = request.scores.argsort(descending=True, stable=True)
    kept = [remaining[:0]]
    while len(remaining) and sum(map(len, kept)) < request.max_kept:
        kept.append(suppress_tile(remaining[: tiles.tile_size]))
        if len(remaining := remaining[tiles.tile_size :]):
            chunks = remaining.split(tiles.tile_size**2 // len(kept[-1]))
            remaining = remaining[~torch.cat([compute_suppression_mask(chunk, kept[-1]).any(1) for chunk in chunks])]
    indices = torch.cat(kept)[: request.max_kept]
    return indices[request.scores[indices] != -math.inf]  # padding ranks last, so it has suppressed nothing else


def run_tiled_soft_nms(request: NmsRequest) -> list[Tensor]:
    """Return the kept indices and their decayed scores. Each kept shape costs one column of the matrix."""
    tiles, shapes = TileEvaluator(request.pairwise, request.operands, request.scalars), request.operands[0]
    labels, min_score = request.labels, request.threshold
    scores = request.scores.to(torch.float64 if has_float64(shapes.device) else torch.float32, copy=True)
    kept, is_pending = list[Tensor](), ~(scores <= min_score)  # a NaN score stays
    while len(kept) < request.max_kept and is_pending.any():
        kept.append(index := torch.where(is_pending, scores, -math.inf).argmax(0, keepdim=True))
        is_pending.index_fill_(0, index, False)
        is_affected = is_pending if labels is None else is_pending & (labels == labels[index])
        scores *= torch.where(is_affected, tiles.compute_matrix(shapes, shapes[index]).squeeze(1), 1)
        is_pending &= ~(scores <= min_score)
    indices = torch.cat([scores.new_empty(0, dtype=torch.int64), *kept])
    return [indices, scores[indices].to(request.scores.dtype)]


def _compute_keep_mask(suppression_mask: Tensor) -> Tensor:
    """Iterate to the fixed point of greedy NMS. Each iteration finalizes at least one more shape, and usually many."""
    keep_mask, previous = ~suppression_mask.any(1), None
    while previous is None or not torch.equal(keep_mask, previous):
        keep_mask, previous = ~(suppression_mask & keep_mask).any(1), keep_mask
    return keep_mask
