"""COCO: each detection, by descending score, takes the most similar free object, or else an ignored one."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ...geometry.formats import find_format
from ...search.sparse_pairs import Pairs
from ...utils.sorting import compute_run_ranks
from ..objects import compute_areas
from ..precision import Floats, Mask, Matching
from ..settings import validate_sizes
from .base import ClassMetrics, Protocol

_AREA_THRESHOLDS = 32.0**2, 96.0**2


class Coco(Protocol):
    name = "coco"
    option_validators: Mapping[str, Any] = {"sizes": validate_sizes}
    default_thresholds = tuple(percent / 100 for percent in range(50, 100, 5))
    reported_thresholds: tuple[float, ...] = 0.5, 0.75
    default_max_detections = 100.0
    recall_limits: tuple[int, ...] = 1, 10  # numbers of detections at which recall is also reported
    range_names = "small", "medium", "large"

    @cached_property
    def max_detections(self) -> float:
        """Under `"auto"`, the limit applies to axis-aligned boxes, unless a perfect detector would exceed it."""
        if self.settings.max_detections == "auto":
            groups = self.scene.class_groups[1].select(~self.ground_truth.table.iscrowd)
            is_crowded = compute_run_ranks(groups.ids).max(initial=0) >= self.default_max_detections
            if is_crowded or not find_format(self.scene.fmt).is_axis_aligned:
                return math.inf
        return super().max_detections

    @cached_property
    def matching(self) -> Matching:
        return self._match_objects(self.is_counted, self.is_required)

    @cached_property
    def is_counted(self) -> Mask:
        return self.is_kept

    @cached_property
    def is_reusable(self) -> Mask:
        return self.ground_truth.table.iscrowd | self.ground_truth.table.difficult

    def find_candidate_pairs(self) -> Pairs:
        return self.find_class_pairs(self.is_kept)

    def compute_sizes(self) -> tuple[tuple[float, ...], Floats, Floats] | None:
        """Return the two thresholds between the ranges, and the size of each detection and each target."""
        fmt = find_format(self.scene.fmt)
        thresholds = self.options.get("sizes", _AREA_THRESHOLDS if fmt.dimensions == 2 and fmt.compute_volume else ())
        if not thresholds:
            return None
        return thresholds, compute_areas(self.detections.table, fmt), compute_areas(self.ground_truth.table, fmt)

    def compute_class_metrics(self) -> ClassMetrics:
        average_precision, recall = self.integrate(self.matching)
        precisions, recalls = self.name_thresholds(average_precision), self._compute_limited_recalls()
        recalls["mar" if self.max_detections == math.inf else f"mar_{self.max_detections:.0f}"] = recall.mean(0)
        if sizes := self.compute_sizes():
            thresholds, detection_sizes, target_sizes = sizes
            for name, low, high in zip(
                self.range_names, (-math.inf, *thresholds), (*thresholds, math.inf), strict=True
            ):
                is_counted = self.is_counted & (detection_sizes >= low) & (detection_sizes <= high)
                is_required = self.is_required & (target_sizes >= low) & (target_sizes <= high)
                average_precision, recall = self.integrate(self._match_objects(is_counted, is_required))
                precisions[f"map_{name}"], recalls[f"mar_{name}"] = average_precision.mean(0), recall.mean(0)
        return precisions | recalls

    @cached_property
    def _candidates(self) -> Pairs:
        pairs = self.find_candidate_pairs()
        return self.sort_pairs(pairs, -pairs.values, -pairs.columns)  # of equal overlaps, the later object wins

    def _match_objects(self, is_counted: Mask, is_required: Mask) -> Matching:
        # No required object's match depends on the ignored objects, so all their pairs can come last.
        is_first = is_required.take(self._candidates.columns)
        order = np.append(np.flatnonzero(is_first), np.flatnonzero(~is_first))
        return self.match_pairs(self._candidates, order, self.is_reusable, is_counted, is_required)

    def _compute_limited_recalls(self) -> ClassMetrics:
        """A lower limit leaves the matches of the detections within it unchanged."""
        rows = self.matching.rows.compress(self.matching.is_true_positive)
        classes, ranks = self.detections.classes.take(rows), self.detection_ranks.take(rows)
        totals = self.count_objects(self.is_required) * self.level_count
        totals = np.where(totals > 0, totals, np.nan)
        return {f"mar_{n}": np.bincount(classes, ranks < n, self.class_count) / totals for n in self.recall_limits}
