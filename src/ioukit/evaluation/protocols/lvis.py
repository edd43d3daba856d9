"""LVIS: COCO's rules on a federated dataset, in which each image is annotated for only some classes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ...frontend.labels import check_labels_comparable
from ...geometry.formats import find_format
from ...search.sparse_pairs import Groups, Pairs
from ..batches import InputKeys
from ..objects import compute_areas
from ..precision import Floats, Mask, compute_class_mean
from .base import ClassMetrics
from .coco import Coco

_FREQUENCY_NAMES = {"r": "rare", "c": "common", "f": "frequent"}
_NEGATIVE, _NOT_EXHAUSTIVE = range(2)  # indices into `label_list_keys`


def _validate_frequencies(value: Any) -> dict[Any, str]:
    if not isinstance(value, Mapping) or not set(value.values()) <= _FREQUENCY_NAMES.keys():
        raise ValueError("frequencies must be a dict that maps each label to 'r', 'c' or 'f'")
    return dict(value)


class Lvis(Coco):
    name = "lvis"
    keys = InputKeys(label_list_keys=("neg_category_ids", "not_exhaustive_category_ids"))
    option_validators = {**Coco.option_validators, "frequencies": _validate_frequencies}
    default_max_detections = 300.0
    recall_limits = ()

    def get_limit_groups(self) -> Groups:
        return self.scene.image_groups[0]

    @cached_property
    def is_kept(self) -> Mask:
        """A class must be known to be present or absent. An image without the list of absent ones has all annotated."""
        group_ids = self.scene.compute_group_ids(self.detections)
        is_present = np.isin(group_ids, self.scene.compute_group_ids(self.ground_truth)[self._has_area[1]])
        lacks_list = np.array([image.label_lists[_NEGATIVE] is None for image in self.scene.images], bool)
        is_known = is_present | self._mark_listed(_NEGATIVE) | lacks_list.take(self.detections.images)
        is_kept: Mask = super().is_kept & is_known & self._has_area[0]
        return is_kept

    @cached_property
    def is_counted(self) -> Mask:
        return self.is_kept & ~self._mark_listed(_NOT_EXHAUSTIVE)

    @cached_property
    def is_required(self) -> Mask:
        return super().is_required & self._has_area[1]

    @cached_property
    def is_reusable(self) -> Mask:
        return self.ground_truth.table.iscrowd

    def find_candidate_pairs(self) -> Pairs:
        return self.find_class_pairs(self.is_kept, self._has_area[1])

    def summarize(self, class_metrics: ClassMetrics) -> dict[str, float]:
        metrics = super().summarize(class_metrics)
        if (frequencies := self.options.get("frequencies")) is not None:
            average_precision: Floats = class_metrics["map"]
            codes = np.array([frequencies.get(label, "") for label in self.scene.labels], str)
            for index in np.flatnonzero((codes == "") & ~np.isnan(average_precision)):
                raise ValueError(f"frequencies has no entry for the class {self.scene.labels[index]!r}")
            for code, name in _FREQUENCY_NAMES.items():
                metrics[f"map_{name}"] = compute_class_mean(average_precision[codes == code])
        return metrics

    @cached_property
    def _has_area(self) -> list[Mask]:
        """The reference tool drops the detections and objects of area 0."""
        fmt, tables = find_format(self.scene.fmt), (self.detections.table, self.ground_truth.table)
        return [~((compute_areas(table, fmt) if fmt.compute_volume else table.area) <= 0) for table in tables]

    def _mark_listed(self, list_index: int) -> Mask:
        """Return whether each detection's label is in that list of its image."""
        lists = {i: x for i, image in enumerate(self.scene.images) if (x := image.label_lists[list_index]) is not None}
        lists, labels = {i: x for i, x in lists.items() if x.size}, np.array(self.scene.labels)
        if not (lists and labels.size):
            return np.zeros(len(self.detections.images), bool)
        check_labels_comparable(labels, *lists.values())
        listed, images = np.concatenate([*lists.values()]), np.repeat([*lists], [*map(len, lists.values())])
        classes = labels.searchsorted(listed).clip(max=len(labels) - 1)
        group_ids = (images * len(labels) + classes)[labels[classes] == listed]
        return np.isin(self.scene.compute_group_ids(self.detections), group_ids)
