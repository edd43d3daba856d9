"""Kinds that depend only on areas.

similarity = curve(overlap) - penalty, where the overlap term, `u` in the formulas, defaults to the IoU.
`pair.areas.overlap` is the intersection's area, not that term. `ratio(a, b)` is a / b, or 0 where b underflows.
"""

from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from ..geometry.formats import ENCLOSURE_FAMILIES
from ..geometry.numerics.precision import promote_to_float64
from ..geometry.numerics.safe_math import get_underflow_threshold, ratio
from ..geometry.shapes.pair import EnclosurePair, Pair
from .kind import Kind
from .options import Constraint, NonNegative

_RectifiedBeta = Annotated[Any, Constraint("a number above 0.5 and below 1", lambda beta: 0.5 < beta < 1)]
_MIN_LOG_ARGUMENT = 1e-6


def apply_iou_mode(u: Tensor, *, mode: Literal["linear", "square", "log"] = "linear") -> Tensor:
    """Return the similarity whose loss is 1 - u, 1 - u² or -ln u, by `mode`."""
    if mode == "log":
        return 1 + u.clamp(min=_MIN_LOG_ARGUMENT).log()
    return u * u if mode == "square" else u


def compute_tversky_index(pair: Pair, *, alpha: NonNegative = 0.5, beta: NonNegative = 0.5) -> Tensor:
    """`alpha` weights the prediction's area outside the target, and `beta` the target's area outside the prediction."""
    pred, target, intersection = pair.areas
    return ratio(intersection, intersection + alpha * (pred - intersection) + beta * (target - intersection))


def apply_rectified_curve(u: Tensor, *, beta: _RectifiedBeta = 0.95) -> Tensor:
    """Return the Rectified IoU: a curve from (0, 0) to (1, 1) whose derivative is 0 at both ends and peaks at `beta`.

    `"riou"` is not the rotated IoU, which is `"iou"` with a rotated `fmt` such as `"cxcywh_rad"`. On such a format,
    `"riou"` applies this curve to the rotated IoU.
    """
    margin = (1 - beta) ** 2 / (2 * beta - 1)  # the derivative has its pole at 1 + margin

    def integrate_derivative(u: Tensor) -> Tensor:
        integral: Tensor = u * u / (2 * margin) + u + (1 + margin) * ((margin + (1 - u)) / (1 + margin)).log()
        return integral

    promoted = promote_to_float64(u)  # the three terms nearly cancel
    return (integrate_derivative(promoted) / integrate_derivative(torch.ones_like(promoted))).clamp(0, 1).to(u.dtype)


def compute_giou_penalty(pair: EnclosurePair) -> Tensor:
    """Return the fraction of the enclosure that neither shape covers."""
    enclosure = pair.enclosure_area
    return torch.where(enclosure > get_underflow_threshold(enclosure), 1 - ratio(pair.areas.union, enclosure), 0)


KINDS = (
    Kind("iou", curve=apply_iou_mode),
    Kind("iof", overlap=lambda pair: pair.iof),
    Kind("ios", overlap=lambda pair: pair.ios),
    Kind("dice", curve=lambda u: 2 * u / (1 + u)),
    Kind("tversky", overlap=compute_tversky_index),
    Kind("n-iou", defaults={"n": 9}),
    Kind("riou", curve=apply_rectified_curve),
    Kind("giou", ENCLOSURE_FAMILIES, penalty=compute_giou_penalty),
    Kind("n-giou", ENCLOSURE_FAMILIES, penalty=compute_giou_penalty, defaults={"n": 9}),
)
