"""Kinds that model a rotated box or an ellipse as a 2-D Gaussian. Each is in closed form, without matrices.

Σp and Σg are the covariances of the prediction and the target (ground truth). In the formulas, a and b are the
half-sizes of a `RelativePose`'s reference, and c and d those of its other shape.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from ..compiler.formula import has_float64
from ..compiler.hints import where_likely
from ..geometry.formats import FORMATS, Format
from ..geometry.numerics.safe_math import ratio, root, saturating
from ..geometry.numerics.vectors import dot, multiply, sum_components
from ..geometry.shapes.relative_pose import RelativePose
from ..geometry.shapes.rotated import OrientedPair
from .kind import CutoffDistance, Kind, KindFunction, OptionValues
from .options import NonNegative, Positive

_Transform = Literal["log1p", "sqrt", "none"]
_Direction = Literal["pred-target", "target-pred", "mean", "max", "min"]

_FAMILIES = "rotated", "ellipse"
_SMOOTH_L1_BETA = 1 / 9


def compute_gwd_similarity(
    pair: OrientedPair, *, normalize: bool = True, fun: _Transform = "log1p", tau: NonNegative = 0
) -> Tensor:
    """Return 1 minus the Gaussian Wasserstein distance loss."""
    a, b, _, _, cos, sin, c, d = _clamp_min_size(pair.relative_pose) if normalize else pair.relative_pose
    # tr Σp + tr Σg - 2 √(...), as a difference of squares divided by a sum, to avoid cancellation near a match.
    aligned, swapped = (_sum_squares(a - x, b - y) * _sum_squares(a + x, b + y) for x, y in ((c, d), (d, c)))
    cross_term = root(_sum_squares(cos * (a * c + b * d), sin * (a * d + b * c)))
    covariance_term = ratio(cos * cos * aligned + sin * sin * swapped, _sum_squares(a, b, c, d) + 2 * cross_term)
    normalizer = 2 * root(root(a * b * c * d)) if normalize else pair.unit
    return 1 - _convert_distance_to_loss(ratio(root(pair.distance_squared + covariance_term), normalizer), fun, tau)


def _get_gwd_cutoff(threshold: float, fmt: Format, options: OptionValues) -> CutoffDistance:
    """GWD's normalizer is at most the sum of the radii divided by √2."""
    distance = _convert_similarity_to_distance(threshold, options)
    return CutoffDistance(distance / math.sqrt(2)) if options["normalize"] else CutoffDistance(0.0, distance)


def compute_kld_similarity(
    pair: OrientedPair,
    *,
    direction: _Direction = "pred-target",
    factor: Positive = 1,
    sqrt: bool = False,
    fun: _Transform = "log1p",
    tau: NonNegative = 1,
) -> Tensor:
    """Return 1 minus the Kullback-Leibler divergence loss."""
    pose = _clamp_min_size(pair.relative_pose)
    if direction in ("pred-target", "target-pred"):
        distance = _compute_kl_divergence(pose.invert() if direction == "pred-target" else pose)
    else:
        forward, reverse = _compute_kl_divergence(pose.invert()), _compute_kl_divergence(pose)
        if direction == "mean":
            distance = (forward + reverse) * 0.5
        else:
            distance = torch.maximum(forward, reverse) if direction == "max" else torch.minimum(forward, reverse)
    return 1 - _convert_distance_to_loss(root(factor * distance) if sqrt else factor * distance, fun, tau)


def _get_kld_cutoff(threshold: float, fmt: Format, options: OptionValues) -> CutoffDistance:
    """In either direction, the divergence is at least (center distance / one shape's radius)² / 2."""
    distance = _convert_similarity_to_distance(threshold, options)
    return CutoffDistance(math.sqrt(2 * (distance * distance if options["sqrt"] else distance) / options["factor"]))


def compute_kfiou(pair: OrientedPair) -> Tensor:
    """Return the Kalman filter IoU, which is at most 1/3 and does not depend on the centers."""
    pred_area, target_area, mismatch = _compute_determinants(pair.relative_pose)
    product_area = ratio(pred_area * target_area, root(4 * pred_area * target_area + mismatch))
    return ratio(product_area, pred_area + target_area - product_area)


def compute_kfiou_loss(pair: OrientedPair, kfiou: Tensor, *, fun: Literal["none", "ln", "exp"] = "none") -> Tensor:
    """Return a smooth L1 loss of the centers plus the loss that `fun` makes of `kfiou`.

    There are no anchors to encode the centers against, so the offset is divided by the root of the target's area.
    """
    size = root(pair.target.w * pair.target.h)
    offsets = (saturating(x.abs(), size) for x in (pair.dx, pair.dy))
    beta = _SMOOTH_L1_BETA
    center_loss = sum_components([torch.where(x < beta, x * x * (0.5 / beta), x - 0.5 * beta) for x in offsets])
    shape_loss = -(kfiou + 1e-6).log() if fun == "ln" else (1 - kfiou).exp() - 1 if fun == "exp" else 1 - kfiou
    return center_loss + shape_loss


