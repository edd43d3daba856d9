"""The entries of a pairwise matrix that exceed a threshold, among the pairs that share a group."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..runtime.compiled import NUMBA
from ..runtime.dispatch import select_backend
from ..runtime.thread_pool import CancelFlag, run_parallel
from ..utils.errors import BackendError
from ..utils.sorting import Indices, argsort_by, mark_run_starts
from .cpu.launcher import get_search_kernels
from .cpu.structs import GroupedShapes, SparsePairsArgs
from .pairwise import PairwiseFormula
from .tiles import TileEvaluator

_INITIAL_PAIRS_PER_SHAPE = 16  # pages that stay unwritten take no memory


class Groups(NamedTuple):
    """A selection from a list of shapes, in ascending order of group."""

    indices: Indices  # into the list
    ids: Indices  # the group of each

    @classmethod
    def from_ids(cls, ids: Indices) -> Self:
        """Return all shapes, given the group of each. Within a group, they keep their order."""
        order = argsort_by(ids)
        return cls(order, ids.take(order))

    def select(self, mask: NDArray[np.bool_]) -> Self:
        """Return those shapes for which `mask`, which has one element per shape of the list, is True."""
        if mask.all():
            return self
        is_selected = mask.take(self.indices)
        return type(self)(self.indices.compress(is_selected), self.ids.compress(is_selected))


class Pairs(NamedTuple):
    """Entries of a matrix in coordinate form."""

    rows: Indices
    columns: Indices
    values: NDArray[Any]

    @classmethod
    def concatenate(cls, parts: Sequence["Pairs"]) -> "Pairs":
        no_indices = np.empty(0, np.int64)
        parts = [part for part in parts if len(part.rows)] or [cls(no_indices, no_indices, np.empty(0))]
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, indices: Any) -> "Pairs":
        """Return the entries at `indices`, or under a mask."""
        return Pairs(*(field[indices] for field in self))


class SparsePairsRequest(NamedTuple):
    """A search of the `row_groups` of the first operand against the `column_groups` of the second."""

    pairwise: PairwiseFormula
    operands: Sequence[Tensor]
    scalars: Sequence[float]
    threshold: float
    row_groups: Groups
    column_groups: Groups


def find_sparse_pairs(request: SparsePairsRequest) -> Pairs:
    """Return, in no particular order, the pairs of one group whose value is above the threshold or NaN.

    A pair whose bounds are disjoint may be omitted.
    """
    if not (len(request.row_groups.ids) and len(request.column_groups.ids)):
        return Pairs.concatenate([])
    if select_backend(request.pairwise.formula, request.operands).has_native_kernels:
        try:
            return _search_natively(request)
        except BackendError as error:
            NUMBA.report_failure(-1, error)
    return _search_tiles(request)


def _search_natively(request: SparsePairsRequest) -> Pairs:
    pairwise, operands, scalars, threshold, *groups = request
    kernels, shapes = get_search_kernels(pairwise, operands, scalars, 1), [x.contiguous() for x in operands[:2]]
    ids = groups[1].ids[mark_run_starts(groups[1].ids)]
    starts = [group.ids.searchsorted(ids) for group in groups]
    sizes = [group.ids.searchsorted(ids, "right") - start for group, start in zip(groups, starts, strict=True)]
    counts = []

    def search(capacity: int) -> Pairs:
        pairs = Pairs(*(np.empty(capacity, dtype) for dtype in (np.int64, np.int64, f"f{shapes[0].itemsize}")))

        def run_thread(_: int, cancelled: CancelFlag) -> None:
            rows, columns = (
                GroupedShapes(
                    kernels.describe_shapes(i, shapes[i], int(sizes[i].max())),
                    *(array.ctypes.data for array in (groups[i].indices, starts[i], sizes[i])),
                )
                for i in (0, 1)
            )
            outputs = *(field.ctypes.data for field in pairs), cancelled.buffer_info()[0]
            arguments = SparsePairsArgs(kernels.pair_kernel, rows, columns, len(ids), threshold, capacity, *outputs)
            counts.append(kernels.call_routine(arguments))

        run_parallel(run_thread, 1, pair_count * kernels.operations_per_pair)
        return search(counts[-1]) if counts[-1] > capacity else pairs.select(slice(counts[-1]))

    pair_count, shape_count = int(sizes[0] @ sizes[1]), int(sizes[0].sum() + sizes[1].sum())
    return search(min(pair_count, max(_INITIAL_PAIRS_PER_SHAPE * shape_count, 2**20)))


def _search_tiles(request: SparsePairsRequest) -> Pairs:
    """Evaluate dense tiles along the block diagonal that the groups form."""
    pairwise, operands, scalars, threshold, row_groups, column_groups = request
    tiles, parts = TileEvaluator(pairwise, operands, scalars), []

    def gather_tile(shapes: Tensor, groups: Groups, tile: slice) -> tuple[Tensor, Tensor]:
        indices, ids = (torch.from_numpy(field[tile]).to(shapes.device) for field in groups)
        return shapes[indices], ids

    for top in range(0, len(row_groups.ids), tiles.tile_size):
        row_tile = slice(top, top + tiles.tile_size)
        rows, row_ids = gather_tile(operands[0], row_groups, row_tile)
        start = column_groups.ids.searchsorted(row_groups.ids[top])
        stop = column_groups.ids.searchsorted(row_groups.ids[row_tile][-1], "right")
        for left in range(start, stop, tiles.tile_size):
            columns, column_ids = gather_tile(
                operands[1], column_groups, slice(left, min(left + tiles.tile_size, stop))
            )
            matrix = tiles.compute_matrix(rows, columns)
            positions = (~(matrix <= threshold) & (row_ids[:, None] == column_ids)).nonzero(as_tuple=True)
            i, j, values = (x.numpy(force=True) for x in (*positions, matrix[positions]))
            parts.append(Pairs(row_groups.indices[top + i], column_groups.indices[left + j], values))
    return Pairs.concatenate(parts)
