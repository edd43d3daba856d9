"""Replacements for MMDetection's assigners. Their arguments have the names and defaults of the originals'."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import (
    Assignment,
    assign_atss,
    assign_max_iou,
    assign_simota,
    assign_task_aligned,
    best_match,
    pairwise_iou,
)
from ...utils.optional_imports import add_install_hint
from .heads import validate_format

with add_install_hint():
    from mmdet.registry import TASK_UTILS
    from mmdet.structures.bbox import get_box_tensor

_MARGIN = 0.01  # the distance from a box's boundary, in pixels, beyond which MMDetection counts a point as inside
_EPSILON = 1e-7  # inside the logarithm of SimOTA's IoU cost
_IGNORED = -2


@dataclass(kw_only=True)
class _Assigner:
    """The similarity that all assigners take in place of an `iou_calculator`."""

    kind: str = "iou"
    kind_options: dict[str, Any] = field(default_factory=dict)
    fmt: str = "xyxy"

    def __post_init__(self) -> None:
        pairwise_iou(torch.empty(0), torch.empty(0), self.kind, fmt=validate_format(self.fmt), **self.kind_options)

    @property
    def _similarity(self) -> dict[str, Any]:
        return {"kind": self.kind, "kind_options": dict(self.kind_options), "fmt": self.fmt}

    def _compute_anchor_mask(
        self, anchors: Tensor, regions: Any, threshold: float, relative_to_anchors: bool = True
    ) -> Tensor | None:
        """Return False for each anchor whose intersection with an ignored region exceeds the fraction `threshold`."""
        if threshold <= 0 or regions is None or not len(regions):
            return None
        boxes = get_box_tensor(regions.bboxes)
        if relative_to_anchors:
            fractions: Tensor = best_match(anchors, boxes, "iof", fmt=self.fmt)[0].values
        else:
            fractions = best_match(boxes, anchors, "iof", fmt=self.fmt)[1].values
        return fractions <= threshold


@TASK_UTILS.register_module()
@dataclass(kw_only=True)
class IoUKitMaxIoUAssigner(_Assigner):  # pickled by name: do not rename or move
    """Replaces `MaxIoUAssigner`."""

    pos_iou_thr: float
    neg_iou_thr: float | tuple[float, float]
    min_pos_iou: float = 0.0
    gt_max_assign_all: bool = True
    ignore_iof_thr: float = -1
    ignore_wrt_candidates: bool = True
    match_low_quality: bool = True
    gpu_assign_thr: float = -1  # has no effect: the original moves to the CPU only to save the matrix's memory

    def assign(self, pred_instances: Any, gt_instances: Any, gt_instances_ignore: Any = None, **kwargs: Any) -> Any:
        anchors = get_box_tensor(pred_instances.priors)
        mask = self._compute_anchor_mask(anchors, gt_instances_ignore, self.ignore_iof_thr, self.ignore_wrt_candidates)
        low, high = self.neg_iou_thr if isinstance(self.neg_iou_thr, tuple | list) else (0, self.neg_iou_thr)
        indices, similarities, weights = assign_max_iou(
            anchors,
            get_box_tensor(gt_instances.bboxes),
            positive_threshold=self.pos_iou_thr,
            negative_threshold=min(high, self.pos_iou_thr),
            low_quality="target" if self.match_low_quality else None,
            promote_ties=self.gt_max_assign_all,
            low_quality_threshold=self.min_pos_iou,
            anchor_mask=mask if len(gt_instances) else None,
            **self._similarity,
        )
        if low > 0 and len(gt_instances):
            indices = indices.masked_fill((indices < 0) & (similarities < low), _IGNORED)
        return _make_result(Assignment(indices, similarities, weights), gt_instances)


@TASK_UTILS.register_module()
@dataclass(kw_only=True)
class IoUKitATSSAssigner(_Assigner):  # pickled by name: do not rename or move
    """Replaces `ATSSAssigner`."""

    topk: int
    ignore_iof_thr: float = -1

    def assign(
        self, pred_instances: Any, num_level_priors: list[int], gt_instances: Any, gt_instances_ignore: Any = None
    ) -> Any:
        anchors = get_box_tensor(pred_instances.priors)
        mask = self._compute_anchor_mask(anchors, gt_instances_ignore, self.ignore_iof_thr)
        assignment = assign_atss(
            anchors,
            get_box_tensor(gt_instances.bboxes),
            level_sizes=[int(size) for size in num_level_priors],
            top_k=self.topk,
            margin=_MARGIN,
            anchor_mask=mask if len(gt_instances) else None,
            **self._similarity,
        )
        return _make_result(assignment, gt_instances)


@TASK_UTILS.register_module()
@dataclass(kw_only=True)
class IoUKitTaskAlignedAssigner(_Assigner):  # pickled by name: do not rename or move
    """Replaces `TaskAlignedAssigner`."""

    topk: int

    def assign(
        self, pred_instances: Any, gt_instances: Any, gt_instances_ignore: Any = None, alpha: float = 1, beta: float = 6
    ) -> Any:
        anchors, scores = get_box_tensor(pred_instances.priors), pred_instances.scores.detach()
        assignment = assign_task_aligned(
            get_box_tensor(pred_instances.bboxes),
            scores,
            (anchors[:, :2] + anchors[:, 2:4]) / 2 if self.fmt == "xyxy" else anchors[:, :2],
            get_box_tensor(gt_instances.bboxes),
            gt_instances.labels,
            top_k=self.topk,
            alpha=alpha,
            beta=beta,
            candidates="all",
            margin=_MARGIN,
            **self._similarity,
        )
        result = _make_result(assignment, gt_instances)
        class_scores = scores.gather(1, result.labels.clamp(min=0)[:, None])[:, 0]
        result.assign_metrics = class_scores**alpha * assignment.similarities**beta * (result.gt_inds > 0)
        return result


@TASK_UTILS.register_module()
@dataclass(kw_only=True)
class IoUKitSimOTAAssigner(_Assigner):  # pickled by name: do not rename or move
    """Replaces `SimOTAAssigner`."""

    center_radius: float = 2.5
    candidate_topk: int = 10
    iou_weight: float = 3.0
    cls_weight: float = 1.0

    def assign(self, pred_instances: Any, gt_instances: Any, gt_instances_ignore: Any = None, **kwargs: Any) -> Any:
        return _assign_simota(
            pred_instances,
            pred_instances.scores,
            gt_instances,
            prior="inside",
            center_radius=self.center_radius,
            top_k=self.candidate_topk,
            similarity_weight=self.iou_weight,
            class_weight=self.cls_weight,
            **self._similarity,
        )


@TASK_UTILS.register_module()
@dataclass(kw_only=True)
class IoUKitDynamicSoftLabelAssigner(_Assigner):  # pickled by name: do not rename or move
    """Replaces RTMDet's `DynamicSoftLabelAssigner`."""

    soft_center_radius: float = 3.0
    topk: int = 13
    iou_weight: float = 3.0

    def assign(self, pred_instances: Any, gt_instances: Any, gt_instances_ignore: Any = None, **kwargs: Any) -> Any:
        from mmdet.models.task_modules.assigners.dynamic_soft_label_assigner import center_of_mass

        has_masks = "masks" in gt_instances and len(gt_instances)
        return _assign_simota(
            pred_instances,
            pred_instances.scores.detach().float().sigmoid(),
            gt_instances,
            prior="soft",
            class_cost="quality_focal",
            center_radius=self.soft_center_radius,
            top_k=self.topk,
            similarity_weight=self.iou_weight,
            centers=center_of_mass(gt_instances.masks) if has_masks else None,
            **self._similarity,
        )


def _assign_simota(pred_instances: Any, scores: Tensor, gt_instances: Any, **keywords: Any) -> Any:
    pred, targets = get_box_tensor(pred_instances.bboxes), get_box_tensor(gt_instances.bboxes)
    points, strides = pred_instances.priors[:, :2], pred_instances.priors[:, 2]
    assignment = assign_simota(
        pred, scores, points, strides, targets, gt_instances.labels, epsilon=_EPSILON, **keywords
    )
    return _make_result(assignment, gt_instances)


def _make_result(assignment: Assignment, gt_instances: Any) -> Any:
    # Unlike the registry, `mmdet.models` needs MMCV's compiled operators. A head that calls this has imported it.
    from mmdet.models.task_modules.assigners import AssignResult

    target_numbers = assignment.indices + 1  # -1 if ignored, 0 for background
    labels = torch.nn.functional.pad(gt_instances.labels.long(), (1, 0), value=-1)[target_numbers.clamp(min=0)]
    return AssignResult(len(gt_instances), target_numbers, assignment.similarities, labels)
