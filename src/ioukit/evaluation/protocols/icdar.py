"""ICDAR 2015: each object in turn takes the first free detection. Neither classes nor scores are used."""

from functools import cached_property

import numpy as np

from ...utils.sorting import argsort_by
from ..batches import Batch, InputKeys
from ..precision import Matching
from ..settings import Settings
from .base import Protocol

_LABEL = "text"
_MAX_IGNORED_FRACTION = 0.5  # of a detection's area, inside one "do not care" object


class Icdar2015(Protocol):
    name = "icdar2015"
    keys = InputKeys(requires_labels=False)
    is_threshold_inclusive = False
    uses_scores = False

    def __init__(self, batch: Batch, fmt: str, settings: Settings) -> None:
        detections, ground_truth = (x._replace(labels=np.full(len(x.boxes), _LABEL)) for x in batch[1:3])
        super().__init__(batch._replace(detections=detections, ground_truth=ground_truth), fmt, settings)

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        has_class_thresholds = set(settings.iou_thresholds or ()) - {None}
        if settings.recall_points or settings.classes or has_class_thresholds:
            raise ValueError(
                f"the protocol {cls.name!r} has no curve and no classes, so it takes no recall_points, no classes "
                "and no iou_thresholds by class"
            )

    @cached_property
    def matching(self) -> Matching:
        rows, columns = self.scene.class_groups
        covered = self.shapes.find_overlaps(rows, columns.select(~self.is_required), _MAX_IGNORED_FRACTION, "iof")
        is_counted = self.is_kept.copy()
        is_counted[covered.rows[covered.values > _MAX_IGNORED_FRACTION]] = False
        pairs = self.sort_pairs(self.find_class_pairs(is_counted, self.is_required))
        order, is_reusable = argsort_by(pairs.columns, pairs.rows), np.zeros_like(self.is_required)
        return self.match_pairs(pairs, order, is_reusable, is_counted, self.is_required)