def compute_probiou(
    pair: OrientedPair, *, mode: Literal["hellinger", "bhattacharyya"] = "hellinger", added_variance: NonNegative = None
) -> Tensor:
    """Return 1 minus the Hellinger or the Bhattacharyya distance."""
    pose = pair.relative_pose
    if added_variance is not None:  # a half-size s has the variance s² / 3
        added_square = 3 * added_variance * pair.unit * pair.unit
        pose = pose.map_half_sizes(lambda size: root(size * size + added_square))
    if mode == "bhattacharyya":
        pose = _clamp_min_size(pose)
    pred_area, target_area, mismatch = _compute_determinants(pose)
    determinant = 4 * pred_area * target_area + mismatch
    quadratic_forms = [_sum_squares(p.half_h * p.x, p.half_w * p.y) for p in (pose, pose.invert())]
    center_term = ratio(0.75 * sum_components(quadratic_forms), determinant)
    determinant_ratio = ratio(4 * pred_area * target_area, determinant)
    if mode == "bhattacharyya":
        return 1 - (center_term - 0.5 * torch.where(determinant_ratio > 0, determinant_ratio, 1).log())
    # 1 - coefficient * exp(-center_term), as two terms that avoid cancellation near a match.
    coefficient = root(determinant_ratio)
    hellinger = root(ratio(mismatch, determinant * (1 + coefficient)) - coefficient * (-center_term).expm1())
    rounding_excess = (hellinger.detach() - 1).relu()  # a clamp to 1 would zero the gradient
    return torch.where(coefficient > 0, 1 - (hellinger - rounding_excess), 0)


def _get_probiou_cutoff(threshold: float, fmt: Format, options: OptionValues) -> CutoffDistance:
    """The Bhattacharyya distance is at least 3/4 (center distance / sum of the radii)²."""
    distance = 1 - threshold if options["mode"] == "bhattacharyya" else -math.log(1 - (1 - threshold) ** 2)
    radius_factor = math.sqrt(distance / 0.75)
    return CutoffDistance(radius_factor, radius_factor * 2 * math.sqrt(3 * (options["added_variance"] or 0)))


def _compute_kl_divergence(pose: RelativePose) -> Tensor:
    """Return KL(other ‖ reference)."""
    a, b, x, y, cos, sin, c, d = pose
    (x, ca, da), (y, cb, db) = multiply((x, c, d), ratio(1, a)), multiply((y, c, d), ratio(1, b))  # ca is c / a
    area_ratio = torch.where(a > 0, ca * db, 1)
    return 0.5 * _sum_squares(x, y, cos * (ca - db), sin * (da - cb)) + ((area_ratio - 1) - area_ratio.log()).relu()


def _compute_determinants(pose: RelativePose) -> tuple[Tensor, Tensor, Tensor]:
    """Return √|Σp|, √|Σg| and |Σp + Σg| - 4 √|Σp| √|Σg|, with the half-sizes as the standard deviations."""
    a, b, _, _, cos, sin, c, d = pose
    pred, target = a * b, c * d
    return pred, target, _sum_squares(pred - target, cos * (a * d - b * c), sin * (a * c - b * d))


def _clamp_min_size(pose: RelativePose) -> RelativePose:
    """Return `pose` with each half-size at least a tiny fraction of the pair's extent, to keep a distance finite."""
    lengths = pose.half_w, pose.half_h, pose.other_half_w, pose.other_half_h, pose.x.abs(), pose.y.abs()
    extent = sum_components(lengths)
    dtype = torch.float64 if has_float64(extent.device) else extent.dtype  # also on a kernel's float32 path
    min_size = extent.detach() * torch.finfo(dtype).eps ** 0.75
    return pose.map_half_sizes(lambda size: where_likely(size > min_size, size, min_size))


def _convert_distance_to_loss(distance: Tensor, fun: _Transform, tau: Tensor) -> Tensor:
    """Return `1 - 1 / (tau + fun(distance))` if `tau >= 1`, and otherwise `fun(distance)`, as MMRotate does."""
    loss = distance.log1p() if fun == "log1p" else root(distance) if fun == "sqrt" else distance
    return torch.where(tau >= 1, 1 - 1 / (tau.clamp(min=1) + loss), loss)


def _convert_similarity_to_distance(similarity: float, options: OptionValues) -> float:
    """Return the distance that `_convert_distance_to_loss` maps to `1 - similarity`."""
    fun, tau = options["fun"], options["tau"]
    loss: float = max(1 / similarity - tau, 0) if tau >= 1 else 1 - similarity
    return math.expm1(min(loss, 700)) if fun == "log1p" else loss * loss if fun == "sqrt" else loss


def _sum_squares(*terms: Tensor) -> Tensor:
    return dot(terms, terms)


def _make_kind(name: str, similarity: KindFunction, **fields: Any) -> Kind:
    formats = [fmt.name for fmt in FORMATS.values() if fmt.family in _FAMILIES]
    return Kind(name, _FAMILIES, similarity=similarity, float32_formats=formats, **fields)


KINDS = (
    _make_kind("gwd", compute_gwd_similarity, get_cutoff=_get_gwd_cutoff),
    _make_kind("kld", compute_kld_similarity, get_cutoff=_get_kld_cutoff),
    _make_kind("kfiou", compute_kfiou, unweighted_loss=compute_kfiou_loss),
    _make_kind("probiou", compute_probiou, get_cutoff=_get_probiou_cutoff),
)
