"""Collects batches of images, within one process and across the ranks of `torch.distributed`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import distributed

from ..conversion import convert
from ..frontend.declared_formats import DEFAULT_FORMAT, is_empty, resolve_format
from ..frontend.numpy_arguments import as_real_array
from ..geometry.formats import find_format
from .objects import Objects, concatenate_objects
from .reading import AttributeShapes, ObjectReader

PerImage = Iterable[Mapping[str, Any]]


class InputKeys(NamedTuple):
    """The keys that an evaluation requires, and those that it reads beyond the common ones."""

    requires_labels: bool = True
    requires_scores: bool = False
    attribute_shapes: AttributeShapes = {}
    label_list_keys: tuple[str, ...] = ()  # of a target


class ImageInfo(NamedTuple):
    id: Any
    detection_count: int
    object_count: int
    label_lists: tuple[NDArray[Any] | None, ...] = ()  # one for each of `InputKeys.label_list_keys`


class Batch(NamedTuple):
    images: list[ImageInfo]
    detections: Objects
    ground_truth: Objects
    has_scores: bool = True

    def select_images(self, mask: Sequence[bool]) -> "Batch":
        detections = self.detections.select_rows(np.repeat(mask, [image.detection_count for image in self.images]))
        ground_truth = self.ground_truth.select_rows(np.repeat(mask, [image.object_count for image in self.images]))
        return Batch([*compress(self.images, mask)], detections, ground_truth, self.has_scores)

    def list_deduplication_keys(self) -> list[tuple[Any, bytes] | None]:
        """Return each image's id and the bytes of its target boxes, or None if it has no id."""
        keys, start, is_ragged = list[tuple[Any, bytes] | None](), 0, self.ground_truth.boxes.dtype == object
        for image in self.images:
            if image.id is None:
                keys.append(None)
            else:
                boxes = self.ground_truth.boxes[start : start + image.object_count]
                keys.append((image.id, b"".join(x.tobytes() for x in boxes) if is_ragged else boxes.tobytes()))
            start += image.object_count
        return keys


class BatchStore:
    """The images that an accumulator has received.

    Attributes:
        fmt: The format of the stored shapes. If the caller gave none, the first boxes determine it.
    """

    def __init__(self, fmt: str | None, keys: InputKeys) -> None:
        self.fmt = self.requested_fmt = fmt
        self.keys, self._batches = keys, list[Batch]()
        self._optional_keys: dict[int, set[str]] = {}
        self._image_ids, self._deduplication_keys = set[Any](), set[tuple[Any, bytes] | None]()

    def add_images(self, predictions: PerImage, targets: PerImage) -> None:
        """Add one dict of each kind per image. If one is invalid, raise and add nothing."""
        batch, fmt = _read_batch(predictions, targets, self.requested_fmt, self.keys)
        image_ids = set()
        for index, image in enumerate(batch.images):
            if image.id is not None and (image.id in image_ids or image.id in self._image_ids):
                raise ValueError(
                    f"image {index} repeats the image_id {image.id!r}; pass each image once, with all its boxes, and "
                    "call reset() between epochs"
                )
            image_ids.add(image.id)
        fmt = _merge_formats(self.fmt, fmt)
        self.add_batch(batch)
        self.fmt = fmt

    def add_batch(self, batch: Batch) -> None:
        """Add the images of `batch`, except those whose id and target boxes are here already."""
        keys = batch.list_deduplication_keys()
        is_new = [key is None or key not in self._deduplication_keys for key in keys]
        if any(is_new):
            self._check_optional_keys(batch)
            self._batches.append(batch if all(is_new) else batch.select_images(is_new))
            self._deduplication_keys.update(keys)
            self._image_ids.update(image.id for image in batch.images)

    def _check_optional_keys(self, batch: Batch) -> None:
        """Raise unless each side of `batch` has the same optional keys as in the earlier batches with such objects."""
        sides = (batch.detections, ["scores"] * batch.has_scores), (batch.ground_truth, list[str]())
        keys = {side: {*table.attributes, *others} for side, (table, others) in enumerate(sides) if len(table.boxes)}
        for side, names in keys.items():
            for key in names ^ self._optional_keys.get(side, names):
                raise ValueError(f"some batches have the key {key!r} and others do not; pass it for all images or none")
        self._optional_keys |= keys

    def merge(self, others: Sequence["BatchStore"]) -> None:
        for other in others:
            if (other.keys.attribute_shapes, other.keys.label_list_keys) != self.keys[2:]:
                raise ValueError("cannot merge accumulators whose protocols read different keys")
        self.fmt = reduce(_merge_formats, [other.fmt for other in others], self.fmt)
        for batch in [batch for other in others for batch in other._batches]:
            self.add_batch(batch)

    def gather_ranks(self) -> "BatchStore":
        """Return the images of all ranks, or `self` if there is no process group."""
        if not (distributed.is_available() and distributed.is_initialized()):
            return self
        stores, merged = [self] * distributed.get_world_size(), BatchStore(self.requested_fmt, self.keys)
        distributed.all_gather_object(stores, self)
        merged.merge(stores)
        return merged

    def concatenate_batches(self) -> Batch:
        batches = self._batches or [_read_batch([], [], self.fmt, self.keys)[0]._replace(has_scores=True)]
        images, detections, ground_truth, _ = zip(*batches, strict=True)
        has_scores = {x.has_scores for x in batches if len(x.detections.boxes)} or {batches[0].has_scores}
        return Batch([*chain(*images)], concatenate_objects(detections), concatenate_objects(ground_truth), *has_scores)


