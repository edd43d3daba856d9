"""A batch of matrices that is never stored: a formula, and the operands of its rows and of its columns."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from ..compiler.formula import Formula
from ..runtime.dispatch import evaluate

MAX_KERNEL_K = 128  # the kernels keep the top k by insertion, so a larger k is faster with sorted tiles


class Axis(IntEnum):
    """What an operand has one item for."""

    ROW = 0  # its shape is (B or 1, N, *item)
    COLUMN = 1  # (B or 1, M, *item)
    SHARED = 2  # (*item,)

    def transpose(self) -> "Axis":
        return self if self is Axis.SHARED else Axis(1 - self)


def get_pair_strides(tensor: Tensor, axis: Axis) -> tuple[int, int, int]:
    """Return the strides of `tensor` per batch, per row and per column."""
    if axis is Axis.SHARED:
        return 0, 0, 0
    batch_stride, stride = tensor.stride()[:2]
    return batch_stride * (len(tensor) > 1), stride * (axis is Axis.ROW), stride * (axis is Axis.COLUMN)


class Lookup(NamedTuple):
    """An operand with one number per pair: the entry of `table` at the label of the pair's other end."""

    table: Tensor  # (B or 1, N or M, C)
    labels: Tensor  # (B or 1, M or N), of any dtype. A label outside [0, C) reads NaN
    labels_axis: Axis

    def get_strides(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the batch, row, column and class strides of `table`, and the first three of `labels`."""
        table_strides = get_pair_strides(self.table, self.labels_axis.transpose())
        return (*table_strides, self.table.stride(2)), get_pair_strides(self.labels, self.labels_axis)


class Culling(NamedTuple):
    """Bounding boxes, as `PairwiseFormula.bounds` defines them. If a pair's are disjoint, it is at most `limit`."""

    row_bounds: Tensor  # (B or 1, N, 4 or 6)
    column_bounds: Tensor  # (B or 1, M, 4 or 6)
    limit: float


class Maxima(NamedTuple):
    """Scores and the indices of their pairs' other ends. Where too few pairs count, they are `minimum` and -1."""

    values: Tensor
    indices: Tensor


class PairScores(NamedTuple):
    """The `(B, N, M)` values of `formula`. A pair counts if neither end is masked and its score is above `minimum`.

    NaN is the highest score. The formula takes `operands`, and then the number from `lookup` if there is one.
    """

    formula: Formula
    operands: Sequence[Tensor]
    axes: Sequence[Axis]
    scalars: Sequence[float]
    shape: tuple[int, int, int]
    minimum: float = -math.inf
    row_mask: Tensor | None = None  # (B or 1, N), False for a row to skip
    column_mask: Tensor | None = None
    lookup: Lookup | None = None
    compute_culling: Callable[[], Culling] | None = None  # called only by a backend that culls

    def transpose(self) -> "PairScores":
        (batch_size, row_count, column_count), lookup, compute_culling = self.shape, self.lookup, self.compute_culling

        def compute_transposed_culling() -> Culling:
            assert compute_culling
            row_bounds, column_bounds, limit = compute_culling()
            return Culling(column_bounds, row_bounds, limit)

        return self._replace(
            axes=[axis.transpose() for axis in self.axes],
            shape=(batch_size, column_count, row_count),
            row_mask=self.column_mask,
            column_mask=self.row_mask,
            lookup=lookup and lookup._replace(labels_axis=lookup.labels_axis.transpose()),
            compute_culling=compute_culling and compute_transposed_culling,
        )

    def gather_scores(self, batches: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the scores at these indices, which broadcast. Masks and `minimum` do not apply."""

        def gather(tensor: Tensor, axis: Axis, *indices: Tensor) -> Tensor:
            if axis is Axis.SHARED:
                return tensor
            return tensor[(0 if len(tensor) == 1 else batches, (rows, columns)[axis], *indices)]

        operands = list(map(gather, self.operands, self.axes))
        if self.lookup:
            table, labels, axis = self.lookup
            labels = gather(labels, axis).long()
            valid_labels = labels.clamp(0, table.shape[-1] - 1)
            operands.append(gather(table, axis.transpose(), valid_labels).where(labels == valid_labels, math.nan))
        return evaluate(self.formula, operands, self.scalars)
