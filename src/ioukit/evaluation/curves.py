"""Precision-recall curves, and the score threshold with the best F1."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..utils.sorting import Indices, mark_run_starts
from .precision import Floats, Matching, compute_rates


class OperatingPoint(NamedTuple):
    """The result of keeping the detections whose score is at least `score_threshold`."""

    score_threshold: float
    precision: float
    recall: float
    f1: float


class PrecisionRecallCurve(NamedTuple):
    """Precision and recall, not interpolated, at each distinct score of the detections that are not ignored.

    Attributes:
        scores: The score thresholds, in descending order.
        precision: The precision of the detections that reach each threshold.
        recall: Their recall, or NaN if there are no objects.
    """

    scores: Floats
    precision: Floats
    recall: Floats

    @property
    def f1(self) -> Floats:
        """The harmonic mean of `precision` and `recall`."""
        return 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, np.finfo(float).tiny)

    def find_best_f1(self) -> OperatingPoint:
        """Return the point with the highest F1. Without a true positive, its threshold is -inf."""
        if not (self.f1 > 0).any():
            recall = float(self.recall[0]) if len(self.recall) else 0.0
            return OperatingPoint(-math.inf, 0.0, recall, recall)
        index = self.f1.argmax()
        return OperatingPoint(*(float(values[index]) for values in (*self, self.f1)))


def compute_curves(
    matching: Matching, scores: Floats, orders: list[Indices], object_counts: NDArray[Any]
) -> list[PrecisionRecallCurve]:
    """Return a curve for each of `orders`, which lists detections by descending score. `matching` has one level."""
    is_false_positive, is_true_positive = matching.mark_false_positives(), np.zeros(len(scores), bool)
    is_true_positive[matching.rows] = matching.is_true_positive
    curves = []
    for order, object_count in zip(orders, object_counts, strict=True):
        rows = order[is_true_positive[order] | is_false_positive[order]]
        is_last = mark_run_starts(scores[rows][::-1])[::-1]  # no threshold separates equal scores
        true_positives, false_positives = (x[rows].cumsum()[is_last] for x in (is_true_positive, is_false_positive))
        rates = compute_rates(true_positives, false_positives, object_count)
        curves.append(PrecisionRecallCurve(scores[rows][is_last], rates["precision"], rates["recall"]))
    return curves
