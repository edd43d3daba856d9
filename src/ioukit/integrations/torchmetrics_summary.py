"""The dense arrays of TorchMetrics' `extended_summary`, in pycocotools' layout, from an evaluation's matches."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import convert, evaluate_detections, pairwise_iou
from ..utils.sorting import compute_run_ranks
from .torchmetrics_state import Images

SIZE_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)}

_FALSE_POSITIVE = -1  # in `Evaluation.list_matches`


def compute_box_areas(boxes: NDArray[Any], fmt: str) -> NDArray[Any]:
    areas: NDArray[Any] = convert(boxes.reshape(-1, 4), fmt, "ltwh")[:, 2:].clip(0).prod(1)
    return areas


def compute_extended_summary(
    predictions: Images,
    targets: Images,
    fmt: str,
    iou_thresholds: Sequence[float],
    recall_points: Sequence[float],
    limits: Sequence[int],
) -> dict[str, Any]:
    """Return `"ious"`, and the arrays by IoU threshold, recall point (except `"recall"`), class, size and limit."""
    if not predictions:
        return {}
    scores, detection_labels, boxes = (_concatenate_key(predictions, key) for key in ("scores", "labels", "boxes"))
    target_labels, detection_areas = _concatenate_key(targets, "labels"), compute_box_areas(boxes, fmt)
    target_areas = [x["area"] if "area" in x else compute_box_areas(x["boxes"], fmt) for x in targets]
    labels, ranks = np.union1d(detection_labels, target_labels), _rank_detections(predictions)
    order = np.lexsort((-scores, detection_labels))
    class_orders = np.split(order, detection_labels[order].searchsorted(labels[1:]))[: len(labels)]
    shape = len(iou_thresholds), len(recall_points), len(labels), 1 + len(SIZE_RANGES), len(limits)
    precision, sampled_scores, recall = np.full(shape, -1.0), np.full(shape, -1.0), np.full(shape[:1] + shape[2:], -1.0)
    for size_index, (low, high) in enumerate([(0, math.inf), *SIZE_RANGES.values()]):
        flagged = [x | {"ignore": (area < low) | (area > high)} for x, area in zip(targets, target_areas, strict=True)]
        # Under these rules an ignored object absorbs one detection, as an object of another size does under COCO's.
        evaluation = evaluate_detections(
            predictions, flagged, protocol="omni3d", fmt=fmt, iou_thresholds=iou_thresholds, max_detections=limits[-1]
        )
        is_in_range = (detection_areas >= low) & (detection_areas <= high)
        for level, threshold in enumerate(iou_thresholds):
            matches = np.concatenate(evaluation.list_matches(threshold))
            is_true, is_false = matches >= 0, (matches == _FALSE_POSITIVE) & is_in_range
            for (class_index, rows), (limit_index, limit) in product(enumerate(class_orders), enumerate(limits)):
                if object_count := evaluation.object_counts.get(labels[class_index].item()):
                    kept = rows[ranks[rows] < limit]
                    curve = _sample_curve(is_true[kept], is_false[kept], scores[kept], object_count, recall_points)
                    index = np.s_[level, ..., class_index, size_index, limit_index]
                    precision[index], sampled_scores[index], recall[index] = curve
    arrays = {"precision": precision, "recall": recall, "scores": sampled_scores}
    ious = _compute_ious(predictions, targets, fmt, labels.tolist(), limits[-1])
    return {"ious": ious} | {name: torch.from_numpy(array) for name, array in arrays.items()}


def _concatenate_key(images: Images, key: str) -> NDArray[Any]:
    return np.concatenate([image[key].ravel() for image in images])


def _rank_detections(predictions: Images) -> NDArray[Any]:
    """Return each detection's rank by score within its image and class."""
    parts = []
    for image in predictions:
        order = np.lexsort((-image["scores"], image["labels"]))
        parts.append(compute_run_ranks(image["labels"][order])[order.argsort()])
    return np.concatenate(parts)


def _sample_curve(
    is_true: NDArray[Any], is_false: NDArray[Any], scores: NDArray[Any], object_count: int, points: Sequence[float]
) -> tuple[NDArray[Any], NDArray[Any], float]:
    """Return the precision envelope and the score where the recall reaches each of `points`, and the final recall."""
    true_counts = is_true.cumsum()
    precision = true_counts / np.maximum(true_counts + is_false.cumsum(), 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    indices = (true_counts / object_count).searchsorted(points)
    return np.append(envelope, 0)[indices], np.append(scores, 0)[indices], is_true.sum() / object_count


def _compute_ious(
    predictions: Images, targets: Images, fmt: str, labels: list[int], limit: int
) -> dict[tuple[int, int], Tensor | list[Any]]:
    """Return the overlaps of detections, by descending score, and targets for each image and label, or `[]`."""
    ious: dict[tuple[int, int], Tensor | list[Any]] = {key: [] for key in product(range(len(targets)), labels)}
    for index, (prediction, target) in enumerate(zip(predictions, targets, strict=True)):
        if shared_labels := np.intersect1d(prediction["labels"], target["labels"]).tolist():
            order = np.argsort(-prediction["scores"], kind="stable")
            boxes = prediction["boxes"][order], target["boxes"]
            overlaps = pairwise_iou(*boxes, fmt=fmt)
            if (is_crowd := target.get("iscrowd", np.zeros(1)) != 0).any():
                overlaps = np.where(is_crowd, pairwise_iou(*boxes, "iof", fmt=fmt), overlaps)
            for label in shared_labels:
                block = overlaps[prediction["labels"][order] == label][:limit, target["labels"] == label]
                ious[index, label] = torch.tensor(block, dtype=torch.float32)
    return ious
