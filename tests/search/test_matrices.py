"""Matrices and compute_best_values-matches: culling changes no value."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import box_iou

import ioukit
from ioukit.frontend.config import get_call_config
from ioukit.frontend.formulas import BoundsFormula
from ioukit.geometry.formats import find_format
from ioukit.kinds.kind import DisjointSimilarity
from ioukit.runtime import eager as eager_backend
from ioukit.search import tiles
from testing.assertions import assert_backends_agree, compute_value_and_gradients
from testing.generators import (
    AXIS_ALIGNED_FORMATS,
    NONBOX_FORMATS,
    REQUIRED_OPTIONS,
    ROTATED_FORMATS,
    make_boxes,
    make_scattered_shapes,
    make_shapes,
)
from testing.processes import run_python

assert_equal = partial(assert_close, rtol=0, atol=0, equal_nan=True)
compute_rotated_matrix = partial(ioukit.pairwise_iou, fmt="cxcywh_rad")


@pytest.fixture
def small_tiles(monkeypatch):
    """So that small inputs are culled, tiled and split across threads."""
    monkeypatch.setattr("ioukit.search.matrix._MIN_WORK_FOR_CULLING", 1)
    monkeypatch.setattr("ioukit.search.cpu.culling._MAX_TILE_SIZE", 70)
    monkeypatch.setattr("ioukit.search.cpu.culling._MIN_PAIRS_PER_THREAD", 1)
    monkeypatch.setattr(tiles, "CPU_TILE_SIZE", 40)


def compute_maxima(matrix):
    return tuple(matrix.max(-1)), tuple(matrix.max(-2))


@pytest.mark.parametrize("fmt", AXIS_ALIGNED_FORMATS + ROTATED_FORMATS + NONBOX_FORMATS)
def test_bounds_enclose_the_corners_tightly(fmt):
    shapes = make_shapes(fmt, 50, dtype=torch.float64)
    box_format = {"ellipse": "cxcywh_rad", "ellipsoid": "cuboid"}.get(fmt, fmt)
    corners = ioukit.convert(shapes, box_format, "polygon" if find_format(fmt).dimensions == 2 else "polyhedron")
    ends = eager_backend.evaluate(BoundsFormula(find_format(fmt), True), [shapes], ())
    margins = torch.cat([corners.amin(1), -corners.amax(1)], 1) - ends
    assert 0 < margins.min() < margins.max() < 1e-4


@pytest.mark.parametrize("options", [{}, {"n": -0.5, "focaler": (0.1, 0.5)}], ids=str)
@pytest.mark.parametrize("kind", [kind for kind in ioukit.list_kinds("xyxy") if kind not in ("wiou-v2", "wiou-v3")])
def test_declared_similarity_of_disjoint_pairs_holds(kind, options, eager):
    options = REQUIRED_OPTIONS.get(kind, {}) | (options if kind not in ("mgiou", "nwd") else {})
    a, b = make_scattered_shapes("xyxy", 2, 500, offset_range=10)
    a[:100, 2] = a[:100, 0]
    is_disjoint = box_iou(a, b).diagonal() == 0
    actual = compute_value_and_gradients(partial(ioukit.iou, kind=kind, **options), a[is_disjoint], b[is_disjoint])
    declared = get_call_config(kind, "xyxy", options).disjoint_similarity
    assert (declared is DisjointSimilarity.UNKNOWN) == bool(actual[0].max() > 0)
    assert (declared is DisjointSimilarity.ZERO) <= (not any(x.any() for x in actual))


@pytest.mark.parametrize("options", [{"mode": "log"}, {"inner": 9}, {"kind": "shifted"}], ids=str)
def test_kinds_that_are_nonzero_for_disjoint_pairs_are_not_culled(options, small_tiles):
    ioukit.register_kind("shifted", curve=lambda u: u + 0.5)
    a, b = make_scattered_shapes("xyxy", 2, 30)
    with ioukit.backend("eager"):
        expected = ioukit.iou(a[:, None], b, **options)
    assert_close([side.values for side in ioukit.best_match(a, b, **options)], [expected.amax(1), expected.amax(0)])


@pytest.mark.parametrize(
    ("fmt", "dtype", "vertices"),
    [("cxcywh_rad", torch.float32, 0), ("box3d", torch.float32, 0), ("polygon", torch.float64, 9)],
    ids=str,
)
def test_values_and_gradients(fmt, dtype, vertices, small_tiles, kernels):
    a, b = (
        make_scattered_shapes(fmt, n, offset_range=15, dtype=dtype, vertex_count=v)
        for n, v in [(30, vertices), (150, 3)]
    )
    grad_output = torch.randn(150, 30).T
    assert_backends_agree(lambda a, b: ioukit.pairwise_iou(a, b, fmt=fmt) * grad_output, a, b)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("rows", "columns"), [((1,), (1,)), ((150,), (9,)), ((2, 9), (150,)), ((3, 1, 80), (2, 5)), ((0, 9), (9,))], ids=str
)
def test_batches_tiles_and_threads(rows, columns, count, small_tiles, threads):
    threads(count)
    a, b = (
        make_scattered_shapes("cxcywh_rad", *rows, offset_range=9),
        make_scattered_shapes("cxcywh_rad", *columns, offset_range=9),
    )
    assert_backends_agree(compute_rotated_matrix, a, b)
    assert_equal(ioukit.best_match(a, b, fmt="cxcywh_rad"), compute_maxima(compute_rotated_matrix(a, b)))


def test_gradient_of_one_operand(small_tiles):
    a, b = (
        make_scattered_shapes("cxcywh_rad", 9, offset_range=9),
        make_scattered_shapes("cxcywh_rad", 80, offset_range=9),
    )
    assert_backends_agree(lambda a: compute_rotated_matrix(a, b), a)
    assert_backends_agree(lambda b: compute_rotated_matrix(a, b), b)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-15, 0), (1e15, 0), (1, 4e6)])
def test_degenerate_and_nonfinite_shapes_match_aligned_iou(scale, shift, small_tiles):
    a, b = make_scattered_shapes("cxcywh_rad", 2, 100, offset_range=9)
    for side in a, b:
        side[:, :4] *= scale
        side[:, :2] += shift
    b[:9], a[9], b[10, 2], a[11, 2:4] = a[:9], 0, -scale, 1e4 * scale
    a[12, 4], b[13, 0] = math.nan, math.inf
    actual = compute_rotated_matrix(a, b)
    assert_equal(actual, ioukit.iou(a[:, None], b, fmt="cxcywh_rad"))
    assert_equal(ioukit.best_match(a, b, fmt="cxcywh_rad"), compute_maxima(actual))
    assert actual.isnan().sum() == 199


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 15), (3, 17), (100, 3), (100, 1), (50, 20), (2, 2100)])
def test_axis_aligned_matrix_matches_torchvision(rows, columns, kernels):
    a, b = make_boxes("xyxy", 2, rows), make_boxes("xyxy", columns)
    actual = ioukit.pairwise_iou(a, b)
    assert_equal(actual, torch.stack([box_iou(side, b) for side in a]))
    assert actual.is_contiguous()
    assert_backends_agree(lambda a, b: ioukit.pairwise_iou(a, b).mul_(actual), a, b)


@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from(["eager", "numba"]), st.integers(0, 999))
def test_best_matches_are_the_maxima_with_ties_to_the_lower_index(rows, columns, name, seed):
    torch.manual_seed(seed)
    a, b = (make_scattered_shapes("xyxy", count, offset_range=9).round() for count in (rows, columns))
    with ioukit.backend(name), pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "CPU_TILE_SIZE", 60)
        assert_equal(ioukit.best_match(a, b), compute_maxima(box_iou(a, b).nan_to_num()))


def test_best_matches_without_culling(small_tiles, backend):
    a, b = make_scattered_shapes("xyxy", 2, 30), make_scattered_shapes("xyxy", 100)
    a[1, 20, 0] = math.nan
    assert_equal(ioukit.best_match(a, b, "giou"), compute_maxima(ioukit.pairwise_iou(a, b, "giou")))


def test_best_matches_are_differentiable(eager):
    def compute_best_values(a, b):
        return torch.cat([side.values for side in ioukit.best_match(a, b, "diou")], -1)

    def compute_expected_values(a, b):
        return torch.cat([values for values, _ in compute_maxima(ioukit.pairwise_iou(a, b, "diou"))], -1)

    pair = make_boxes("xyxy", 2, 5), make_boxes("xyxy", 7)
    assert_close(
        compute_value_and_gradients(compute_best_values, *pair),
        compute_value_and_gradients(compute_expected_values, *pair),
    )
    assert_close(torch.func.jvp(compute_best_values, pair, pair), torch.func.jvp(compute_expected_values, pair, pair))
    assert_close(torch.vmap(compute_best_values, (0, None))(*pair), compute_best_values(*pair))


def test_best_match_without_ground_truth():
    anchors = make_boxes("xyxy", 3).requires_grad_()
    for_targets, for_anchors = ioukit.best_match([], anchors)
    assert (for_targets.values.shape, for_anchors.values.tolist(), for_anchors.indices.tolist()) == (
        (0,),
        [0] * 3,
        [-1] * 3,
    )
    for_anchors.values.sum().backward()
    assert not anchors.grad.any()


def test_numpy_input_gives_numpy_output(eager):
    rows, columns = ioukit.best_match([[0, 0, 2, 2]], np.array([[5, 5, 6, 6], [0, 0, 2, 4]]))
    assert [x.tolist() for x in (*rows, *columns)] == [[0.5], [1], [0, 0.5], [0, 0]]
    assert isinstance(rows.indices, np.ndarray)


@pytest.mark.parametrize("kind", ["iou", "giou"])
@pytest.mark.slow
def test_best_match_does_not_allocate_the_matrix(kind):
    process = run_python(f"""
        import resource, torch, ioukit
        torch.set_num_threads(1)
        targets, anchors = (torch.rand(count, 4).mul_(torch.tensor([600, 600, 50, 50])) for count in (500, 400_000))
        ioukit.best_match(targets, anchors[:9000], "{kind}", fmt="ltwh")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        ioukit.best_match(targets, anchors, "{kind}", fmt="ltwh")
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    assert int(process.stdout) < 50_000  # kilobytes
