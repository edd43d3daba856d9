"""A loss, a matching cost, an IoU calculator and assigners for the configs of MMDetection and MMRotate.

Importing it registers them: `custom_imports = dict(imports=["ioukit.integrations.mmdet"])`.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ... import IoULoss, backend, iou, pairwise_iou
from ...kinds.shadowing import reject_shadowed_options
from ...utils.optional_imports import add_install_hint
from ..choice import BoxLoss
from ..config import LossConfig
from ..record import LossRecorder
from . import assigners  # noqa: F401  (registers them)
from .heads import check_units, resolve_reduction, validate_format

with add_install_hint():
    from mmdet.registry import MODELS, TASK_UTILS
    from mmdet.structures.bbox import get_box_tensor

__all__ = ["IoUKitCost", "IoUKitLoss", "IoUKitOverlaps"]

_EPSILON = torch.finfo(torch.float32).eps  # MMDetection's losses add it to `avg_factor`, which may be 0
_TARGETS_TO_CHECK = 100
_NEGATIVE_SCALE = 1e-30  # below any threshold, and a normal number in float32


@MODELS.register_module()
class IoUKitLoss(nn.Module):  # pickled by name: do not rename or move
    """A head's `loss_bbox`, or a DETR head's `loss_iou`. It adds no key to the state dict.

    Args:
        kind: One of `list_kinds(fmt)`.
        fmt: `"xyxy"`, or `"cxcywh_rad"` for rotated boxes (OBB).
        loss_weight: Multiplies the loss.
        reduction: `"mean"`, `"sum"` or `"none"`. By default `"mean"`, unless the head requires another.
        **options: The kind's options, such as `n=5`.
    """

    @reject_shadowed_options
    def __init__(
        self, kind: str, *, fmt: str = "xyxy", loss_weight: float = 1.0, reduction: str | None = None, **options: Any
    ) -> None:
        super().__init__()
        criterion = IoULoss(kind, fmt=validate_format(fmt), **options)
        if criterion.running_mean is not None:
            # Many heads skip the loss when they have no positives, so an `all_reduce` would deadlock.
            criterion.options.setdefault("synchronize", False)
        self.loss = BoxLoss(criterion, 1.0)
        self.loss_weight, self.reduction = loss_weight, reduction
        self._targets_checked = 0
        LossRecorder(LossConfig(kind, options, loss_weight, None, {}), [criterion]).register_hooks(self)

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Tensor | float | None = None,
        reduction_override: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if "pred_decode" in kwargs:
            raise ValueError(
                "loss_bbox_type='kfiou' passes encoded offsets; set it to 'normal' and reg_decoded_bbox=True"
            )
        reduction = reduction_override or self.reduction or "mean"
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none'; got {reduction!r}")
        if reduction == "sum" and avg_factor is not None:
            raise ValueError("reduction must be 'mean', since this head passes an avg_factor; got 'sum'")
        if weight is None:
            weight = pred.new_ones(pred.shape[:-1])
        elif weight.dim() == pred.dim():
            weight = weight.mean(-1)
        # Anchor and DETR heads pass their negatives too. Focal-EIoU must not count those.
        positive = weight.nonzero(as_tuple=True)
        pairs = pred[positive], target[positive], weight[positive]
        self._check_decoded(pairs[1])
        if reduction == "none":
            losses = self._compute_unreduced(*pairs)
            return self.loss_weight * losses.new_zeros(weight.shape).index_put(positive, losses)
        total = self.loss_weight * self.loss.compute_sum(*pairs, training=self.training)
        if reduction == "sum":
            return total
        return total / (max(weight.numel(), 1) if avg_factor is None else avg_factor + _EPSILON)

    def extra_repr(self) -> str:
        return f"{self.loss.criterion.kind!r}, loss_weight={self.loss_weight}"

    def _compute_unreduced(self, pred: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        unreduced = copy(self.loss.criterion.train(self.training).to(pred.device))  # shares Wise-IoU's mean
        unreduced.reduction = "none"
        losses: Tensor = unreduced(pred, target, weight)
        return losses

    def _check_decoded(self, target: Tensor) -> None:
        """Raise `ValueError` if `target` has a negative size, as about 75% of encoded offsets do when read as boxes.

        Not every head has an attribute that says whether it decodes its boxes.
        """
        if self._targets_checked >= _TARGETS_TO_CHECK:
            return
        is_axis_aligned = self.loss.criterion.fmt == "xyxy"
        if target.shape[-1] != (4 if is_axis_aligned else 5):
            return  # `IoULoss` raises an error that names the correct format
        if (target[:, 2:4] < (target[:, :2] if is_axis_aligned else 0)).any():
            raise ValueError(
                "a target has a negative size, so the head passes encoded offsets instead of boxes. "
                "Set reg_decoded_bbox=True in the head's config"
            )
        self._targets_checked += len(target)


def _adapt_to_head(head: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if isinstance(submodule, IoUKitLoss):
        check_units(head, submodule.loss.criterion.kind, submodule.loss.criterion.options)
        submodule.reduction = resolve_reduction(head, submodule.reduction)


# A loss is built from its config alone. Its head is known only when it is registered as that head's submodule.
register_module_module_registration_hook(_adapt_to_head)


class _Similarity:
    def __init__(self, kind: str = "iou", *, fmt: str = "xyxy", **options: Any) -> None:
        self.settings = {"kind": kind, "fmt": validate_format(fmt), **options}
        pairwise_iou(torch.empty(0), torch.empty(0), **self.settings)  # validates the config at build time

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.settings.items())})"


@TASK_UTILS.register_module()
class IoUKitCost(_Similarity):  # pickled by name: do not rename or move
    """One of a Hungarian assigner's `match_costs`: `-weight` times the similarity of predictions to ground truth."""

    def __init__(self, kind: str, *, weight: float = 1.0, **options: Any) -> None:
        super().__init__(kind, **options)
        self.weight = weight

    def __call__(self, pred_instances: Any, gt_instances: Any, img_meta: Any = None, **kwargs: Any) -> Tensor:
        pred, target = get_box_tensor(pred_instances.bboxes), get_box_tensor(gt_instances.bboxes)
        similarity: Tensor = pairwise_iou(pred, target, **self.settings)
        return -self.weight * similarity


