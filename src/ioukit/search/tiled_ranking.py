"""Ranks pairs by reducing one dense tile after another, on any backend."""

import math

import torch
from torch import Tensor

from .pair_scores import Maxima, PairScores
from .tiles import get_tile_size


def rank_tiles(scores: PairScores, k: int, needs_columns: bool) -> tuple[Maxima, Maxima]:
    """Return the results of `rank_pairs`, for at least one pair."""
    (batch_size, row_count, column_count), first = scores.shape, scores.operands[0]
    pairs_per_tile = max(get_tile_size(first) ** 2 // batch_size, 1)
    height = min(row_count, max(pairs_per_tile // column_count, math.isqrt(pairs_per_tile)))
    width = pairs_per_tile // height
    batches, rows, columns = (torch.arange(size, device=first.device) for size in scores.shape)
    outputs: list[Maxima] = []
    for top in range(0, row_count, height):
        for left in range(0, column_count, width):
            row_slice, column_slice = slice(top, top + height), slice(left, left + width)
            tile = scores.gather_scores(batches[:, None, None], rows[row_slice, None], columns[column_slice])
            tile = tile.expand(batch_size, -1, -1)
            if scores.row_mask is not None:
                tile = tile.where(scores.row_mask[:, row_slice, None], -math.inf)
            if scores.column_mask is not None:
                tile = tile.where(scores.column_mask[:, None, column_slice], -math.inf)
            # Allocated from a tile, to be batched as it is under `vmap`; and at once, to avoid fragmenting the heap.
            outputs = outputs or [
                Maxima(tile.new_full(shape, scores.minimum), tile.new_full(shape, -1, dtype=torch.int64))
                for shape in ((batch_size, row_count, k), (batch_size, column_count * needs_columns, 1))
            ]
            if k:
                _merge_tile(outputs[0], row_slice, tile, left)
            if needs_columns:
                _merge_tile(outputs[1], column_slice, tile.mT, top)
    return outputs[0], Maxima(*(x.squeeze(-1) for x in outputs[1]))


def _merge_tile(top: Maxima, rows: slice, tile: Tensor, first_index: int) -> None:
    """Update the `rows` of `top` with the scores in `tile`, whose columns start at `first_index`."""
    values, indices = (x[:, rows] for x in top)
    k = values.shape[-1]
    tile_values, tile_indices = _select_top_k(tile, k)
    merged_values, positions = _select_top_k(torch.cat([values, tile_values], -1), k)
    indices.copy_(torch.cat([indices, tile_indices + first_index], -1).gather(-1, positions))
    values.copy_(merged_values)


def _select_top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Unlike `torch.topk`, it resolves ties to the lower index."""
    values, indices = values.max(-1, keepdim=True) if k == 1 else values.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]
