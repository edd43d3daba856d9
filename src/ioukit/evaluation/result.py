"""The result of `evaluate_detections`: the metrics, and on demand what explains them."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..utils.sorting import Indices, argsort_by
from . import bootstrap, errors
from .bootstrap import ConfidenceInterval
from .curves import OperatingPoint, PrecisionRecallCurve, compute_curves
from .errors import ConfusionMatrix, ErrorBreakdown
from .precision import Matching, compute_rates
from .protocols import Protocol

_FALSE_POSITIVE, _IGNORED = -1, -2


class ImageErrors(NamedTuple):
    """The outcomes in one image. `image_index` is its position in the input, and `image_id` may be None."""

    image_index: int
    image_id: Any
    true_positives: int
    false_positives: int
    false_negatives: int


class Evaluation:
    """The metrics of one evaluation, with methods that explain them. It can be pickled.

    Where a method takes `iou_threshold`, that is one of the evaluation's thresholds, and by default each class's
    lowest. `score_threshold` keeps the detections that reach it, and is by default that of `find_best_f1`.

    Attributes:
        protocol: The protocol's name.
        metrics: Fractions from 0 to 1, by name. `"map"` is the headline: a mean over the classes that have objects.
            Without scores, they are `"precision"`, `"recall"` and `"f1"`. One that has no objects to measure is NaN.
        class_metrics: The metrics of each class, by label.
        object_counts: The number of objects that had to be detected, by label.
        detection_counts: The number of detections that the protocol kept, by label.
        iou_thresholds: The ascending thresholds, by label.
        max_detections: The limit that was applied, or `math.inf`.
    """

    def __init__(self, protocol: Protocol) -> None:
        self._protocol, self.protocol, self.max_detections = protocol, protocol.name, protocol.max_detections
        if protocol.has_scores:
            class_metrics = protocol.compute_class_metrics()
            self.metrics = protocol.summarize(class_metrics)
        else:
            class_metrics, self.metrics = _compute_unscored_metrics(protocol)
        rows = np.array([*class_metrics.values()]).T.tolist()
        self.class_metrics = self._key_by_label([dict(zip(class_metrics, row, strict=True)) for row in rows])
        self.object_counts = self._key_by_label(
            protocol.count_objects(protocol.matching.is_required).astype(int).tolist()
        )
        kept_classes = protocol.detections.classes.compress(protocol.is_kept)
        self.detection_counts = self._key_by_label(np.bincount(kept_classes, minlength=protocol.class_count).tolist())
        self.iou_thresholds = self._key_by_label([*map(tuple, protocol.thresholds.tolist())])

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name}={value:.4f}" for name, value in self.metrics.items())
        return f"Evaluation(protocol={self.protocol!r}, {metrics})"

    def compute_curves(self, iou_threshold: float | None = None) -> dict[Any, PrecisionRecallCurve]:
        """Return the precision-recall curve of each class, by label."""
        protocol, matching = self._protocol, self._select_matches(iou_threshold)
        orders = np.split(protocol.scene.ranking.order, protocol.scene.ranking.class_starts[1:])[:-1]
        object_counts = protocol.count_objects(matching.is_required)
        return self._key_by_label(compute_curves(matching, protocol.detections.table.scores, orders, object_counts))

    def compute_pooled_curve(self, iou_threshold: float | None = None) -> PrecisionRecallCurve:
        """Return the precision-recall curve of all classes' detections and objects together."""
        protocol, matching = self._protocol, self._select_matches(iou_threshold)
        scores, object_counts = protocol.detections.table.scores, matching.is_required.sum(keepdims=True)
        return compute_curves(matching, scores, [protocol.scene.score_order], object_counts)[0]

    def find_best_f1(self, iou_threshold: float | None = None) -> OperatingPoint:
        """Return the one score threshold for all classes that maximizes the F1 of the pooled curve."""
        return self.compute_pooled_curve(iou_threshold).find_best_f1()

    def list_matches(self, iou_threshold: float | None = None) -> list[Indices]:
        """Return an array for each image, with one element for each of its detections.

        That is the index of its target if it is a true positive, -1 if it is a false positive, and -2 if it is ignored.
        """
        images, matching = self._protocol.scene.images, self._select_matches(iou_threshold)
        object_starts = np.cumsum([0, *(image.object_count for image in images)])
        rows, columns = matching.rows[matching.is_true_positive], matching.columns[matching.is_true_positive]
        matches = np.where(matching.mark_false_positives(), _FALSE_POSITIVE, _IGNORED)
        matches[rows] = columns - object_starts[self._protocol.detections.images[rows]]
        return np.split(matches, np.cumsum([image.detection_count for image in images], dtype=int))[:-1]

    def compute_confusion_matrix(
        self, iou_threshold: float | None = None, score_threshold: float | None = None
    ) -> ConfusionMatrix:
        """Return the confusion matrix. Its diagonal has the protocol's true positives."""
        matching = self._select_confident_matches(iou_threshold, score_threshold)
        return errors.compute_confusion_matrix(self._protocol, self._find_level(iou_threshold), matching)

    def find_worst_images(
        self, count: int = 10, iou_threshold: float | None = None, score_threshold: float | None = None
    ) -> list[ImageErrors]:
        """Return at most `count` images, by descending number of false positives plus false negatives."""
        if count < 0:
            raise ValueError(f"count must not be negative; got {count}")
        matching, images = self._select_confident_matches(iou_threshold, score_threshold), self._protocol.scene.images
        outcomes = self._protocol.count_outcomes(matching, by_image=True)
        error_counts = outcomes[1:].sum(0)
        order = argsort_by(-error_counts)[: min(count, np.count_nonzero(error_counts))]
        return [ImageErrors(index, images[index].id, *outcomes[:, index].tolist()) for index in order.tolist()]

    def analyze_errors(self, iou_threshold: float | None = None) -> ErrorBreakdown:
        """Return TIDE's breakdown: the count of each type of error, and the mAP that it costs."""
        if not self._protocol.has_scores:
            raise ValueError("analyze_errors measures errors by mAP, which needs scores and a protocol that uses them")
        return errors.analyze_errors(self._protocol, self._find_level(iou_threshold))

    def estimate_interval(
        self, baseline: "Evaluation | None" = None, *, confidence: float = 0.95, resamples: int = 1000, seed: int = 0
    ) -> ConfidenceInterval:
        """Return a bootstrap confidence interval over the images for `"map"`, or for `"f1"` without scores.

        Args:
            baseline: Another detector's evaluation of the same targets. If given, the interval is of the paired
                difference, this one's metric minus the baseline's. An interval that excludes 0 marks a real difference.
            confidence: The confidence level.
            resamples: The number of resampled datasets.
            seed: The seed of the resampling.
        """
        if not isinstance(baseline, Evaluation | None):
            raise TypeError(f"baseline must be an Evaluation; got {type(baseline).__name__}")
        other = None if baseline is None else baseline._protocol
        return bootstrap.estimate_interval(self._protocol, other, confidence, resamples, seed)

    def _key_by_label[T](self, class_values: list[T]) -> dict[Any, T]:
        return {label: class_values[index] for label, index in self._protocol.label_indices.items()}

    def _find_level(self, iou_threshold: float | None) -> int:
        if iou_threshold is None:
            return 0
        thresholds = self._protocol.thresholds[self._protocol.is_evaluated]
        levels = np.flatnonzero(np.isclose(thresholds, iou_threshold, rtol=0, atol=1e-6).all(0))
        if not levels.size:
            raise ValueError(
                f"iou_threshold must be one at which all classes were evaluated; got {iou_threshold}, and they have "
                f"{sorted({*self.iou_thresholds.values()})}"
            )
        return int(levels[0])

    def _select_matches(self, iou_threshold: float | None) -> Matching:
        return self._protocol.matching.select_level(self._find_level(iou_threshold))

    def _select_confident_matches(self, iou_threshold: float | None, score_threshold: float | None) -> Matching:
        matching = self._select_matches(iou_threshold)
        if score_threshold is None and not self._protocol.has_scores:
            return matching
        if score_threshold is None:
            score_threshold = self.find_best_f1(iou_threshold).score_threshold
        if math.isnan(score_threshold) or not self._protocol.scene.has_scores:
            raise ValueError(
                f"score_threshold must be a number, and needs predictions with scores; got {score_threshold}"
            )
        is_confident = self._protocol.detections.table.scores >= score_threshold
        matches = (field[is_confident[matching.rows]] for field in matching[:4])
        return Matching._make([*matches, matching.is_counted & is_confident, matching.is_required])


def _compute_unscored_metrics(protocol: Protocol) -> tuple[dict[str, Any], dict[str, float]]:
    """Return precision, recall and F1 by class and pooled: at the lowest threshold, and at each of several given."""
    has_several = protocol.settings.iou_thresholds and protocol.level_count > 1
    suffixes = [(level, f"_{suffix}") for level, suffix in protocol.list_reported_levels() if has_several]
    class_metrics, metrics = {}, {}
    for level, suffix in (0, ""), *suffixes:
        hits, false_positives, misses = protocol.count_outcomes(protocol.matching.select_level(level), by_image=False)
        class_rates = compute_rates(hits, false_positives, hits + misses)
        for name, value in compute_rates(hits.sum(), false_positives.sum(), (hits + misses).sum()).items():
            class_metrics[name + suffix], metrics[name + suffix] = class_rates[name], float(value)
    return class_metrics, metrics
