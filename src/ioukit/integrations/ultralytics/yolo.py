"""Adapts one branch of a YOLO criterion: for detection, OBB, segmentation or pose."""

from functools import partial
from typing import Any

from torch import Tensor

from ..choice import StepLoss
from ..config import OverlapFunction
from ..rebinding import copy_with, skip_calls
from .class_loss import compute_class_loss
from .task_aligned import assign_targets, check_assigner

__all__ = ["build_attributes", "check_assigner"]

_BOX_LOSS_METHODS = "forward", "_iou_and_dist"  # which of them computes the IoU depends on the version


def build_attributes(
    branch: Any, loss: StepLoss | None, overlap: OverlapFunction | None, similarity: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the attributes of `branch` to replace for one step."""
    attributes: dict[str, Any] = {}
    if loss:
        attributes["bbox_loss"] = partial(_compute_box_terms, branch.bbox_loss, loss)
    if similarity:
        attributes["bce"] = partial(compute_class_loss, branch.bce)
        attributes["assigner"] = copy_with(
            branch.assigner, forward=partial(assign_targets, branch.assigner, similarity)
        )
    elif overlap:
        attributes["assigner"] = copy_with(branch.assigner, iou_calculation=partial(_compute_overlap, overlap))
    return attributes


def _compute_box_terms(
    original: Any, loss: StepLoss, distances: Tensor, boxes: Tensor, *args: Tensor
) -> tuple[Tensor, Tensor]:
    """Return ioukit's IoU term, and the DFL or L1 term of the module `original`."""
    _, targets, scores, divisor, positive_mask, _, strides = args
    image_indices, anchor_indices = positive_mask.nonzero(as_tuple=True)
    pred, target = boxes[image_indices, anchor_indices], targets[image_indices, anchor_indices]
    is_rotated = boxes.shape[-1] == 5
    # The options of NWD and MPDIoU are in pixels. OBBs stay in grid cells, the unit of ProbIoU's added variance.
    if not is_rotated:
        pred, target = pred * strides[anchor_indices], target * strides[anchor_indices]
    total = loss.compute_sum(pred, target, scores[image_indices, anchor_indices].sum(-1))
    _, distance_term = _remove_iou(original, "probiou" if is_rotated else "bbox_iou")(distances, boxes.detach(), *args)
    return total / divisor, distance_term


def _remove_iou(box_loss: Any, function_name: str) -> Any:
    """Return a copy of the module `box_loss` that skips its calls of `function_name`."""
    clone = copy_with(box_loss)
    for name in _BOX_LOSS_METHODS:
        if method := getattr(type(box_loss), name, None):
            vars(clone).setdefault(name, partial(skip_calls(method, function_name, "ultralytics"), clone))
    return clone


def _compute_overlap(overlap: OverlapFunction, target: Tensor, pred: Tensor) -> Tensor:
    """Return `overlap` clamped to [0, 1], since the assigner raises it to a power and scales class targets by it."""
    return overlap(pred, target).clamp(0, 1).to(pred.dtype)
