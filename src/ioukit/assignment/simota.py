"""SimOTA, and RTMDet's dynamic soft label assignment."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compiler.formula import Components, Formula, ItemShape
from ..frontend.arguments import validate_count
from ..geometry.numerics.vectors import all_of, dot, subtract
from ..kinds.options import Positive
from ..runtime.dispatch import evaluate
from ..search.pair_scores import Culling
from ..search.ranking import find_column_maxima, find_top_k
from ..utils.graph_breaks import run_uncompiled
from .arguments import validate_choice, validate_numbers
from .claims import reassign_contested, resolve_claims
from .formulas import Candidate, get_similarity, replace_nan
from .scene import PER_ANCHOR, PER_TARGET, Assignment, Scene, compute_point_bounds, evaluate_assigned

_DEFAULT_CENTER_RADII = {"center": 1.5, "inside": 2.5, "soft": 3.0}
_PENALTY = 2.0**20  # a factor, since adding it would round away the differences between costs
_MAX_PRIOR_EXPONENT = 30  # beyond it, the soft prior grows linearly so as not to overflow
_CULLED_PRIOR_EXPONENT = 2  # a pair with a soft prior above 10 ** this is rarely among the cheapest
_SLACK = 0.999  # loosens a bound, to cover rounding error
_MIN_LOGARITHM = -100  # as in `binary_cross_entropy`


@run_uncompiled
def assign_simota(
    pred: Any,
    class_scores: Any,
    points: Any,
    strides: Any,
    targets: Any,
    target_labels: Any,
    *,
    prior: str = "center",
    center_radius: float | None = None,
    centers: Any = None,
    class_cost: str = "bce",
    top_k: int = 10,
    class_weight: float = 1,
    similarity_weight: float = 3,
    epsilon: float = 1e-8,
    mask: Any = None,
    fmt: str | None = None,
    kind: str = "iou",
    kind_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Assignment:
    """Assign anchor points by simplified optimal transport (SimOTA), as YOLOX does, or by RTMDet's dynamic soft label.

    A pair costs `class_weight * class cost - similarity_weight * log(similarity + epsilon)`, plus its prior. Each
    target claims its k cheapest valid anchors, where k is the sum of its `top_k` highest similarities to valid anchors,
    rounded down and at least 1. An anchor with several claims goes to its cheapest target, claimant or not.

    | `prior` | An anchor is valid if, for any target, it is | The prior of a pair |
    |---|---|---|
    | `"center"` | In the center region | Prohibitive outside the center region |
    | `"inside"` | In the center region or the target | Prohibitive unless in both |
    | `"soft"` | In the target | `10 ** (center distance / stride - center_radius)` |

    Args:
        pred: The decoded predictions, such as boxes `(B, A, 4)`. Every argument's batch dimension is optional.
        class_scores: The predicted probabilities, `(B, A, C)`.
        points: The anchor points, `(A, 2)` or `(A, 3)`, in the coordinates of the shapes.
        strides: Each anchor's stride, `(A,)`.
        targets: The ground truth, such as boxes `(B, G, 4)`.
        target_labels: Its classes, `(B, G)`, from 0 to C - 1.
        prior: `"center"` as in YOLOX, `"inside"` as in MMDetection, or `"soft"` as in RTMDet.
        center_radius: Half the side of the square center region, in strides. It defaults to 1.5, 2.5 or 3, by `prior`.
        centers: The targets' centers, `(B, G, 2)` or `(B, G, 3)`. They default to those of their bounding boxes.
        class_cost: Summed over the classes: `"bce"`, the binary cross-entropy against the one-hot label; or
            `"quality_focal"`, RTMDet's quality focal loss against that label times the similarity.
        top_k: The number of similarities that determine k, and so the largest k.
        class_weight: The weight of the class cost.
        similarity_weight: The weight of the similarity's cost.
        epsilon: It keeps the cost of a similarity of 0 finite.
        mask: Booleans `(B, G)`, False for padding.
        fmt: The coordinate format, as for `iou`.
        kind: The IoU variant, as for `iou`. A negative or NaN similarity counts as 0.
        kind_options: The kind's options, for those that have the name of a parameter.
        **options: The kind's options, as for `iou`.

    Returns:
        The assignment, whose weights equal its similarities.

    Examples:
        >>> pred, scores = torch.tensor([[0.0, 0, 4, 8], [0, 0, 4, 5], [4, 4, 8, 8]]), torch.full((3, 1), 0.5)
        >>> points, targets = torch.tensor([[1.0, 1], [3, 3], [6, 6]]), torch.tensor([[0.0, 0, 4, 4]])
        >>> indices, similarities, weights = ioukit.assign_simota(pred, scores, points, [2, 2, 2], targets, [0])
        >>> indices, weights
        (tensor([-1,  0, -1]), tensor([0.0000, 0.8000, 0.0000]))
    """
    top_k, prior = validate_count("top_k", top_k), validate_choice("prior", prior, *_DEFAULT_CENTER_RADII)
    class_cost = validate_choice("class_cost", class_cost, "bce", "quality_focal")
    center_radius = _DEFAULT_CENTER_RADII[prior] if center_radius is None else center_radius
    region = validate_numbers(center_radius=center_radius) | {"prior": prior}
    weights = validate_numbers(class_weight=class_weight, similarity_weight=similarity_weight)
    weights |= validate_numbers(Positive, epsilon=epsilon)
    scene = Scene({"pred": pred, "targets": targets}, mask, fmt, kind, options, kind_options)
    table = scene.add_class_scores(class_scores, target_labels)
    scene.add_operand("points", points, PER_ANCHOR, (scene.fmt.dimensions,))
    scene.add_operand("strides", strides, PER_ANCHOR)
    if centers is None:
        scene.add_centers("centers", "targets")
    else:
        scene.add_operand("centers", centers, PER_TARGET, (scene.fmt.dimensions,))
    names = "targets", "centers", "points", "strides"

    def bound_anchors(radius: float) -> Tensor:
        return compute_point_bounds(scene["points"], scene["strides"] * (radius / _SLACK))

    def cull_validity() -> Culling:
        bounds = compute_point_bounds(scene["centers"])
        bounds = bounds if prior == "center" else bounds.fmin(scene.compute_bounds("targets"))
        return Culling(bounds, bound_anchors(0 if prior == "soft" else center_radius), 0)

    def cull_costs() -> Culling:
        if prior == "inside" and similarities.compute_culling:  # a small target contains too few points
            target_bounds, pred_bounds, _ = similarities.compute_culling()
            min_cost = (max(-similarity_weight * math.log(epsilon), 0) * _SLACK + 1) * _PENALTY
            return Culling(target_bounds, pred_bounds.fmin(compute_point_bounds(scene["points"])), -min_cost)
        radius = center_radius + _CULLED_PRIOR_EXPONENT * (prior == "soft")
        min_cost = 10.0**_CULLED_PRIOR_EXPONENT if prior == "soft" else _PENALTY
        return Culling(compute_point_bounds(scene["centers"]), bound_anchors(radius), -min_cost)

    validity = scene.score_pairs(_test_validity, *names, compute_culling=cull_validity, **region)
    scene.anchor_mask = find_column_maxima(validity).indices >= 0
    similarities = scene.score_pairs(
        get_similarity, "anchors", "targets", compute_culling=scene.get_similarity_culling()
    )
    top_k = min(top_k, scene.shape[2]) or 1
    counts = find_top_k(similarities, top_k).values.sum(-1).clamp(1, top_k).long()

    background_costs = _sum_background_costs(table, scene.anchor_mask, class_cost)
    scene.add_intermediate("background_cost", background_costs, PER_ANCHOR)
    gains = scene.score_pairs(
        _compute_gain,
        *("anchors", *names, "background_cost", "class_score"),
        minimum=-math.inf,
        compute_culling=cull_costs,
        class_cost=class_cost,
        **region,
        **weights,
    )
    claims = find_top_k(gains, top_k, counts).indices
    indices = reassign_contested(*resolve_claims(claims, (claims >= 0).to(scene.dtype), scene.shape[2]), gains)
    values = evaluate_assigned(similarities, indices)
    return scene.make_result(indices, values, values.clone())


def _test_validity(pair: Candidate) -> Tensor:
    if pair.prior == "center":
        is_valid = _is_central(pair)
    else:
        is_valid = pair.is_inside if pair.prior == "soft" else pair.is_inside | _is_central(pair)
    return is_valid.to(pair.strides.dtype)


def _compute_gain(pair: Candidate) -> Tensor:
    """Return the negated cost."""
    score, similarity = pair.class_score, pair.similarity.clamp(max=1)
    label = similarity if pair.class_cost == "quality_focal" else 1
    other_classes = pair.background_cost - _compute_class_cost(score, 0, pair.class_cost)
    class_cost = other_classes + _compute_class_cost(score, label, pair.class_cost)
    cost = pair.class_weight * class_cost - pair.similarity_weight * (similarity + pair.epsilon).log()
    cost = torch.where(cost < 0, 0, cost)  # the culling relies on it, and rounding could violate it
    if pair.prior == "soft":
        offset = subtract(pair.points, pair.centers)
        exponent = dot(offset, offset).sqrt() / pair.strides - pair.center_radius
        excess = (exponent - _MAX_PRIOR_EXPONENT).relu()
        return replace_nan(-cost - (exponent.clamp(max=_MAX_PRIOR_EXPONENT) * math.log(10)).exp() * (1 + excess))
    is_preferred = _is_central(pair) if pair.prior == "center" else _is_central(pair) & pair.is_inside
    return replace_nan(-torch.where(is_preferred, cost, (cost + 1) * _PENALTY))


def _is_central(pair: Candidate) -> Tensor:
    return all_of([x.abs() < pair.center_radius * pair.strides for x in subtract(pair.points, pair.centers)])


def _compute_class_cost(score: Tensor, label: Tensor | int, class_cost: str) -> Tensor:
    """Return the cost of one class. It is NaN if `score` is not a probability."""

    def log(x: Tensor) -> Tensor:
        return torch.where(x == 0, _MIN_LOGARITHM, x.log())

    if isinstance(label, int):
        cost = -log(score if label else 1 - score)
    else:
        cost = -label * log(score) - (1 - label) * log(1 - score)
    return cost if class_cost == "bce" else cost * (score - label) ** 2


@dataclass(frozen=True)
class _BackgroundCostFormula(Formula):
    """The cost of one class score against the label 0."""

    class_cost: str

    @property
    def name(self) -> str:
        return f"the class cost {self.class_cost!r}"

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return ((),)

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        return (_compute_class_cost(operands[0][0], 0, self.class_cost),)


def _sum_background_costs(class_scores: Tensor, is_valid: Tensor, class_cost: str) -> Tensor:
    """Return each valid anchor's class cost as background. A pair's class cost differs from it in one term."""

    def sum_costs(scores: Tensor) -> Tensor:
        return evaluate(_BackgroundCostFormula(class_cost), [scores], (), (*scores.shape[:-1], 1))[..., 0]

    if not class_scores.is_cpu:  # selecting the valid anchors would synchronize
        return sum_costs(class_scores)
    costs = sum_costs(class_scores.expand(len(is_valid), -1, -1)[is_valid])
    return costs.new_zeros(is_valid.shape).masked_scatter_(is_valid, costs)
