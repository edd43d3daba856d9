"""Bitmask NMS within one square tile of similarities, whose shapes are sorted by descending score."""

import torch
import triton.language as tl
from torch import Tensor

from ...runtime.gpu.triton_function import TritonFunction, bitcast_to_int64

# `_select_kept` resolves the shapes in groups of `_WORDS_PER_GROUP` words, one bit per shape.
_WORD_BITS, _WORDS_PER_GROUP, _MAX_GROUP_COUNT = tl.constexpr(32), tl.constexpr(4), tl.constexpr(32)


def suppress_tile(similarities: Tensor, indices: Tensor, labels: Tensor | None, threshold: float) -> Tensor:
    """Return the elements of `indices` that NMS keeps. `indices` has at most 4,096 elements.

    A kept shape j suppresses a later shape i if `similarities[i, j] > threshold` and, given `labels`, theirs are equal.
    """
    size = len(indices)
    word_count = -(-size // _WORD_BITS.value)
    suppression_mask, kept = indices.new_empty(word_count * size, dtype=torch.int32), indices.new_empty(size + 1)
    tensors = similarities, indices, indices if labels is None else labels, suppression_mask
    PACK_MASK.launch(word_count * word_count, tensors, (size, int(labels is not None), *bitcast_to_int64([threshold])))
    SELECT_KEPT.launch(1, (suppression_mask, indices, kept), (size,))
    return kept[: int(kept[size])]


def _pack_mask(
    similarities: tl.tensor,
    indices: tl.tensor,
    labels: tl.tensor,
    suppression_mask: tl.tensor,
    size: tl.int32,
    has_labels: tl.int32,
    threshold_bits: tl.int64,
) -> None:
    """Write `suppression_mask`, `(word_count, size)`: for each shape, one bit per earlier shape that suppresses it."""
    word_count, bits = (size + _WORD_BITS - 1) // _WORD_BITS, tl.arange(0, _WORD_BITS)
    word = tl.program_id(0) % word_count
    rows, columns = tl.program_id(0) // word_count * _WORD_BITS + bits, word * _WORD_BITS + bits
    can_suppress = (columns[None, :] < rows[:, None]) & (rows[:, None] < size)
    if has_labels != 0:
        row_labels = tl.load(labels + tl.load(indices + tl.minimum(rows, size - 1)))
        column_labels = tl.load(labels + tl.load(indices + tl.minimum(columns, size - 1)))
        can_suppress &= row_labels[:, None] == column_labels[None, :]
    values = tl.load(similarities + rows[:, None] * size + columns[None, :], can_suppress, 0).to(tl.float64)
    suppresses = can_suppress & (values > (tl.full([], 0, tl.int64) + threshold_bits).to(tl.float64, bitcast=True))
    tl.store(suppression_mask + word * size + rows, tl.sum(suppresses.to(tl.int32) << bits[None, :], 1), rows < size)


def _select_kept(suppression_mask: tl.tensor, indices: tl.tensor, kept: tl.tensor, size: tl.int32) -> None:
    """Write the kept indices to `kept`, and their count to `kept[size]`. One program resolves group after group."""
    groups, bits = tl.arange(0, _MAX_GROUP_COUNT)[:, None], tl.arange(0, _WORD_BITS)[None, :]
    words = (groups * _WORDS_PER_GROUP + tl.arange(0, _WORDS_PER_GROUP)[None, :])[:, :, None]
    kept_bits = tl.full([_MAX_GROUP_COUNT, _WORDS_PER_GROUP], 0, tl.int32)
    group, kept_count = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    while group * _WORDS_PER_GROUP * _WORD_BITS < size:
        rows = group * _WORDS_PER_GROUP * _WORD_BITS + tl.arange(0, _WORDS_PER_GROUP * _WORD_BITS)
        rows_3d = rows[None, None, :]
        is_valid = (words * _WORD_BITS < rows_3d) & (rows_3d < size)
        suppressors = tl.load(suppression_mask + words * size + rows_3d, is_valid, 0)
        keep_mask, has_changed = rows < size, tl.full([], 1, tl.int32)
        while has_changed != 0:  # a fixed-point iteration, which finalizes at least one more shape each time
            packed = tl.sum(tl.reshape(keep_mask.to(tl.int32), [_WORDS_PER_GROUP, _WORD_BITS]) << bits, 1)
            kept_bits = tl.where(groups == group, packed[None, :], kept_bits)
            is_suppressed = tl.max(tl.max(((suppressors & kept_bits[:, :, None]) != 0).to(tl.int32), 0), 0)
            previous, keep_mask = keep_mask, (is_suppressed == 0) & (rows < size)
            has_changed = tl.max((keep_mask != previous).to(tl.int32), 0)
        offsets = kept_count + tl.cumsum(keep_mask.to(tl.int32), 0) - 1
        tl.store(kept + offsets, tl.load(indices + rows, keep_mask), keep_mask)
        kept_count += tl.sum(keep_mask.to(tl.int32), 0)
        group += 1
    tl.store(kept + size, kept_count)


PACK_MASK, SELECT_KEPT = TritonFunction(_pack_mask, warp_count=4), TritonFunction(_select_kept, warp_count=16)
