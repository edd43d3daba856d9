"""Replaces the task-aligned assigner of Ultralytics' YOLO models."""

from typing import Any

import torch
from torch import Tensor

from ... import assign_task_aligned, convert
from ..config import nest_options
from ..rebinding import copy_with
from ..verification import IMAGE_SIZE, are_results_close, check_reproduced, make_grid_scene

_ASSIGNER_NAMES = "TaskAlignedAssigner", "RotatedTaskAlignedAssigner"


@torch.no_grad()
def assign_targets(original: Any, similarity: dict[str, Any], *args: Tensor) -> tuple[Tensor, ...]:
    """Return each anchor's label, box, soft labels, foreground flag and target index, as `original` does."""
    scores, pred, points, labels, targets, mask, strides = args
    if not targets.shape[1]:
        return tuple(original(*args))
    is_rotated = targets.shape[-1] == 5
    regions, min_strides = _compute_regions(original, targets, mask, is_rotated)
    indices, _, weights = assign_task_aligned(
        pred,
        scores,
        points,
        targets,
        labels[..., 0],
        mask=mask[..., 0] > 0,
        top_k=original.topk,
        alpha=original.alpha,
        beta=original.beta,
        conflicts="containing",
        max_positives=None if original.topk2 == original.topk else original.topk2,
        regions=regions,
        strides=strides,
        min_strides=min_strides,
        include_boundary=is_rotated,
        epsilon=original.eps,
        **nest_options(similarity),
    )
    is_positive, indices = indices >= 0, indices.clamp(min=0)
    anchor_labels = labels[..., 0].long().gather(1, indices)
    soft_labels = weights.new_zeros(scores.shape).scatter_(2, anchor_labels[..., None], weights[..., None])
    boxes = targets.gather(1, indices[..., None].expand(-1, -1, targets.shape[-1]))
    return anchor_labels, boxes, soft_labels, is_positive, indices


def check_assigner(branch: Any, similarity: dict[str, Any]) -> None:
    """Raise unless `assign_targets` reproduces the assigner of `branch`. Its rules change in patch releases."""
    original, name = branch.assigner, type(branch.assigner).__name__
    if name not in _ASSIGNER_NAMES:
        raise TypeError(
            f"use_assigner requires the network's assigner to be {' or '.join(_ASSIGNER_NAMES)}; got {name}"
        )

    def is_reproduced() -> bool:
        points, strides, pred, scores, targets, labels = make_grid_scene(original.stride, 3)
        if similarity["fmt"] == "xyxy":
            pred, targets = (convert(boxes[:, :4], "cxcywh", "xyxy") for boxes in (pred, targets))
        labels = labels[None, :, None].float()
        args = scores[None], pred[None], points, labels, targets[None], torch.ones_like(labels), strides
        # The original breaks ties at a soft label of 0 arbitrarily.
        results = assign_targets(original, similarity, *args), copy_with(original)(*args)
        actual, expected = ([soft, boxes / IMAGE_SIZE * soft.sum(-1)[..., None]] for _, boxes, soft, _, _ in results)
        return are_results_close(actual, expected)

    check_reproduced("ultralytics", name, is_reproduced)


def _compute_regions(original: Any, targets: Tensor, mask: Tensor, is_rotated: bool) -> tuple[Tensor, Tensor]:
    """Return the box that contains each target's candidates, and their minimum stride. `original` decides both."""
    if is_rotated:
        regions = targets.clone()
        return regions, original.widen_thin_boxes(regions[..., 2:4], mask)[..., 0]
    start, end = targets.chunk(2, -1)
    centers, sizes = (start + end) / 2, end - start
    min_strides = original.widen_thin_boxes(sizes, mask)[..., 0]  # it modifies `sizes`
    return torch.cat([centers - sizes / 2, centers + sizes / 2], -1), min_strides
