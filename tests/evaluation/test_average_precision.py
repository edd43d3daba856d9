"""`average_precision` and its accumulator, against pycocotools."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributed

from ioukit import AveragePrecision, average_precision, convert
from ioukit.search import tiles
from testing.generators import ROTATED_FORMATS
from testing.references.coco import assert_same_metrics, compute_pycocotools_metrics, convert_to_coco, make_scenes

pytestmark = pytest.mark.usefixtures("eager")

BOX, DISTANT_BOX = [0, 0, 10, 10], [50, 50, 60, 60]
PREDICTION, TARGET = {"boxes": [BOX], "scores": [1], "labels": [0]}, {"boxes": [BOX], "labels": [0]}


def list_metrics(scores):
    return list(scores.figures().values())


def compute_expected_metrics(predictions, targets, category_id=None):
    return compute_pycocotools_metrics(*convert_to_coco(predictions, targets), category_id)


def rotate_scene(boxes, fmt):
    """Return `boxes` in `fmt`, rotated about the origin so that every coordinate is rounded. 3-D boxes get height 2."""
    x, y, w, h, angle = convert(boxes, "ltwh", "cxcywh_rad").T
    cos, sin = math.cos(0.7), math.sin(0.7)
    x, y, angle = x * cos - y * sin, x * sin + y * cos, angle + 0.7
    if fmt in (*ROTATED_FORMATS, "polygon"):
        return convert(np.stack([x, y, w, h, angle], 1), "cxcywh_rad", fmt)
    return convert(np.stack([x, y, 0 * x, w, h, 0 * x + 2, angle], 1), "box3d", fmt)


@given(st.integers(0, 2**32), st.sampled_from(["xyxy", "ltwh", "cxcywh"]))
def test_all_metrics_match_pycocotools(seed, fmt):
    scenes = make_scenes(seed)
    converted = ([x | {"boxes": convert(x["boxes"], "ltwh", fmt)} for x in images] for images in scenes)
    assert_same_metrics(list_metrics(average_precision(*converted, fmt=fmt)), compute_expected_metrics(*scenes))


@pytest.mark.parametrize("fmt", [*ROTATED_FORMATS, "polygon", "box3d", "cuboid", "corners3d"])
def test_metrics_are_rotation_invariant(fmt):
    scenes = make_scenes(1, grid_step=15)  # no area equals a size threshold, where rounding would matter
    sizes = None if fmt in (*ROTATED_FORMATS, "polygon") else (2 * 32**2, 2 * 96**2)
    converted = ([x | {"boxes": rotate_scene(x["boxes"], fmt)} for x in images] for images in scenes)
    scores = average_precision(*converted, fmt=fmt, sizes=sizes)
    assert_same_metrics(list_metrics(scores), compute_expected_metrics(*scenes))


def test_per_class_metrics_with_explicit_areas_and_the_detection_limit(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_SIZE", 50)
    predictions, targets = make_scenes(5, image_count=2, max_object_count=120)
    targets = [x | {"area": x["boxes"][:, 2:].prod(1) * 0.6} for x in targets]
    scores = average_precision(predictions, targets, fmt="ltwh")
    assert scores.detections < sum(len(x["boxes"]) for x in predictions)
    assert list(scores.classes) == [0, 7]
    for label, class_scores in scores.classes.items():
        assert_same_metrics(list_metrics(class_scores), compute_expected_metrics(predictions, targets, label))


def test_crowd_overlap_exactly_on_a_threshold_matches_pycocotools():
    candidates = [(w, h, i, j) for w in range(1, 21) for h in range(1, w) for i in range(1, w) for j in range(1, h)]
    cases = [(w, h, i, j) for w, h, i, j in candidates if 20 * i * j % (w * h) == 0 and 2 * i * j >= w * h]
    labels = np.zeros(2, int)
    predictions = [
        {"boxes": np.array([[0, 0, w, h], DISTANT_BOX]), "scores": [2, 1], "labels": labels} for w, h, *_ in cases
    ]
    targets = [
        {"boxes": np.array([[0, 0, i, j], DISTANT_BOX]), "iscrowd": [1, 0], "labels": labels} for *_, i, j in cases
    ]
    scores = average_precision(predictions, targets, fmt="ltwh")
    assert_same_metrics(list_metrics(scores), compute_expected_metrics(predictions, targets))


def test_difficult_object_ignores_only_detections_that_match_it():
    target = {"boxes": [BOX, DISTANT_BOX], "labels": ["car"] * 2, "difficult": [True, False]}
    for second_box, expected_ap in (BOX, 1), ([1, 1, 3, 3], 0.5):
        prediction = {"boxes": [BOX, second_box, DISTANT_BOX], "scores": [3, 2, 1], "labels": ["car"] * 3}
        scores = average_precision([prediction], [target])
        assert (scores.ap, scores.objects, list(scores.classes)) == (pytest.approx(expected_ap), 1, ["car"])


def test_crowded_scene_needs_no_detection_limit_or_dense_matrix():
    centers = np.stack(np.divmod(np.arange(4000), 64), 1) * 10.0
    target = {"boxes": np.hstack([centers, [[8, 8]] * 4000]), "labels": np.zeros(4000)}
    prediction = target | {"scores": np.ones(4000)}
    assert average_precision([prediction], [target], fmt="cxcywh", max_detections=100).ar == pytest.approx(100 / 4000)
    tracemalloc.start()
    assert average_precision([prediction], [target], fmt="cxcywh").ap == pytest.approx(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 4000 * 8 / 2
    rotated = {
        "boxes": convert(target["boxes"][:150], "cxcywh", "cxcywh_rad"),
        "labels": [0] * 150,
        "scores": [1] * 150,
    }
    assert average_precision([rotated], [rotated], fmt="cxcywh_rad").ap == pytest.approx(1)


def test_polygon_vertex_count_may_differ_between_images():
    square, triangle = [[0, 0], [40, 0], [40, 40], [0, 40]], [[0, 0], [40, 0], [40, 40]]
    predictions = [PREDICTION | {"boxes": [square]}, PREDICTION | {"boxes": [triangle]}]
    scores = average_precision(predictions, [TARGET | {"boxes": [triangle]}] * 2, fmt="polygon")
    assert (scores.ap50, scores.ar_small) == pytest.approx((1, 0.55))


def test_3d_boxes_have_no_default_sizes_or_volume_limit():
    boxes = {"boxes": [[0, 0, 0, 4e4, 2e4, 2e4, 1]]}
    scores = average_precision([PREDICTION | boxes], [TARGET | boxes], fmt="box3d")
    assert scores.ap == pytest.approx(1)
    assert np.isnan([scores.ap_small, scores.ap_medium, scores.ap_large]).all()


@pytest.mark.parametrize("fmt", ["xyxy", "polygon"])
@pytest.mark.parametrize("label", [3, "car"])
def test_empty_predictions_or_targets(fmt, label):
    empty_image = {"boxes": [], "scores": [], "labels": []}
    image = {"boxes": convert([BOX], "xyxy", fmt), "scores": [1], "labels": [label]}
    assert average_precision([empty_image], [image], fmt=fmt)[:2] == (0, 0)
    predictions, targets = [image, image, empty_image], [empty_image, image, empty_image]
    assert average_precision(predictions, targets, fmt=fmt).ap == pytest.approx(0.5)
    for scenes in ([image], [empty_image]), ([empty_image], [empty_image]), ([], []):
        assert np.isnan(list_metrics(average_precision(*scenes, fmt=fmt))).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_update_copies_tensors_whose_buffers_are_reused(dtype):
    scenes, metric = make_scenes(2), AveragePrecision(fmt="ltwh")
    metric.update([PREDICTION], [TARGET])
    metric.reset()
    for images in zip(*scenes, strict=True):
        batch = [
            {key: torch.tensor(x, dtype=dtype, requires_grad=True) for key, x in image.items()} for image in images
        ]
        metric.update(batch[:1], batch[1:])
        for tensor in *batch[0].values(), *batch[1].values():
            tensor.detach().zero_()
    for _ in range(2):
        assert_same_metrics(list_metrics(metric.compute()), compute_expected_metrics(*scenes))


def accumulate_images(scenes, indices):
    metric, (predictions, targets) = AveragePrecision(fmt="ltwh"), scenes
    metric.update([predictions[i] for i in indices], [targets[i] | {"image_id": torch.tensor([i])} for i in indices])
    return metric


@settings(max_examples=8)
@given(st.permutations(range(5)))
def test_pickled_shards_merge_in_any_order_without_duplicates(order):
    scenes = make_scenes(3, image_count=5)
    metric = accumulate_images(scenes, order[:2])
    shards = [accumulate_images(scenes, indices) for indices in (order[2:4], [order[4], order[0]])]
    metric.merge(*(pickle.loads(pickle.dumps(shard)) for shard in shards))
    assert_same_metrics(list_metrics(metric.compute()), compute_expected_metrics(*scenes))


def test_merge_keeps_images_that_share_only_an_id_or_only_targets():
    first, second = AveragePrecision(), AveragePrecision()
    first.update([PREDICTION] * 2, [TARGET, TARGET | {"image_id": 0}])
    second.update([PREDICTION] * 2, [TARGET, TARGET | {"image_id": 0, "boxes": [DISTANT_BOX]}])
    first.merge(second)
    assert first.compute().objects == 4


def test_repeated_image_id_raises_until_reset():
    metric, target = AveragePrecision(), TARGET | {"image_id": 5}
    with pytest.raises(ValueError, match="image 1 repeats the image_id 5"):
        metric.update([PREDICTION] * 2, [target] * 2)
    metric.update([PREDICTION], [target])
    with pytest.raises(ValueError, match="image 0 repeats the image_id 5"):
        metric.update([PREDICTION | {"image_id": 5}], [TARGET])
    metric.reset()
    metric.update([PREDICTION], [target])
    assert metric.compute().objects == 1


@pytest.mark.parametrize(("object_count", "expected_limit"), [(100, 100), (101, math.inf), (500, math.inf)])
def test_default_max_detections_never_limits_a_perfect_detector(object_count, expected_limit):
    boxes = [[2 * i, 0, 2 * i + 1, 1] for i in range(object_count)]
    target = {"boxes": boxes * 2, "labels": [0] * object_count + [1] * object_count}
    scenes = [target | {"scores": [1] * 2 * object_count}], [target]
    scores, limited = average_precision(*scenes), average_precision(*scenes, max_detections=100)
    assert (scores.ap, scores.max_detections, scores.classes[0].max_detections) == (1, expected_limit, expected_limit)
    assert (limited.ar, limited.max_detections) == (pytest.approx(100 / object_count), 100)


@pytest.mark.parametrize("key", ["ignore", "difficult", "iscrowd"])
def test_flags_apply_to_targets_and_raise_on_predictions(key):
    assert average_precision([PREDICTION | {key: [0]}], [TARGET | {key: [1]}]).objects == 0
    if key == "ignore":
        assert average_precision([PREDICTION | {key: [1]}], [TARGET]).detections == 0
        return
    with pytest.raises(ValueError, match=rf"predictions\[0\]\['{key}'\]\[0\] is set"):
        average_precision([PREDICTION | {key: [1]}], [TARGET])


def _evaluate_on_rank(rank, store, expected):
    distributed.init_process_group("gloo", store=distributed.FileStore(store, 2), rank=rank, world_size=2)
    metric = accumulate_images(make_scenes(3, image_count=5), [[0, 2, 4], [1, 3, 0]][rank])
    for _ in range(2):
        assert_same_metrics(list_metrics(metric.compute()), expected)
    if rank == 0:  # the function does not synchronize
        assert average_precision([PREDICTION], [TARGET]).objects == 1
    distributed.destroy_process_group()


@pytest.mark.slow
def test_every_rank_computes_the_metrics_of_all_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("IOUKIT_BACKEND", "eager")
    expected = compute_expected_metrics(*make_scenes(3, image_count=5))
    torch.multiprocessing.spawn(_evaluate_on_rank, (str(tmp_path / "store"), expected), 2)


def test_invalid_batch_adds_no_images():
    metric = AveragePrecision()
    with pytest.raises(ValueError, match=r"predictions\[1\] has no 'scores'"):
        metric.update([PREDICTION, TARGET], [TARGET, TARGET])
    assert metric.compute().objects == 0


INVALID_IMAGES = {
    "infinite box": ({"boxes": [[0, 0, math.inf, 1]]}, r"predictions\[0\]\['boxes'\]\[0\] is not finite"),
    "five columns": ({"boxes": [[0, 0, 1, 1, 0]]}, "cxcywh_rad"),
    "unbatched box": ({"boxes": BOX}, "must list the shapes of one image"),
    "NaN score": ({"scores": [math.nan]}, r"\['scores'\]\[0\] is NaN"),
    "too many scores": ({"scores": [1, 2]}, r"shape \(2,\), but there are 1 boxes"),
    "fractional label": ({"labels": [0.5]}, "not an integer"),
    "mixed label types": ({"labels": ["0"]}, "strings and some are numbers"),
    "different image ids": ({"image_id": 2}, "has image_id 2, but targets.0. has 1"),
    "several image ids": ({"image_id": [1, 1]}, "one number or string"),
}


@pytest.mark.parametrize(("overrides", "message"), INVALID_IMAGES.values(), ids=INVALID_IMAGES)
def test_invalid_image_raises(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        average_precision([PREDICTION | overrides], [TARGET | {"image_id": 1}])


INVALID_CALLS = {
    "different image counts": (lambda: average_precision([PREDICTION], []), "for 1 images and targets for 0"),
    "dict instead of list": (lambda: average_precision(PREDICTION, TARGET), "one dict per image"),
    "list instead of dict": (lambda: average_precision([[BOX]], [TARGET]), "must be a dict with boxes"),
    "no exact IoU": (lambda: AveragePrecision(fmt="ellipse"), "no exact IoU"),
    "max_detections is 0": (lambda: AveragePrecision(max_detections=0), "positive integer"),
    "max_detections is a list": (lambda: AveragePrecision(max_detections=[1, 10, 100]), "one number"),
    "decreasing sizes": (lambda: AveragePrecision(sizes=(9, 4)), "two increasing"),
    "merge of different formats": (
        lambda: AveragePrecision(fmt="xyxy").merge(AveragePrecision(fmt="ltwh")),
        "cannot merge",
    ),
}


@pytest.mark.parametrize(("call", "message"), INVALID_CALLS.values(), ids=INVALID_CALLS)
def test_invalid_call_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
