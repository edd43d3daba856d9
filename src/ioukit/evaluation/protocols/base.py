"""What all protocols share: thresholds by class, the limit on detections, the overlaps, and average precision."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ...search.greedy_matching import match_greedily
from ...search.sparse_pairs import Groups, Pairs
from ...utils.sorting import Indices, argsort_by, compute_run_ranks, mark_run_starts
from ..batches import Batch, InputKeys
from ..overlaps import ShapePair
from ..precision import Floats, Mask, Matching, compute_average_precision, compute_class_mean
from ..scene import Scene
from ..settings import ClassThresholds, Settings, Thresholds

type ClassMetrics = dict[str, Floats]  # one value per class, by the metric's name


class Protocol:
    """One benchmark's rules, applied to one scene. A subclass sets the class attributes and defines `matching`.

    Attributes:
        thresholds: The ascending IoU thresholds of each class, `(C, T)`.
        is_evaluated: Whether each class is part of the result.
        shapes: The shapes whose overlap decides the headline metric.
    """

    name: ClassVar[str]
    keys: ClassVar[InputKeys] = InputKeys()
    option_validators: Mapping[str, Callable[[Any], Any]] = {}
    default_thresholds: ClassVar[Thresholds] = (0.5,)
    reported_thresholds: Thresholds = (0.5,)  # those of the defaults that get a metric of their own
    is_threshold_inclusive: ClassVar[bool] = True
    default_recall_points: ClassVar[float] = 101
    default_max_detections: ClassVar[float] = math.inf
    uses_scores: ClassVar[bool] = True

    def __init__(self, batch: Batch, fmt: str, settings: Settings) -> None:
        self.settings, self.options = settings, settings.protocol_options
        self.scene = scene = Scene(batch, fmt, settings.classes or ())
        self.detections, self.ground_truth = scene.detections, scene.ground_truth
        self.shapes = ShapePair(batch.detections.boxes, batch.ground_truth.boxes, fmt)
        self.has_scores, self.class_count = self.uses_scores and scene.has_scores, len(scene.labels)
        self.is_evaluated = np.isin(scene.labels, settings.classes or scene.labels)
        self.thresholds = self.resolve_thresholds(settings.iou_thresholds or {None: self.default_thresholds})
        self.level_count = self.thresholds.shape[1]

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        """Raise `ValueError` for a setting that this protocol cannot honor."""

    @cached_property
    def label_indices(self) -> dict[Any, int]:
        """The class index of each evaluated label."""
        return {label: index for index, label in enumerate(self.scene.labels) if self.is_evaluated[index]}

    @cached_property
    def matching(self) -> Matching:
        """The matches behind the headline metric."""
        raise NotImplementedError

    def compute_class_metrics(self) -> ClassMetrics:
        return self.name_thresholds(self.integrate(self.matching)[0])

    def summarize(self, class_metrics: ClassMetrics) -> dict[str, float]:
        return {name: compute_class_mean(values) for name, values in class_metrics.items()}

    def compute_resampled_map(self, image_weights: Indices) -> float:
        """Return the headline metric of a dataset that has each image as many times as its weight."""
        return compute_class_mean(self.integrate(self.matching, image_weights)[0].mean(0))

    def resolve_thresholds(self, thresholds: ClassThresholds) -> Floats:
        """Return the thresholds by class index. Only a class that cannot affect the result may lack them."""
        has_objects = self.is_evaluated & (np.bincount(self.ground_truth.classes, minlength=self.class_count) > 0)
        labels = [*np.array(self.scene.labels, object)[has_objects]]
        missing = [label for label in labels if label not in thresholds]
        if missing and (None not in thresholds or (len(thresholds) > 1 and missing == labels)):
            raise ValueError(
                f"iou_thresholds has no entry for the class {missing[0]!r}; its keys are {list(thresholds)}. Give the "
                "other classes' thresholds under the key None, or select classes with `classes`"
            )
        default = thresholds.get(None) or next(iter(thresholds.values()))
        return np.array([thresholds.get(label, default) for label in self.scene.labels]).reshape(-1, len(default))

    @cached_property
    def max_detections(self) -> float:
        limit = self.settings.max_detections
        if isinstance(limit, float):
            return limit
        return self.default_max_detections if self.has_scores else math.inf

    @cached_property
    def detection_ranks(self) -> NDArray[np.int32]:
        """Each detection's rank by score among those that share one limit. An ignored detection takes no rank."""
        groups = self.get_limit_groups().select(~self.detections.table.difficult)
        ranks = np.zeros(len(self.detections.images), np.int32)
        ranks[groups.indices] = compute_run_ranks(groups.ids)
        return ranks

    def get_limit_groups(self) -> Groups:
        return self.scene.class_groups[0]

    @cached_property
    def is_kept(self) -> Mask:
        """Whether each detection is of an evaluated class, within the limit, and not flagged `ignore`."""
        is_kept: Mask = self.is_evaluated.take(self.detections.classes) & ~self.detections.table.difficult
        return is_kept if self.max_detections == math.inf else is_kept & (self.detection_ranks < self.max_detections)

    @cached_property
    def is_required(self) -> Mask:
        """Whether each target is of an evaluated class, and neither a crowd nor difficult."""
        table = self.ground_truth.table
        is_required: Mask = self.is_evaluated.take(self.ground_truth.classes) & ~table.iscrowd & ~table.difficult
        return is_required

    def get_attribute_pair(self, key: str) -> tuple[Floats, Floats] | None:
        """Return the detections' and the targets' values of `key`, or None if neither has it."""
        tables = {"predictions": self.detections.table, "targets": self.ground_truth.table}
        if not any(key in table.attributes for table in tables.values()):
            return None
        for name, table in tables.items():
            if key not in table.attributes and len(table.boxes):
                raise ValueError(f"the {name} have no {key!r}; under {self.name!r}, pass it on both sides or neither")
        empty = np.empty((0, *self.keys.attribute_shapes[key]))
        return self.detections.table.attributes.get(key, empty), self.ground_truth.table.attributes.get(key, empty)

    def find_similar_pairs(self, rows: Groups, columns: Groups, threshold: float | None = None) -> Pairs:
        """Return the pairs of one group that reach `threshold` by the selected kind. The default is the lowest."""
        threshold = self.thresholds.min(initial=1) if threshold is None else threshold
        return self.shapes.find_overlaps(rows, columns, threshold, self.settings.kind, self.settings.kind_options)

    def find_class_pairs(self, row_mask: Mask, column_mask: Mask | None = None) -> Pairs:
        """Return the pairs of one image and class that may match. A crowd's similarity is the IoF of the detection."""
        (rows, columns), is_crowd = self.scene.class_groups, self.ground_truth.table.iscrowd
        rows, columns = rows.select(row_mask), columns if column_mask is None else columns.select(column_mask)
        crowd_pairs = self.shapes.find_overlaps(rows, columns.select(is_crowd), self.thresholds.min(initial=1), "iof")
        return Pairs.concatenate([self.find_similar_pairs(rows, columns.select(~is_crowd)), crowd_pairs])

    def sort_pairs(self, pairs: Pairs, *tie_keys: NDArray[Any]) -> Pairs:
        """Return `pairs` in the order of their detections' ranking, and for each detection by `tie_keys`.

        Each pair's value becomes the number of thresholds that it passes.
        """
        positions = self.scene.ranking.positions.take(pairs.rows)
        order = argsort_by(positions)
        is_first = mark_run_starts(positions.take(order))
        (ties,) = (~(is_first & np.roll(is_first, -1))).nonzero()  # most detections have a single pair
        tied = order.take(ties)
        order[ties] = tied.take(argsort_by(*(key.take(tied) for key in (positions, *tie_keys))))
        level_counts = self.count_levels(pairs.values, self.detections.classes.take(pairs.rows))
        return pairs._replace(values=level_counts).select(order)

    def count_levels(self, similarities: Floats, classes: Indices) -> Indices:
        """Return how many of the thresholds of its class each similarity passes."""
        compare = np.greater_equal if self.is_threshold_inclusive else np.greater
        counts: NDArray[Any] = np.zeros(len(classes), np.min_scalar_type(self.level_count))
        for thresholds in self.thresholds.T:
            counts += compare(similarities, thresholds[0] if len({*thresholds}) == 1 else thresholds.take(classes))
        return counts.astype(np.int64)

    def match_pairs(
        self, pairs: Pairs, order: Indices, is_reusable: Mask, is_counted: Mask, is_required: Mask
    ) -> Matching:
        """Match the result of `sort_pairs` greedily in `order`, at every threshold."""
        run_ids = mark_run_starts(pairs.rows).cumsum()  # in place of the rows, so that memory is read in sequence
        levels, indices = match_greedily(pairs._replace(rows=run_ids), order, pairs.values, is_reusable)
        rows, columns = pairs.rows.take(indices), pairs.columns.take(indices)
        return Matching(levels, rows, columns, is_required.take(columns), is_counted, is_required)

    def count_objects(self, is_required: Mask, image_weights: Indices | None = None) -> NDArray[Any]:
        weights = is_required if image_weights is None else is_required * image_weights.take(self.ground_truth.images)
        return np.bincount(self.ground_truth.classes, weights, self.class_count)

    def count_outcomes(self, matching: Matching, by_image: bool) -> Indices:
        """Return the true positives, false positives and false negatives of one level, by image or else by class."""
        detections, targets = (x.images if by_image else x.classes for x in (self.detections, self.ground_truth))
        hits = detections[matching.rows[matching.is_true_positive]]
        outcomes = hits, detections[matching.mark_false_positives()], targets[matching.mark_false_negatives()]
        size = len(self.scene.images) if by_image else self.class_count
        return np.stack([np.bincount(indices, minlength=size) for indices in outcomes])

    @cached_property
    def recall_points(self) -> Floats | None:
        points = self.settings.recall_points or self.default_recall_points
        if isinstance(points, tuple):
            return np.array(points)
        return None if points == math.inf else np.linspace(0, 1, int(points))

    def integrate(self, matching: Matching, image_weights: Indices | None = None) -> tuple[Floats, Floats]:
        """Return the average precision and the recall, by threshold and class."""
        return compute_average_precision(
            matching,
            self.scene.ranking,
            self.detections.classes,
            self.count_objects(matching.is_required, image_weights),
            self.level_count,
            self.recall_points,
            None if image_weights is None else image_weights.take(self.detections.images),
        )

    def name_thresholds(self, average_precision: Floats) -> ClassMetrics:
        """Return `"map"`, the mean over the thresholds, and such metrics as `"map_50"`."""
        named = {f"map_{suffix}": average_precision[level] for level, suffix in self.list_reported_levels()}
        return {"map": average_precision.mean(0)} | named

    def list_reported_levels(self) -> list[tuple[int, str]]:
        """Return the index and the percentage of each threshold that all classes share and that gets its own metric."""
        thresholds = self.settings.iou_thresholds or {None: self.default_thresholds}
        return [
            (level, f"{100 * values[0]:.10g}")
            for level, values in enumerate(zip(*thresholds.values(), strict=True))
            if len(set(values)) == 1 and (self.settings.iou_thresholds or values[0] in self.reported_thresholds)
        ]
