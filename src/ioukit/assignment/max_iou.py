"""Assignment by thresholds on each anchor's highest similarity."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..kinds.options import Positive
from ..search.pair_scores import Maxima
from ..search.ranking import find_column_maxima, rank_pairs
from ..utils.graph_breaks import run_uncompiled
from .arguments import validate_choice, validate_flag, validate_numbers
from .claims import resolve_claims
from .formulas import Candidate, get_similarity
from .scene import BACKGROUND, IGNORED, PER_ANCHOR, PER_TARGET, Assignment, Scene


@run_uncompiled
def assign_max_iou(
    anchors: Any,
    targets: Any,
    *,
    positive_threshold: float,
    negative_threshold: float,
    low_quality: str | None = "anchor",
    low_quality_threshold: float = 0,
    promote_ties: bool = True,
    mask: Any = None,
    anchor_mask: Any = None,
    fmt: str | None = None,
    kind: str = "iou",
    kind_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Assignment:
    """Assign each anchor to its most similar target, as Faster R-CNN and RetinaNet do.

    This is torchvision's `Matcher` and MMDetection's `MaxIoUAssigner`, without their IoU matrix. An anchor between the
    two thresholds is ignored. A negative or NaN similarity counts as 0.

    Args:
        anchors: Anchors or proposals, such as boxes `(A, 4)` or `(B, A, 4)`.
        targets: The ground truth, such as boxes `(B, G, 4)`. Every argument's batch dimension is optional.
        positive_threshold: An anchor whose highest similarity reaches it is positive.
        negative_threshold: An anchor whose highest similarity is below it is background.
        low_quality: Each target also promotes its most similar anchor to a positive, unless this is None or it
            overlaps no anchor. With `"anchor"`, that anchor takes its own most similar target, as in torchvision. With
            `"target"`, it takes the last target that promotes it, as in MMDetection and SSD.
        low_quality_threshold: The similarity that a promotion requires: MMDetection's `min_pos_iou`.
        promote_ties: Whether a target promotes all anchors that tie for its maximum, or only the first.
        mask: Booleans `(B, G)`, False for padding.
        anchor_mask: Booleans `(B, A)`, False for an anchor to ignore. It takes no part in a target's maximum.
        fmt: The coordinate format, as for `iou`.
        kind: The IoU variant, as for `iou`.
        kind_options: The kind's options, for those that have the name of a parameter.
        **options: The kind's options, as for `iou`.

    Returns:
        The assignment, with a weight of 1 for each positive anchor.

    Examples:
        >>> anchors = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 9], [5, 5, 9, 9]])
        >>> ioukit.assign_max_iou(anchors, [[0, 0, 4, 4]], positive_threshold=0.5, negative_threshold=0.4).indices
        tensor([ 0, -2, -1])
    """
    validate_numbers(Positive, positive_threshold=positive_threshold)
    validate_numbers(negative_threshold=negative_threshold, low_quality_threshold=low_quality_threshold)
    if negative_threshold > positive_threshold:
        raise ValueError(f"negative_threshold, {negative_threshold}, exceeds positive_threshold, {positive_threshold}")
    if low_quality is not None:
        low_quality = validate_choice("low_quality", low_quality, "anchor", "target")
    promote_ties = validate_flag("promote_ties", promote_ties)
    scene = Scene({"anchors": anchors, "targets": targets}, mask, fmt, kind, options, kind_options)
    scene.anchor_mask = scene.prepare_mask(anchor_mask, "anchor_mask", PER_ANCHOR)

    scores = scene.score_pairs(get_similarity, "anchors", "targets", compute_culling=scene.get_similarity_culling())
    best_anchors, (similarities, best_targets) = rank_pairs(scores, int(low_quality is not None), True)
    is_background = similarities < negative_threshold
    if not negative_threshold:  # an image without targets is still background
        is_background |= not scene.shape[1] if scene.mask is None else ~scene.mask.any(1, keepdim=True)
    indices = best_targets.where(similarities >= positive_threshold, torch.where(is_background, BACKGROUND, IGNORED))
    if low_quality is not None:
        promoters = _find_promoters(scene, best_anchors, low_quality_threshold, promote_ties)
        indices = (best_targets if low_quality == "anchor" else promoters).where(promoters >= 0, indices)
    if scene.anchor_mask is not None:
        indices = indices.where(scene.anchor_mask, IGNORED)
    return scene.make_result(indices, similarities)


def _find_promoters(scene: Scene, best_anchors: Maxima, threshold: float, promote_ties: bool) -> Tensor:
    """Return for each anchor the last target that promotes it, or -1."""
    maxima, (_, target_count, anchor_count) = best_anchors.values[..., 0], scene.shape
    priorities = torch.arange(1, target_count + 1, dtype=maxima.dtype, device=maxima.device)
    priorities = priorities * ((maxima > 0) & (maxima >= threshold))
    if not promote_ties:
        return resolve_claims(best_anchors.indices, priorities[..., None], anchor_count)[0]
    scene.add_intermediate("maximum", maxima, PER_TARGET)
    scene.add_intermediate("priority", priorities, PER_TARGET)
    names, compute_culling = ("anchors", "targets", "maximum", "priority"), scene.get_similarity_culling()
    return find_column_maxima(scene.score_pairs(_prioritize_ties, *names, compute_culling=compute_culling)).indices


def _prioritize_ties(pair: Candidate) -> Tensor:
    return torch.where(pair.similarity >= pair.maximum, pair.priority, 0)
