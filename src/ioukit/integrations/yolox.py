"""The adapter for YOLOX, from the package pixeltable-yolox. Its boxes are `cxcywh`, in pixels of the network input."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from yolox import models

from .. import assign_simota
from .choice import BoxLoss
from .config import AssignerConfig, LossConfig, OverlapFunction, nest_options
from .overrides import (
    AssignerOverride,
    Overrides,
    Rebound,
    apply_assigner_overrides,
    apply_overrides,
    check_method_is_original,
    check_method_uses,
    is_training,
    remove_assigner_overrides,
    remove_overrides,
)
from .verification import are_results_close, check_reproduced, make_grid_scene


def install_loss(model: Any, config: LossConfig) -> None:
    module = _get_yolox_module(model)
    apply_overrides(module, partial(_build_loss_overrides, module.head, config), config)


def uninstall_loss(model: Any) -> None:
    remove_overrides(_get_yolox_module(model))


def install_assigner(model: Any, config: AssignerConfig) -> None:
    module = _get_yolox_module(model)
    apply_assigner_overrides(module, partial(_build_assigner_overrides, module.head, config))


def uninstall_assigner(model: Any) -> None:
    remove_assigner_overrides(_get_yolox_module(model))


def _build_loss_overrides(head: Any, config: LossConfig) -> Overrides:
    check_method_uses(head, "forward", "get_losses")
    check_method_uses(head, "get_losses", "iou_loss")
    attributes: dict[str, Any] = {"iou_loss": _SummedLoss(head, config.build_loss("cxcywh"))}
    if overlap := config.build_overlap("cxcywh"):
        method_name = "get_assignments"
        check_method_uses(head, "get_losses", method_name)
        attributes[method_name] = _SimOTA(head, models.YoloxHead, method_name, "bboxes_iou", _Overlap(overlap))
    return {"head": attributes}


def _build_assigner_overrides(head: Any, config: AssignerConfig) -> Overrides:
    check_method_uses(head, "forward", "get_losses")
    check_method_uses(head, "get_losses", "get_assignments")
    check_method_is_original(head, models.YoloxHead, "get_assignments")
    check_reproduced("yolox", type(head).__name__, partial(_is_reproduced, head))
    assigner = _Assigner(head, config)
    assigner.build_similarity("cxcywh")  # validates the arguments
    return {"head": {"get_assignments": assigner}}


def _get_yolox_module(model: Any) -> Any:
    if not hasattr(models, "YoloxModule"):
        raise TypeError("this version of YOLOX is not supported; install pixeltable-yolox 0.4 instead")
    module = model.module if isinstance(model, models.Yolox) else model
    if not isinstance(module, models.YoloxModule):
        raise TypeError(
            f"{type(model).__name__} is not supported: a YOLOX model must be a Yolox or a YoloxModule, "
            "such as the result of a config's get_model()"
        )
    return module


@dataclass
class _SummedLoss:  # pickled by name: do not rename or move
    """Replaces the head's `iou_loss`. It returns the sum over the pairs, since the head only sums the result."""

    head: nn.Module
    loss: BoxLoss

    def __call__(self, pred: Tensor, target: Tensor) -> Tensor:
        return self.loss.compute_sum(pred, target, training=is_training(self.head))


class _SimOTA(Rebound):  # pickled by name: do not rename or move
    __call__ = torch.no_grad()(Rebound.__call__)  # the original method's decorator, which `Rebound` removes


@dataclass
class _Overlap:  # pickled by name: do not rename or move
    """Replaces `bboxes_iou` in SimOTA."""

    overlap: OverlapFunction

    def __call__(self, targets: Tensor, pred: Tensor, xyxy: bool) -> Tensor:
        # SimOTA takes the logarithm and uses the value as a class target. A size that overflowed gives NaN, hence 0.
        return self.overlap(pred, targets).T.nan_to_num(0).clamp(0, 1)


class _Assigner(AssignerOverride):  # pickled by name: do not rename or move
    """Replaces the head's `get_assignments`."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> tuple[Any, ...]:
        return _assign_targets(self.build_similarity("cxcywh"), *args)


@torch.no_grad()
def _assign_targets(similarity: dict[str, Any], image_index: int, *args: Any) -> tuple[Any, ...]:
    """Return the positives' classes, their mask among the anchors, their IoUs, their target indices and their count."""
    _, targets, labels, pred, strides, columns, rows, class_logits, objectness = args[:9]
    scores = class_logits[image_index].float().sigmoid().mul_(objectness[image_index].float().sigmoid()).sqrt_()
    points = (torch.stack([columns[0], rows[0]], -1).float() + 0.5) * strides[0, :, None]
    indices, ious, _ = assign_simota(pred, scores, points, strides[0], targets, labels, **nest_options(similarity))
    is_positive = indices >= 0
    target_indices = indices[is_positive]
    return labels[target_indices], is_positive, ious[is_positive], target_indices, len(target_indices)


def _is_reproduced(head: Any) -> bool:
    points, strides, pred, scores, targets, labels = make_grid_scene([8, 16, 32], head.num_classes)
    columns, rows = (points / strides[:, None] - 0.5).T[:, None]
    logits = scores.logit()[None]
    ground_truth, grid = (len(targets), targets[:, :4], labels.float()), (strides[None], columns, rows)
    args = 0, *ground_truth, pred[:, :4], *grid, logits, logits[..., :1]
    *actual, _ = _assign_targets({"kind": "iou", "fmt": "cxcywh"}, *args)
    return are_results_close(actual, models.YoloxHead.get_assignments(head, *args)[:-1])
