"""Launches the native routine that ranks pairs."""

import math
from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import torch
from torch import Tensor

from ...compiler.formula import Formula
from ...compiler.layout import Shape
from ...runtime.thread_pool import CancelFlag, run_parallel
from ..pair_scores import Axis, Maxima, PairScores, get_pair_strides
from .launcher import KERNEL_ROW, call_routine, get_address, load_row_kernel
from .structs import BatchedBounds, RankingArgs, RowKernel, StridedLookup

_MIN_PAIRS_PER_THREAD = 2**20
_NULL_LOOKUP = StridedLookup(*[0] * len(StridedLookup._fields))


def rank_natively(scores: PairScores, top: Maxima, columns: Maxima, counts: Tensor | None) -> tuple[Maxima, Maxima]:
    """Return the results of `rank_pairs`, given `top` and `columns` as they are if no pair counts."""
    (batch_size, row_count, column_count), dtype, lookup = scores.shape, top.values.dtype, scores.lookup
    operands, needs_columns = [x.contiguous() for x in scores.operands], bool(columns.values.numel())
    item_shapes = [
        x.shape if axis is Axis.SHARED else x.shape[2:] for x, axis in zip(operands, scores.axes, strict=True)
    ]
    shapes = [KERNEL_ROW * (axis is Axis.COLUMN) + shape for shape, axis in zip(item_shapes, scores.axes, strict=True)]
    kernel, operations_per_pair, _argument_block = _load_kernel(
        scores.formula, dtype, tuple(scores.scalars), *shapes, *[KERNEL_ROW] * bool(lookup)
    )
    culling = scores.compute_culling and scores.compute_culling()
    if culling and needs_columns and culling.limit > scores.minimum:  # a culled pair could be a column's maximum
        culling = None
    bounds = [x.float().contiguous() for x in culling[:2]] if culling else []
    masks = [x if x is None else x.expand(batch_size, -1).contiguous() for x in (scores.row_mask, scores.column_mask)]
    counts = counts if counts is None else counts.contiguous()
    labels = lookup.labels.long() if lookup else None

    # Threads divide the images. They divide the rows of a single image too, each with its own column maxima.
    unit = row_count if needs_columns and batch_size > 1 else 1
    unit_count, pair_count = batch_size * row_count // unit, math.prod(scores.shape)
    thread_count = min(torch.get_num_threads(), pair_count // _MIN_PAIRS_PER_THREAD, unit_count) or 1
    copies = [Maxima(*map(torch.clone, columns)) for _ in range((thread_count - 1) * (batch_size == 1))]
    thread_columns = [columns, *copies]

    def run_thread(thread_index: int, cancelled: CancelFlag) -> None:
        operand_table = array("q", chain(*map(_describe_operand, operands, scores.axes, item_shapes)))
        start, stop = (unit * (unit_count * i // thread_count) for i in (thread_index, thread_index + 1))
        row_bounds, column_bounds = [
            BatchedBounds(x.data_ptr(), get_pair_strides(x, Axis.ROW)[0], x.shape[-1]) for x in bounds
        ] or [BatchedBounds(0, 0, 4)] * 2
        column_outputs = thread_columns[thread_index % len(thread_columns)] if needs_columns else (None, None)
        arguments = RankingArgs(
            kernel,
            operand_table.buffer_info()[0],
            len(operands),
            _NULL_LOOKUP if labels is None else _describe_lookup(scores, labels),
            row_count,
            column_count,
            start,
            stop,
            top.values.shape[-1],
            row_bounds,
            column_bounds,
            float(culling.limit) if culling else math.inf,
            cancelled.buffer_info()[0],
            *map(get_address, (*masks, counts, *top, *column_outputs)),
        )
        call_routine(arguments, dtype)

    run_parallel(run_thread, thread_count, pair_count * operations_per_pair)
    if copies:
        values, indices = (torch.stack(field) for field in zip(*thread_columns, strict=True))
        values, thread_indices = values.max(0)
        columns = Maxima(values, indices.gather(0, thread_indices[None])[0])
    return top, columns


@lru_cache(1024)
def _load_kernel(
    formula: Formula, dtype: torch.dtype, scalars: Sequence[float], *shapes: Shape
) -> tuple[RowKernel, int, object]:
    return load_row_kernel(formula, dtype, (), scalars, *((shape, 0) for shape in shapes))


def _describe_operand(operand: Tensor, axis: Axis, item_shape: Shape) -> tuple[int, int, int, int]:
    """Return one entry of `RankingArgs.operands`."""
    width = math.prod(item_shape) * (axis is not Axis.SHARED)
    return operand.data_ptr(), get_pair_strides(operand, axis)[0], width, axis is Axis.COLUMN


def _describe_lookup(scores: PairScores, labels: Tensor) -> StridedLookup:
    assert scores.lookup
    table = scores.lookup.table
    table_strides, label_strides = scores.lookup._replace(labels=labels).get_strides()
    return StridedLookup._make([table.data_ptr(), *table_strides, table.shape[-1], labels.data_ptr(), *label_strides])
