"""The adapter for torchvision's detectors. Their boxes are `xyxy`, in pixels of the resized image."""

from functools import partial

from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.ssd import SSD

from ..config import AssignerConfig, LossConfig
from ..overrides import (
    Overrides,
    apply_assigner_overrides,
    apply_overrides,
    remove_assigner_overrides,
    remove_overrides,
)
from . import one_stage, two_stage
from .assigner import build_assigner_attributes


def install_loss(model: nn.Module, config: LossConfig) -> None:
    apply_overrides(model, partial(_build_overrides, model, config), config)


def uninstall_loss(model: nn.Module) -> None:
    remove_overrides(model)


def install_assigner(model: nn.Module, config: AssignerConfig) -> None:
    paths = ("rpn", "roi_heads") if isinstance(model, GeneralizedRCNN) else ("",)
    apply_assigner_overrides(
        model, lambda: {x: build_assigner_attributes(model.get_submodule(x), config) for x in paths}
    )


def uninstall_assigner(model: nn.Module) -> None:
    remove_assigner_overrides(model)


def _build_overrides(model: nn.Module, config: LossConfig) -> Overrides:
    match model:
        case GeneralizedRCNN():
            return two_stage.build_rcnn_overrides(model, config)
        case RegionProposalNetwork():
            return {"": two_stage.build_rpn_attributes(model, config)}
        case RoIHeads():
            return {"": two_stage.build_roi_heads_attributes(model, config)}
        case RetinaNet():
            return one_stage.build_retinanet_overrides(model, config)
        case FCOS():
            return one_stage.build_fcos_overrides(model, config)
        case SSD():
            return one_stage.build_ssd_overrides(model, config)
    raise TypeError(
        f"{type(model).__name__} is not supported: a torchvision model must be a RetinaNet, FCOS, SSD or SSDlite, "
        "a Faster, Mask or Keypoint R-CNN, or an R-CNN's rpn or roi_heads"
    )
