"""All images of an evaluation, with their labels as class indices and their detections ranked."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..frontend.labels import check_labels_comparable
from ..search.sparse_pairs import Groups
from ..utils.sorting import Indices, argsort_by
from .batches import Batch
from .objects import Objects


class IndexedObjects(NamedTuple):
    """The detections or the ground truth, in input order, with each row's image index and class index."""

    table: Objects
    images: Indices
    classes: Indices


class Ranking(NamedTuple):
    """The detections by class, and within a class by descending score."""

    order: Indices
    positions: Indices  # of each detection in `order`
    class_starts: Indices  # each class's first position, and then the number of detections

    @classmethod
    def from_classes(cls, classes: Indices, class_count: int, score_order: Indices) -> Self:
        sort_keys = classes.astype(np.min_scalar_type(class_count)).take(score_order)  # narrow, to fit the CPU cache
        order, positions = score_order.take(argsort_by(sort_keys)), np.empty_like(score_order)
        positions[order] = np.arange(len(order))
        return cls(order, positions, np.append(0, np.bincount(classes, minlength=class_count).cumsum()))


class Scene:
    """The images of `batch`, whose shapes have the format `fmt`.

    Attributes:
        labels: The label of each class index, in ascending order: those that occur, and `extra_labels`.
        image_ranks: Each image's position in the order of the image ids, or in input order if an id is missing.
    """

    def __init__(self, batch: Batch, fmt: str, extra_labels: Sequence[Any] = ()) -> None:
        self.fmt, self.images, self.has_scores = fmt, batch.images, batch.has_scores
        self.labels, classes = _encode_labels(
            batch.detections.labels, batch.ground_truth.labels, np.array(extra_labels)
        )
        image_indices = np.arange(len(self.images))
        detection_images = image_indices.repeat([image.detection_count for image in self.images])
        self.detections = IndexedObjects(batch.detections, detection_images, classes[0])
        target_images = image_indices.repeat([image.object_count for image in self.images])
        self.ground_truth = IndexedObjects(batch.ground_truth, target_images, classes[1])
        self.image_ranks = image_indices.copy()
        if all(image.id is not None for image in self.images):  # so that ties do not depend on the order of updates
            sort_keys = [(isinstance(image.id, str), image.id) for image in self.images]
            self.image_ranks[sorted(range(len(sort_keys)), key=sort_keys.__getitem__)] = image_indices

    @cached_property
    def score_order(self) -> Indices:
        """The detections by descending score. Equal scores rank by image, and then by row."""
        are_images_sorted = (np.diff(self.image_ranks) > 0).all()
        tie_keys = [] if are_images_sorted else [self.image_ranks.take(self.detections.images)]
        return argsort_by(-self.detections.table.scores, *tie_keys)

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking.from_classes(self.detections.classes, len(self.labels), self.score_order)

    @cached_property
    def class_groups(self) -> tuple[Groups, Groups]:
        """The detections, by descending score, and the targets, grouped by image and class."""
        return self._make_groups(*map(self.compute_group_ids, (self.detections, self.ground_truth)))

    @cached_property
    def image_groups(self) -> tuple[Groups, Groups]:
        """The detections, by descending score, and the targets, grouped by image."""
        return self._make_groups(self.detections.images, self.ground_truth.images)

    def compute_group_ids(self, objects: IndexedObjects) -> Indices:
        return objects.images * len(self.labels) + objects.classes

    def _make_groups(self, detection_ids: Indices, target_ids: Indices) -> tuple[Groups, Groups]:
        positions, ids = Groups.from_ids(detection_ids.take(self.score_order))
        return Groups(self.score_order.take(positions), ids), Groups.from_ids(target_ids)


def _encode_labels(*arrays: NDArray[Any]) -> tuple[list[Any], list[Indices]]:
    """Return the sorted distinct labels of `arrays`, and each array's indices into them."""
    check_labels_comparable(*arrays)
    labels = np.concatenate([array for array in arrays if array.size] or [np.empty(0, np.int64)])
    if labels.dtype.kind == "i" and labels.min(initial=0) >= 0 and labels.max(initial=0) < max(len(labels), 2**12):
        is_present = np.bincount(labels) > 0  # a lookup table needs no sort
        distinct, indices = np.flatnonzero(is_present), (is_present.cumsum() - 1).take(labels)
    else:
        distinct = np.unique(labels)
        indices = distinct.searchsorted(labels)
    return distinct.tolist(), np.split(indices, np.cumsum([len(array) for array in arrays[:-1]]))
