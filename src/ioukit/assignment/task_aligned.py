"""Task-aligned assignment."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import Tensor

from ..compiler.hints import zero_where
from ..frontend.arguments import validate_count
from ..geometry.numerics.safe_math import power
from ..search.pair_scores import Culling
from ..search.ranking import evaluate_selected, find_top_k
from ..utils.graph_breaks import run_uncompiled
from .arguments import validate_choice, validate_flag, validate_numbers
from .claims import compute_soft_labels, reassign_contested, resolve_claims
from .formulas import Candidate, get_similarity_inside, keep_positive
from .scene import PER_ANCHOR, PER_TARGET, Assignment, Scene, compute_point_bounds, evaluate_assigned


@run_uncompiled
def assign_task_aligned(
    pred: Any,
    class_scores: Any,
    points: Any,
    targets: Any,
    target_labels: Any,
    *,
    top_k: int = 13,
    alpha: float = 1,
    beta: float = 6,
    candidates: str = "inside",
    conflicts: str = "claimants",
    max_positives: int | None = None,
    regions: Any = None,
    strides: Any = None,
    min_strides: Any = None,
    margin: float = 0,
    include_boundary: bool = False,
    epsilon: float = 0,
    mask: Any = None,
    fmt: str | None = None,
    kind: str = "iou",
    kind_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Assignment:
    """Assign anchor points by task alignment learning (TAL), as TOOD, PP-YOLOE and YOLOv8 do.

    Each target claims the `top_k` anchors inside it with the highest positive metric `t = s**alpha * u**beta`. There,
    `s` is the anchor's score for the target's class, and `u` is the similarity of its prediction to the target.

    Args:
        pred: The decoded predictions, such as boxes `(B, A, 4)`. Every argument's batch dimension is optional.
        class_scores: The predicted probabilities, `(B, A, C)`.
        points: The anchor points, `(A, 2)` or `(A, 3)`, in the coordinates of the shapes.
        targets: The ground truth, such as boxes `(B, G, 4)`.
        target_labels: Its classes, `(B, G)`, from 0 to C - 1.
        top_k: The number of anchors that a target claims.
        alpha: The exponent of the class score.
        beta: The exponent of the similarity.
        candidates: `"inside"` takes the top k of the anchors inside the target. `"all"` takes the top k of all anchors,
            and then drops those outside.
        conflicts: An anchor with several claims goes to the most similar of its `"claimants"`, or of all targets
            `"containing"` it.
        max_positives: If set, each target then keeps only that many anchors, by their metric.
        regions: Shapes, one per target, that decide in place of `targets` which points are inside.
        strides: Each anchor's stride, `(A,)`, for `min_strides`.
        min_strides: `(B, G)`. A point whose stride is below a target's minimum is not inside it.
        margin: How far from the boundary a point must be to be inside.
        include_boundary: Whether a point at exactly that distance is inside.
        epsilon: It is added to the denominator of the soft labels.
        mask: Booleans `(B, G)`, False for padding.
        fmt: The coordinate format, as for `iou`.
        kind: The IoU variant, as for `iou`. A negative or NaN similarity counts as 0.
        kind_options: The kind's options, for those that have the name of a parameter, such as `alpha`.
        **options: The kind's options, as for `iou`.

    Returns:
        The assignment. A weight is the soft label `t * max(u) / (max(t) + epsilon)`, with the maxima over the positive
            anchors of the same target.

    Examples:
        >>> pred, scores = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 8], [4, 4, 8, 8]]), torch.full((3, 1), 0.5)
        >>> points, targets = torch.tensor([[1.0, 1], [3, 3], [6, 6]]), torch.tensor([[0.0, 0, 4, 4]])
        >>> indices, similarities, weights = ioukit.assign_task_aligned(pred, scores, points, targets, [0], beta=2)
        >>> indices, weights
        (tensor([ 0,  0, -1]), tensor([1.0000, 0.2500, 0.0000]))
    """
    top_k, exponents = validate_count("top_k", top_k), validate_numbers(alpha=alpha, beta=beta)
    max_positives = None if max_positives is None else validate_count("max_positives", max_positives)
    candidates = validate_choice("candidates", candidates, "inside", "all")
    conflicts = validate_choice("conflicts", conflicts, "claimants", "containing")
    boundary = validate_numbers(margin=margin) | {
        "include_boundary": validate_flag("include_boundary", include_boundary)
    }
    epsilon = validate_numbers(epsilon=epsilon)["epsilon"]
    if (strides is None) != (min_strides is None):
        raise TypeError("strides and min_strides must be passed together")
    shapes = {"pred": pred, "targets": targets} | ({} if regions is None else {"regions": regions})
    scene = Scene(shapes, mask, fmt, kind, options, kind_options)
    scene.add_class_scores(class_scores, target_labels)
    scene.add_operand("points", points, PER_ANCHOR, (scene.fmt.dimensions,))
    names = ["anchors", "targets", "points", *["regions"] * (regions is not None)]
    if strides is not None:
        scene.add_operand("strides", strides, PER_ANCHOR)
        scene.add_operand("min_strides", min_strides, PER_TARGET)
        names += "strides", "min_strides"

    @cache
    def compute_culling() -> Culling:
        region_bounds = scene.compute_bounds("targets" if regions is None else "regions")
        return Culling(region_bounds, compute_point_bounds(scene["points"]), 0)

    if candidates == "inside":
        metrics = scene.score_pairs(
            _compute_metric_inside, *names, "class_score", compute_culling=compute_culling, **exponents, **boundary
        )
    else:
        culling = scene.get_similarity_culling()
        metrics = scene.score_pairs(_compute_metric, *names[:2], "class_score", compute_culling=culling, **exponents)
    similarities = scene.score_pairs(get_similarity_inside, *names, compute_culling=compute_culling, **boundary)
    _, target_count, anchor_count = scene.shape
    claims = find_top_k(metrics, min(top_k, anchor_count) or 1).indices
    indices, is_contested = resolve_claims(claims, evaluate_selected(similarities, claims), anchor_count)
    if conflicts == "containing":
        indices = reassign_contested(indices, is_contested, similarities)
    values = evaluate_assigned(similarities, indices), evaluate_assigned(metrics, indices)
    return scene.make_result(*compute_soft_labels(indices, *values, target_count, max_positives, epsilon))


def _compute_metric(pair: Candidate) -> Tensor:
    """It is 0 without a positive similarity or with a NaN score, even if that factor's exponent is 0."""
    metric = power(pair.class_score, pair.alpha) * power(pair.similarity, pair.beta)
    return keep_positive(metric + pair.class_score * 0).where(pair.similarity > 0, 0)


def _compute_metric_inside(pair: Candidate) -> Tensor:
    return zero_where(~pair.is_inside, _compute_metric(pair))
