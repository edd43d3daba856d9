"""NMS and Soft-NMS, against torchvision and against plain loops over exact overlaps."""

import math

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ioukit
from ioukit.search import tiles
from testing.generators import (
    AXIS_ALIGNED_FORMATS,
    NONBOX_FORMATS,
    ROTATED_FORMATS,
    get_face_options,
    make_boxes,
    make_scattered_shapes,
)
from testing.processes import run_python
from testing.references import exact

BOXES, SCORES = [[0, 0, 4, 4], [0, 0, 4, 3], [9, 9, 10, 10]], [0.8, 0.9, 0.1]


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_SIZE", 100)


def run_reference_nms(similarity, scores, threshold, labels=None):
    kept, labels = [], [0] * len(scores) if labels is None else labels
    for i in sorted(range(len(scores)), key=lambda i: -scores[i]):
        if not any(labels[i] == labels[j] and similarity(i, j) > threshold for j in kept):
            kept.append(i)
    return kept


def run_reference_soft_nms(matrix, scores, labels, factor, min_score):
    remaining, kept = dict(enumerate(scores)), {}
    while remaining := {i: score for i, score in remaining.items() if score > min_score}:
        best_index = max(remaining, key=remaining.get)
        kept[best_index] = remaining.pop(best_index)
        remaining = {
            i: score * (factor(matrix[i][best_index]) if labels[i] == labels[best_index] else 1)
            for i, score in remaining.items()
        }
    return kept


@given(
    st.sampled_from([1, 2, 63, 64, 65, 300, 4096, 4097]),
    st.sampled_from([0, 10, 300]),
    st.sampled_from([0, 0.2, 1 / 3, 0.5, 0.6, 1]),
    st.sampled_from([torch.float32, torch.float64]),
    st.integers(0, 999),
)
def test_axis_aligned_nms_matches_torchvision(count, field, threshold, dtype, seed):
    """With integer coordinates many overlaps equal the threshold, and many scores tie."""
    torch.manual_seed(seed)
    shapes, scores = (
        make_scattered_shapes("xyxy", count, offset_range=field, dtype=dtype),
        torch.randn(count, dtype=dtype),
    )
    if seed % 2:
        shapes, scores = shapes.round(), scores.round()
    expected = torchvision.ops.nms(shapes, scores, threshold)
    assert_close(ioukit.nms(shapes, scores, threshold), expected)
    if count <= 300:
        with ioukit.backend("eager"):
            assert_close(ioukit.nms(shapes, scores, threshold), expected)


@pytest.mark.parametrize(("kind", "reference"), [("iou", exact.iou), ("diou", exact.diou)])
def test_rotated_boxes_against_rational_arithmetic(kind, reference, backend):
    shapes, scores = make_boxes("cxcywh_rad", 25).tolist(), torch.rand(25).tolist()
    expected = run_reference_nms(lambda i, j: reference(shapes[i], shapes[j], "cxcywh_rad"), scores, 0.2)
    assert ioukit.nms(torch.tensor(shapes), scores, 0.2, fmt="cxcywh_rad", kind=kind).tolist() == expected


@pytest.mark.parametrize("fmt", AXIS_ALIGNED_FORMATS[1:] + ROTATED_FORMATS[2:] + NONBOX_FORMATS)
def test_each_format_matches_brute_force(fmt, kernels):
    kind, options = "iou" if "iou" in ioukit.list_kinds(fmt) else "mgiou", get_face_options(fmt)
    shapes, scores, labels = (
        make_scattered_shapes(fmt, 150, offset_range=5, vertex_count=9),
        torch.rand(150),
        torch.arange(150) % 9 == 0,
    )
    with ioukit.backend("eager"):
        matrix = ioukit.pairwise_iou(shapes, shapes, kind, fmt=fmt, **options).tolist()
    expected = run_reference_nms(lambda i, j: matrix[i][j], scores.tolist(), 0.1, labels.tolist())
    assert ioukit.nms(shapes, scores, 0.1, fmt=fmt, kind=kind, labels=labels, **options).tolist() == expected
    assert 2 < len(expected) < 140


@pytest.mark.parametrize(("kind", "threshold"), [("iof", 0.5), ("diou", -0.3), ("nwd", 0.6)])
def test_asymmetric_and_long_range_kinds(kind, threshold, backend):
    shapes, scores = make_scattered_shapes("xyxy", 150), torch.rand(150)
    with ioukit.backend("eager"):
        matrix = ioukit.pairwise_iou(shapes, shapes, kind).tolist()
    expected = run_reference_nms(lambda i, j: matrix[i][j], scores.tolist(), threshold)
    assert ioukit.nms(shapes, scores, threshold, kind=kind).tolist() == expected


