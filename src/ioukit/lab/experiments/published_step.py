"""The hand-derived update of the DIoU authors' simulation (Zheng et al. 2020), which reproduces N-IoU's results.

It is not the gradient of any loss, so it cannot be derived from a kind's formula. Comments that start with `sic` mark
each deviation from the true gradient.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numba
from numpy.typing import NDArray
from torch import Tensor

from ..common.loss_spec import LossSpec

_F = TypeVar("_F")
_jit: Callable[[_F], _F] = numba.njit(error_model="numpy")
_jit_inline: Callable[[_F], _F] = numba.njit(inline="always", error_model="numpy")

_BASE_KINDS = "iou", "giou", "diou", "ciou"
_NO_PENALTY, _GIOU_PENALTY, _DIOU_PENALTY, _CIOU_PENALTY = range(4)
# Each supported kind's penalty, default `n` and default `alpha`.
_KIND_PARAMETERS = {
    **{name: (penalty, 0, 1) for penalty, name in enumerate(_BASE_KINDS)},
    **{f"n-{name}": (penalty, 9, 1) for penalty, name in enumerate(_BASE_KINDS)},
    **{f"alpha-{name}": (penalty, 0, 3) for penalty, name in enumerate(_BASE_KINDS)},
    "dice": (_NO_PENALTY, 1, 1),
}


def create_published_update(loss: LossSpec) -> Callable[[Tensor, Tensor, float], None]:
    """Return the in-place update of `cxcywh` boxes for `loss`. Raises `ValueError` if `loss` is unsupported."""
    penalty, n, alpha = _KIND_PARAMETERS.get(loss.kind, (None, 0, 1))
    options = dict(loss.options)
    n, alpha = options.pop("n", n) or 0, options.pop("alpha", alpha)
    if loss.kind == "dice" and "n" in loss.options:  # Dice is N-IoU at n = 1, and two N-IoU transforms compose to one
        n = 2 * n + 1
    if penalty is None or (options.pop("penalty_alpha", alpha) != 1 and penalty != _NO_PENALTY) or options:
        raise ValueError(
            f"update 'published' does not support {loss.name!r}; use 'gradient'. It supports dice, "
            f"{', '.join(_BASE_KINDS)} and their n- and alpha- variants, with the options n and alpha, "
            "and with the exponent on the IoU only, as in alpha-ciou:penalty_alpha=1"
        )

    def apply_update(pred: Tensor, target: Tensor, learning_rate: float) -> None:
        _update_boxes(pred.numpy(), target.numpy(), learning_rate, penalty, float(n), float(alpha))

    return apply_update


class _Axis(NamedTuple):
    """The geometry of a prediction and its target along one axis."""

    offset: float  # of the prediction's center from the target's
    size: float  # of the prediction
    overlap: float  # negative if the intervals are disjoint
    span: float  # of the enclosing interval
    span_grad: float  # the derivative of `span` with respect to the center
    outer_edge_count: float  # how many of the prediction's two edges lie outside the target


@_jit_inline
def _measure_axis(offset: float, size: float, target_size: float) -> _Axis:
    low, high, target_high = offset - size / 2, offset + size / 2, target_size / 2
    below, above = 1.0 if low < -target_high else 0.0, 1.0 if high > target_high else 0.0
    overlap = min(high, target_high) - max(low, -target_high)
    span = max(high, target_high) - min(low, -target_high)
    return _Axis(offset, size, overlap, span, above - below, above + below)


@_jit_inline
def _compute_direction(axis: _Axis, other: _Axis, union: float, iou_factor: float, penalty: int) -> tuple[float, float]:
    """Return the update direction of the center and the size along `axis`, without CIoU's aspect ratio term."""
    overlap, enclosure = axis.overlap * other.overlap, axis.span * other.span
    overlap_center_grad = -axis.span_grad * other.overlap
    overlap_size_grad = (2 - axis.outer_edge_count) * other.overlap  # sic: derivatives in the size are doubled
    union_center_grad, union_size_grad = -overlap_center_grad, 2 * other.size - overlap_size_grad
    center_step = iou_factor * (union * overlap_center_grad - overlap * union_center_grad)
    size_step = iou_factor * (union * overlap_size_grad - overlap * union_size_grad)
    if penalty == _GIOU_PENALTY:  # sic: for disjoint boxes, `union` includes the product of the negative overlaps
        center_step += (enclosure * union_center_grad - union * axis.span_grad * other.span) / enclosure**2
        size_step += (enclosure * union_size_grad - union * axis.outer_edge_count * other.span) / enclosure**2
    if penalty >= _DIOU_PENALTY:
        inverse_diagonal_squared = 1 / (axis.span**2 + other.span**2)
        span_factor = 2 * (axis.offset**2 + other.offset**2) * inverse_diagonal_squared**2
        # sic: `other.span` belongs in neither derivative, and `span_grad` and the -1.0 have the wrong sign.
        span_term = span_factor * axis.span_grad * (axis.span + other.span)
        center_step -= 2 * axis.offset * inverse_diagonal_squared + span_term
        size_grad = axis.outer_edge_count / 2  # of the span
        size_step += span_factor * (axis.span * (-1.0 if size_grad == 1 else size_grad) + other.span * size_grad)
    return center_step, size_step


@_jit
def _update_boxes(
    pred: NDArray[Any], target: NDArray[Any], learning_rate: float, penalty: int, n: float, alpha: float
) -> None:
    for i in range(len(pred)):
        w, h, target_w, target_h = pred[i, 2], pred[i, 3], target[i, 2], target[i, 3]
        x = _measure_axis(pred[i, 0] - target[i, 0], w, target_w)
        y = _measure_axis(pred[i, 1] - target[i, 1], h, target_h)
        union = w * h + target_w * target_h - x.overlap * y.overlap
        iou = iou_factor = 0.0
        if x.overlap > 0 and y.overlap > 0:
            iou = x.overlap * y.overlap / union
            iou_factor = (1 + n) / ((1 + n * iou) * union) ** 2  # d N-IoU / d IoU, divided by the squared union
            if alpha != 1:
                iou_factor *= alpha * ((1 + n) * iou / (1 + n * iou)) ** (alpha - 1)
        x_step, w_step = _compute_direction(x, y, union, iou_factor, penalty)
        y_step, h_step = _compute_direction(y, x, union, iou_factor, penalty)
        if penalty == _CIOU_PENALTY:
            aspect_gap = math.atan(target_w / target_h) - math.atan(w / h)
            v = 4 / math.pi**2 * aspect_gap**2
            aspect_factor = 8 / math.pi**2 * aspect_gap * v / (1 - iou + v + 1e-7)  # sic: not divided by w² + h²
            w_step, h_step = w_step + aspect_factor * h, h_step - aspect_factor * w
        for column, step in enumerate((x_step, y_step, w_step, h_step)):
            pred[i, column] += learning_rate * (2 - iou) * step
