"""Kinds that depend on the distances between the shapes' centers, sizes or corners.

similarity = curve(overlap) - penalty, where the overlap term defaults to the IoU.

- `UprightPair` is a pair of axis-aligned boxes. Its `overlap` is the intersection's size, not the overlap term.
- `pair.unit` is the power of two, usually 1, by which the pair's lengths were multiplied to keep them in range.
- `pair.aspect_gap` is the difference in `atan(w / h)`, and `pair.edge_gaps` are the differences in the four edges.
- `ratio(a, b)` is a / b, or 0 where b underflows. `saturating(a, b)` is a / b, capped at 1e6.
- `root(x)` and `power(x, p)` are √x and x ** p, with a gradient of 0 at x = 0.
"""

import math
from typing import Annotated, Any

import torch
from torch import Tensor

from ..geometry.formats import AXIS_ALIGNED_FAMILIES, Format
from ..geometry.numerics.safe_math import power, ratio, root, saturating
from ..geometry.numerics.vectors import sum_components
from ..geometry.shapes.axis_aligned import UprightPair
from ..geometry.shapes.pair import Pair
from .kind import CutoffDistance, Kind, OptionValues
from .options import Constraint, NonNegative, Positive, UnitInterval

_ImageSize = Annotated[
    Any, Constraint("(width, height), positive and in the boxes' units", lambda *sizes: min(sizes) > 0, length=2)
]


def compute_diou_penalty(pair: Pair) -> Tensor:
    return ratio(pair.distance_squared, pair.diameter_squared)


def compute_aspect_penalty(pair: UprightPair) -> Tensor:
    """Return CIoU's `alpha * v`. Its alpha is detached, and uses the plain IoU whatever the overlap term is."""
    v = 4 / math.pi**2 * pair.aspect_gap * pair.aspect_gap
    return ratio(v, 1 - pair.iou + v).detach() * v


def compute_ciou_penalty(pair: UprightPair, *, journal: bool = False) -> Tensor:
    """With `journal`, the aspect term applies only above an IoU of 0.5, as in the paper's journal version."""
    if journal:
        return compute_diou_penalty(pair) + torch.where(pair.iou > 0.5, compute_aspect_penalty(pair), 0)
    return compute_diou_penalty(pair) + compute_aspect_penalty(pair)


def compute_eiou_penalty(pair: UprightPair) -> Tensor:
    sizes = zip(pair.pred, pair.target, pair.enclosure, strict=True)
    w_error, h_error = (ratio(pred - target, enclosure) for pred, target, enclosure in sizes)
    return compute_diou_penalty(pair) + w_error * w_error + h_error * h_error


def compute_biou_penalty(pair: UprightPair, *, gamma_x: NonNegative = 1, gamma_y: NonNegative = 1) -> Tensor:
    """This is an interpretation: Su et al. (2024) name BIoU's terms without defining them."""
    center_term = gamma_x * pair.dx**2 + gamma_y * pair.dy**2
    return ratio(center_term + _compute_corner_distance_squared(pair), pair.diameter_squared)


def compute_diag_iou_penalty(pair: UprightPair) -> Tensor:
    """This interprets Diag-IoU as Su et al. (2024) give it, which is not the original paper's formula."""
    distance = root(_compute_size_distance_squared(pair))
    pred_ratio, target_ratio = (saturating(distance, root(w * w + h * h)) for w, h in (pair.pred, pair.target))
    return compute_diou_penalty(pair) + pred_ratio * target_ratio


def compute_miou_penalty(pair: UprightPair) -> Tensor:
    """Return the penalty of MIoU-C (Manhattan IoU). The enclosure is detached, or a larger box would lower it."""
    w, h = pair.enclosure
    ciou_penalty = ratio(pair.distance_squared, pair.diameter_squared.detach()) + compute_aspect_penalty(pair)
    return ciou_penalty + ratio(pair.dx.abs(), w.detach()) + ratio(pair.dy.abs(), h.detach())


def compute_mpdiou_penalty(pair: UprightPair, *, image_size: _ImageSize) -> Tensor:
    width, height = image_size
    corner_distance = root(_compute_corner_distance_squared(pair))
    image_diagonal = (width * width + height * height).sqrt() * pair.unit  # scaled like the pair's lengths
    return saturating(corner_distance, image_diagonal) ** 2


