"""The options and inputs of `evaluate_detections`, against pycocotools and plain loops."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_convert, generalized_box_iou

from ioukit import DetectionEvaluator, convert, evaluate_detections
from ioukit.evaluation.protocols import PROTOCOLS
from testing.references.coco import compute_pycocotools_metrics, convert_to_coco, make_scenes

pytestmark = pytest.mark.usefixtures("eager")

SEEDS = st.integers(0, 2**32)
BOX, DISTANT_BOX = [0, 0, 50, 50], [100, 100, 150, 150]
PREDICTION, TARGET = {"boxes": [BOX], "scores": [1], "labels": ["Car"]}, {"boxes": [BOX], "labels": ["Car"]}
EMPTY_IMAGE = {"boxes": [], "scores": [], "labels": []}


def assert_same(actual, expected):
    assert actual == pytest.approx(expected, nan_ok=True, abs=1e-12)


def compute_expected_ap(predictions, targets, label, threshold, recall_points):
    """Return one class's AP by GIoU, with COCO's matching rule and no crowds."""
    outcomes, object_count = [], 0
    for prediction, target in zip(predictions, targets, strict=True):
        a, b = (torch.tensor(x["boxes"][x["labels"] == label]).double() for x in (prediction, target))
        matrix = generalized_box_iou(box_convert(a, "xywh", "xyxy"), box_convert(b, "xywh", "xyxy")).round(decimals=12)
        scores, free = prediction["scores"][prediction["labels"] == label], list(range(len(b)))
        object_count += len(b)
        for row in np.argsort(-scores, kind="stable"):
            candidates = [(matrix[row, j].item(), j) for j in free if matrix[row, j] >= threshold]
            outcomes.append((scores[row], bool(candidates)))
            free = [j for j in free if not candidates or j != max(candidates)[1]]
    if not object_count:
        return math.nan
    hits = np.cumsum([is_hit for _, is_hit in sorted(outcomes, key=lambda x: -x[0])])
    precision, recall = hits / np.arange(1, len(hits) + 1), hits / object_count
    points = np.arange(1, object_count + 1) / object_count if recall_points == math.inf else recall_points
    points = np.linspace(0, 1, points) if isinstance(points, int) else points
    return np.mean([precision[recall >= point].max(initial=0) for point in points])


@settings(max_examples=25)
@given(SEEDS, st.sampled_from([2, 11, 1001, math.inf, [0.25, 0.5, 1]]), st.sampled_from([-0.3, 0, 0.25, 0.5, 1]))
def test_kind_class_thresholds_and_recall_points_equal_reference(seed, recall_points, threshold):
    predictions, targets = make_scenes(seed)
    targets = [{"boxes": x["boxes"], "labels": x["labels"]} for x in targets]
    thresholds = {0: [0.6, threshold], None: [0.1, 0.7]}
    evaluation = evaluate_detections(
        predictions, targets, fmt="ltwh", kind="giou", iou_thresholds=thresholds, recall_points=recall_points
    )
    for label, metrics in evaluation.class_metrics.items():
        values = thresholds.get(label, thresholds[None])
        expected = [compute_expected_ap(predictions, targets, label, x, recall_points) for x in values]
        assert_same(metrics["map"], np.mean(expected))


def test_many_thresholds_equal_separate_evaluations():
    scenes = make_scenes(4)
    metrics = evaluate_detections(*scenes, fmt="ltwh", iou_thresholds=torch.linspace(0, 1, 101), sizes=()).metrics
    for percent in 0, 55, 64, 75, 100:
        expected = evaluate_detections(*scenes, fmt="ltwh", iou_thresholds=percent / 100).metrics["map"]
        assert_same(metrics[f"map_{percent}"], expected)


def test_selected_classes_equal_pycocotools():
    scenes = make_scenes(6)
    evaluation = evaluate_detections(*scenes, fmt="ltwh", classes=[7, 9])
    assert_same([*evaluation.metrics.values()][:6], compute_pycocotools_metrics(*convert_to_coco(*scenes), 7)[:6])
    assert (list(evaluation.class_metrics), evaluation.object_counts[9]) == ([7, 9], 0)


@pytest.mark.parametrize("protocol", sorted(PROTOCOLS.keys() - {"kitti"}))
def test_ignored_detections_count_as_absent(protocol):
    predictions, targets = make_scenes(7)
    flagged = [x | {"ignore": x["scores"] == 1} for x in predictions]
    removed = [{key: values[x["scores"] < 1] for key, values in x.items()} for x in predictions]
    options = {"protocol": protocol, "fmt": "ltwh", "max_detections": 4}
    assert_same(*(evaluate_detections(x, targets, **options).metrics for x in (flagged, removed)))


def test_named_protocol_keeps_its_limit_in_a_crowded_scene():
    image = {"boxes": [[2 * i, 0, 2 * i + 1, 1] for i in range(400)], "labels": [0] * 400, "scores": [1] * 400}
    assert evaluate_detections([image], [image]).metrics["mar_100"] == 0.25
    assert evaluate_detections([image], [image], protocol="lvis").metrics["mar_300"] == 0.75
    assert evaluate_detections([image], [image], max_detections="auto").metrics["mar"] == 1


def test_predictions_without_scores_give_pooled_rates():
    prediction = {"boxes": [[0, 0, 50, 30], DISTANT_BOX, BOX], "labels": ["a", "a", "c"]}
    target = {"boxes": [BOX, BOX], "labels": ["a", "b"]}
    evaluation = evaluate_detections([prediction], [target])
    assert_same(evaluation.metrics, {"precision": 1 / 3, "recall": 0.5, "f1": 0.4})
    assert_same(evaluation.class_metrics["a"], {"precision": 0.5, "recall": 1, "f1": 2 / 3})
    assert evaluate_detections([prediction], [target], iou_thresholds=[0.5, 0.75]).metrics["f1_75"] == 0


@pytest.mark.parametrize("protocol", ["coco", "icdar2015"])
def test_polygons_of_different_vertex_counts_equal_their_boxes(protocol):
    rng, scenes = np.random.default_rng(0), make_scenes(8, grid_step=15)

    def add_vertices(corners):
        fractions = np.linspace(0, 1, rng.choice([1, 2, 4, 30]), endpoint=False)[:, None]
        return np.vstack([corners[0] + fractions * (corners[1] - corners[0]), corners[1:]])

    ragged = [
        [x | {"boxes": [*map(add_vertices, convert(x["boxes"], "ltwh", "polygon"))]} for x in side] for side in scenes
    ]
    evaluator = DetectionEvaluator(protocol=protocol, fmt="polygon")
    for prediction, target in zip(*ragged, strict=True):
        evaluator.update([prediction], [target])
    assert_same(evaluator.compute().metrics, evaluate_detections(*scenes, protocol=protocol, fmt="ltwh").metrics)


def test_format_without_an_exact_iou_takes_another_kind():
    ellipses = {"boxes": [[0, 0, 4, 2, 0.3]]}
    evaluation = evaluate_detections([PREDICTION | ellipses], [TARGET | ellipses], fmt="ellipse", kind="probiou")
    assert evaluation.metrics["map"] == 1


@pytest.mark.parametrize("fmt", ["xyxy", "polygon", "box3d", "corners3d"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_protocol_and_explanation_handles_empty_input(protocol, fmt):
    boxes = convert([[0, 0, 0, 4, 2, 2, 0]], "box3d", fmt) if "3d" in fmt else convert([BOX], "xyxy", fmt)
    image = {"boxes": boxes, "scores": [1], "labels": ["Car"]}
    for scenes, expected in (
        (([], []), math.nan),
        (([EMPTY_IMAGE], [EMPTY_IMAGE]), math.nan),
        (([image], [EMPTY_IMAGE]), math.nan),
        (([EMPTY_IMAGE], [image]), 0),
        (([image] * 41, [image] * 41), 1),
    ):
        evaluation = pickle.loads(pickle.dumps(evaluate_detections(*scenes, protocol=protocol, fmt=fmt)))
        assert_same(evaluation.metrics["recall" if protocol == "icdar2015" else "map"], expected)
        assert len(evaluation.list_matches()) == len(scenes[0])
        assert evaluation.compute_curves().keys() == evaluation.class_metrics.keys()
        error_count = sum(x.false_positives + x.false_negatives for x in evaluation.find_worst_images())
        counts = evaluation.compute_confusion_matrix().counts
        assert counts.sum() - counts.trace() == error_count
        if protocol != "icdar2015":
            assert sum(evaluation.analyze_errors().counts.values()) == error_count
            assert_same(evaluation.estimate_interval(resamples=2), (expected,) * 3)


def test_evaluator_merges_pickled_shards_and_resets():
    predictions, targets = make_scenes(9, image_count=6)
    targets = [x | {"image_id": i, "neg_category_ids": [7] * (i % 2)} for i, x in enumerate(targets)]
    merged = DetectionEvaluator(protocol="lvis", fmt="ltwh")
    for shard in slice(3, 6), slice(1, 4), slice(2):
        evaluator = DetectionEvaluator(protocol="lvis", fmt="ltwh")
        evaluator.update(predictions[shard], targets[shard])
        merged.merge(pickle.loads(pickle.dumps(evaluator)))
    assert_same(
        merged.compute().metrics, evaluate_detections(predictions, targets, protocol="lvis", fmt="ltwh").metrics
    )
    merged.reset()
    assert merged.compute().object_counts == {}


def test_evaluation_does_not_share_memory_with_its_input():
    prediction = {"boxes": np.array([BOX], float), "scores": np.array([0.5]), "labels": np.array([1])}
    evaluation = evaluate_detections([prediction], [prediction])
    for array in prediction.values():
        array[:] = 0
    assert evaluation.find_best_f1() == (0.5, 1, 1, 1)


BOX_3D = {"boxes": [[0, 0, 0, 4, 2, 2, 0]]}
INVALID_CALLS = {
    "unknown protocol": ({"protocol": "voc"}, {}, {}, "Did you mean 'voc"),
    "percentage": ({"iou_thresholds": 50}, {}, {}, "fractions from -1 to 1"),
    "no thresholds": ({"iou_thresholds": []}, {}, {}, "one or more"),
    "class without a threshold": ({"iou_thresholds": {"car": 0.7}}, {}, {}, "no entry for the class 'Car'"),
    "unequal threshold counts": ({"iou_thresholds": {"Car": [0.5, 0.7], None: 0.5}}, {}, {}, "same number"),
    "one recall point": ({"recall_points": 1}, {}, {}, "recall_points must be a count"),
    "option of another protocol": ({"protocol": "dota", "sizes": (1, 2)}, {}, {}, "option of 'coco' and 'lvis'"),
    "unknown option": ({"iou_threshold": 0.5}, {}, {}, "iou_threshold"),
    "classes of another type": ({"classes": [1]}, {}, {}, "strings and some are numbers"),
    "normalized VOC boxes": ({"protocol": "voc07"}, {}, {"boxes": [[0, 0, 0.5, 0.5]]}, "inclusive_pixels=False"),
    "KITTI without names": ({"protocol": "kitti"}, {"labels": [0]}, {"labels": [0]}, "or iou_thresholds"),
    "KITTI with exact area": ({"protocol": "kitti", "recall_points": math.inf}, {}, {}, "finite count"),
    "2-D boxes on one side": (
        {"protocol": "kitti", "fmt": "box3d"},
        BOX_3D,
        BOX_3D | {"boxes_2d": [BOX]},
        "predictions have no 'boxes_2d'",
    ),
    "short 2-D box": ({"protocol": "kitti"}, {"boxes_2d": [[0, 0]]}, {}, "each with 4 numbers"),
    "proximity without boxes": ({"protocol": "omni3d", "proximity": True}, {}, {}, "needs the key 'boxes_2d'"),
    "class without a frequency": ({"protocol": "lvis", "frequencies": {}}, {}, {}, "no entry for the class 'Car'"),
    "ICDAR with classes": ({"protocol": "icdar2015", "classes": ["Car"]}, {}, {}, "no classes"),
    "polygon of two vertices": (
        {"fmt": "polygon"},
        {"boxes": [[[0, 0], [1, 0], [0, 1]], [[0, 0], [1, 1]]]},
        {},
        r"predictions\[0\]\['boxes'\]\[1\] has shape \(2, 2\)",
    ),
}


@pytest.mark.parametrize(("options", "prediction", "target", "message"), INVALID_CALLS.values(), ids=INVALID_CALLS)
def test_invalid_call_raises(options, prediction, target, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate_detections([PREDICTION | prediction], [TARGET | target], **options)


def test_scores_for_only_some_images_raise():
    with pytest.raises(ValueError, match=r"predictions\[1\] has no 'scores'"):
        evaluate_detections([PREDICTION, TARGET], [TARGET] * 2)
    evaluator = DetectionEvaluator()
    evaluator.update([PREDICTION], [TARGET])
    with pytest.raises(ValueError, match="some batches have the key 'scores'"):
        evaluator.update([TARGET], [TARGET])
    assert evaluator.compute().metrics["map"] == 1
