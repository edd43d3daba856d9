"""`merge_detections`, against ensemble-boxes, SAHI, and sequential references with exact IoUs."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.tv_tensors import BoundingBoxes

import ioukit
from ioukit import merge_detections
from ioukit.search.merging import windowed
from testing.generators import make_scattered_shapes
from testing.references import exact
from testing.references.merging import make_duplicated_boxes, make_sahi_predictions, split_by_model

METHODS = "weighted", "enclosing"
BOXES = [[0, 0, 4, 4], [0, 0, 4, 3], [8, 8, 9, 9]]


def make_clusters(fmt, count):
    """Return `count` float64 shapes that are perturbed copies of a quarter as many, and their scores."""
    shapes = make_scattered_shapes(fmt, count // 4, dtype=torch.float64, offset_range=count**0.5).repeat(4, 1)
    return shapes + torch.randn_like(shapes) * 0.1, torch.rand(count).double()


def fuse_sequentially(boxes, scores, threshold):
    """Return the members of each group of `xyxy` boxes, by the definition of weighted boxes fusion."""
    groups = []
    for index in np.argsort(-scores, kind="stable"):
        means = [np.average(boxes[members], 0, scores[members]) for members in groups]
        ious = [exact.iou(boxes[index].tolist(), mean.tolist(), "xyxy") for mean in means]
        if ious and max(ious) > threshold:
            groups[np.argmax(ious)].append(index)
        else:
            groups.append([index])
    return groups


@pytest.mark.parametrize("threshold", [0.1, 0.55])
@pytest.mark.parametrize(("reduction", "conf_type"), [(None, "avg"), ("max", "max")])
def test_fusion_matches_ensemble_boxes(threshold, reduction, conf_type, backend):
    peer = pytest.importorskip("ensemble_boxes")
    boxes, scores, labels, model_indices = make_duplicated_boxes(400, class_count=2, spacing=20)
    model_weights = [2, 1, 0.5, 1, 3]  # the last model has no detections
    lists = split_by_model(model_indices, 5, boxes, scores, labels)
    expected = peer.weighted_boxes_fusion(*lists, model_weights, threshold, conf_type=conf_type)
    options = {"model_indices": model_indices, "model_weights": model_weights, "score_reduction": reduction}
    merged = merge_detections(boxes, scores, threshold, labels=labels, **options)
    assert len(merged.scores) < 300
    for actual_field, expected_field in zip(merged[:3], expected, strict=True):
        np.testing.assert_allclose(actual_field, expected_field, atol=1e-6)  # the peer sums in float32


@pytest.mark.parametrize("kind", ["ios", "iou"])
def test_enclosing_matches_sahi_on_integer_boxes(kind, backend):
    """Integer coordinates make some similarities equal the threshold."""
    combine = pytest.importorskip("sahi.postprocess.combine")
    from sahi.postprocess.backends import set_postprocess_backend

    set_postprocess_backend("numpy")  # its default would compile
    boxes, scores, labels, _ = make_duplicated_boxes(300, class_count=2, spacing=20)
    boxes = (boxes * 60).round()
    assert (ioukit.pairwise_iou(boxes, boxes, kind) == 0.5).sum() > 20
    predictions = combine.GreedyNMMPostprocess(0.5, kind, False)(make_sahi_predictions(boxes, scores, labels))
    expected = sorted(([x.score.value, x.category.id, *x.bbox.to_xyxy()] for x in predictions), reverse=True)
    merged = merge_detections(boxes, scores, 0.5, method="enclosing", kind=kind, labels=labels)
    assert np.column_stack([merged.scores, merged.labels, merged.shapes]).tolist() == expected


@pytest.mark.parametrize("backend_name", [pytest.param("eager", marks=pytest.mark.slow), "numba"])
@given(seed=st.integers(0, 2**32), count=st.integers(1, 14), threshold=st.floats(0.01, 0.9))
def test_fusion_matches_its_definition(backend_name, seed, count, threshold):
    boxes, scores, _, _ = make_duplicated_boxes(count, seed=seed, spacing=20)
    scores = scores.round(1) + 0.1  # makes ties
    with ioukit.backend(backend_name):
        merged = merge_detections(boxes, scores, threshold)
    groups = fuse_sequentially(boxes, scores, threshold)
    assert len(merged.scores) == len(groups)
    assert (np.diff(merged.scores) <= 0).all()
    for members in groups:
        (group,) = set(merged.groups[members])
        assert merged.indices[group] == members[0]
        assert merged.scores[group] == pytest.approx(scores[members].mean())
        assert merged.shapes[group] == pytest.approx(np.average(boxes[members], 0, scores[members]))


def test_shape_joins_a_mean_that_has_moved_onto_it(backend):
    boxes = [[0, 0, 10, 1], [0, 0, 1, 10], [2, 2, 5, 5]]  # the last is disjoint from both others
    assert merge_detections(boxes, [1, 1, 0.5], 0.05).groups.tolist() == [0, 0, 0]


@pytest.mark.parametrize("method", METHODS)
def test_equal_similarities_go_to_the_earlier_group(method, backend):
    merged = merge_detections([[2, 0, 4, 1], [0, 0, 2, 1], [1, 0, 3, 1]], [1, 1, 1], 0.3, method=method)
    assert merged.groups.tolist() == [0, 1, 0]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("fmt", "kind", "threshold", "count"),
    [
        ("xyxy", "iou", 0.3, 5000),  # three levels of the native BVH
        ("cxcywh_rad", "iou", 0.3, 200),
        pytest.param("xyxy", "diou", -0.2, 100, marks=pytest.mark.slow),  # no culling
        pytest.param("cxcywh_deg_ccw", "probiou", 0.5, 200, marks=pytest.mark.slow),  # culling by distance
        pytest.param("ltwh", "iof", 0.6, 200, marks=pytest.mark.slow),
        pytest.param("box3d", "ios", 0.3, 200, marks=pytest.mark.slow),
    ],
)
def test_kernels_match_eager(fmt, kind, threshold, count, method, kernels):
    shapes, scores = make_clusters(fmt, count)
    shapes[0], shapes[1, 2], scores[2], scores[3:9] = math.nan, -100, -math.inf, 0
    options = {"method": method, "fmt": fmt, "kind": kind, "labels": torch.arange(count) % 25 // 24}
    with ioukit.backend("eager"):
        expected = merge_detections(shapes, scores, threshold, **options)
    assert 1 < len(expected.scores) < count * 0.8
    assert_close(merge_detections(shapes, scores, threshold, **options), expected, equal_nan=True)


@pytest.mark.parametrize("fmt", ["xyxy", "ltwh", "cxcywh", "cxcywh_rad", "cxcywh_deg", "cxcywh_deg_ccw", "box3d"])
def test_enclosing_shapes_contain_the_shapes_that_nms_suppresses(fmt, eager):
    shapes, scores = make_clusters(fmt, 60)
    merged = merge_detections(shapes, scores, 0.2, method="enclosing", kind="iof", fmt=fmt)
    assert merged.indices.equal(ioukit.nms(shapes, scores, 0.2, kind="iof", fmt=fmt))
    assert merged.scores.equal(scores[merged.indices])
    assert_close(ioukit.iou(shapes, merged.shapes[merged.groups], "iof", fmt=fmt), torch.ones_like(scores))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("fmt", "quarter_turn", "sides"),
    [("cxcywh_rad", math.pi / 2, [2, 3]), ("cxcywh_deg_ccw", 90, [2, 3]), ("box3d", math.pi / 2, [3, 4])],
)
def test_result_is_independent_of_the_angle_encoding(fmt, quarter_turn, sides, method, eager):
    shapes, scores = make_clusters(fmt, 60)
    turn_counts, encoded = torch.randint(-5, 6, (60,)).double(), shapes.clone()
    encoded[:, -1] += turn_counts * quarter_turn
    encoded[:, sides] = torch.where(turn_counts[:, None] % 2 == 1, shapes[:, sides[::-1]], shapes[:, sides])
    expected, actual = (merge_detections(x, scores, 0.3, method=method, fmt=fmt) for x in (shapes, encoded))
    assert actual.groups.equal(expected.groups)
    assert_close(ioukit.iou(actual.shapes, expected.shapes, fmt=fmt), torch.ones_like(actual.scores))


@pytest.mark.parametrize(
    ("method", "fmt", "shapes", "expected"),
    [
        ("weighted", "cxcywh_deg", [[0, 0, 8, 2, 88], [4, 0, 8, 2, -88]], [1, 0, 8, 2, 89]),
        ("weighted", "cxcywh_deg", [[0, 0, 8, 2, 0], [0, 0, 2, 12, 94]], [0, 0, 9, 2, 1]),
        ("weighted", "cxcywh_deg", [[0, 0, 8, 2, 0], [0, 0, 8, 2, 60]], [0, 0, 8, 2, 15]),  # the long sides correspond
        ("weighted", "box3d", [[0, 0, 0, 4, 2, 2, 0], [0, 0, 1, 4, 2, 4, math.pi + 0.4]], [0, 0, 0.25, 4, 2, 2.5, 0.1]),
        ("enclosing", "cxcywh_deg", [[0, 0, 2, 8, 0], [0, 6, 8, 2, 90]], [0, 3, 2, 14, 0]),
        ("enclosing", "cxcywh_deg", [[0, 0, 2, 1, 10], [0, 0, 9, 5, 210]], [0, 0, 9, 5, 30]),  # a part and the whole
        ("enclosing", "box3d", [[0, 0, 0, 4, 2, 2, 0], [2, 0, 1, 4, 2, 4, math.pi]], [1, 0, 1, 6, 2, 4, 0]),
    ],
)
def test_oriented_shapes_have_the_expected_merge(method, fmt, shapes, expected, eager):
    merged = merge_detections(shapes, [0.75, 0.25], -1, method=method, fmt=fmt)
    assert merged.shapes.tolist() == [pytest.approx(expected)]


@pytest.mark.parametrize("method", METHODS)
def test_degenerate_shapes_stay_unmerged_and_padding_is_dropped(method, backend):
    boxes = torch.tensor([[0, 0, 4, 4], [0, 0, 4, 4], [1, 1, 1, 3], [3, 3, 1, 1], [0, 0, math.nan, 4], [5, 5, 6, 6]])
    merged = merge_detections(boxes, torch.tensor([-math.inf, 0.9, 0.8, 0.7, 0.6, 0.5]), 0, method=method, kind="ios")
    assert merged.groups.tolist() == [-1, 0, 1, 2, 3, 4]
    assert_close(merged.shapes, boxes[1:], atol=0, rtol=0, equal_nan=True)


def test_zero_scores_give_the_unweighted_mean(backend):
    merged = merge_detections([[0, 0, 9, 9], [0, 0, 9, 12], [0, 0, 12, 9]], [0, 0, 0], 0.5)
    assert merged.shapes.tolist() == [pytest.approx([0, 0, 10, 10])]


@pytest.mark.parametrize(("boxes", "scores"), [([], []), (BOXES, [-math.inf] * 3)])
def test_no_detections_give_empty_results(boxes, scores, backend):
    merged = merge_detections(boxes, scores, 0.5, labels=["car"] * len(scores))
    assert [field.shape for field in merged] == [(0, 4), (0,), (0,), (0,), (len(scores),)]


def test_results_follow_the_input_types(eager):
    boxes, scores = torch.tensor(BOXES).half().requires_grad_(), torch.tensor([0.9, 0.8, 0.7]).double()
    merged = merge_detections(boxes, scores, 0.5, labels=torch.tensor([1.5, 1.5, 2]))
    assert [field.dtype for field in merged] == [torch.float32, torch.float64, torch.float32, torch.int64, torch.int64]
    merged = merge_detections(BOXES, [0.9, 0.8, 0.7], 0.5, labels=["car", "bus", "car"])
    assert {type(field) for field in merged} == {np.ndarray}
    assert merged.labels.tolist() == ["car", "bus", "car"]
    declared = BoundingBoxes([[0, 0, 4, 4], [1, 0, 4, 4]], format="XYWH", canvas_size=(9, 9))
    assert merge_detections(declared, [1, 1], 0.5, method="enclosing").shapes.tolist() == [[0, 0, 5, 4]]


@pytest.mark.slow
def test_compiled_caller_gets_the_same_result():
    def merge_scaled(boxes, scores):
        return merge_detections(boxes * 2, scores, 0.5).shapes + 1

    arguments = make_clusters("xyxy", 600)
    assert torch.compile(merge_scaled, backend="eager")(*arguments).equal(merge_scaled(*arguments))


def test_eager_work_is_linear_at_a_constant_density(eager):
    def count_bounds_tests(box_count):
        with mock.patch.object(windowed, "_are_intersecting", wraps=windowed._are_intersecting) as spy:
            merge_detections(*make_duplicated_boxes(box_count)[:2], 0.55)
        return sum(np.broadcast(a[..., 0], b[..., 0]).size for (a, b), _ in spy.call_args_list)

    assert count_bounds_tests(4000) < 20 * count_bounds_tests(500)  # all pairs would be 64 times as many


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"method": "mean"}, ValueError, "method must be one of"),
        ({"score_reduction": "sum"}, ValueError, "score_reduction must be one of"),
        ({"threshold": 55}, ValueError, "threshold must be a number from -1 to 1"),
        ({"scores": [1, -1, 1]}, ValueError, r"scores\[1\] is -1"),
        ({"scores": [1, -1, math.nan], "method": "enclosing"}, ValueError, r"scores\[2\] is nan"),
        ({"scores": [1, 1]}, ValueError, r"scores \(N,\)"),
        ({"labels": [1]}, ValueError, "labels has shape"),
        ({"fmt": "polygon"}, ValueError, "supports 'xyxy', .*'box3d'; got 'polygon'"),
        ({"model_indices": [0, 1, 1]}, TypeError, "both model_indices and model_weights"),
        ({"model_indices": [0, 1, 2], "model_weights": [1, 1]}, ValueError, r"model_indices\[2\] is 2"),
        ({"model_indices": [0], "model_weights": [1]}, ValueError, "model_indices has shape"),
        ({"model_indices": [0, 0, 0], "model_weights": [1, 0]}, ValueError, "one positive, finite number per model"),
        ({"shapes": BoundingBoxes(torch.ones(3, 5), format="XYWHR", canvas_size=(9, 9))}, ValueError, "XYWHR"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message, eager):
    with pytest.raises(error, match=message):
        merge_detections(**{"shapes": BOXES, "scores": [1, 1, 1], "threshold": 0.5} | arguments)
