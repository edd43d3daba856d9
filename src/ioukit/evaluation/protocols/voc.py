"""Pascal VOC and DOTA: a detection tries only its most similar object, even if that one is difficult or taken."""

import math
from functools import cached_property

import numpy as np

from ...conversion import convert
from ...geometry.formats import find_format
from ...kinds.options import Option
from ...utils.sorting import mark_run_starts
from ..batches import Batch
from ..overlaps import ShapePair
from ..precision import Matching
from ..settings import Settings
from .base import Protocol

_MAX_NORMALIZED_COORDINATE = 1.5


class _BestObjectProtocol(Protocol):
    default_recall_points = 11.0

    @cached_property
    def matching(self) -> Matching:
        # These datasets have no crowds. Those of other datasets absorb the remaining detections, as in COCO.
        pairs, table = self.find_class_pairs(self.is_kept), self.ground_truth.table
        pairs = self.sort_pairs(pairs, table.iscrowd.take(pairs.columns), -pairs.values, pairs.columns)
        order = np.flatnonzero(mark_run_starts(pairs.rows) | table.iscrowd.take(pairs.columns))
        is_reusable = table.iscrowd | table.difficult
        return self.match_pairs(pairs, order, is_reusable, self.is_kept, self.is_required)


class Dota(_BestObjectProtocol):
    name = "dota"
    is_threshold_inclusive = False


class Voc07(_BestObjectProtocol):
    """An axis-aligned box includes the pixels at both its ends, so its width is `x2 - x1 + 1`."""

    name = "voc07"
    option_validators = {"inclusive_pixels": Option("inclusive_pixels", True, bool).validate_value}

    def __init__(self, batch: Batch, fmt: str, settings: Settings) -> None:
        super().__init__(batch, fmt, settings)
        if find_format(fmt).is_axis_aligned and self.options.get("inclusive_pixels", True):
            detections, targets = (convert(x.reshape(-1, 4), fmt, "xyxy") for x in self.shapes[:2])
            if targets.max(initial=0) < _MAX_NORMALIZED_COORDINATE and (targets != targets.round()).any():
                raise ValueError(
                    f"the targets appear to be normalized, but {self.name!r} adds one pixel to each width and height; "
                    "pass pixel coordinates, or inclusive_pixels=False"
                )
            last_pixel = np.array([0, 0, 1, 1])
            self.shapes = ShapePair(detections + last_pixel, targets + last_pixel, "xyxy")


class Voc12(Voc07):
    name = "voc12"
    default_recall_points = math.inf