def _read_batch(predictions: PerImage, targets: PerImage, fmt: str | None, keys: InputKeys) -> tuple[Batch, str | None]:
    """Return the validated images, and the format of their shapes or None if there are none."""
    if isinstance(predictions, Mapping) or isinstance(targets, Mapping):
        raise TypeError("predictions and targets must be lists with one dict per image; got a single dict")
    predictions, targets = list(predictions), list(targets)
    if len(predictions) != len(targets):
        raise ValueError(f"got predictions for {len(predictions)} images and targets for {len(targets)}")
    label_keys = ["labels"] * keys.requires_labels
    detection_reader = ObjectReader(
        predictions, "predictions", ["boxes", *["scores"] * keys.requires_scores, *label_keys]
    )
    target_reader = ObjectReader(targets, "targets", ["boxes", *label_keys])
    stored_fmt, boxes = resolve_format(fmt, *(image["boxes"] for image in predictions + targets))
    if fmt is None and stored_fmt != DEFAULT_FORMAT and find_format(stored_fmt).is_axis_aligned:
        # Stored in one format, so that batches may state different ones.
        boxes = tuple(convert(as_real_array(x, "boxes").astype(np.float64), stored_fmt, DEFAULT_FORMAT) for x in boxes)
        stored_fmt = DEFAULT_FORMAT
    shape_format = find_format(stored_fmt)
    detections = detection_reader.read_objects(boxes[: len(targets)], shape_format, keys.attribute_shapes)
    ground_truth = target_reader.read_objects(boxes[len(targets) :], shape_format, keys.attribute_shapes)
    label_lists = [*zip(*map(target_reader.read_label_lists, keys.label_list_keys), strict=True)] or [()] * len(targets)
    image_ids = _merge_image_ids(detection_reader.read_image_ids(), target_reader.read_image_ids())
    images = [*map(ImageInfo, image_ids, detection_reader.counts, target_reader.counts, label_lists)]
    batch = Batch(images, detections, ground_truth, "scores" in detection_reader.keys)
    return batch, None if all(map(is_empty, boxes)) else shape_format.name


def _merge_formats(stored: str | None, added: str | None) -> str | None:
    if stored and added and stored != added:
        raise ValueError(f"cannot merge shapes in {added!r} with those in {stored!r}")
    return stored or added


def _merge_image_ids(prediction_ids: list[Any], target_ids: list[Any]) -> list[Any]:
    """Return each image's id from either side, or None. Raises `ValueError` if they differ."""
    for index, (prediction_id, target_id) in enumerate(zip(prediction_ids, target_ids, strict=True)):
        if target_id is None:
            target_ids[index] = prediction_id
        elif prediction_id is not None and prediction_id != target_id:
            raise ValueError(
                f"predictions[{index}] has image_id {prediction_id!r}, but targets[{index}] has {target_id!r}"
            )
    return target_ids
