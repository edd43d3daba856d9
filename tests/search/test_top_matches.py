"""`find_top_matches` against a stable sort of the matrix."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import box_iou

import ioukit
from ioukit.search import tiles
from testing.generators import make_boxes, make_scattered_shapes


def assert_equals_sorted_matrix(a, b, k, kind="iou", **options):
    values, indices = ioukit.pairwise_iou(a, b, kind, **options).sort(descending=True, stable=True)
    actual = ioukit.find_top_matches(a, b, k, kind, **options)
    assert_close(tuple(actual), (values[..., :k], indices[..., :k]), equal_nan=True)


@given(
    st.integers(1, 30), st.integers(1, 700), st.integers(1, 40), st.sampled_from(["eager", "numba"]), st.integers(0, 99)
)
def test_ties_go_to_the_lower_index(row_count, column_count, k, backend_name, seed):
    torch.manual_seed(seed)
    a, b = (make_scattered_shapes("xyxy", count, offset_range=seed).round() for count in (row_count, column_count))
    k = min(k, column_count)
    with ioukit.backend(backend_name), pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "CPU_TILE_SIZE", 90)
        actual = ioukit.find_top_matches(a, b, k)
    values, indices = box_iou(a, b).nan_to_num().sort(descending=True, stable=True)
    assert_close(tuple(actual), (values[:, :k], indices[:, :k]))


@pytest.mark.parametrize(
    ("kind", "fmt"),
    [
        ("diou", "xyxy"),  # negative for the culled pairs
        pytest.param("probiou", "cxcywh_rad", marks=pytest.mark.slow),
    ],
)
def test_batches_broadcast_and_nan_is_the_maximum(kind, fmt, backend):
    a, b = (make_scattered_shapes(fmt, *shape, offset_range=12) for shape in ((2, 1, 9), (3, 150)))
    a[0, 0, 3], b[1, 77] = math.nan, math.inf
    assert_equals_sorted_matrix(a, b, 12, kind, fmt=fmt)


@pytest.mark.parametrize(
    ("kind", "fmt", "k"),
    [
        ("iou", "xyxy", 5),
        ("iou", "xyxy", 4),  # with split rows
        ("iou", "xyxy", 130),  # more than a block holds
        pytest.param("mgiou", "polygon", 3, marks=pytest.mark.slow),  # with scratch memory
    ],
)
def test_triton_kernel(kind, fmt, k, triton, monkeypatch):
    monkeypatch.setattr("ioukit.runtime.gpu.loader._MAX_SCRATCH_BYTES", 1)
    monkeypatch.setattr("ioukit.search.gpu.ranking_kernels._MIN_COLUMNS_PER_SPLIT", 45 if k == 4 else 8192)
    a, b = (make_scattered_shapes(fmt, count, dtype=torch.float64) for count in (2, 140 if fmt == "xyxy" else 9))
    b[4], b[-2:] = math.nan, a[0]
    assert_equals_sorted_matrix(a, b, k, kind, fmt=fmt)


def test_missing_matches_are_padded(eager):
    values, indices = ioukit.find_top_matches([[0, 0, 2, 2]], np.array([[5, 5, 6, 6], [0, 0, 2, 4]]), 3)
    assert (values.tolist(), indices.tolist()) == ([[0.5, 0, 0]], [[1, 0, -1]])
    boxes = make_boxes("xyxy", 3).requires_grad_()
    values, indices = ioukit.find_top_matches(boxes, [], 2)
    assert values.requires_grad
    assert (values.tolist(), indices.tolist()) == ([[0, 0]] * 3, [[-1, -1]] * 3)
    assert ioukit.find_top_matches([], boxes, 2).indices.shape == (0, 2)


def test_values_are_differentiable(eager):
    a, b = (make_boxes("xyxy", *shape, dtype=torch.float64).requires_grad_() for shape in ((2, 3), (5,)))
    assert torch.autograd.gradcheck(lambda a, b: ioukit.find_top_matches(a, b, 2, "diou").values, (a, b))


def test_compiles_to_one_graph_and_supports_vmap():
    a, b = make_boxes("xyxy", 2, 2, 6)
    expected = ioukit.find_top_matches(a, b, 3)
    assert_close(torch.compile(ioukit.find_top_matches, backend="eager", fullgraph=True)(a, b, 3), expected)
    assert_close(torch.vmap(lambda a, b: ioukit.find_top_matches(a, b, 3))(a, b), expected)


@pytest.mark.parametrize("k", [0, 2.0, True])
def test_invalid_k_is_rejected(k):
    with pytest.raises(ValueError, match="k must be an integer of at least 1"):
        ioukit.find_top_matches([[0, 0, 1, 1]], [[0, 0, 1, 1]], k)
