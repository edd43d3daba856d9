"""IoU-based regression losses, as a function and as a module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, overload

import torch
from numpy.typing import NDArray
from torch import Tensor, distributed, nn

from .compiler.formula import get_compute_dtype
from .frontend import checkpointing
from .frontend.arguments import (
    ArrayLike,
    check_reduction,
    convert_to_input_type,
    copy_for_backward,
    prepare_pairs,
    prepare_weight,
    resolve_pair_format,
)
from .frontend.config import CallConfig, get_call_config
from .geometry.formats import FORMATS
from .kinds.registry import find_kind
from .runtime.dispatch import evaluate, evaluate_sum


@overload
def iou_loss(
    pred: Tensor,
    target: Tensor | ArrayLike,
    kind: str,
    *,
    fmt: str | None = ...,
    weight: Tensor | ArrayLike | float | None = ...,
    reduction: str = ...,
    **options: Any,
) -> Tensor: ...
@overload
def iou_loss(
    pred: ArrayLike,
    target: ArrayLike,
    kind: str,
    *,
    fmt: str | None = ...,
    weight: ArrayLike | float | None = ...,
    reduction: str = ...,
    **options: Any,
) -> NDArray[Any]: ...
def iou_loss(
    pred: Any,
    target: Any,
    kind: str,
    *,
    fmt: str | None = None,
    weight: Any = None,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    """Return an IoU-based bounding box regression loss, such as the GIoU, DIoU, CIoU, EIoU or SIoU loss.

    It supports axis-aligned boxes, rotated boxes (oriented bounding boxes, OBB), polygons and 3-D shapes. Gradients
    flow to `pred`, `target` and `weight`. The Wise-IoU kinds `"wiou-v2"` and `"wiou-v3"` have state, and need
    `IoULoss`.

    Args:
        pred: Predicted shapes as a tensor, a NumPy array or a list, such as boxes `(..., 4)` or polygons
            `(..., V, 2)`. A negative size, as in a box with `x2 < x1`, adds a penalty whose gradient corrects it.
        target: Ground truth shapes, whose leading dimensions broadcast with those of `pred`.
        kind: The IoU variant, such as `"giou"` or `"ciou"`: one of `list_kinds(fmt)`, case-insensitive.
        fmt: The coordinate format, such as `"cxcywh_rad"`: one of `list_formats()`. The default is the format of
            torchvision `BoundingBoxes`, and `"xyxy"` for any other input.
        weight: A weight per pair, or anything that broadcasts to the leading shape. A pair with weight 0 contributes
            0 even if it contains NaN, so a boolean mask excludes padding.
        reduction: `"sum"` for the weighted sum, `"mean"` for that sum divided by the number of pairs, or `"none"`.
        **options: The kind's options, such as `n=9`; and `faces` for the format `"polyhedron"`.

    Returns:
        A scalar, or one loss per pair if `reduction` is `"none"`. An empty batch reduces to 0. The result is NumPy if
            no argument is a tensor.

    Examples:
        >>> pred = torch.tensor([[0.0, 0, 2, 2], [3, 0, 4, 4]], requires_grad=True)
        >>> target = torch.tensor([[0.0, 0, 2, 4], [0, 0, 2, 4]])
        >>> loss = ioukit.iou_loss(pred, target, "giou")
        >>> loss.backward()
        >>> loss.item()
        0.875
    """
    return _compute_loss(kind, fmt, options, pred, target, weight, reduction)


class IoULoss(nn.Module):
    """`iou_loss` as an `nn.Module`, called as `criterion(pred, target, weight=None)`.

    For Wise-IoU (`"wiou-v2"` and `"wiou-v3"`) it has the buffer `running_mean`. Each call in training mode updates
    that before using it, from the pairs of all distributed ranks. The dict `options` may be changed between calls,
    for example to schedule `n`.

    Args:
        kind: The IoU variant, such as `"giou"` or `"ciou"`: one of `list_kinds(fmt)`, case-insensitive.
        fmt: The coordinate format, such as `"cxcywh_rad"`: one of `list_formats()`. The default is the format of
            torchvision `BoundingBoxes`, and `"xyxy"` for any other input.
        reduction: `"sum"` for the weighted sum, `"mean"` for that sum divided by the number of pairs, or `"none"`.
        **options: The kind's options, such as `n=9`; and `faces` for the format `"polyhedron"`.

    Examples:
        >>> criterion = ioukit.IoULoss("iou", fmt="cxcywh_deg", reduction="none")
        >>> criterion(torch.tensor([[0.0, 0, 4, 2, 0]]), torch.tensor([[0.0, 0, 4, 2, 90]]))
        tensor([0.6667])
    """

    running_mean: Tensor | None

    def __init__(self, kind: str, *, fmt: str | None = None, reduction: str = "mean", **options: Any) -> None:
        super().__init__()
        check_reduction(reduction)
        # Without `fmt`, the inputs determine the format. Until then, the options are validated for any supported one.
        supported_formats = (name for name, entry in FORMATS.items() if entry.family in find_kind(kind).families)
        config = get_call_config(kind, next(supported_formats) if fmt is None else fmt, options, is_stateful=True)
        self.kind, self.fmt, self.reduction, self.options = kind, fmt, reduction, options
        initial_mean = torch.ones((), dtype=torch.float32) if config.kind.has_running_mean else None
        self.register_buffer("running_mean", initial_mean)

    def forward(
        self, pred: Tensor | ArrayLike, target: Tensor | ArrayLike, weight: Tensor | ArrayLike | None = None
    ) -> Any:
        """Return the loss of `pred` against the ground truth `target`. The arguments are those of `iou_loss`."""
        return _compute_loss(self.kind, self.fmt, self.options, pred, target, weight, self.reduction, self)

    def extra_repr(self) -> str:
        keywords = {"fmt": self.fmt, "reduction": self.reduction, **self.options}
        return ", ".join([repr(self.kind), *(f"{name}={value!r}" for name, value in keywords.items())])

    def _update_running_mean(self, config: CallConfig, operands: list[Tensor]) -> Tensor:
        """Return the mean for this call. In training mode, store it too, unless a checkpoint is being recomputed."""
        buffer = self.running_mean
        assert buffer is not None
        # A copy, because the next call overwrites the buffer while the autograd graph may still need this value.
        mean = buffer.to(operands[0].device, get_compute_dtype(operands[0]), copy=True)
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling and checkpointing.is_recomputing():
            key = torch.stack([*_sum_statistic(config, operands)])
            mean = checkpointing.history.find_mean(key, mean)
            if not torch.is_grad_enabled():  # a nested reentrant checkpoint, which will recompute it again
                checkpointing.history.record(key, mean)
            return mean
        is_recorded = is_compiling or checkpointing.may_be_recomputed()
        statistic = _sum_statistic(config, operands) if self.training or is_recorded else ()
        used_mean = stored_mean = _compute_next_mean(config, mean, *statistic) if self.training else mean
        if is_compiling:
            used_mean, stored_mean = checkpointing.select_mean(torch.stack([*statistic]), mean, used_mean)
        elif is_recorded:
            checkpointing.history.record(torch.stack([*statistic]), used_mean)
        if self.training:
            buffer.copy_(stored_mean)
        return used_mean

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move `running_mean` with the model, but keep it float32: half precision would round its updates to zero."""
        buffer = self.running_mean
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if buffer is not None and self.running_mean is not None and self.running_mean.dtype != buffer.dtype:
            self.running_mean = buffer.to(self.running_mean.device)
        return self


