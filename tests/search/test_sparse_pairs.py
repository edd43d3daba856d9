"""`find_overlapping_pairs` against the dense matrix, and the sort and the greedy matching that build on it."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from ioukit import backend as use_backend
from ioukit import evaluate_detections, find_overlapping_pairs, greedy_match, pairwise_iou
from ioukit.matching import greedy
from ioukit.search.greedy_matching import match_greedily
from ioukit.search.sparse_pairs import Pairs
from ioukit.utils.sorting import argsort_by
from testing.generators import get_face_options, make_shapes

SEEDS = st.integers(0, 2**32)


def make_scattered_boxes(count, extent):
    corners = (torch.rand(count, 2, dtype=torch.float64) * extent).round()
    return torch.cat([corners, corners + torch.randint(0, 9, (count, 2))], 1)


def assert_matrix_entries(actual, matrix, is_expected):
    expected = *is_expected.nonzero(as_tuple=True), matrix[is_expected]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("threshold", [0, 0.25, -1])
@pytest.mark.parametrize(("row_count", "column_count"), [(0, 3), (3, 0), (1, 700), (1300, 900)])
def test_pairs_equal_the_entries_of_torchvision(backend, row_count, column_count, threshold):
    a, b = make_scattered_boxes(row_count, 60), make_scattered_boxes(column_count, 60)
    matrix = box_iou(a, b).nan_to_num()
    assert_matrix_entries(find_overlapping_pairs(a, b, threshold), matrix, matrix > threshold)
    labels = torch.randint(-3, 4, (row_count,)) * 2**60, torch.randint(5, (column_count,)) * 2**60
    is_expected = (matrix > threshold) & (labels[0][:, None] == labels[1])
    assert_matrix_entries(find_overlapping_pairs(a, b, threshold, labels=labels), matrix, is_expected)


@pytest.mark.parametrize(
    ("fmt", "kind", "threshold"),
    [
        ("cxcywh_rad", "iou", 0.1),
        ("xyxy", "giou", -0.2),
        pytest.param("polygon", "iof", 0.1, marks=pytest.mark.slow),
        pytest.param("box3d", "iou", 0.01, marks=pytest.mark.slow),
        pytest.param("ellipse", "probiou", 0.3, marks=pytest.mark.slow),
        pytest.param("polyhedron", "mgiou", 0.3, marks=pytest.mark.slow),
    ],
)
def test_other_formats_and_kinds_omit_nonfinite_shapes(kernels, fmt, kind, threshold):
    a, b = make_shapes(fmt, 90).double(), make_shapes(fmt, 20).double()
    a[3], b[5] = math.nan, math.inf
    options = {"fmt": fmt, "kind": kind} | get_face_options(fmt)
    with use_backend("eager"):
        matrix = pairwise_iou(a, b, **options)
    assert (matrix > threshold).any()
    assert_matrix_entries(find_overlapping_pairs(a, b, threshold, **options), matrix, matrix > threshold)


def test_values_have_the_gradient_of_the_matrix(eager):
    a, b = (make_shapes("xyxy", count).double().requires_grad_() for count in (9, 7))
    actual = torch.autograd.grad(find_overlapping_pairs(a, b)[2].sum(), (a, b))
    torch.testing.assert_close(actual, torch.autograd.grad(box_iou(a, b).sum(), (a, b)))


def test_lists_with_string_labels_give_numpy(eager):
    rows, columns, values = find_overlapping_pairs([[0, 0, 1, 1]], [[0, 0, 1, 2]] * 2, labels=(["car"], ["van", "car"]))
    assert (rows.tolist(), columns.tolist(), values.tolist(), type(values)) == ([0], [1], [0.5], np.ndarray)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 3, 4), {}, "one list of shapes"),
        ((3, 4), {"labels": torch.zeros(3)}, "labels must be a pair"),
        ((3, 4), {"labels": ([0], [0, 0, 0])}, "list 3 and 3 shapes"),
        ((3, 4), {"threshold": math.nan}, "finite number"),
    ],
)
def test_invalid_input_raises(shape, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        find_overlapping_pairs(torch.zeros(shape), torch.zeros(shape), **options)


@given(SEEDS, st.sampled_from([0, 9, 600, 2048]))
def test_argsort_by_equals_lexsort(seed, count):
    rng = np.random.default_rng(seed)
    candidates = [
        rng.choice([-math.inf, -1.5, -0.0, 0.0, 5e-324, 1, 1 + 2**-52, math.inf], count),
        rng.normal(size=count).astype(np.float32),
        rng.normal(size=count),
        rng.integers(200, size=count) << 7,
        rng.integers(2**10, size=count) + (rng.integers(3, size=count) << 61),
        rng.choice([-(2**63), -1, 0, 2**63 - 1], count),
        rng.random(count) < 0.5,
        np.zeros(count),
    ]
    keys = [candidates[index] for index in rng.integers(len(candidates), size=3)]
    assert argsort_by(*keys).tolist() == np.lexsort(keys[::-1]).tolist()


@pytest.mark.parametrize("name", ["eager", "numba"])
@given(SEEDS, st.sampled_from([1, 10, 64, 130]))
def test_levels_equal_separate_matchings(name, seed, level_count):
    rng = np.random.default_rng(seed)
    pairs = Pairs(*rng.integers(6, size=(3, 30)))
    order, level_counts = rng.permutation(30)[:25], rng.integers(level_count + 1, size=30)
    is_reusable, expected = rng.random(6) < 0.3, []
    for level in range(level_count):
        matched = []
        for pair in order[level_counts[order] > level]:
            is_column_free = is_reusable[pairs.columns[pair]] or pairs.columns[pair] not in pairs.columns[matched]
            matched += [pair] * bool(is_column_free and pairs.rows[pair] not in pairs.rows[matched])
        expected += [(level, pair) for pair in sorted(matched)]
    with use_backend(name):
        assert list(zip(*match_greedily(pairs, order, level_counts, is_reusable), strict=True)) == expected


def test_greedy_match_of_scattered_boxes_needs_no_matrix(kernels):
    boxes = make_scattered_boxes(10_000, 10_000) + torch.tensor([0, 0, 1, 1])
    order = torch.randperm(10_000)
    greedy_match(boxes[:9], boxes[:9], order[:9], 0.99)
    tracemalloc.start()
    matches = greedy_match(boxes[order], boxes, order, 0.99)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (matches == order).all()
    assert peak < 10_000 * 10_000 / 2


def test_greedy_match_does_not_depend_on_its_chunks(eager, monkeypatch):
    arguments = make_shapes("xyxy", 2, 30), make_shapes("xyxy", 2, 20), torch.rand(2, 30), -0.3
    expected = greedy_match(*arguments, kind="giou")
    monkeypatch.setattr(greedy, "_MAX_DENSE_PAIRS", 70)
    assert (greedy_match(*arguments, kind="giou") == expected).all()


@pytest.mark.slow
def test_functions_that_read_values_run_inside_a_compiled_function():
    def call_all(boxes, scores):
        image = {"boxes": boxes, "scores": scores, "labels": torch.zeros(len(boxes))}
        mean_ap = evaluate_detections([image], [image | {"boxes": boxes + 1}]).metrics["map"]
        return *find_overlapping_pairs(boxes, boxes + 1), greedy_match(boxes, boxes + 1, scores, 0.5), mean_ap

    inputs = make_scattered_boxes(2000, 300), torch.rand(2000)
    torch.testing.assert_close(torch.compile(call_all, backend="eager")(*inputs), call_all(*inputs))
