"""Omni3D: COCO's rules at low IoU thresholds, with ranges of depth in place of area."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...geometry.formats import find_format
from ...kinds.options import Option
from ...search.sparse_pairs import Pairs
from ..batches import InputKeys
from ..overlaps import ShapePair
from ..precision import Floats, Mask
from .coco import Coco

_DEPTH_THRESHOLDS = 10.0, 35.0
_MAX_DEPTH = 1e5
_PROXIMITY_THRESHOLD = 0.3  # which the IoU of the 2-D boxes must exceed


class Omni3d(Coco):
    name = "omni3d"
    keys = InputKeys(attribute_shapes={"depth": (), "boxes_2d": (4,)})
    option_validators = {"proximity": Option("proximity", False, bool).validate_value}
    default_thresholds = tuple(percent / 100 for percent in range(5, 55, 5))
    reported_thresholds = 0.15, 0.25, 0.5
    range_names = "near", "medium", "far"

    @cached_property
    def is_counted(self) -> Mask:
        is_counted: Mask = self.is_kept & self._mark_valid_depths(0)
        if self.options.get("proximity"):  # these datasets annotate only some objects of a class
            group_ids, target_group_ids = map(self.scene.compute_group_ids, (self.detections, self.ground_truth))
            is_distant = np.isin(group_ids, target_group_ids)
            is_distant[self._near_pairs.rows] = False
            is_counted &= ~is_distant
        return is_counted

    @cached_property
    def is_required(self) -> Mask:
        is_required: Mask = super().is_required & self._mark_valid_depths(1)
        return is_required

    @cached_property
    def is_reusable(self) -> Mask:
        return self.ground_truth.table.iscrowd

    def find_candidate_pairs(self) -> Pairs:
        can_match = self.is_kept
        if (is_cuboid := find_format(self.scene.fmt).is_valid_target) and can_match.any():
            can_match = can_match & is_cuboid(torch.from_numpy(self.shapes.detections).flatten(1).unbind(1), 0).numpy()
        pairs = self.find_class_pairs(can_match)
        if self.options.get("proximity"):
            pair_ids, near_pair_ids = (x.rows * len(self.is_required) + x.columns for x in (pairs, self._near_pairs))
            pairs = pairs.select(np.isin(pair_ids, near_pair_ids))
        return pairs

    def compute_sizes(self) -> tuple[tuple[float, ...], Floats, Floats] | None:
        depths = self.get_attribute_pair("depth")
        return depths and (_DEPTH_THRESHOLDS, *depths)

    def _mark_valid_depths(self, side: int) -> Any:
        depths = self.get_attribute_pair("depth")
        return depths is None or (depths[side] >= 0) & (depths[side] <= _MAX_DEPTH)

    @cached_property
    def _near_pairs(self) -> Pairs:
        boxes = self.get_attribute_pair("boxes_2d")
        if boxes is None and self.is_kept.any():
            raise ValueError("proximity=True needs the key 'boxes_2d' in the predictions and the targets")
        if boxes is None:
            return Pairs.concatenate([])
        pairs = ShapePair(*boxes, "xyxy").find_overlaps(*self.scene.class_groups, _PROXIMITY_THRESHOLD)
        return pairs.select(pairs.values > _PROXIMITY_THRESHOLD)
