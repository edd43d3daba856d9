"""Adaptive training sample selection (ATSS)."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..frontend.arguments import validate_count
from ..geometry.numerics.vectors import dot, subtract
from ..search.pair_scores import Culling
from ..search.ranking import evaluate_selected, find_top_k
from ..utils.graph_breaks import run_uncompiled
from .arguments import validate_numbers
from .claims import resolve_claims
from .formulas import Candidate, get_similarity, get_similarity_inside, replace_nan
from .scene import IGNORED, PER_ANCHOR, Assignment, Scene, compute_point_bounds, evaluate_assigned


@run_uncompiled
def assign_atss(
    anchors: Any,
    targets: Any,
    *,
    level_sizes: Sequence[int],
    top_k: int = 9,
    margin: float = 0,
    mask: Any = None,
    anchor_mask: Any = None,
    fmt: str | None = None,
    kind: str = "iou",
    kind_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Assignment:
    """Assign anchors by adaptive training sample selection (ATSS), as MMDetection's `ATSSAssigner` does.

    A target's candidates are the `top_k` anchors of each level whose centers are nearest to its own. It claims those
    whose center it contains, and whose similarity reaches the candidates' mean plus their sample standard deviation.
    An anchor goes to its most similar claimant. A center is that of the bounding box.

    Args:
        anchors: The anchors of all levels in order, such as boxes `(A, 4)`.
        targets: The ground truth, such as boxes `(B, G, 4)`. Every argument's batch dimension is optional.
        level_sizes: The number of anchors in each level of the feature pyramid.
        top_k: The number of candidates per target and level.
        margin: How far inside the target a center must be. MMDetection uses 0.01.
        mask: Booleans `(B, G)`, False for padding.
        anchor_mask: Booleans `(B, A)`, False for an anchor to ignore. It is never a candidate.
        fmt: The coordinate format, as for `iou`.
        kind: The IoU variant, as for `iou`. A negative or NaN similarity counts as 0.
        kind_options: The kind's options, for those that have the name of a parameter.
        **options: The kind's options, as for `iou`.

    Returns:
        The assignment, with a weight of 1 for each positive anchor.

    Examples:
        >>> anchors = torch.tensor([[0.0, 0, 4, 4], [4, 0, 8, 4], [0, 4, 4, 8], [4, 4, 8, 8], [0, 0, 8, 8]])
        >>> ioukit.assign_atss(anchors, [[4, 0, 9, 4]], level_sizes=[4, 1]).indices
        tensor([-1,  0, -1, -1, -1])
    """
    top_k, margins = validate_count("top_k", top_k), validate_numbers(margin=margin)
    sizes = [validate_count("each of level_sizes", size, 0) for size in level_sizes]
    scene = Scene({"anchors": anchors, "targets": targets}, mask, fmt, kind, options, kind_options)
    scene.anchor_mask = scene.prepare_mask(anchor_mask, "anchor_mask", PER_ANCHOR)
    if sum(sizes) != (anchor_count := scene.shape[2]):
        raise ValueError(f"level_sizes sums to {sum(sizes)}, but there are {anchor_count} anchors")
    scene.add_centers("points", "anchors")
    scene.add_centers("centers", "targets")

    levels = pairwise(accumulate(sizes or [0], initial=0))
    candidates = torch.cat([_find_nearest(scene, start, stop, top_k) for start, stop in levels], -1)
    scores = scene.score_pairs(get_similarity, "anchors", "targets")
    # Relative to the highest one, so that equal similarities have a deviation of exactly 0.
    similarities, is_valid = evaluate_selected(scores, candidates), candidates >= 0
    offsets = (similarities - similarities.amax(-1, keepdim=True)) * is_valid
    counts = is_valid.sum(-1, keepdim=True)
    deviations = (offsets - offsets.sum(-1, keepdim=True) / counts) * is_valid
    variances = deviations.square().sum(-1, keepdim=True) / (counts - 1).clamp(min=1)
    claims = candidates.where(deviations >= variances.sqrt(), -1)

    priorities = scene.score_pairs(get_similarity_inside, "anchors", "targets", "points", **margins)
    indices, _ = resolve_claims(claims, evaluate_selected(priorities, claims), anchor_count)
    similarities = evaluate_assigned(scores, indices)
    return scene.make_result(
        indices if scene.anchor_mask is None else indices.where(scene.anchor_mask, IGNORED), similarities
    )


def _find_nearest(scene: Scene, start: int, stop: int, k: int) -> Tensor:
    """Return the indices of each target's `k` nearest anchors from `start` to `stop`, padded with -1."""
    centers, points = scene["centers"], scene["points"][:, start:stop]

    def compute_culling() -> Culling:
        """The radius affects only the speed. For evenly spread points, it encloses several times `k`."""
        low, high = points[0].nan_to_num(0, 0, 0).T.contiguous().aminmax(dim=1)
        radius = (high - low).max().item() * (k / (stop - start)) ** (1 / len(low))
        return Culling(compute_point_bounds(centers, radius * 1.01), compute_point_bounds(points), -radius * radius)

    mask = scene.anchor_mask
    scores = scene.score_pairs(
        _compute_proximity, "centers", "points", minimum=-math.inf, compute_culling=compute_culling
    )
    scores = scores._replace(
        operands=[centers, points, *scores.operands[2:]],
        shape=(*scores.shape[:2], stop - start),
        column_mask=None if mask is None else mask[:, start:stop],
    )
    indices = find_top_k(scores, min(k, stop - start) or 1).indices
    return (indices + start).where(indices >= 0, -1)


def _compute_proximity(pair: Candidate) -> Tensor:
    offset = subtract(pair.points, pair.centers)
    return replace_nan(-dot(offset, offset))
