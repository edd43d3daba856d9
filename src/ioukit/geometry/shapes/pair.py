"""Base classes for pairs of shapes that have an exact intersection."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...compiler.hints import where_likely
from ..numerics.safe_math import divide_lengths, ratio
from ..numerics.vectors import all_of, sum_components
from .projection import ProjectionPair

_AREA_TOLERANCE = 2.0**-44  # relative, and above the rounding error of an area in float64


class Areas(NamedTuple):
    """Areas or volumes, in a common unit that avoids overflow. Only their ratios are meaningful."""

    pred: Tensor
    target: Tensor
    overlap: Tensor  # of the intersection

    @property
    def union(self) -> Tensor:
        return self.pred + self.target - self.overlap

    def clamp_hull_area(self, hull_area: Tensor) -> Tensor:
        """Return `hull_area`, raised to `union` where rounding left it smaller. Its gradient is unchanged."""
        return hull_area + (self.union - hull_area).relu().detach()


class Pair(ProjectionPair):
    """A batch of predictions and targets, as a kind's functions receive it. Each attribute has one value per pair."""

    @property
    @abstractmethod
    def distance_squared(self) -> Tensor:
        """The squared distance between the centers."""

    @property
    @abstractmethod
    def diameter_squared(self) -> Tensor:
        """The squared diameter of both shapes together: DIoU's c²."""

    @property
    @abstractmethod
    def areas(self) -> Areas: ...

    @abstractmethod
    def scale_shapes(self, factor: Tensor) -> Self:
        """Return the pair with each shape scaled by `factor` about its own center."""

    @cached_property
    def iou(self) -> Tensor:
        return ratio(self.areas.overlap, self.areas.union)

    @cached_property
    def iof(self) -> Tensor:
        """The intersection divided by the prediction's area."""
        return ratio(self.areas.overlap, self.areas.pred)

    @cached_property
    def ios(self) -> Tensor:
        """The intersection divided by the smaller of the two areas."""
        pred, target, overlap = self.areas
        smaller, mean = torch.minimum(pred, target), (pred + target) * 0.5
        # Equal shapes get the mean of both one-sided gradients, even if their areas were rounded differently.
        is_tie = mean - smaller < _AREA_TOLERANCE * mean
        return ratio(overlap, torch.where(is_tie, mean + (smaller - mean).detach(), smaller))


class EnclosurePair(Pair):
    """A pair that also has an enclosing box or convex hull."""

    @property
    @abstractmethod
    def enclosure_area(self) -> Tensor:
        """GIoU's C, in the unit of `areas`."""


def compute_negative_size_penalty(pred_sizes: Sequence[Tensor], target_sizes: Sequence[Tensor]) -> Tensor:
    """Return `deficit / (deficit + sum(target_sizes))`, where `deficit` sums the magnitudes of negative `pred_sizes`.

    Its gradient is nonzero at a size of 0, so that a prediction that is a point grows.
    """
    deficit = sum_components([torch.where(size > 0, 0, -size) for size in pred_sizes])
    is_valid, zero = all_of([size > 0 for size in pred_sizes]), torch.zeros_like(deficit)
    return where_likely(is_valid, zero, divide_lengths(deficit, deficit + sum_components(target_sizes)))
