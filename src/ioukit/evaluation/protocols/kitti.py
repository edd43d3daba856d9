"""KITTI: 2-D, bird's-eye-view and 3-D AP at three difficulties, and the average orientation similarity (AOS)."""

import math
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ...conversion import convert
from ...geometry.formats import find_format
from ...search.sparse_pairs import Pairs
from ...utils.sorting import Indices, argsort_by
from ..batches import InputKeys
from ..overlaps import ShapePair
from ..precision import Floats, Mask, Matching, compute_class_mean
from ..settings import ClassThresholds, Settings
from .base import ClassMetrics, Protocol
from .kitti_sampling import Case

type _Cases = dict[tuple[int, int], Case]  # by threshold index and class index


class _Difficulty(NamedTuple):
    min_height: float
    max_occlusion: float
    max_truncation: float


_DIFFICULTIES = {"easy": _Difficulty(40, 0, 0.15), "moderate": _Difficulty(25, 1, 0.3), "hard": _Difficulty(25, 2, 0.5)}
_CLASS_THRESHOLDS = {"car": 0.7, "pedestrian": 0.5, "cyclist": 0.5}
_NEIGHBOR_CLASSES = {"car": "van", "pedestrian": "person_sitting"}  # whose objects are ignored rather than absent
_REGION_NAME = "dontcare"
_UNKNOWN_ALPHA = -10
_FOOTPRINT_COLUMNS = [0, 1, 3, 4, 6]


