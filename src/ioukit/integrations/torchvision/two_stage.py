"""Overrides for the R-CNNs.

Their loss functions receive no anchors or proposals, which decoding needs. So the box coder's `encode` is replaced
with a function that passes them through, together with the unencoded targets.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.models.detection import roi_heads
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork

from ..choice import BoxLoss
from ..config import LossConfig
from ..overrides import Overrides, Rebound, check_method_is_original, check_method_uses, is_training
from ..rebinding import skip_calls
from .boxes import build_box_ops, decode_boxes

_TargetsAndAnchors = tuple[Tensor, Tensor]  # a batch's matched targets, and the corresponding anchors or proposals


def build_rcnn_overrides(model: Any, config: LossConfig) -> Overrides:
    check_method_uses(model, "forward", "rpn")
    check_method_uses(model, "forward", "roi_heads")
    return {
        "rpn": build_rpn_attributes(model.rpn, config),
        "roi_heads": build_roi_heads_attributes(model.roi_heads, config),
    }


def build_rpn_attributes(rpn: Any, config: LossConfig) -> dict[str, Any]:
    check_method_is_original(rpn, RegionProposalNetwork, "compute_loss")
    check_method_uses(rpn, "forward", "compute_loss")
    check_method_uses(rpn, "forward", "encode")
    coder = _make_passthrough_coder(rpn.box_coder)
    attributes = {"box_coder": coder, "compute_loss": _RPNLosses(rpn, config.build_loss("xyxy"))}
    if box_ops := build_box_ops(config):
        check_method_uses(rpn, "assign_targets_to_anchors", "box_similarity")
        attributes["box_similarity"] = box_ops.box_iou
    return attributes


def build_roi_heads_attributes(heads: Any, config: LossConfig) -> dict[str, Any]:
    forward = Rebound(heads, RoIHeads, "forward", "fastrcnn_loss", _RoILosses(heads, config.build_loss("xyxy")))
    check_method_uses(heads, "select_training_samples", "encode")
    attributes = {"box_coder": _make_passthrough_coder(heads.box_coder), "forward": forward}
    if box_ops := build_box_ops(config):
        method_name = "assign_targets_to_proposals"
        check_method_uses(heads, "select_training_samples", method_name)
        attributes[method_name] = Rebound(heads, RoIHeads, method_name, "box_ops", box_ops)
    return attributes


def _make_passthrough_coder(coder: Any) -> Any:
    coder = copy(coder)
    coder.encode = _unencoded
    return coder


# Pickled by name: do not rename or move.
def _unencoded(targets: list[Tensor], anchors: list[Tensor]) -> _TargetsAndAnchors:
    """Return the concatenated `targets` and `anchors`, where `BoxCoder.encode` would return offsets."""
    return torch.cat(targets), torch.cat(anchors)


@dataclass
class _RPNLosses:  # pickled by name: do not rename or move
    """Replaces the RPN's `compute_loss`. It computes both terms, since they must share one random sample of anchors."""

    rpn: Any
    loss: BoxLoss

    def __call__(
        self, objectness: Tensor, deltas: Tensor, labels: list[Tensor], boxes: _TargetsAndAnchors
    ) -> tuple[Tensor, Tensor]:
        targets, anchors = boxes
        positive, negative = (torch.cat(masks).nonzero()[:, 0] for masks in self.rpn.fg_bg_sampler(labels))
        sampled = torch.cat([positive, negative])
        pred = decode_boxes(self.rpn.box_coder, deltas[positive], anchors[positive])
        return (
            binary_cross_entropy_with_logits(objectness.flatten()[sampled], torch.cat(labels)[sampled]),
            self.loss.compute_sum(pred, targets[positive], training=is_training(self.rpn)) / len(sampled),
        )


@dataclass
class _RoILosses:  # pickled by name: do not rename or move
    """Replaces `fastrcnn_loss`, which returns the classification term and the box term."""

    heads: Any
    loss: BoxLoss

    def __call__(
        self, logits: Tensor, deltas: Tensor, labels: list[Tensor], boxes: _TargetsAndAnchors
    ) -> tuple[Tensor, Tensor]:
        targets, proposals = boxes
        # Users patch `fastrcnn_loss` to change the classification term, so call it.
        compute_terms = skip_calls(roi_heads.fastrcnn_loss, "F.smooth_l1_loss", "torchvision")
        class_term, _ = compute_terms(logits, deltas, labels, [targets])
        classes = torch.cat(labels)
        (positive,) = torch.where(classes > 0)
        class_deltas = deltas.reshape(len(classes), deltas.shape[-1] // 4, 4)[positive, classes[positive]]
        pred = decode_boxes(self.heads.box_coder, class_deltas, proposals[positive])
        box_sum = self.loss.compute_sum(pred, targets[positive], training=is_training(self.heads))
        return class_term, box_sum / len(classes)
