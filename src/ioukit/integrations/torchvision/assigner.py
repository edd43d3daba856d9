"""Replaces the max-IoU assignment of torchvision's detectors.

Each has a method that passes the result of `box_iou` to its `proposal_matcher`. That method still runs, but its
`box_iou` only forwards the boxes, and its matcher assigns them without the matrix.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import RetinaNet
from torchvision.models.detection._utils import Matcher, SSDMatcher
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.ssd import SSD
from torchvision.ops import boxes as box_ops

from ... import assign_max_iou, convert
from ..config import AssignerConfig, nest_options
from ..overrides import AssignerOverride, check_method_is_original, check_method_uses
from ..rebinding import Proxy, rebind_global
from ..verification import are_results_close, check_reproduced, make_grid_scene
from .boxes import BoxOps

# For each class: the method that assigns targets, the name by which it finds `box_iou`, and the method that calls it.
_NAMES = {
    RetinaNet: ("compute_loss", "box_ops", "forward"),
    SSD: ("forward", "box_ops", None),
    RoIHeads: ("assign_targets_to_proposals", "box_ops", "select_training_samples"),
    RegionProposalNetwork: ("assign_targets_to_anchors", "box_similarity", "forward"),
}


def build_assigner_attributes(module: Any, config: AssignerConfig) -> dict[str, Any]:
    original_class = next((base for base in _NAMES if isinstance(module, base)), None)
    if original_class is None:
        raise TypeError(
            f"use_assigner does not support {type(module).__name__}: a torchvision model must assign targets by IoU, "
            "as RetinaNet, SSD, SSDlite, the R-CNNs and their rpn and roi_heads do"
        )
    method_name, overlap_name, caller_name = _NAMES[original_class]
    check_method_is_original(module, original_class, method_name)
    for name in overlap_name, "proposal_matcher":
        check_method_uses(module, method_name, name)
    if caller_name:
        check_method_uses(module, caller_name, method_name)
    _check_matcher_class(module.proposal_matcher)
    check_reproduced("torchvision", type(module).__name__, partial(_is_reproduced, module))
    assigner = _Assigner(module, config, getattr(original_class, method_name))
    assigner.build_similarity("xyxy")  # validates the arguments
    return {method_name: assigner}


@dataclass(eq=False, repr=False)
class _Assigner(AssignerOverride):  # pickled by name: do not rename or move
    """Replaces the method `original` of `module`."""

    original: Any

    def __post_init__(self) -> None:
        self._method = rebind_global(self.original, "box_ops", Proxy(box_ops, box_iou=_forward_boxes))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        proxy = Proxy(self.module, box_similarity=_forward_boxes, proposal_matcher=_Matcher(self))
        return self._method(proxy, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_method"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


@dataclass
class _Matcher:
    """Replaces `proposal_matcher`. It takes the boxes instead of their matrix."""

    assigner: _Assigner
    BELOW_LOW_THRESHOLD, BETWEEN_THRESHOLDS = -1, -2  # the indices of an `Assignment`

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, boxes: tuple[Tensor, Tensor]) -> Tensor:
        return _match_anchors(self.assigner.module.proposal_matcher, self.assigner.build_similarity("xyxy"), *boxes)


def _forward_boxes(targets: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    return targets, anchors


def _match_anchors(original: Any, similarity: dict[str, Any], targets: Tensor, anchors: Tensor) -> Tensor:
    """Return the target index of each anchor, by the rules and thresholds of the matcher `original`."""
    _check_matcher_class(original)
    is_ssd = isinstance(original, SSDMatcher)
    assignment = assign_max_iou(
        anchors,
        targets,
        positive_threshold=original.high_threshold,
        negative_threshold=original.low_threshold,
        low_quality="target" if is_ssd else "anchor" if original.allow_low_quality_matches else None,
        promote_ties=not is_ssd,
        **nest_options(similarity),
    )
    indices: Tensor = assignment.indices
    return indices


def _check_matcher_class(matcher: Any) -> None:
    if type(matcher) not in (Matcher, SSDMatcher):
        raise TypeError(f"use_assigner requires a Matcher or SSDMatcher as proposal_matcher; got {matcher!r}")


def _is_reproduced(module: Any) -> bool:
    scene = make_grid_scene([16], 1)
    anchors, targets = (convert(boxes[:, :4], "cxcywh", "xyxy") for boxes in (scene.pred, scene.targets))
    anchors[::2] += 10  # for IoUs below the thresholds
    compute_matrix = getattr(module, "box_similarity", None) if isinstance(module, RegionProposalNetwork) else None
    if compute_matrix is None or isinstance(getattr(compute_matrix, "__self__", None), BoxOps):
        compute_matrix = box_ops.box_iou
    actual = _match_anchors(module.proposal_matcher, {"kind": "iou", "fmt": "xyxy"}, targets, anchors)
    return are_results_close([actual], [module.proposal_matcher(compute_matrix(targets, anchors))])
