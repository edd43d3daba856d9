"""The kinds of `collision_loss`: the loss of one pair of intersecting shapes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..geometry.shapes.projection import AxisProjection, ProjectionMetric, ProjectionPair


def _compute_min_overlap(pair: ProjectionPair, metric: ProjectionMetric) -> Tensor:
    """Return the minimum of `metric` over the axes; 0 if one separates the shapes, or if two points have no axis."""
    minimum = pair.minimize_over_axes(metric)
    return torch.where((minimum > 0) & (minimum < math.inf), minimum, 0)


COLLISION_KINDS: dict[str, Callable[[ProjectionPair], Tensor]] = {
    "mgiou-": lambda pair: _compute_min_overlap(pair, AxisProjection.compute_giou),
    "depth": lambda pair: _compute_min_overlap(pair, AxisProjection.compute_depth) / pair.unit,
}
