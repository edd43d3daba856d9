"""Kinds that weight each pair's loss by the quality of its prediction: Focal-EIoU, Wise-IoU and Powerful-IoU."""

from typing import Annotated, Any

from torch import Tensor

from ..geometry.formats import AXIS_ALIGNED_FAMILIES
from ..geometry.numerics.safe_math import power, ratio, saturating
from ..geometry.shapes.axis_aligned import UprightPair
from ..geometry.shapes.pair import Pair
from .distance import compute_eiou_penalty
from .kind import Kind, KindFunction
from .options import Constraint, NonNegative, Positive

_AboveOne = Annotated[Any, Constraint("a number above 1", lambda x: x > 1)]


def compute_focal_factor(pair: Pair, *, gamma: NonNegative = 0.5) -> Tensor:
    return power(pair.iou.detach(), gamma)


def compute_focal_weight(pair: Pair, mean_factor: Tensor, *, gamma: NonNegative = 0.5) -> Tensor:
    return ratio(compute_focal_factor(pair, gamma=gamma), mean_factor)


def compute_detached_iou_loss(pair: Pair) -> Tensor:
    return 1 - pair.iou.detach()


def compute_wiou_v1_weight(pair: Pair) -> Tensor:
    """Return Wise-IoU's distance attention. The diameter is detached, or a larger box would lower the loss."""
    return ratio(pair.distance_squared, pair.diameter_squared.detach()).exp()


def compute_wiou_v2_weight(pair: Pair, mean_loss: Tensor, *, gamma: NonNegative = 0.5) -> Tensor:
    """Return the weight of v1 times the monotonic focusing coefficient."""
    return compute_wiou_v1_weight(pair) * power(saturating(compute_detached_iou_loss(pair), mean_loss), gamma)


def compute_wiou_v3_weight(pair: Pair, mean_loss: Tensor, *, alpha: _AboveOne = 1.9, delta: Positive = 3) -> Tensor:
    """Return the weight of v1 times the non-monotonic focusing coefficient."""
    outlier_degree = saturating(compute_detached_iou_loss(pair), mean_loss)
    coefficient: Tensor = outlier_degree * (1 / delta) * ((delta - outlier_degree) * alpha.log()).exp()
    return compute_wiou_v1_weight(pair) * coefficient


def compute_piou_penalty(pair: UprightPair) -> Tensor:
    return 1 - (-(_compute_edge_error(pair) ** 2)).exp()


def compute_piou_v2_weight(pair: UprightPair, *, lam: Positive = 1.3) -> Tensor:
    """Not detached, as published. It decays for distant boxes, where its gradient moves them further away."""
    z = lam * (-_compute_edge_error(pair)).exp()
    weight: Tensor = 3 * z * (-z * z).exp()
    return weight


def _compute_edge_error(pair: UprightPair) -> Tensor:
    """Return the mean absolute difference of the four edges, each relative to the target's size."""
    left, top, right, bottom = (difference.abs() for difference in pair.edge_gaps)
    return (saturating(left + right, pair.target.w) + saturating(top + bottom, pair.target.h)) * 0.25


def _make_running_mean_kind(name: str, weight: KindFunction) -> Kind:
    return Kind(name, AXIS_ALIGNED_FAMILIES, weight=weight, statistic=compute_detached_iou_loss, has_running_mean=True)


KINDS = (
    Kind(
        "focal-eiou",
        AXIS_ALIGNED_FAMILIES,
        penalty=compute_eiou_penalty,
        weight=compute_focal_weight,
        statistic=compute_focal_factor,
    ),
    Kind("wiou-v1", AXIS_ALIGNED_FAMILIES, weight=compute_wiou_v1_weight),
    _make_running_mean_kind("wiou-v2", compute_wiou_v2_weight),
    _make_running_mean_kind("wiou-v3", compute_wiou_v3_weight),
    Kind("piou", AXIS_ALIGNED_FAMILIES, penalty=compute_piou_penalty),
    Kind("piou-v2", AXIS_ALIGNED_FAMILIES, penalty=compute_piou_penalty, weight=compute_piou_v2_weight),
)