def _compute_loss(
    kind: str,
    fmt: str | None,
    options: dict[str, Any],
    pred: Any,
    target: Any,
    weight: Any,
    reduction: str,
    module: IoULoss | None = None,
) -> Any:
    fmt, pred, target = resolve_pair_format(fmt, pred, target, weight)
    config = get_call_config(kind, fmt, options, module is not None, target)
    check_reduction(reduction)
    operands, batch_shape = prepare_pairs(pred, target, config.fmt, ("pred", "target"))
    if config.faces:
        operands += config.faces.get_tables(*operands)
    if weight is not None:
        operands.append(prepare_weight(copy_for_backward(weight, pred, target), batch_shape, operands[0]))
    divisor = (math.prod(batch_shape) or 1) if reduction == "mean" else 1
    if module is not None and config.kind.has_running_mean:
        operands.append(module._update_running_mean(config, operands))
    elif config.kind.statistic:
        is_normalized = reduction == "mean" and config.options["normalize"]
        operands.append(_sum_statistic(config, operands)[0] / divisor if is_normalized else operands[0].new_ones(()))
    formula = config.formulas["loss", weight is not None]
    if reduction == "none":
        loss = evaluate(formula, operands, config.scalars)
    else:
        (loss,) = evaluate_sum(formula, operands, config.scalars, divisor)
    return convert_to_input_type(loss, pred, target, weight)


def _sum_statistic(config: CallConfig, operands: list[Tensor]) -> Sequence[Tensor]:
    """Return the sum of the kind's statistic over the finite pairs with a nonzero weight, and their count."""
    formula = config.formulas["statistic", len(operands) > 2]
    return evaluate_sum(formula, [operand.detach() for operand in operands], config.scalars, 1)


def _compute_next_mean(config: CallConfig, mean: Tensor, total: Tensor, count: Tensor) -> Tensor:
    """Return the exponential moving average `mean` after a batch whose `count` pairs have the statistic `total`."""
    if config.options["synchronize"] and distributed.is_available() and distributed.is_initialized():
        total_and_count = torch.stack([total, count]).float()  # ranks may differ in dtype: an empty list is float64
        distributed.all_reduce(total_and_count)
        total, count = total_and_count.to(mean)
    return torch.where(count > 0, mean.lerp(total / count, config.options["momentum"]), mean)
