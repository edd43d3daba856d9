"""Calls each assigner with arbitrary class scores, for `ioukit check` and `ioukit precompile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import Assignment, assign_atss, assign_max_iou, assign_simota, assign_task_aligned
from ..lab.common.result import make_generator

_CLASS_COUNT = 3


def _call_max_iou(anchors: Tensor, targets: Tensor, points: Tensor, **options: Any) -> Assignment:
    return assign_max_iou(anchors, targets, positive_threshold=0.5, negative_threshold=0.4, **options)


def _call_atss(anchors: Tensor, targets: Tensor, points: Tensor, **options: Any) -> Assignment:
    return assign_atss(anchors, targets, level_sizes=[len(anchors) - 20, 20], **options)


def _call_task_aligned(anchors: Tensor, targets: Tensor, points: Tensor, **options: Any) -> Assignment:
    class_scores, labels = _make_classes(anchors, targets)
    return assign_task_aligned(anchors, class_scores, points, targets, labels, **options)


def _call_simota(anchors: Tensor, targets: Tensor, points: Tensor, **options: Any) -> Assignment:
    (class_scores, labels), strides = _make_classes(anchors, targets), points.new_ones(len(points))
    return assign_simota(anchors, class_scores, points, strides, targets, labels, **options)


def _make_classes(anchors: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    class_scores = torch.rand(len(anchors), _CLASS_COUNT, generator=make_generator(0)).to(anchors)
    return class_scores, torch.arange(targets.shape[-anchors.ndim], device=anchors.device) % _CLASS_COUNT


# Each takes one list of anchors, a list of targets or a batch of them, and a point for each anchor.
ASSIGNERS: dict[str, Callable[..., Assignment]] = {
    "assign_max_iou": _call_max_iou,
    "assign_atss": _call_atss,
    "assign_task_aligned": _call_task_aligned,
    "assign_simota": _call_simota,
}