@TASK_UTILS.register_module()
class IoUKitOverlaps(_Similarity):  # pickled by name: do not rename or move
    """An assigner's `iou_calculator`. The kind replaces the mode `"iou"`, and other modes are unchanged.

    Args:
        kind: One of `list_kinds(fmt)`.
        targets_first: Whether the assigner passes the ground truth before the anchors, as `MaxIoUAssigner` does.
            Required for a kind that is not symmetric.
        **options: `fmt`, and the kind's options.
    """

    targets_first: bool | None = None  # the default for instances that ioukit 0.1.0 pickled

    @reject_shadowed_options
    def __init__(self, kind: str = "iou", *, targets_first: bool | None = None, **options: Any) -> None:
        super().__init__(kind, **options)
        if targets_first is None and not _is_symmetric(self.settings):
            raise ValueError(
                f"{kind!r} is not symmetric, so targets_first is required: True for MaxIoUAssigner and GridAssigner, "
                "which pass the targets before the anchors, and False for the other assigners"
            )
        self.targets_first = targets_first

    def __call__(self, bboxes1: Any, bboxes2: Any, mode: str = "iou", is_aligned: bool = False) -> Tensor:
        compute_similarity: Callable[..., Tensor] = iou if is_aligned else pairwise_iou
        first, second = get_box_tensor(bboxes1), get_box_tensor(bboxes2)
        if mode != "iou":
            return compute_similarity(first, second, mode, fmt=self.settings["fmt"])
        if self.targets_first:
            similarity = compute_similarity(second, first, **self.settings)
            similarity = similarity if is_aligned else similarity.mT
        else:
            similarity = compute_similarity(first, second, **self.settings)
        if self.settings["kind"] == "iou":  # never negative
            return similarity
        # Assigners read a negative overlap as "ignore", or take its logarithm. Clamping would make ties at 0,
        # and MaxIoUAssigner assigns a target every anchor that ties for its maximum, so preserve the order.
        return torch.where(similarity < 0, _NEGATIVE_SCALE / (1 + similarity.abs()), similarity)


def _is_symmetric(settings: dict[str, Any]) -> bool:
    """Test symmetry on overlapping boxes of different sizes and aspect ratios, since kinds do not declare it."""
    boxes = torch.tensor([[10.0, 12, 31, 20, 0.3], [14, 9, 22, 45, -0.4], [3, 5, 60, 38, 1.1]], device="cpu")
    boxes = boxes[:, :4] if settings["fmt"] == "xyxy" else boxes
    with backend("eager"):
        similarity = pairwise_iou(boxes.double(), boxes.double(), **settings)
    return torch.allclose(similarity, similarity.T)
