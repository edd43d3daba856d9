"""Reads ground truth and detections into the per-image dicts that `evaluate_detections` takes."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .alignment import ReadingOptions, SourcePair
from .ambiguity import check_reading
from .annotations import TARGET_ATTRIBUTES, Annotations
from .id_mapping import IdMapping, map_class_ids, map_image_ids
from .kitti import drop_dont_care
from .messages import format_names

type PerImage = list[dict[str, Any]]

_PROTOCOLS_3D = "kitti", "omni3d"
_PAIRED_ATTRIBUTES = "boxes_2d", "alpha", "depth"  # which a protocol takes on both sides or on neither


class DetectionRows(NamedTuple):
    """The detections to evaluate, by image and then in file order."""

    image_count: int
    image_indices: NDArray[np.intp]
    class_indices: NDArray[np.intp]
    arrays: dict[str, NDArray[Any]]  # by their key in a prediction, without the labels


class PairedFiles(NamedTuple):
    """Ground truth and detections in one format, with common indices of their images and classes.

    Attributes:
        protocol: The one that they were read for, or None for COCO's rules with `average_precision`'s defaults.
        notes: A sentence for each assumption or exclusion.
    """

    ground_truth: Annotations
    detections: Annotations
    images: IdMapping
    classes: IdMapping
    protocol: str | None
    notes: list[str]

    @property
    def labels(self) -> NDArray[Any]:
        """The label of each class index. KITTI's protocol needs names, and the others are faster on integers."""
        return np.array(self.classes.names) if self.protocol == "kitti" else np.arange(len(self.classes.names))

    @property
    def unlabeled_images(self) -> list[str]:
        """The evaluated images that only the detections name. A complete list of images excludes all others."""
        return [] if self.ground_truth.images.is_complete else self.images.unknown_names

    def sort_detections(self, unlabeled_images: Sequence[str]) -> DetectionRows:
        """Return the detections of the ground truth's images, and then of `unlabeled_images`."""
        index_by_name = {name: index for index, name in enumerate(unlabeled_images, self.images.known_count)}
        indices = [*range(self.images.known_count), *(index_by_name.get(x, -1) for x in self.images.unknown_names)]
        image_indices, class_indices = (
            np.array(indices).take(self.images.detection_indices),
            self.classes.detection_indices,
        )
        if self.classes.unknown_names and self.ground_truth.classes.is_complete:
            image_indices[class_indices >= self.classes.known_count] = -1
        keys = [*self._list_paired_keys(), *["scores"] * self.detections.has_scores]
        arrays = {"boxes": self.detections.shapes} | {
            key: self.detections.attributes.get(key, np.empty(0)) for key in keys
        }
        rows = _sort_rows(image_indices)
        arrays = {key: values[rows] for key, values in arrays.items()}
        return DetectionRows(
            self.images.known_count + len(unlabeled_images), image_indices[rows], class_indices[rows], arrays
        )

    def list_predictions(self, rows: DetectionRows) -> PerImage:
        arrays = rows.arrays | {"labels": self.labels.take(rows.class_indices)}
        return _split_by_image(arrays, rows.image_indices, rows.image_count)

    def list_targets(self, image_count: int) -> PerImage:
        ground_truth, image_indices = self.ground_truth, self.images.ground_truth_indices
        keys = [*TARGET_ATTRIBUTES, "truncated", "occluded", *self._list_paired_keys()]
        if self.protocol not in (None, "coco"):  # pycocotools does not read it
            keys.append("ignore")
        arrays = {"boxes": ground_truth.shapes, "labels": self.labels[self.classes.ground_truth_indices]}
        arrays |= {key: ground_truth.attributes[key] for key in keys if key in ground_truth.attributes}
        rows = _sort_rows(image_indices)
        targets = _split_by_image(
            {key: values[rows] for key, values in arrays.items()}, image_indices[rows], image_count
        )
        class_indices = self.classes.index_by_id
        for image_id, id_lists in ground_truth.image_class_ids.items() if self.protocol == "lvis" else ():
            targets[self.images.index_by_id[image_id]] |= {
                key: np.array([class_indices[id_] for id_ in ids if id_ in class_indices], np.intp)
                for key, ids in id_lists.items()
            }
        return targets

    def _list_paired_keys(self) -> list[str]:
        sources = [source for source in (self.ground_truth, self.detections) if len(source.shapes)]
        return [key for key in _PAIRED_ATTRIBUTES if all(key in source.attributes for source in sources)]


