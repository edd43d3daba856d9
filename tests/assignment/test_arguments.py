"""The assigners' dtypes, batch dimensions, empty inputs and errors."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision import tv_tensors

import ioukit
from testing.fixtures.assignment_scenes import convert_scene, make_scene, map_tensors, run_assigner

pytestmark = pytest.mark.usefixtures("eager")
every_assigner = pytest.mark.parametrize("name", ["max_iou", "atss", "task_aligned", "simota"])


@every_assigner
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(name, dtype):
    scene = map_tensors(make_scene(2, 6), lambda x: x.to(dtype) if x.is_floating_point() else x)
    expected = run_assigner(name, map_tensors(scene, lambda x: x.float() if x.is_floating_point() else x))
    with torch.autocast("cpu", dtype):
        assert_close(run_assigner(name, scene), expected, atol=0, rtol=0)


@every_assigner
def test_unbatched_numpy_input(name):
    scene = make_scene(2, 6)
    expected = run_assigner(name, scene)
    actual = run_assigner(name, map_tensors(scene, lambda x: (x[0] if len(x) == 2 else x).numpy()))
    assert isinstance(actual, ioukit.Assignment)
    assert all(isinstance(field, np.ndarray) for field in actual)
    assert_close([*map(torch.from_numpy, actual)], [field[0] for field in expected])


@every_assigner
def test_targets_without_a_batch_dimension_are_shared(name):
    scene = make_scene(2, 6, is_padded=False)
    scene.targets[1], scene.labels[1], scene.mask[1, 0] = scene.targets[0], scene.labels[0], False
    expected = run_assigner(name, scene)
    scene.targets, scene.labels = scene.targets[0], scene.labels[0]
    assert_close(run_assigner(name, scene), expected)


@every_assigner
def test_inputs_are_unchanged_and_results_have_no_gradient(name):
    scene = map_tensors(make_scene(2, 6), lambda x: x.requires_grad_(x.is_floating_point()))
    copy = map_tensors(scene, torch.clone)
    assert not any(field.requires_grad for field in run_assigner(name, scene))
    assert all(x.equal(getattr(copy, key)) for key, x in vars(scene).items() if torch.is_tensor(x))


@every_assigner
@pytest.mark.parametrize("shape", [(0, 3, 21), (2, 0, 21), (2, 3, 0)])
def test_empty_dimension(name, shape):
    scene = make_scene(2, 3, 32)
    batch_size, target_count, anchor_count = shape
    for key in "targets", "labels", "mask":
        setattr(scene, key, getattr(scene, key)[:batch_size, :target_count])
    scene.pred, scene.class_scores = (x[:batch_size, :anchor_count] for x in (scene.pred, scene.class_scores))
    scene.anchors, scene.points, scene.strides = (
        x[:anchor_count] for x in (scene.anchors, scene.points, scene.strides)
    )
    scene.level_sizes = [anchor_count, 0]
    zeros = torch.zeros(batch_size, anchor_count)
    assert_close(tuple(run_assigner(name, scene)), (zeros.long() - 1, zeros, zeros))


@pytest.mark.parametrize("name", ["task_aligned", "simota"])
def test_anchor_with_nan_scores_is_background(name):
    scene = make_scene(1, 6)
    positives = run_assigner(name, scene).indices >= 0
    scene.class_scores[positives] = torch.nan
    indices, _, weights = run_assigner(name, scene)
    assert (indices[positives] == -1).all()
    assert (indices >= 0).any()
    assert weights.isfinite().all()


def test_target_that_overlaps_nothing_promotes_nothing():
    anchors, options = [[0, 0, 4, 4], [4, 4, 8, 8]], {"positive_threshold": 0.5, "negative_threshold": 0.4}
    assert ioukit.assign_max_iou(anchors, [[20, 20, 30, 30]], **options).indices.tolist() == [-1, -1]


def test_image_without_targets_is_background_at_a_negative_threshold_of_zero():
    indices = run_assigner("max_iou", make_scene(2, 3), negative_threshold=0).indices
    assert (indices[0] != -1).all()
    assert (indices[1] == -1).all()


def test_similarities_are_those_of_the_assigned_pairs():
    scene = make_scene(1, 6)
    for name, shapes in ("atss", scene.anchors), ("task_aligned", scene.pred), ("simota", scene.pred):
        indices, similarities, _ = run_assigner(name, scene)
        assert_close(similarities, ioukit.iou(shapes, scene.targets[0, indices]) * (indices >= 0))
    assert_close(run_assigner("max_iou", scene).similarities, ioukit.pairwise_iou(scene.anchors, scene.targets).amax(2))


def test_simota_centers_move_the_center_region():
    scene = make_scene(1, 1)
    is_positive = run_assigner("simota", scene, centers=[[100.0, 12]]).indices[0] >= 0
    assert is_positive.any()
    assert ((scene.points - torch.tensor([100, 12])).abs().amax(1) < 1.5 * scene.strides)[is_positive].all()


@every_assigner
def test_declared_format_is_used(name):
    scene = convert_scene(make_scene(1, 6), "cxcywh")
    scene = map_tensors(scene, lambda x: x[0] if len(x) == 1 else x)
    expected = run_assigner(name, scene)
    for key in "pred", "anchors", "targets":
        setattr(scene, key, tv_tensors.BoundingBoxes(getattr(scene, key), format="CXCYWH", canvas_size=(128, 128)))
    assert_close(run_assigner(name, scene, fmt=None), expected)


def test_kind_options_reach_the_kind():
    scene = make_scene(2, 6)
    tversky = run_assigner("task_aligned", scene, kind="tversky", kind_options={"alpha": 1, "beta": 1})
    assert_close(tversky, run_assigner("task_aligned", scene))
    assert_close(run_assigner("task_aligned", scene, kind="n-iou", n=0), tversky)


def test_assigner_runs_inside_a_compiled_function():
    scene = make_scene(2, 6)
    compiled = torch.compile(lambda: run_assigner("task_aligned", scene).weights * 2, backend="eager")
    assert_close(compiled(), run_assigner("task_aligned", scene).weights * 2)


@pytest.mark.parametrize(
    ("name", "changes", "options", "error", "message"),
    [
        ("max_iou", {}, {"negative_threshold": 0.6}, ValueError, "exceeds positive_threshold"),
        ("max_iou", {}, {"positive_threshold": 0}, ValueError, "positive_threshold must be a positive number"),
        ("max_iou", {}, {"low_quality": True}, ValueError, "low_quality must be one of"),
        ("max_iou", {}, {"mask": torch.ones(2, 3)}, TypeError, "mask must be boolean"),
        ("max_iou", {}, {"mask": torch.ones(2, 3, 1).bool()}, ValueError, r"mask must be \(B, G\)"),
        ("max_iou", {}, {"anchor_mask": torch.ones(3, 21).bool()}, ValueError, "B is 3; but it is 2 in targets"),
        ("max_iou", {}, {"kind": "n-iou", "n": 2, "kind_options": {"n": 3}}, TypeError, "both"),
        ("atss", {}, {"level_sizes": [16, 4]}, ValueError, "sums to 20, but there are 21"),
        ("atss", {}, {"top_k": 0}, ValueError, "top_k must be"),
        ("atss", {}, {"topk": 3}, TypeError, "topk"),
        ("task_aligned", {"labels": torch.full((2, 3), 5)}, {}, ValueError, "label 5, .* classes 0 to 4"),
        ("task_aligned", {"labels": torch.full((2, 3), 0.5)}, {}, ValueError, "label 0.5"),
        ("task_aligned", {"class_scores": torch.rand(2, 5, 21)}, {}, ValueError, "A is 5; but it is 21 in pred"),
        ("task_aligned", {"points": torch.rand(21, 3)}, {}, ValueError, r"points must be \(B, A, 2\)"),
        ("task_aligned", {}, {"strides": torch.ones(21)}, TypeError, "together"),
        ("task_aligned", {"class_scores": torch.randn(2, 21, 5)}, {}, ValueError, "must be probabilities"),
        ("simota", {"class_scores": torch.randn(2, 21, 5)}, {}, ValueError, "must be probabilities"),
        ("simota", {}, {"prior": "yolox"}, ValueError, "prior must be one of"),
        ("simota", {}, {"class_weight": -1}, ValueError, "class_weight must be a non-negative number"),
    ],
)
def test_invalid_argument_is_named(name, changes, options, error, message):
    scene = make_scene(2, 3, 32)
    vars(scene).update(changes)
    with pytest.raises(error, match=message):
        run_assigner(name, scene, **options)
