"""Curves, matches, confusions and intervals, against pycocotools and against evaluations of changed inputs."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ioukit import evaluate_detections
from ioukit.evaluation.protocols import PROTOCOLS
from testing.references.coco import convert_to_coco, make_scenes

pytestmark = pytest.mark.usefixtures("eager")

SEEDS = st.integers(0, 2**32)


def make_box(index, width=10):
    return [20 * index, 0, 20 * index + width, 10]


def make_untied_scenes(seed, image_count):
    """Return scenes in `ltwh` with KITTI's labels and no equal scores."""
    rng, names = np.random.default_rng(seed), np.array(["Car"] * 7 + ["Pedestrian"])
    predictions, targets = (
        [x | {"labels": names[x["labels"]]} for x in side] for side in make_scenes(seed, image_count)
    )
    return [x | {"scores": rng.random(len(x["scores"]))} for x in predictions], targets


@settings(max_examples=15)
@given(SEEDS, st.sampled_from([0, 5]))
def test_matches_equal_pycocotools(seed, level):
    predictions, targets = make_scenes(seed)
    dataset, results = convert_to_coco(predictions, targets)
    ground_truth = COCO()
    ground_truth.dataset = dataset | {"info": {}}
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluator.params.areaRng = evaluator.params.areaRng[:1]
    evaluator.evaluate()
    first_ids, expected = np.cumsum([1, *(len(x["boxes"]) for x in targets)]), np.zeros(len(results))
    for image in filter(None, evaluator.evalImgs):
        matches = np.maximum(image["dtMatches"][level] - first_ids[image["image_id"]], -1)
        expected[np.array(image["dtIds"], int) - 1] = np.where(image["dtIgnore"][level], -2, matches)
    actual = evaluate_detections(predictions, targets, fmt="ltwh").list_matches(0.5 + level / 20)
    assert np.concatenate(actual).tolist() == expected.tolist()


@pytest.mark.parametrize("protocol", ["coco", "voc12"])
def test_each_point_of_a_curve_equals_an_evaluation_above_its_score(protocol):
    (predictions, targets), options = make_scenes(11, image_count=6), {"protocol": protocol, "fmt": "ltwh"}
    evaluation, pooled = evaluate_detections(predictions, targets, **options), []
    curve = evaluation.compute_curves()[0]
    for score in np.arange(8, 0, -1) / 8:
        orders = [np.argsort(-x["scores"], kind="stable")[: (x["scores"] >= score).sum()] for x in predictions]
        kept = [
            {key: x[key][order] for key in ("boxes", "labels")} for x, order in zip(predictions, orders, strict=True)
        ]
        expected = evaluate_detections(kept, targets, **options)
        index = curve.scores.tolist().index(score)
        actual = [curve.precision[index], curve.recall[index], curve.f1[index]]
        assert actual == pytest.approx([*expected.class_metrics[0].values()])
        pooled.append((score, *expected.metrics.values()))
    assert evaluation.find_best_f1() == pytest.approx(max(pooled, key=lambda point: point[-1]))


def evaluate_one_error_of_each_type():
    """Return the evaluation of two images. The first has no errors."""
    target = {"boxes": [*map(make_box, range(5))], "labels": ["cat", "cat", "cat", "cat", "dog"]}
    detections = {
        "background": (make_box(9), "cat", 0.95),
        "true positive": (make_box(0), "cat", 0.9),
        "duplicate": (make_box(0), "cat", 0.8),
        "classification": (make_box(1), "dog", 0.7),
        "localization": (make_box(2, width=3), "cat", 0.6),
        "both": (make_box(3, width=3), "dog", 0.5),
        "other true positive": (make_box(4), "dog", 0.4),
    }
    prediction = dict(
        zip(("boxes", "labels", "scores"), map(list, zip(*detections.values(), strict=True)), strict=True)
    )
    empty = {"boxes": [], "labels": [], "scores": [], "image_id": "a"}
    options = {"iou_thresholds": 0.5, "recall_points": math.inf}
    return evaluate_detections([empty, prediction], [empty, target | {"image_id": "b"}], **options)


def test_error_breakdown():
    evaluation = evaluate_one_error_of_each_type()
    breakdown, cat, dog = evaluation.analyze_errors(), 1 / 2 / 4, 1 / 3
    assert evaluation.metrics["map"] == pytest.approx((cat + dog) / 2)
    assert set(breakdown.counts.values()) == {1}
    fixed = {
        "classification": (1 / 2 + 2 / 4) / 4 + 1 / 2,
        "localization": (1 / 2 + 2 / 4) / 4 + dog,
        "both": cat + 1 / 2,
        "duplicate": cat + dog,
        "background": 1 / 4 + dog,
        "missed": 1 / 2 / 3 + dog,
    }
    assert breakdown.map_gains == pytest.approx({name: (total - cat - dog) / 2 for name, total in fixed.items()})


def test_confusion_matrix_and_worst_images():
    evaluation = evaluate_one_error_of_each_type()
    labels, counts = evaluation.compute_confusion_matrix()
    assert (labels, counts.tolist()) == (["cat", "dog"], [[1, 1, 2], [0, 1, 0], [3, 1, 0]])
    assert evaluation.compute_confusion_matrix(0.5, 0.9).counts.tolist() == [[1, 0, 3], [0, 0, 1], [1, 0, 0]]
    assert evaluation.find_worst_images() == [(1, "b", 2, 5, 3)]
    with pytest.raises(ValueError, match="at which all classes were evaluated"):
        evaluation.compute_curves(0.75)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_interval_equals_that_of_resampled_datasets(protocol):
    scenes, rng = make_untied_scenes(12, image_count=8), np.random.default_rng(3)
    options, name = {"protocol": protocol, "fmt": "ltwh"}, "f1" if protocol == "icdar2015" else "map"
    samples = [rng.integers(8, size=8) for _ in range(5)]
    values = [
        evaluate_detections(*([x[i] for i in sample] for x in scenes), **options).metrics[name] for sample in samples
    ]
    evaluation = evaluate_detections(*scenes, **options)
    estimate = evaluation.metrics[name]
    expected = estimate, *(np.quantile(values, [0.1, 0.9]) - np.median(values) + estimate).clip(0)
    assert evaluation.estimate_interval(confidence=0.8, resamples=5, seed=3) == pytest.approx(expected)
    assert expected[1] < expected[2]


def test_paired_interval_aligns_images_by_id():
    predictions, targets = make_untied_scenes(13, image_count=30)
    targets = [x | {"image_id": i} for i, x in enumerate(targets)]
    evaluation = evaluate_detections(predictions, targets, fmt="ltwh")
    reordered = evaluate_detections(predictions[::-1], targets[::-1], fmt="ltwh")
    assert evaluation.estimate_interval(reordered, resamples=20) == (0, 0, 0)
    perfect = evaluate_detections(
        [x | {"scores": ~x["iscrowd"], "iscrowd": 0 * x["iscrowd"]} for x in targets], targets, fmt="ltwh"
    )
    difference = perfect.estimate_interval(evaluation, resamples=50)
    assert 0 < difference.low < difference.estimate == pytest.approx(1 - evaluation.metrics["map"])
    with pytest.raises(ValueError, match="same targets"):
        evaluation.estimate_interval(evaluate_detections(predictions[1:], targets[1:], fmt="ltwh"))
    with pytest.raises(ValueError, match="same protocol and options"):
        evaluation.estimate_interval(evaluate_detections(predictions, targets, fmt="ltwh", iou_thresholds=0.5))
