"""Detects that the detections fit the ground truth far better when the same files are read another way.

A reading's *hits* are the objects that it detects with a sample of the top-scoring detections. A wrong reading has
almost none. A bad detector has few under every reading, so it is not reported.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import iou
from .alignment import AlignedShapes, ReadingOptions, SourcePair, UnknownImageSizeError
from .annotations import FORMATS_3D, Annotations
from .id_mapping import IdMapping, map_class_ids, map_image_ids
from .text import is_normalized

_SAMPLE_SIZE = 1000
_MAX_PAIR_COUNT = 1_000_000
_IOU_THRESHOLD = 0.5
_MIN_HIT_RATIO = 3  # of the other reading's hits to the default's
_MIN_CONVINCING_GAIN = 10  # fewer extra hits may be chance, unless they are half of those possible


class _Change(NamedTuple):
    """One way in which a reading differs from the default."""

    description: str
    options: dict[str, Any]  # fields of `ReadingOptions`
    default_options: dict[str, Any]  # those that select the default explicitly


class _Fit(NamedTuple):
    hit_count: int = 0
    hit_class_count: int = 0
    localized_count: int = 0  # the hits if classes were ignored
    has_unlabeled_classes: bool = True  # whether a detection's class has no objects


def check_reading(sources: SourcePair, options: ReadingOptions) -> None:
    """Raise `ValueError` if a reading that `options` leave open fits far better, and name the options for both."""
    ground_truth, detections, _ = sources.read_sources(options)
    possible_count = min(len(ground_truth.shapes), len(detections.shapes), _SAMPLE_SIZE)
    if not possible_count:
        return
    default_images = _map_images(ground_truth, detections, options)
    (default,) = _compute_fits(sources, options, [default_images], [None])[0]
    if default.hit_count * _MIN_HIT_RATIO > possible_count:
        return
    best_count, best_changes = 0, []
    class_changes = [None, *_list_class_changes(ground_truth, detections, options)]
    shape_changes = [None, *_list_shape_changes(ground_truth, detections, options)]
    image_changes, image_mappings = list[_Change | None]([None]), [default_images]
    for change in _list_image_changes(options):
        images = _map_images(ground_truth, detections, _apply_changes(options, [change]))
        if images and images.matches != (default_images and default_images.matches):
            image_changes.append(change)
            image_mappings.append(images)
    for shape_change in shape_changes:
        fits = _compute_fits(sources, _apply_changes(options, [shape_change]), image_mappings, class_changes)
        for image_change, class_fits in zip(image_changes, fits, strict=True):
            for class_change, fit in zip(class_changes, class_fits, strict=True):
                if fit.hit_count > best_count and _is_far_better(fit, default, possible_count, bool(class_change)):
                    best_count, best_changes = (
                        fit.hit_count,
                        [*filter(None, [shape_change, image_change, class_change])],
                    )
    evidence = f"that gives {best_count:,} hits where the default gives {default.hit_count:,}"
    if not best_changes and not default.hit_count:
        best_changes, evidence = _find_untestable_changes(sources, options, shape_changes), "the other's are in pixels"
    if best_changes:
        raise ValueError(
            f"the files fit far better if {' and '.join(change.description for change in best_changes)}: {evidence}. "
            f"To read them that way, pass {_format_options([change.options for change in best_changes])}. "
            f"To keep the default, pass {_format_options([change.default_options for change in best_changes])}"
        )


def _is_far_better(fit: _Fit, default: _Fit, possible_count: int, changes_classes: bool) -> bool:
    gain = fit.hit_count - default.hit_count
    if fit.hit_count < _MIN_HIT_RATIO * default.hit_count or gain < min(_MIN_CONVINCING_GAIN, possible_count / 2):
        return False
    if not changes_classes:
        return True
    if gain >= _MIN_CONVINCING_GAIN:
        return 2 * fit.hit_count >= fit.localized_count
    # Some offset corrects a few wrong classes by chance, and always those of a single class.
    return fit.hit_count == fit.localized_count and (fit.hit_class_count > 1 or default.has_unlabeled_classes)


def _list_shape_changes(
    ground_truth: Annotations, detections: Annotations, options: ReadingOptions
) -> Iterator[_Change]:
    if detections.fmt in FORMATS_3D:
        return
    is_json = detections.file_format in ("coco", "cvat")
    if detections.file_format == "yolo" and options.columns is None:
        names = "cx cy w h" if detections.is_axis_aligned else "x1 y1 x2 y2 x3 y3 x4 y4"
        score = ["score"] * detections.has_scores
        default, description = {"columns": ("class", *names.split(), *score)}, "the score is the second column"
        if score:
            yield _Change(description, {"columns": ("class", *score, *names.split())}, default)
        for names in ("x1 y1 x2 y2", "x1 y1 w h") if detections.is_axis_aligned else ():
            yield _Change(f"the boxes are {names}", {"columns": ("class", *names.split(), *score)}, default)
    if is_json and options.detection_fmt is None and detections.fmt != "polygon":
        formats = ("ltwh", "xyxy", "cxcywh") if detections.is_axis_aligned else ("cxcywh_rad", "cxcywh_rad_ccw")
        for fmt in (fmt for fmt in formats if fmt != detections.fmt):
            yield _Change(f"the detections are in {fmt}", {"detection_fmt": fmt}, {"detection_fmt": detections.fmt})
    if detections.file_format == "kitti" and options.fmt is None:
        yield _Change("the 3-D boxes are evaluated", {"fmt": "box3d"}, {"fmt": "xyxy"})
    if options.normalized is None:
        for name, source, other in ("labels", ground_truth, detections), ("detections", detections, ground_truth):
            is_other_small = not other.is_normalized and is_normalized(other.shapes.flat)
            if not source.is_normalized and is_normalized(source.shapes.flat) and not is_other_small:
                yield _Change(f"the {name} are normalized", {"normalized": name}, {"normalized": "none"})


def _list_image_changes(options: ReadingOptions) -> Iterator[_Change]:
    if options.image_key is None:
        yield _Change("an image id is the file's name", {"image_key": "name"}, {"image_key": "id"})
        yield _Change("images are matched by id", {"image_key": "id"}, {"image_key": "name"})


def _list_class_changes(
    ground_truth: Annotations, detections: Annotations, options: ReadingOptions
) -> Iterator[_Change]:
    is_matched_by_name = ground_truth.classes.has_names and detections.classes.has_names
    if options.class_offset is None and options.class_key is None and not is_matched_by_name:
        default, index_text = {"class_offset": 0}, "a detection's class is an index into the labels' sorted classes"
        yield _Change("the detections' class ids are 1 too low", {"class_offset": 1}, default)
        yield _Change("the detections' class ids are 1 too high", {"class_offset": -1}, default)
        yield _Change(index_text, {"class_key": "index"}, default)
        yield _Change(f"{index_text}, counted from 1", {"class_key": "index", "class_offset": -1}, default)


def _find_untestable_changes(
    sources: SourcePair, options: ReadingOptions, changes: list[_Change | None]
) -> list[_Change]:
    """Return the change to normalized coordinates if they are fractions, but no image size is known to test it with."""
    for change in (change for change in changes if change and "normalized" in change.options):
        changed_options = _apply_changes(options, [change])
        ground_truth, detections, _ = sources.read_sources(changed_options)
        try:
            images = map_image_ids(ground_truth.images, detections.images, options.allow_unknown, options.image_key)
            sources.align_shapes(ground_truth, detections, images, changed_options)
        except UnknownImageSizeError:
            if ((ground_truth if change.options["normalized"] == "labels" else detections).shapes % 1).any():
                return [change._replace(options=change.options | {"image_size": ("WIDTH", "HEIGHT")})]
    return []


def _apply_changes(options: ReadingOptions, changes: list[_Change | None]) -> ReadingOptions:
    return options._replace(**{name: value for x in changes if x for name, value in x.options.items()})


def _map_images(ground_truth: Annotations, detections: Annotations, options: ReadingOptions) -> IdMapping | None:
    with suppress(ValueError):
        return map_image_ids(ground_truth.images, detections.images, True, options.image_key)
    return None


def _compute_fits(
    sources: SourcePair,
    options: ReadingOptions,
    image_mappings: list[IdMapping | None],
    class_changes: list[_Change | None],
) -> list[list[_Fit]]:
    """Return the fit of `options` by image mapping and class change. A reading that raises an error has no hits."""
    fits = [[_Fit()] * len(class_changes) for _ in image_mappings]
    with suppress(ValueError):
        ground_truth, detections, _ = sources.read_sources(options)
        indices = _sample_detections(detections)
        sample = detections.select_shapes(indices)
        class_mappings = [_map_classes(ground_truth, sample, options, change) for change in class_changes]
        for index, images in enumerate(image_mappings):
            with suppress(ValueError):
                # Other columns can turn a header into a detection, or the reverse.
                if images and len(images.detection_indices) == len(detections.shapes):
                    images = images._replace(detection_indices=images.detection_indices[indices])
                    pairs = _find_overlapping_pairs(sources.align_shapes(ground_truth, sample, images, options))
                    fits[index] = [_compute_fit(classes, *pairs) if classes else _Fit() for classes in class_mappings]
    return fits


def _sample_detections(detections: Annotations) -> NDArray[np.intp]:
    """Return the indices of the top-scoring detections, or of the first ones if they have no scores."""
    count = min(_SAMPLE_SIZE, len(detections.shapes))
    if not detections.has_scores:
        return np.arange(count)
    scores = detections.attributes["scores"]
    indices = np.flatnonzero(scores >= np.partition(scores, -count)[-count])  # faster than `argpartition`
    return indices[np.argsort(-scores[indices], kind="stable")[:count]]


def _map_classes(
    ground_truth: Annotations, detections: Annotations, options: ReadingOptions, change: _Change | None
) -> IdMapping | None:
    """Return the classes under `change`, or None if that gives a detection a class that cannot exist."""
    options = _apply_changes(options, [change])
    with suppress(ValueError):
        classes = map_class_ids(ground_truth.classes, detections.classes, True, options.class_key, options.class_offset)
        return None if change and classes.unknown_names and ground_truth.classes.is_complete else classes
    return None


def _compute_fit(classes: IdMapping, object_indices: NDArray[np.intp], detection_indices: NDArray[np.intp]) -> _Fit:
    is_hit = classes.ground_truth_indices[object_indices] == classes.detection_indices[detection_indices]
    hit_count = _count_matches(object_indices[is_hit], detection_indices[is_hit])
    hit_class_count = len(np.unique(classes.detection_indices[detection_indices[is_hit]]))
    has_unlabeled_classes = not np.isin(classes.detection_indices, classes.ground_truth_indices).all()
    return _Fit(hit_count, hit_class_count, _count_matches(object_indices, detection_indices), has_unlabeled_classes)


def _count_matches(object_indices: NDArray[np.intp], detection_indices: NDArray[np.intp]) -> int:
    """Return an upper bound on the one-to-one matches among the given pairs."""
    return min(len(np.unique(object_indices)), len(np.unique(detection_indices)))


def _find_overlapping_pairs(aligned: AlignedShapes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the object index and the detection index of each pair in one image whose IoU reaches the threshold."""
    object_images, detection_images = aligned.images.ground_truth_indices, aligned.images.detection_indices
    order = object_images.argsort(kind="stable")
    starts, stops = (object_images[order].searchsorted(detection_images, side) for side in ("left", "right"))
    counts = stops - starts
    counts = counts[: max(counts.cumsum().searchsorted(_MAX_PAIR_COUNT, "right"), 1)]  # very dense images
    detection_indices = np.repeat(np.arange(len(counts)), counts)
    ranks = np.arange(len(detection_indices)) - np.repeat(counts.cumsum() - counts, counts)
    object_indices = order[starts[detection_indices] + ranks]
    objects, detections = aligned.ground_truth.shapes[object_indices], aligned.detections.shapes[detection_indices]
    is_overlapping = iou(detections, objects, fmt=aligned.ground_truth.fmt) >= _IOU_THRESHOLD
    return object_indices[is_overlapping], detection_indices[is_overlapping]


def _format_options(option_groups: list[dict[str, Any]]) -> str:
    """Return the fields of `ReadingOptions` in `option_groups` as command-line arguments."""
    return " ".join(
        f"--{name.replace('_', '-')} {' '.join(value) if isinstance(value, tuple) else value}"
        for options in option_groups
        for name, value in options.items()
    )