KINDS_WITH_CUTOFF = [
    *(("mgiou", fmt, {}) for fmt in ("cxcywh", "cxcywh_rad", "ellipse", "box3d", "cuboid", "ellipsoid")),
    ("nwd", "cxcywh", {"constant": 3}),
    ("gwd", "cxcywh_rad", {}),
    ("gwd", "cxcywh_rad", {"normalize": False, "fun": "sqrt", "tau": 1}),
    ("kld", "cxcywh_rad", {}),
    ("kld", "ellipse", {"direction": "min", "sqrt": True, "factor": 0.3, "fun": "none", "tau": 1.05}),
    ("probiou", "cxcywh_rad", {}),
    ("probiou", "cxcywh_rad", {"mode": "bhattacharyya", "added_variance": 0.5}),
]


def make_collinear_shapes(fmt, count):
    """Return equal shapes spaced along or across their longest side, the max_kept similar case at each distance."""
    dimensions = 3 if fmt in ("box3d", "cuboid", "ellipsoid") else 2
    shapes = make_scattered_shapes(fmt, count, dtype=torch.float64) * 0
    shapes[:, 0] = torch.rand(count) * count
    choices = torch.tensor([[4, 4, 4], [4, 1e-3, 1e-3], [1e-3, 4, 4], [4, 0, 0], [0, 0, 0], [-1, 4, 4]])
    shapes[:, dimensions : 2 * dimensions] = choices[torch.arange(count) % 6, :dimensions]
    shapes[:, 1] = torch.arange(count) % 6 * 1000
    return shapes


@pytest.mark.parametrize(("kind", "fmt", "options"), KINDS_WITH_CUTOFF, ids=str)
@pytest.mark.slow
def test_culled_nms_matches_brute_force(kind, fmt, options):
    for shapes in (
        make_scattered_shapes(fmt, 200, offset_range=12, dtype=torch.float64),
        make_collinear_shapes(fmt, 400),
    ):
        scores, settings = torch.rand(len(shapes)).double(), {"fmt": fmt, "kind": kind, **options}
        with ioukit.backend("eager"):
            matrix = ioukit.pairwise_iou(shapes, shapes, **settings).tolist()
        for threshold in 0.001, 0.01, 0.15, 0.3, 0.4, 0.55, 0.7, 0.9, 1:
            expected = run_reference_nms(lambda i, j, matrix=matrix: matrix[i][j], scores.tolist(), threshold)
            assert ioukit.nms(shapes, scores, threshold, **settings).tolist() == expected


def test_linear_soft_nms_with_a_cutoff_distance(backend):
    shapes, scores = make_collinear_shapes("cxcywh", 200), torch.rand(200).double()
    matrix = ioukit.pairwise_iou(shapes, shapes, "nwd", fmt="cxcywh").tolist()
    expected = run_reference_soft_nms(matrix, scores.tolist(), [0] * 200, lambda s: 1 - s * (s > 0.3), 0.001)
    kept, decayed_scores = ioukit.soft_nms(shapes, scores, "linear", kind="nwd", fmt="cxcywh")
    assert (kept.tolist(), decayed_scores.tolist()) == (list(expected), pytest.approx(list(expected.values())))


@pytest.mark.parametrize(
    "names",
    [
        torch.tensor([-(2**63), 2**63 - 1, 2**63 - 2, 0]),
        torch.tensor([0.0, 1, 1.5, -1]).half(),
        np.array([0.25, 0.5, 2, 3]),
        np.array(["car", "Car", "bus", ""]),
    ],
    ids=str,
)
def test_classes_never_suppress_each_other(names, backend):
    shapes, scores, labels = (
        make_scattered_shapes("xyxy", 400, offset_range=9) - 100,
        torch.rand(400),
        torch.randint(4, (400,)),
    )
    matrix = torchvision.ops.box_iou(shapes, shapes).tolist()
    expected = run_reference_nms(lambda i, j: matrix[i][j], scores.tolist(), 0.3, labels.tolist())
    for max_kept in None, 0, 7, 10**30:
        assert ioukit.nms(shapes, scores, 0.3, labels=names[labels], max_kept=max_kept).tolist() == expected[:max_kept]


def test_dependency_chain_across_tiles(backend):
    shapes = torch.arange(250.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 2, 1])
    assert ioukit.nms(shapes, torch.ones(250), 0.3).tolist() == list(range(0, 250, 2))


@pytest.mark.parametrize(
    "distribution", ["identical", "one huge", "outliers", "two clusters", "collinear", "many scales"]
)
def test_worst_case_spatial_distributions(distribution):
    shapes, scores = (
        make_scattered_shapes("xyxy", 3000, offset_range=100, dtype=torch.float64),
        torch.rand(3000).double(),
    )
    if distribution == "identical":
        shapes[:] = shapes[0].clone()
    elif distribution == "one huge":
        shapes[0], scores[0] = torch.tensor([-1e3, -1e3, 1e3, 1e3]), 2
    elif distribution == "outliers":
        shapes[:9] *= 1e100
    elif distribution == "two clusters":
        shapes[::2] += 1e9
    elif distribution == "collinear":
        shapes[:, 1], shapes[:, 3] = 0, 1
    else:
        shapes *= 2.0 ** torch.randint(-60, 60, (3000, 1))
    for threshold in 0, 0.3:
        assert_close(ioukit.nms(shapes, scores, threshold), torchvision.ops.nms(shapes, scores, threshold))