def pair_files(
    ground_truth_path: Path,
    protocol: str | None,
    options: ReadingOptions,
    start_stage: Callable[[str], object],
    detections_path: Path,
) -> PairedFiles:
    """Read both sources for `protocol`. `start_stage` receives the description of each of two stages."""
    start_stage("Reading")
    sources = SourcePair(ground_truth_path, detections_path, prefers_3d=protocol in _PROTOCOLS_3D)
    ground_truth, detections, notes = sources.read_sources(options)
    _check_sources(ground_truth, detections, options)
    start_stage("Checking")
    check_reading(sources, options)
    if protocol == "kitti":
        ground_truth = _check_2d_boxes(ground_truth, detections)
    elif ground_truth.fmt == "box3d":
        ground_truth = drop_dont_care(ground_truth)
        detections = drop_dont_care(detections) if detections.fmt == "box3d" else detections
    if options.normalized in ("labels", "both"):  # the unit of an area is then unknown
        ground_truth = ground_truth.remove_attribute("area")
    images = map_image_ids(ground_truth.images, detections.images, options.allow_unknown, options.image_key)
    ground_truth, detections, _ = sources.align_shapes(ground_truth, detections, images, options)
    class_options = options.allow_unknown, options.class_key, options.class_offset
    classes = map_class_ids(ground_truth.classes, detections.classes, *class_options)
    files = PairedFiles(ground_truth, detections, images, classes, protocol, notes)
    return files._replace(notes=notes + _describe_sources(files, options))


def _check_sources(ground_truth: Annotations, detections: Annotations, options: ReadingOptions) -> None:
    if not len(ground_truth.shapes):
        raise ValueError(f"{ground_truth.path} has no ground-truth objects to evaluate against")
    if ground_truth.has_scores and not detections.has_scores:
        raise ValueError(f"{ground_truth.path} has scores and {detections.path} has none; pass the ground truth first")
    is_single_image = detections.path.suffix.lower() == ".txt" and [*detections.images.names] == [detections.path.stem]
    if is_single_image and ground_truth.path.is_dir():
        raise ValueError(f"{detections.path} has only one image's detections; pass the directory of all such files")
    for name, fmt, sources in (
        ("fmt", options.fmt, (ground_truth, detections)),
        ("detection-fmt", options.detection_fmt, [detections]),
    ):
        if fmt and all(source.file_format not in ("coco", "cvat", "kitti", "omni3d") for source in sources):
            raise ValueError(f"--{name} applies only to JSON and KITTI; for other text files, see --columns")


def _check_2d_boxes(ground_truth: Annotations, detections: Annotations) -> Annotations:
    """Return `ground_truth` without its 2-D boxes if they are placeholders. Raises if only the detections' are."""

    def has_placeholders(source: Annotations) -> bool:
        boxes = source.attributes.get("boxes_2d", source.shapes)
        return source.file_format == "kitti" and not (boxes[:, 3] > boxes[:, 1]).any()

    if has_placeholders(ground_truth) and ground_truth.fmt == "box3d":
        counts = {"Objects without 2-D boxes, whose height sets no difficulty": len(ground_truth.shapes)}
        return ground_truth.remove_attribute("boxes_2d").add_counts(counts)
    for source in filter(has_placeholders, (ground_truth, detections)):
        raise ValueError(
            f"{source.path} has no 2-D boxes, but KITTI's protocol ignores every box under 25 pixels high. Write each "
            "3-D box's projection into the image, or evaluate without difficulty levels: --protocol voc12 --fmt box3d "
            "--iou-thresholds 0.5 Car=0.7"
        )
    return ground_truth


def _describe_sources(files: PairedFiles, options: ReadingOptions) -> list[str]:
    ground_truth, detections, images, classes, *_ = files
    notes = [f"Labels: {note}" for note in ground_truth.notes] + [f"Detections: {note}" for note in detections.notes]
    if images.unknown_names:
        outcome = "false positives" if files.unlabeled_images else "excluded"
        notes.append(
            f"The ground truth has no image {format_names(images.unknown_names)}. Those detections are {outcome}."
        )
    if classes.unknown_names:
        outcome = "affect no metric" if ground_truth.classes.is_complete else "affect no AP, but lower precision and F1"
        notes.append(
            f"The ground truth has no class {format_names(classes.unknown_names)}. Those detections {outcome}."
        )
    if options.class_key == "index":
        pairs = [f"{id_} = {ground_truth.classes.get_name(match)}" for id_, match in sorted(classes.matches.items())]
        notes.append(f"The detections' classes were read as {format_names(pairs)}.")
    return notes


def _sort_rows(image_indices: NDArray[np.intp]) -> NDArray[np.intp] | slice:
    """Return an index that sorts by image and drops negative `image_indices`. A slice avoids copying sorted rows."""
    dropped_count = np.count_nonzero(image_indices < 0)
    is_sorted = (image_indices[1:] >= image_indices[:-1]).all()
    return slice(dropped_count, None) if is_sorted else image_indices.argsort(kind="stable")[dropped_count:]


def _split_by_image(arrays: dict[str, NDArray[Any]], image_indices: NDArray[np.intp], image_count: int) -> PerImage:
    """Return views of `arrays` for each image. `image_indices` are ascending."""
    bounds = image_indices.searchsorted(np.arange(image_count + 1)).tolist()
    return [{key: values[start:stop] for key, values in arrays.items()} for start, stop in pairwise(bounds)]
