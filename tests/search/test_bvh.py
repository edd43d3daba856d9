"""The BVH and the radix sort, called directly and compared with brute force in NumPy."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ioukit.runtime.cpu.intrinsics import make_pointer, offset_pointer
from ioukit.search.cpu.bvh import allocate_bvh, build_bvh, contains_entry, query_overlaps, remove_entry
from ioukit.search.cpu.sort import allocate_sort_buffers, make_descending_key, sort_by_key

COUNTS = st.sampled_from([1, 2, 63, 64, 65, 4096, 4097])  # on either side of each change in depth
SEEDS = st.integers(0, 999)


@numba.njit
def run_queries(boxes, order, is_removed, queries):
    """Return which boxes each query finds after the removals, and which boxes are still present."""
    count, bound_count = boxes.shape
    arena = np.empty(allocate_bvh(0, count, bound_count)[1] + 64, np.uint8)
    bvh, _ = allocate_bvh(arena.ctypes.data, count, bound_count)
    build_bvh(bvh, make_pointer(boxes.ctypes.data, np.float32), make_pointer(order.ctypes.data, np.int64), count)
    hit_counts, is_present = np.zeros((len(queries), count), np.int64), np.zeros(count, np.bool_)
    for leaf in range(count):
        if is_removed[order[leaf]]:
            remove_entry(bvh, bvh.first_leaf + leaf)
    for leaf in range(count):
        is_present[order[leaf]] = contains_entry(bvh, bvh.first_leaf + leaf)
    for i in range(len(queries)):
        query = offset_pointer(make_pointer(queries.ctypes.data, np.float32), i * bound_count)
        entries, hit_count = query_overlaps(bvh, query)
        for j in range(hit_count):
            hit_counts[i, order[entries[j] - bvh.first_leaf]] += 1
    return hit_counts, is_present, arena  # returning the arena keeps it alive


@numba.njit
def argsort_descending(scores):
    count = len(scores)
    keys, indices = np.empty(count, np.int64), np.arange(count)
    for i in range(count):
        keys[i] = make_descending_key(scores[i])
    arena = np.empty(allocate_sort_buffers(0, count)[1] + 64, np.uint8)
    buffers, _ = allocate_sort_buffers(arena.ctypes.data, count)
    sort_by_key(buffers, make_pointer(indices.ctypes.data, np.int64), count, make_pointer(keys.ctypes.data, np.int64))
    return indices, keys, arena


def make_intervals(random, count, dimensions):
    """Return lower and upper ends on an integer grid, so that many boxes touch."""
    lows = random.integers(0, 30, (count, dimensions)).astype(np.float32)
    return lows, lows + random.integers(0, 6, (count, dimensions)).astype(np.float32)


@pytest.mark.parametrize("dimensions", [2, 3])
@given(COUNTS, st.sampled_from([0, 0.5, 0.99, 1]), SEEDS)
def test_query_finds_each_intersecting_box_once(dimensions, count, removed_fraction, seed):
    random = np.random.default_rng(seed)
    (lows, highs), (query_lows, query_highs) = (make_intervals(random, size, dimensions) for size in (count, 20))
    lows[random.random(count) < 0.05] = np.nan
    order = np.argsort(lows[:, 0]) if seed % 2 else random.permutation(count)
    is_removed = random.random(count) < removed_fraction
    boxes, queries = np.hstack([lows, -highs]), np.hstack([query_lows, -query_highs])
    hit_counts, is_present, _ = run_queries(boxes, order, is_removed, queries)
    intersects = ((lows <= query_highs[:, None]) & (query_lows[:, None] <= highs)).all(2)
    np.testing.assert_array_equal(hit_counts, intersects & ~is_removed)
    np.testing.assert_array_equal(is_present, ~is_removed)


@given(COUNTS, st.sampled_from([0, 1, 12]), SEEDS)
def test_sort_is_stable_and_descending_with_nan_first(count, decimals, seed):
    random = np.random.default_rng(seed)
    scores = random.normal(size=count).round(decimals)
    is_special = random.random(count) < 0.1
    scores[is_special] = random.choice([np.nan, np.inf, -np.inf, -0.0, 5e-324], is_special.sum())
    expected = np.lexsort((np.nan_to_num(-scores, posinf=np.inf, neginf=-np.inf), ~np.isnan(scores)))
    np.testing.assert_array_equal(argsort_descending(scores)[0], expected)