def test_degenerate_shapes_and_nonfinite_scores(backend):
    """An empty or non-finite shape overlaps nothing, so it is kept. A NaN score ranks first, and -inf is padding."""
    shapes = torch.tensor([[0, 0, 1, 1]] * 3 + [[0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, math.nan], [0, 0, 1, math.inf]])
    scores = torch.tensor([1e30, math.nan, 1, -0.0, 0.0, -math.inf, 2])
    assert ioukit.nms(shapes, scores.clamp(min=-1), 0).tolist() == [1, 6, 3, 4, 5]
    assert ioukit.nms(shapes, scores, 0).tolist() == [1, 6, 3, 4]
    kept, decayed_scores = ioukit.soft_nms(shapes, scores, "linear")
    assert (kept.tolist(), decayed_scores.nan_to_num(-1).tolist()) == ([1, 6], [-1, 2])


def test_nms_suppresses_tiny_duplicates_at_large_coordinates(backend):
    shapes = torch.tensor([[4e6, 4e6, 1e-4, 1e-4]]).expand(3, 4)
    assert ioukit.nms(shapes, torch.ones(3), 0.9, fmt="cxcywh").tolist() == [0]


@pytest.mark.parametrize(
    ("method", "factor"), [("gaussian", lambda s: math.exp(-s * s / 0.2)), ("linear", lambda s: 1 - s * (s > 0.25))]
)
def test_soft_nms(method, factor, backend):
    shapes = make_scattered_shapes("xyxy", 300, offset_range=12, dtype=torch.float64)
    scores, labels = torch.rand(300).double().round(decimals=1), torch.randint(2, (300,))
    matrix, before = torchvision.ops.box_iou(shapes, shapes).tolist(), scores.clone()
    expected = list(run_reference_soft_nms(matrix, scores.tolist(), labels.tolist(), factor, 0.1).items())
    for max_kept in None, 20:
        options = {"min_score": 0.1, "labels": labels, "max_kept": max_kept}
        options |= {"sigma": 0.2} if method == "gaussian" else {"threshold": 0.25}
        kept, decayed_scores = ioukit.soft_nms(shapes, scores, method, **options)
        assert kept.tolist() == [index for index, _ in expected[:max_kept]]
        assert decayed_scores.tolist() == pytest.approx([score for _, score in expected[:max_kept]])
    assert_close(scores, before)


def test_dtypes_and_strides():
    assert ioukit.nms(BOXES, SCORES, 0.5).tolist() == [1, 2]
    assert isinstance(ioukit.nms(np.array(BOXES), [8, 9, 1], np.float32(0.5)), np.ndarray)
    table = torch.cat([torch.tensor(BOXES), torch.tensor(SCORES)[:, None], torch.zeros(3, 1)], 1).requires_grad_()
    for rows in table, table.half(), table.bfloat16(), table.double():
        assert ioukit.nms(rows[:, :4], rows[:, 4], 0.5, labels=rows[:, 5]).tolist() == [1, 2]
    assert ioukit.nms(table[:, :4], torch.tensor([1, 1 + 1e-12, 0], dtype=torch.float64), 0.5).tolist() == [1, 2]


def test_empty_input(backend):
    kept, decayed_scores = ioukit.soft_nms(torch.empty(0, 4), torch.empty(0))
    assert_close([ioukit.nms(torch.empty(0, 4), [], 0.5, labels=[]), kept], [torch.empty(0, dtype=torch.int64)] * 2)
    assert_close(decayed_scores, torch.empty(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [1, 2]}, r"scores \(N,\); got \(3, 4\) and \(2,\)"),
        ({"shapes": [BOXES], "scores": [SCORES]}, "For a batch"),
        ({"labels": [1, 2]}, "one for each of 3"),
        ({"threshold": 50}, "from -1 to 1; got 50"),
        ({"threshold": math.nan}, "from -1 to 1"),
        ({"max_kept": -1}, "non-negative integer"),
        ({"max_kept": 2.5}, "non-negative integer"),
        ({"fmt": "cxcywh_rad"}, "needs"),
        ({"shapes": [[0] * 5] * 3, "fmt": "ellipse"}, "Kinds for 'ellipse'"),
    ],
    ids=str,
)
def test_invalid_nms_arguments_raise(change, message):
    with pytest.raises(ValueError, match=message):
        ioukit.nms(**{"shapes": BOXES, "scores": SCORES, "threshold": 0.5} | change)


@pytest.mark.parametrize("change", [{"method": "hard"}, {"sigma": 0}, {"min_score": -1}], ids=str)
def test_invalid_soft_nms_arguments_raise(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} must be"):
        ioukit.soft_nms(BOXES, SCORES, **change)


def test_nms_with_a_warm_cache_does_not_import_numba():
    ioukit.nms(BOXES, SCORES, 0.5)
    process = run_python(f"import sys, ioukit; print(ioukit.nms({BOXES}, {SCORES}, 0.5), 'numba' in sys.modules)")
    assert process.stdout.strip() == "[1 2] False"
