"""Stable sorts of large arrays, and the runs of equal values that they produce."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Indices = NDArray[np.int64]

_MIN_PACKED_SORT_LENGTH = 512  # below this, the overhead of packing outweighs the faster sort


def argsort_by(*keys: NDArray[Any]) -> Indices:
    """Return the indices that sort by the first of `keys`, then by the next, and last by index. No key may be NaN.

    NumPy vectorizes only its unstable sort of values. So this packs each index below the bits of its key and sorts
    those integers, which is several times as fast as `np.lexsort`.
    """
    count = len(keys[0])
    if count < _MIN_PACKED_SORT_LENGTH:
        return np.lexsort(keys[::-1])
    if len(keys) == 1 and keys[0].itemsize == 1:
        return keys[0].argsort(kind="stable")  # a counting sort
    order, digit_bits = None, 64 - count.bit_length()
    for key in reversed(keys):
        bits = _convert_to_ordered_bits(key if order is None else key.take(order))
        varying_bits = int(np.bitwise_or.reduce(bits))
        if varying_bits:
            low_bit, top_bit = (varying_bits & -varying_bits).bit_length() - 1, varying_bits.bit_length()
            # The leading digit nearly always decides, even among floats.
            step = _argsort_by_digit(bits, max(top_bit - digit_bits, low_bit), top_bit)
            if top_bit - digit_bits > low_bit and ((sorted_bits := bits.take(step))[1:] < sorted_bits[:-1]).any():
                step = _argsort_by_digit(bits, 0, digit_bits)
                step = step.take(_argsort_by_digit(bits.take(step), digit_bits, 64))
            order = step if order is None else order.take(step)
    return np.arange(count) if order is None else order


def _argsort_by_digit(bits: NDArray[np.uint64], low_bit: int, top_bit: int) -> Indices:
    """Sort stably by the bits from `low_bit` up to `top_bit`. Any higher ones are 0, or do not fit beside an index."""
    packed, index_bits = bits >> low_bit, len(bits).bit_length()
    if top_bit - low_bit <= 8:
        return packed.astype(np.uint8).argsort(kind="stable")  # a counting sort
    packed <<= index_bits
    packed |= np.arange(len(bits), dtype=np.uint64)
    packed.sort()
    packed &= 2**index_bits - 1
    return packed.view(np.int64)


def mark_run_starts(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return whether each element is the first, or differs from the one before it."""
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def compute_run_ranks(values: NDArray[Any]) -> Indices:
    """Return each element's position within its run of equal `values`."""
    positions = np.arange(len(values))
    ranks: Indices = positions - np.maximum.accumulate(positions * mark_run_starts(values))
    return ranks


def _convert_to_ordered_bits(key: NDArray[Any]) -> NDArray[np.uint64]:
    """Return integers from 0 up that compare as the elements of `key` do."""
    if key.dtype.kind == "f":
        signed = np.add(key, 0.0, dtype=np.float64).view(np.int64)  # adding 0 turns -0.0 into 0.0
        sign = signed >> 63
        signed &= 2**63 - 1
        signed ^= sign
        signed -= sign
    else:
        signed = key.astype(np.int64)
    signed -= signed.min()
    bits: NDArray[np.uint64] = signed.view(np.uint64)
    return bits