def compute_siou_penalty(pair: UprightPair, *, theta: Positive = 4) -> Tensor:
    gamma = 2 - ratio(2 * (pair.dx * pair.dy).abs(), pair.distance_squared)
    offsets = ratio(pair.dx, pair.enclosure.w), ratio(pair.dy, pair.enclosure.h)
    distance_cost = sum_components([_exponential_cdf(gamma * offset**2) for offset in offsets])
    shape_cost = sum_components([power(_exponential_cdf(error), theta) for error in _compute_size_errors(pair)])
    return (distance_cost + shape_cost) * 0.5


def compute_shape_iou_penalty(pair: UprightPair, *, scale: NonNegative = 0) -> Tensor:
    w, h = pair.target
    aspect = power(ratio(torch.minimum(w, h), torch.maximum(w, h)), scale)
    w_weight = torch.where(w + h > 0, 2 * torch.where(w > h, 1, aspect) / (1 + aspect), 1)  # 2 w^s / (w^s + h^s)
    h_weight = 2 - w_weight
    w_error, h_error = _compute_size_errors(pair)
    distance_cost = ratio(h_weight * pair.dx**2 + w_weight * pair.dy**2, pair.diameter_squared)
    shape_cost = _exponential_cdf(h_weight * w_error) ** 4 + _exponential_cdf(w_weight * h_error) ** 4
    return distance_cost + shape_cost * 0.5


def compute_ggiou(pair: UprightPair, *, alpha: UnitInterval, beta: Positive) -> Tensor:
    """Return an interpretation of the Gaussian-guided IoU, whose standard deviations use the intersection's sides."""
    offsets, intersection_size = (pair.dx, pair.dy), pair.overlap
    x, y = (saturating(offset.abs(), beta * side) for offset, side in zip(offsets, intersection_size, strict=True))
    return torch.where(pair.iou > 0, power(pair.iou, 1 - alpha) * (-0.5 * alpha * (x * x + y * y)).exp(), 0)


def compute_nwd(pair: UprightPair, *, constant: Positive = 12.8) -> Tensor:
    """Return the normalized Wasserstein distance. It depends on scale: `constant` is a typical size in input units."""
    distance = root(pair.distance_squared + _compute_size_distance_squared(pair) * 0.25)
    return (-saturating(distance, constant * pair.unit)).exp()  # `unit` scales `constant` like the pair's lengths


def _get_nwd_cutoff(threshold: float, fmt: Format, options: OptionValues) -> CutoffDistance:
    return CutoffDistance(0.0, -options["constant"] * math.log(threshold))


def _compute_corner_distance_squared(pair: UprightPair) -> Tensor:
    """Return the squared distance between the top-left corners plus that between the bottom-right corners."""
    return sum_components([difference * difference for difference in pair.edge_gaps])


def _compute_size_distance_squared(pair: UprightPair) -> Tensor:
    return (pair.pred.w - pair.target.w) ** 2 + (pair.pred.h - pair.target.h) ** 2


def _compute_size_errors(pair: UprightPair) -> list[Tensor]:
    """Return the absolute differences in width and in height, each relative to the larger value."""
    sizes = zip(pair.pred, pair.target, strict=True)
    return [ratio((pred - target).abs(), torch.maximum(pred, target)) for pred, target in sizes]


def _exponential_cdf(x: Tensor) -> Tensor:
    return 1 - (-x).exp()


KINDS = (
    Kind("diou", penalty=compute_diou_penalty),
    Kind("n-diou", penalty=compute_diou_penalty, defaults={"n": 9}),
    Kind("ciou", AXIS_ALIGNED_FAMILIES, penalty=compute_ciou_penalty),
    Kind("n-ciou", AXIS_ALIGNED_FAMILIES, penalty=compute_ciou_penalty, defaults={"n": 9}),
    Kind("eiou", AXIS_ALIGNED_FAMILIES, penalty=compute_eiou_penalty),
    Kind("biou", AXIS_ALIGNED_FAMILIES, penalty=compute_biou_penalty),
    Kind("diag-iou", AXIS_ALIGNED_FAMILIES, penalty=compute_diag_iou_penalty),
    Kind("miou", AXIS_ALIGNED_FAMILIES, penalty=compute_miou_penalty),
    Kind("mpdiou", AXIS_ALIGNED_FAMILIES, penalty=compute_mpdiou_penalty),
    Kind("siou", AXIS_ALIGNED_FAMILIES, penalty=compute_siou_penalty),
    Kind("shape-iou", AXIS_ALIGNED_FAMILIES, penalty=compute_shape_iou_penalty),
    Kind("ggiou", AXIS_ALIGNED_FAMILIES, overlap=compute_ggiou),
    Kind("nwd", AXIS_ALIGNED_FAMILIES, similarity=compute_nwd, get_cutoff=_get_nwd_cutoff),
)
