"""Overrides for RetinaNet, FCOS and SSD, whose `compute_loss` receives the anchors and their matched targets."""

import inspect
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.retinanet import RetinaNet, RetinaNetHead
from torchvision.models.detection.ssd import SSD

from ..choice import BoxLoss
from ..config import LossConfig
from ..overrides import Overrides, Rebound, check_method_is_original, check_method_uses, is_training
from ..rebinding import Proxy, skip_calls
from .boxes import build_box_ops, decode_boxes


def build_retinanet_overrides(model: Any, config: LossConfig) -> Overrides:
    overrides = _build_head_overrides(model, config, "regression_head.box_coder", per_image=True)
    if box_ops := build_box_ops(config):
        overrides[""] = {"compute_loss": Rebound(model, RetinaNet, "compute_loss", "box_ops", box_ops)}
    return overrides


def build_fcos_overrides(model: Any, config: LossConfig) -> Overrides:
    if config.matcher is not None:
        raise ValueError(f"matcher must be None, since FCOS assigns targets by position; got {config.matcher!r}")
    return _build_head_overrides(model, config, "box_coder", per_image=False)


def build_ssd_overrides(model: Any, config: LossConfig) -> Overrides:
    check_method_uses(model, "forward", "compute_loss")
    compute_loss = _Losses(model, config.build_loss("xyxy"), "box_coder", per_image=False)
    attributes: dict[str, Any] = {"compute_loss": compute_loss}
    if box_ops := build_box_ops(config):
        attributes["forward"] = Rebound(model, SSD, "forward", "box_ops", box_ops)
    return {"": attributes}


def _build_head_overrides(model: Any, config: LossConfig, coder_path: str, per_image: bool) -> Overrides:
    check_method_uses(model, "forward", "compute_loss")
    check_method_uses(model, "compute_loss", "head")
    return {"head": {"compute_loss": _Losses(model.head, config.build_loss("xyxy"), coder_path, per_image)}}


@dataclass
class _Losses:  # pickled by name: do not rename or move
    """Calls a module's original `compute_loss`, and replaces the term `bbox_regression`."""

    part: Any  # the module whose `compute_loss` this overrides
    loss: BoxLoss
    coder: str  # the attribute path of that module's box coder
    per_image: bool  # whether to average within each image and then over images, or over all positive anchors

    def __post_init__(self) -> None:
        module_class = type(self.part)
        name, method = module_class.__name__, getattr(module_class, "compute_loss", None)
        if method is None or len(inspect.signature(method).parameters) != 5:
            raise TypeError(f"{name} has no compute_loss(targets, head_outputs, anchors, matched_idxs)")
        check_method_is_original(self.part, module_class, "compute_loss")
        try:
            attrgetter(self.coder)(self.part)
        except AttributeError:
            raise TypeError(f"{name} has no {self.coder} to decode its boxes with") from None

    def __call__(
        self,
        targets: list[dict[str, Tensor]],
        head_outputs: dict[str, Tensor],
        anchors: list[Tensor],
        matched_idxs: list[Tensor],
    ) -> dict[str, Tensor]:
        losses = self._compute_other_terms(targets, head_outputs, anchors, matched_idxs)
        if "bbox_regression" not in losses:
            raise RuntimeError(f"{type(self.part).__name__} has no loss term bbox_regression; got {list(losses)}")
        box_term = self._compute_box_term(targets, head_outputs, anchors, torch.stack(matched_idxs))
        return losses | {"bbox_regression": box_term}

    def _compute_other_terms(self, *args: Any) -> dict[str, Tensor]:
        """Call the original `compute_loss`. Its box term is skipped, unless the method is a subclass's."""
        module, method = self.part, type(self.part).compute_loss
        if method is RetinaNetHead.compute_loss:
            module = Proxy(module, regression_head=Proxy(module.regression_head, compute_loss=lambda *_: None))
        else:
            path = "torch.nn.functional.smooth_l1_loss" if isinstance(module, SSD) else "generalized_box_iou_loss"
            method = skip_calls(method, path, "torchvision")
        losses: dict[str, Tensor] = method(module, *args)
        return losses

    def _compute_box_term(
        self, targets: list[dict[str, Tensor]], outputs: dict[str, Tensor], anchors: list[Tensor], matches: Tensor
    ) -> Tensor:
        """Call the loss once per batch, so that ranks with different batch sizes update Wise-IoU equally often."""
        image_indices, anchor_indices = torch.where(matches >= 0)
        deltas = outputs["bbox_regression"][image_indices, anchor_indices]
        coder = attrgetter(self.coder)(self.part)
        pred = decode_boxes(coder, deltas, torch.stack(anchors)[image_indices, anchor_indices])
        target = torch.cat([x["boxes"][match[match >= 0]] for x, match in zip(targets, matches, strict=True)])
        if self.per_image:
            weight, divisor = 1 / (matches >= 0).sum(1)[image_indices].to(pred.dtype), len(targets)
        else:
            weight, divisor = None, max(len(pred), 1)
        return self.loss.compute_sum(pred, target, weight, training=is_training(self.part)) / divisor
