"""Greedy one-to-one matching over a list of pairs, at many thresholds at once.

The order of the pairs is the matching rule. Each pair in turn is matched if both its ends are still free. A *level* is
one of several independent matchings, such as that at one IoU threshold, and has one bit in a word.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..runtime.compiled import NUMBA
from ..runtime.devices import get_compiled_backend
from ..utils.errors import BackendError
from ..utils.sorting import Indices
from .cpu.launcher import call_routine
from .cpu.structs import MatchArgs
from .sparse_pairs import Pairs

_WORD_BITS = 64
_LOW_BIT_MASKS = np.array([2**count - 1 for count in range(_WORD_BITS + 1)], np.uint64)


def match_greedily(
    pairs: Pairs,
    order: Indices,
    level_counts: NDArray[Any] | None = None,
    is_reusable: NDArray[np.bool_] | None = None,
) -> tuple[NDArray[np.int32], Indices]:
    """Return the level and the index into `pairs` of every match, sorted by level and then by that index.

    Args:
        pairs: The candidates. Their values are not used.
        order: The indices of the pairs that take part, by descending priority.
        level_counts: For each pair, a count n: it takes part in the levels 0 to n - 1. The default is 1.
        is_reusable: For each column, whether any number of rows may match it.
    """
    level_counts = np.ones(len(pairs.rows), np.int64) if level_counts is None else level_counts
    row_count, column_count = pairs.rows.max(initial=0) + 1, pairs.columns.max(initial=0) + 1
    is_reusable = np.zeros(column_count, bool) if is_reusable is None else is_reusable
    level_count, levels, indices = int(level_counts.max(initial=1)), [], []
    for first_level in range(0, level_count, _WORD_BITS):
        allowed_bits = _LOW_BIT_MASKS.take(level_counts - first_level, mode="clip")
        matched_bits, *taken_bits = (np.zeros(size, np.uint64) for size in (len(allowed_bits), row_count, column_count))
        _run_routine(order, pairs.rows, pairs.columns, is_reusable, allowed_bits, matched_bits, *taken_bits)
        (matched,) = (matched_bits != 0).nonzero()
        matched_bits = matched_bits.take(matched)
        for bit in range(min(level_count - first_level, _WORD_BITS)):
            indices.append(matched.compress(matched_bits & 1 << bit != 0))
            levels.append(first_level + bit)
    return np.array(levels, np.int32).repeat([*map(len, indices)]), np.concatenate(indices)


def match_pairs(args: MatchArgs, scratch: int) -> int:
    """The routine, which runs both compiled on pointers and in Python on memory views."""
    for i in range(args.pair_count if scratch else 0):
        pair = args.order[i]
        row, column = args.rows[pair], args.columns[pair]
        bits = args.allowed_bits[pair] & ~(args.row_bits[row] | args.column_bits[column])
        args.matched_bits[pair] = bits
        args.row_bits[row] |= bits
        if not args.is_reusable[column]:
            args.column_bits[column] |= bits
    return 0


def _run_routine(*arrays: NDArray[Any]) -> None:
    arrays, backend = tuple(map(np.ascontiguousarray, arrays)), get_compiled_backend("cpu")
    if backend and backend.has_native_kernels and backend.is_usable(-1):
        try:
            call_routine(MatchArgs(len(arrays[0]), *(array.ctypes.data for array in arrays)), torch.float64)
            return
        except BackendError as error:
            NUMBA.report_failure(-1, error)
    match_pairs(MatchArgs(len(arrays[0]), *(array.data for array in arrays)), scratch=1)