class Kitti(Protocol):
    name = "kitti"
    keys = InputKeys(attribute_shapes={"boxes_2d": (4,), "alpha": (), "truncated": (), "occluded": ()})
    is_threshold_inclusive = False
    default_recall_points = 40.0

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        if isinstance(settings.recall_points, tuple) or settings.recall_points == math.inf:
            raise ValueError("the protocol 'kitti' samples recall evenly, so recall_points must be a finite count")

    def resolve_thresholds(self, thresholds: ClassThresholds) -> Floats:
        """Unless the caller names others, only the benchmark's three classes are evaluated."""
        labels, names = self.scene.labels, [_normalize_label(label) for label in self.scene.labels]
        if len(set(names)) < len(names):
            raise ValueError(f"the labels {labels} differ only in letter case; spell each class in one way")
        self._class_indices = {name: index for index, name in enumerate(names)}
        given = {_normalize_label(label): values for label, values in (self.settings.iou_thresholds or {}).items()}
        uses_defaults = None not in given and all(len(values) == 1 for values in given.values())
        by_name = {name: (value,) for name, value in _CLASS_THRESHOLDS.items() if uses_defaults} | given
        is_selected = np.array([name in _CLASS_THRESHOLDS or name in given for name in names], bool)
        if not self.settings.classes and (is_selected.any() or None not in given):
            self.is_evaluated = is_selected
        self.is_evaluated &= np.array([name != _REGION_NAME for name in names], bool)
        if not self.is_evaluated.any() and set(names) - {_REGION_NAME}:
            raise ValueError(
                "the protocol 'kitti' has thresholds for the labels 'Car', 'Pedestrian' and 'Cyclist'; got "
                f"{labels[:10]}. Pass those names, or iou_thresholds"
            )
        by_label = {label: by_name[name] for label, name in zip(labels, names, strict=True) if name in by_name}
        return super().resolve_thresholds(by_label | {None: given[None]} if None in given else by_label or by_name)

    @cached_property
    def matching(self) -> Matching:
        """The first matching of the headline metric, which is the one that respects the scores."""
        parts = []
        for (level, _), case in self._headline_cases.items():
            is_unmatched = ~np.isin(case.region_pairs.rows, case.first_matches.rows)
            rows, columns, _ = Pairs.concatenate([case.first_matches, case.region_pairs.select(is_unmatched)])
            parts.append(Pairs(rows, columns, np.full(len(rows), level)).select(case.is_counted[rows]))
        pairs = Pairs.concatenate(parts)
        rows, columns, levels = pairs.select(argsort_by(pairs.values, self.scene.ranking.positions[pairs.rows]))
        is_small, is_required = self._apply_difficulty("moderate")
        is_hit = is_required[columns] & (self.detections.classes[rows] == self.ground_truth.classes[columns])
        return Matching(levels.astype(np.int64), rows, columns, is_hit, self.is_kept & ~is_small, is_required)

    def compute_class_metrics(self) -> ClassMetrics:
        headline, precisions, orientations = {}, {}, {}
        for view, difficulty in product(self._views, _DIFFICULTIES):
            is_headline = (view, difficulty) == ([*self._views][-1], "moderate")
            alphas = self._get_alphas() if view == "2d" else None
            cases = self._headline_cases if is_headline else self._make_cases(view, difficulty)
            average_precision, orientation_similarity = self._integrate_cases(cases, alphas=alphas)
            precisions[f"map_{view}_{difficulty}"] = average_precision.mean(0)
            if is_headline:
                headline = self.name_thresholds(average_precision)
            if alphas:
                orientations[f"aos_{difficulty}"] = orientation_similarity.mean(0)
        return headline | precisions | orientations

    def list_reported_levels(self) -> list[tuple[int, str]]:
        return super().list_reported_levels() if None in (self.settings.iou_thresholds or {}) else []

    def compute_resampled_map(self, image_weights: Indices) -> float:
        return compute_class_mean(self._integrate_cases(self._headline_cases, image_weights)[0].mean(0))

    @cached_property
    def _views(self) -> dict[str, ShapePair]:
        """The shapes of each view that the input allows. The last one decides the headline metric."""
        fmt, boxes_2d = find_format(self.scene.fmt), self.get_attribute_pair("boxes_2d")
        if fmt.is_axis_aligned and not boxes_2d:
            return {"2d": self.shapes}
        views = {"2d": ShapePair(*boxes_2d, "xyxy")} if boxes_2d else {}
        if fmt.name == "box3d":
            detections, targets = (x.reshape(-1, 7).take(_FOOTPRINT_COLUMNS, 1) for x in self.shapes[:2])
            views["bev"] = ShapePair(detections, targets, "cxcywh_rad")
        return views | {"bev" if fmt.dimensions == 2 else "3d": self.shapes}

    @cached_property
    def _heights(self) -> list[Floats] | None:
        shapes = self._views.get("2d")
        return shapes and [convert(x.reshape(-1, 4), shapes.fmt, "ltwh")[:, 3] for x in shapes[:2]]

    @cached_property
    def _is_region(self) -> Mask:
        is_region: Mask = self.ground_truth.table.iscrowd | self._mark_targets(_REGION_NAME)
        return is_region

    @cached_property
    def _overlaps(self) -> dict[str, tuple[Pairs, Pairs]]:
        """Each view's pairs with objects and with regions, of any classes: a small detection may match any object."""
        (rows, columns), threshold = self.scene.image_groups, self.thresholds[self.is_evaluated].min(initial=1)
        objects, regions = columns.select(~self._is_region), columns.select(self._is_region)
        return {
            view: (
                shapes.find_overlaps(rows, objects, threshold, self.settings.kind, self.settings.kind_options),
                # Where there are 2-D boxes, a region's other fields are placeholders.
                shapes.find_overlaps(rows, regions, threshold, "iof")
                if view == "2d" or "2d" not in self._views
                else Pairs.concatenate([]),
            )
            for view, shapes in self._views.items()
        }

    @cached_property
    def _headline_cases(self) -> _Cases:
        return self._make_cases([*self._views][-1], "moderate")

    def _get_alphas(self) -> tuple[Floats, Floats] | None:
        if "alpha" not in self.detections.table.attributes and len(self.is_kept):
            return None
        alphas = self.get_attribute_pair("alpha")
        return None if alphas is None or (alphas[0] == _UNKNOWN_ALPHA).any() else alphas

    def _mark_targets(self, name: str | None) -> Mask:
        is_named: Mask = self.ground_truth.classes == self._class_indices.get(name, -1)
        return is_named

    def _apply_difficulty(self, difficulty: str) -> tuple[Mask, Mask]:
        """Return whether each detection is too small to count, and whether each target is required."""
        limits, attributes = _DIFFICULTIES[difficulty], self.ground_truth.table.attributes
        is_required = self.is_required & (attributes.get("occluded", 0) <= limits.max_occlusion)
        is_required &= attributes.get("truncated", 0) <= limits.max_truncation
        if not self._heights:
            return np.zeros_like(self.is_kept), is_required
        return abs(self._heights[0]) < limits.min_height, is_required & (self._heights[1] > limits.min_height)

    def _make_cases(self, view: str, difficulty: str) -> _Cases:
        (pairs, region_pairs), (is_small, is_required) = self._overlaps[view], self._apply_difficulty(difficulty)
        cases = {}
        for name, index in self._class_indices.items():
            if self.is_evaluated[index]:
                is_in_class, is_target = self.detections.classes == index, self._mark_targets(name)
                is_counted = is_in_class & self.is_kept & ~is_small
                can_match = is_counted | is_small | (is_in_class & self.detections.table.difficult)
                can_be_matched = is_target | self._mark_targets(_NEIGHBOR_CLASSES.get(name))
                class_pairs = pairs.select(can_match[pairs.rows] & can_be_matched[pairs.columns])
                for level, threshold in enumerate(self.thresholds[index]):
                    objects, regions = (x.select(x.values > threshold) for x in (class_pairs, region_pairs))
                    cases[level, index] = Case(self.scene, objects, regions, is_counted, is_required & is_target)
        return cases

    def _integrate_cases(
        self, cases: _Cases, image_weights: Indices | None = None, alphas: tuple[Floats, Floats] | None = None
    ) -> Floats:
        """Return the average precision and the AOS, `(2, T, C)`."""
        count: Any = self.settings.recall_points or self.default_recall_points
        step_count, slots = (40, slice(None, None, 4)) if count == 11 else (int(count), slice(1, None))
        weights = np.ones(len(self.scene.images), np.int64) if image_weights is None else image_weights
        result = np.full((2, self.level_count, self.class_count), np.nan)
        for (level, index), case in cases.items():
            result[:, level, index] = case.sample_precision(step_count, weights, alphas)[:, slots].mean(1)
        return result


def _normalize_label(label: Any) -> Any:
    return label.lower() if isinstance(label, str) else label
