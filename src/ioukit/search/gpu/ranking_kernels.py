"""Reductions of a `PairScores` in one launch each. They evaluate the formula in registers, and store no score."""

import math

import torch
import triton.language as tl
from torch import Tensor

from ...compiler.formula import get_compute_dtype
from ...runtime.gpu.formula_kernel import FormulaKernel
from ...runtime.gpu.triton_function import TritonFunction, bitcast_to_int64
from ..pair_scores import MAX_KERNEL_K, Axis, Maxima, PairScores, get_pair_strides

_MIN_BLOCK_SIZE, _WARP_COUNT = MAX_KERNEL_K, MAX_KERNEL_K // 32  # each thread holds one of a row's top k
_MIN_COLUMNS_PER_SPLIT, _MERGE_BLOCK_SIZE = 8192, tl.constexpr(1024)
_LOOKUP_SLOT = 4  # of the item indices in `_score_pairs`
_INFINITY = tl.constexpr(math.inf)


def rank_pairs(scores: PairScores, k: int, needs_columns: bool) -> tuple[Maxima, Maxima]:
    """Return the results of `search.ranking.rank_pairs`, for at least one pair and `k` up to `MAX_KERNEL_K`."""
    batch_size, row_count, column_count = scores.shape
    top = _allocate_maxima(scores, batch_size, row_count, k)
    columns = _allocate_maxima(scores, batch_size, column_count * needs_columns)
    if k:  # a long row is split among several programs, since there may be too few rows to fill the GPU
        split_count = min(column_count // _MIN_COLUMNS_PER_SPLIT, _MERGE_BLOCK_SIZE.value // k) or 1
        splits = top if split_count == 1 else _allocate_maxima(scores, batch_size, row_count, split_count, k)
        _launch(TOP_K, batch_size * row_count * split_count, scores, splits, k, split_count)
        if split_count > 1:
            MERGE_SPLITS.launch(batch_size * row_count, (*splits, *top), (k, split_count))
    if needs_columns:
        _launch(COLUMN_MAXIMA, -(-batch_size * column_count // _MIN_BLOCK_SIZE), scores, columns, 1)
    return top, columns


def evaluate_selected(scores: PairScores, indices: Tensor) -> Tensor:
    """Return the result of `search.ranking.evaluate_selected`, for at least one index."""
    selection = Maxima(_allocate_values(scores, indices.shape), indices.contiguous())
    _launch(SELECTED, -(-indices.numel() // _MIN_BLOCK_SIZE), scores, selection, indices.shape[-1])
    return selection.values


def _allocate_values(scores: PairScores, shape: tuple[int, ...]) -> Tensor:
    return scores.operands[0].new_empty(shape, dtype=get_compute_dtype(scores.operands[0]))


def _allocate_maxima(scores: PairScores, *shape: int) -> Maxima:
    return Maxima(_allocate_values(scores, shape), scores.operands[0].new_empty(shape, dtype=torch.int64))


def _launch(
    kernel: FormulaKernel, program_count: int, scores: PairScores, results: Maxima, k: int, split_count: int = 1
) -> None:
    operands = [x.contiguous() for x in scores.operands]
    slots = [
        None if axis is Axis.SHARED else 2 * axis + (len(x) == scores.shape[0])
        for x, axis in zip(operands, scores.axes, strict=True)
    ]
    # An absent array has a batch stride of -1, and any pointer.
    row_mask, column_mask, labels = (results.indices,) * 3
    mask_strides, lookup_integers = [-1, 0, -1, 0], [0, 0, 0, 0, 0, -1, 0, 0]
    if scores.row_mask is not None:
        row_mask, mask_strides[:2] = scores.row_mask, get_pair_strides(scores.row_mask, Axis.ROW)[:2]
    if scores.column_mask is not None:
        column_mask, mask_strides[2:] = scores.column_mask, get_pair_strides(scores.column_mask, Axis.ROW)[:2]
    if scores.lookup:
        (table, labels, _), (table_strides, label_strides) = scores.lookup, scores.lookup.get_strides()
        lookup_integers = [*table_strides, table.shape[-1], *label_strides]
        operands, slots = [*operands, table], [*slots, _LOOKUP_SLOT]
    integers = *scores.shape, k, split_count, *bitcast_to_int64([scores.minimum]), *mask_strides, *lookup_integers
    tensors = *results, row_mask, column_mask, labels
    kernel.launch(program_count, scores.formula, operands, scores.scalars, tensors, integers, tuple(slots))


def _run_reduction(
    evaluate_formula: tl.constexpr,
    formula_arguments: tl.tuple,
    block_size: tl.constexpr,
    reduce_scores: tl.constexpr,
    score_pairs: tl.constexpr,
    values: tl.tensor,
    indices: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    labels: tl.tensor,
    batch_size: tl.int64,
    row_count: tl.int64,
    column_count: tl.int64,
    k: tl.int64,
    split_count: tl.int64,
    minimum_bits: tl.int64,
    row_mask_batch_stride: tl.int64,
    row_mask_stride: tl.int64,
    column_mask_batch_stride: tl.int64,
    column_mask_stride: tl.int64,
    table_batch_stride: tl.int64,
    table_row_stride: tl.int64,
    table_column_stride: tl.int64,
    table_class_stride: tl.int64,
    class_count: tl.int64,
    label_batch_stride: tl.int64,
    label_row_stride: tl.int64,
    label_column_stride: tl.int64,
) -> None:
    """Group the arguments, and call `reduce_scores`, which is one of the three reductions below."""
    shape = batch_size, row_count, column_count, k, split_count
    masks = (
        (row_mask, row_mask_batch_stride, row_mask_stride),
        (column_mask, column_mask_batch_stride, column_mask_stride),
    )
    lookup = (
        (labels, label_batch_stride, label_row_stride, label_column_stride),
        (table_batch_stride, table_row_stride, table_column_stride, table_class_stride, class_count),
    )
    minimum = (tl.full([], 0, tl.int64) + minimum_bits).to(tl.float64, bitcast=True).to(values.dtype.element_ty)
    inputs = formula_arguments, shape, masks, lookup
    reduce_scores(score_pairs, evaluate_formula, inputs, block_size, minimum, values, indices)


def _score_pairs(
    evaluate_formula: tl.constexpr, inputs: tl.tuple, batches: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Return the scores of a block of pairs, with -inf for a masked one or an invalid label, and inf for NaN."""
    formula_arguments, shape, masks, lookup = inputs
    row_mask, column_mask = masks
    labels, table = lookup
    zeros = rows * 0  # Triton's interpreter cannot broadcast a scalar comparison as a mask
    offsets = batches * row_mask[1] + rows * row_mask[2]
    counts = tl.load(row_mask[0] + offsets, zeros + row_mask[1] >= 0, 1) != 0
    offsets = batches * column_mask[1] + columns * column_mask[2]
    counts &= tl.load(column_mask[0] + offsets, zeros + column_mask[1] >= 0, 1) != 0
    offsets, has_labels = batches * labels[1] + rows * labels[2] + columns * labels[3], zeros + labels[1] >= 0
    classes = tl.load(labels[0] + offsets, has_labels, 0).to(tl.int64)
    counts &= ((classes >= 0) & (classes < table[4])) | (has_labels == 0)
    entries = batches * table[0] + rows * table[1] + columns * table[2] + tl.where(counts, classes, 0) * table[3]
    item_indices = rows, batches * shape[1] + rows, columns, batches * shape[2] + columns, entries
    scores = evaluate_formula(formula_arguments, item_indices)
    return tl.where(counts, tl.where(scores == scores, scores, _INFINITY), -_INFINITY)


def _find_top_k(
    score_pairs: tl.constexpr,
    evaluate_formula: tl.constexpr,
    inputs: tl.tuple,
    block_size: tl.constexpr,
    minimum: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
) -> None:
    """One program per split of a row. A thread holds one result and its rank, so an insertion moves nothing."""
    batch_size, row_count, column_count, k, split_count = inputs[1]
    row_mask, lanes = inputs[2][0], tl.arange(0, block_size)
    zeros, task = tl.full([block_size], 0, tl.int64), tl.program_id(0).to(tl.int64)
    while task < batch_size * row_count * split_count:
        batch, row, split = task // split_count // row_count, task // split_count % row_count, task % split_count
        stop = column_count * (split + 1) // split_count
        top_scores, top_columns, ranks = zeros.to(minimum.dtype) + minimum, zeros - 1, lanes
        is_unmasked = tl.load(row_mask[0] + batch * row_mask[1] + row * row_mask[2], row_mask[1] >= 0, 1) != 0
        start, threshold = tl.where(is_unmasked, column_count * split // split_count, stop), minimum
        while start < stop:
            columns = tl.minimum(start + lanes, stop - 1)
            scores = score_pairs(evaluate_formula, inputs, zeros + batch, zeros + row, columns)
            scores = tl.where(start + lanes < stop, scores, -_INFINITY)
            best_score = tl.max(scores, 0)
            while best_score > threshold:
                best_lane = tl.min(tl.where(scores == best_score, lanes, block_size), 0)
                rank, is_evicted = tl.sum((top_scores >= best_score).to(tl.int32), 0), ranks == k - 1
                ranks = tl.where(is_evicted, rank, ranks + (ranks >= rank).to(tl.int32))
                top_scores = tl.where(is_evicted, best_score, top_scores)
                top_columns = tl.where(is_evicted, start + best_lane, top_columns)
                threshold = tl.min(tl.where(lanes < k, top_scores, _INFINITY), 0)
                scores = tl.where(lanes == best_lane, -_INFINITY, scores)
                best_score = tl.max(scores, 0)
            start += block_size
        tl.store(values + task * k + ranks, tl.where(top_scores == _INFINITY, float("nan"), top_scores), lanes < k)
        tl.store(indices + task * k + ranks, top_columns, lanes < k)
        task += tl.num_programs(0)


def _merge_splits(
    split_values: tl.tensor,
    split_indices: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    k: tl.int64,
    split_count: tl.int64,
) -> None:
    """One program per row. Of equal scores, the one at the lower position has the lower index."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _MERGE_BLOCK_SIZE)
    first, is_pending, rank = row * split_count * k, lanes < split_count * k, tl.full([], 0, tl.int64)
    scores = tl.load(split_values + first + lanes, is_pending, 0)
    scores = tl.where(scores == scores, scores, _INFINITY)
    while rank < k:
        is_best = is_pending & (scores == tl.max(tl.where(is_pending, scores, -_INFINITY), 0))
        best_lane = tl.min(tl.where(is_best, lanes, _MERGE_BLOCK_SIZE), 0)
        tl.store(values + row * k + rank, tl.load(split_values + first + best_lane))
        tl.store(indices + row * k + rank, tl.load(split_indices + first + best_lane))
        is_pending &= lanes != best_lane
        rank += 1


def _find_column_maxima(
    score_pairs: tl.constexpr,
    evaluate_formula: tl.constexpr,
    inputs: tl.tuple,
    block_size: tl.constexpr,
    minimum: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
) -> None:
    """One thread per column, which loops over the rows."""
    batch_size, row_count, column_count = inputs[1][0], inputs[1][1], inputs[1][2]
    lanes, zeros = tl.arange(0, block_size), tl.full([block_size], 0, tl.int64)
    start, count = tl.program_id(0).to(tl.int64) * block_size, batch_size * column_count
    while start < count:
        positions = tl.minimum(start + lanes, count - 1)
        batches, columns = positions // column_count, positions % column_count
        maxima, best_rows, row = zeros.to(minimum.dtype) + minimum, zeros - 1, tl.full([], 0, tl.int64)
        while row < row_count:
            scores = score_pairs(evaluate_formula, inputs, batches, zeros + row, columns)
            best_rows = tl.where(scores > maxima, row, best_rows)
            maxima = tl.where(scores > maxima, scores, maxima)
            row += 1
        tl.store(values + positions, tl.where(maxima == _INFINITY, float("nan"), maxima), start + lanes < count)
        tl.store(indices + positions, best_rows, start + lanes < count)
        start += tl.num_programs(0) * block_size


def _evaluate_selected(
    score_pairs: tl.constexpr,
    evaluate_formula: tl.constexpr,
    inputs: tl.tuple,
    block_size: tl.constexpr,
    minimum: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
) -> None:
    """One thread per element of `indices`, which is an input here."""
    batch_size, row_count, k = inputs[1][0], inputs[1][1], inputs[1][3]
    lanes = tl.arange(0, block_size)
    start, count = tl.program_id(0).to(tl.int64) * block_size, batch_size * row_count * k
    while start < count:
        positions = tl.minimum(start + lanes, count - 1)
        batches, rows, columns = positions // k // row_count, positions // k % row_count, tl.load(indices + positions)
        scores = score_pairs(evaluate_formula, inputs, batches, rows, tl.maximum(columns, 0))
        scores = tl.where(scores == _INFINITY, float("nan"), scores)
        tl.store(values + positions, tl.where(columns >= 0, scores, 0), start + lanes < count)
        start += tl.num_programs(0) * block_size


MERGE_SPLITS = TritonFunction(_merge_splits, _WARP_COUNT)
TOP_K, COLUMN_MAXIMA, SELECTED = (
    FormulaKernel(_run_reduction, _WARP_COUNT, (reduction, _score_pairs), has_grid_stride_loop=True)
    for reduction in (_find_top_k, _find_column_maxima, _evaluate_selected)
)
