"""The result of `average_precision`: COCO's summary metrics."""

import math
from typing import Any, NamedTuple

from .result import Evaluation


class Scores(NamedTuple):
    """COCO's twelve detection metrics, in the order of pycocotools' `stats`, and the counts behind them.

    Each metric is from 0 to 1, and is the mean over the classes that have ground truth for it. A metric without any
    ground truth is NaN.

    Attributes:
        ap: Mean average precision (mAP) over the IoU thresholds 0.50, 0.55, ..., 0.95, also written mAP50-95.
        ap50: mAP at the IoU threshold 0.50.
        ap75: mAP at the IoU threshold 0.75.
        ap_small: `ap` for small objects. The `sizes` argument of `average_precision` sets the area or volume
            thresholds between small, medium and large.
        ap_medium: `ap` for medium objects.
        ap_large: `ap` for large objects.
        ar1: Average recall (AR) over the same IoU thresholds, with 1 detection per image and class.
        ar10: AR with 10 detections per image and class.
        ar: AR with `max_detections` detections per image and class: COCO's AR100.
        ar_small: `ar` for small objects.
        ar_medium: `ar` for medium objects.
        ar_large: `ar` for large objects.
        objects: The number of ground truth objects that are neither crowds nor difficult.
        detections: The number of detections within `max_detections`.
        classes: The `Scores` of each class, by label. In those per-class `Scores`, `classes` is None.
        max_detections: The limit that was applied per image and class, or `math.inf`.
    """

    ap: float = math.nan
    ap50: float = math.nan
    ap75: float = math.nan
    ap_small: float = math.nan
    ap_medium: float = math.nan
    ap_large: float = math.nan
    ar1: float = math.nan
    ar10: float = math.nan
    ar: float = math.nan
    ar_small: float = math.nan
    ar_medium: float = math.nan
    ar_large: float = math.nan
    objects: int = 0
    detections: int = 0
    classes: "dict[Any, Scores] | None" = None
    max_detections: float = math.inf

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> "Scores":
        """Return the twelve metrics of an `evaluation` by COCO's protocol. Those that it lacks are NaN."""
        limit = evaluation.max_detections
        names = "map map_50 map_75 map_small map_medium map_large mar_1 mar_10".split()  # noqa: SIM905
        names += ["mar" if limit == math.inf else f"mar_{limit:.0f}", "mar_small", "mar_medium", "mar_large"]

        def make_scores(metrics: dict[str, float], *other_fields: Any) -> Scores:
            return cls._make([*(metrics.get(name, math.nan) for name in names), *other_fields, limit])

        object_counts, detection_counts = evaluation.object_counts, evaluation.detection_counts
        classes = {
            label: make_scores(metrics, object_counts[label], detection_counts[label], None)
            for label, metrics in evaluation.class_metrics.items()
        }
        return make_scores(evaluation.metrics, sum(object_counts.values()), sum(detection_counts.values()), classes)

    def figures(self) -> dict[str, float]:
        """Return the twelve metrics from `ap` to `ar_large` as a dict, for logging."""
        return {name: getattr(self, name) for name in self._fields[: self._fields.index("objects")]}
