"""Brings ground truth and detections to common images, classes, units and coordinate format."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .annotations import FORMATS_3D, Annotations, Id, IdTable, compute_polygon_bounds
from .coco import collect_entries
from .coco_entries import read_entries
from .files import list_image_files
from .id_mapping import IdMapping, NameIndex, merge_spellings, normalize_image_name, normalize_name
from .images import read_image_size
from .messages import format_names
from .reading import REQUIRED_JSON_KEYS, is_json_path, list_source_images, read_annotations, select_boxes
from .yolo import check_pose_scores, detect_pose_rows


class ReadingOptions(NamedTuple):
    """How to read the two sources. Each field is an option of `ioukit eval`, and None means that it is not given."""

    fmt: str | None = None
    detection_fmt: str | None = None
    columns: tuple[str, ...] | None = None
    normalized: str | None = None
    image_size: Sequence[float] | None = None
    images: Path | None = None
    bounding_boxes: bool = False
    image_key: str | None = None
    class_key: str | None = None
    class_offset: int | None = None
    case_sensitive: bool | None = None
    allow_unknown: bool = False


class AlignedShapes(NamedTuple):
    """Two sources in the same units and format."""

    ground_truth: Annotations
    detections: Annotations
    images: IdMapping


class SourcePair:
    """The ground truth at `ground_truth_path` and the detections at `detections_path`, under any reading options.

    With `prefers_3d`, the default shapes are KITTI's or Omni3D's 3-D boxes if both sources have them.
    """

    def __init__(self, ground_truth_path: Path, detections_path: Path, prefers_3d: bool = False) -> None:
        self._ground_truth_path, self._detections_path = ground_truth_path, detections_path
        self._prefers_3d = prefers_3d
        self._reader, self._read_image_size = _CachingReader(), cache(read_image_size)
        self._index_images = cache(partial(_index_images, ground_truth_path))

    def read_sources(self, options: ReadingOptions) -> tuple[Annotations, Annotations, list[str]]:
        """Return the ground truth, the detections, and the notes on merged class names."""
        ground_truth = self._reader.read_source(self._ground_truth_path, False, options.fmt)
        fmt, has_keypoints = options.detection_fmt or options.fmt, detect_pose_rows(ground_truth)
        detections = self._reader.read_source(self._detections_path, True, fmt, options.columns, has_keypoints)
        check_pose_scores(ground_truth, detections)
        has_3d_boxes = all("boxes_3d" in x.attributes or not len(x.shapes) for x in (ground_truth, detections))
        if self._prefers_3d and has_3d_boxes and options.fmt is None and not options.bounding_boxes:
            ground_truth, detections = ground_truth.select_3d_boxes(), detections.select_3d_boxes()
        if options.normalized in ("labels", "both"):
            ground_truth = ground_truth._replace(is_normalized=True)
        if options.normalized in ("detections", "both"):
            detections = detections._replace(is_normalized=True)
        if options.normalized == "none" and detections.file_format == "columns":
            detections = detections._replace(is_normalized=False)
        return _merge_class_spellings(ground_truth, detections, options.case_sensitive)

    def align_shapes(
        self, ground_truth: Annotations, detections: Annotations, images: IdMapping, options: ReadingOptions
    ) -> AlignedShapes:
        """Return the sources in one format, and in pixels unless both are normalized and no size is given."""
        if not len(detections.shapes):
            fmt, is_normalized = ground_truth.fmt, ground_truth.is_normalized
            detections = detections._replace(fmt=fmt, shapes=ground_truth.shapes[:0], is_normalized=is_normalized)
        has_sizes = options.image_size is not None or options.images is not None
        if has_sizes and not (ground_truth.is_normalized or detections.is_normalized):
            raise ValueError(f"image sizes apply only to normalized coordinates, but {ground_truth.path} is in pixels")
        if has_sizes or ground_truth.is_normalized != detections.is_normalized:
            # Each source can use the sizes that the other declares.
            ground_truth_sizes, detection_sizes = dict(ground_truth.image_sizes), dict(detections.image_sizes)
            for id_, match in images.matches.items():
                if size := ground_truth_sizes.get(match) or detection_sizes.get(id_):
                    ground_truth_sizes[match] = detection_sizes[id_] = size
            detection_names = {id_: ground_truth.images.get_name(match) for id_, match in images.matches.items()}
            ground_truth = self._scale_to_pixels(ground_truth, ground_truth_sizes, {}, options)
            detections = self._scale_to_pixels(detections, detection_sizes, detection_names, options)
        return AlignedShapes(*_convert_to_common_format(ground_truth, detections, options.bounding_boxes), images)

    def _scale_to_pixels(
        self,
        annotations: Annotations,
        sizes: dict[Id, tuple[float, float]],
        names: dict[Id, str],
        options: ReadingOptions,
    ) -> Annotations:
        """The declared `sizes` and the ground truth's `names` are keyed by the image ids of `annotations`."""
        if not annotations.is_normalized:
            return annotations
        if options.image_size is not None and not all(0 < length < np.inf for length in options.image_size):
            raise ValueError(f"--image-size needs a positive width and height; got {options.image_size}")

        @cache
        def get_size(id_: Id) -> Sequence[float]:
            if size := options.image_size or sizes.get(id_):
                return size
            name = names.get(id_) or annotations.images.get_name(id_)
            if paths := self._index_images(options.images).find_matches(name):
                if len(found_sizes := set(map(self._read_image_size, paths))) > 1:
                    raise ValueError(f"the image {name!r:.200} could be any of {format_names(list(map(str, paths)))}")
                return found_sizes.pop()
            if names and id_ not in names:  # the ground truth lacks this image, so its detections match nothing
                return 1, 1
            raise UnknownImageSizeError(
                f"{annotations.path} has normalized coordinates, and the size of the image {name!r:.200} is unknown. "
                "Pass --images DIRECTORY or --image-size WIDTH HEIGHT"
            )

        scales = np.array(list(map(get_size, annotations.images.used_ids)), np.float64).reshape(-1, 2)
        scales = scales[annotations.images.shape_indices]
        if annotations.is_axis_aligned:
            return annotations._replace(shapes=annotations.shapes * np.tile(scales, 2), is_normalized=False)
        if annotations.fmt != "polygon":
            raise ValueError(f"{annotations.path} is in {annotations.fmt}, whose coordinates cannot be normalized")
        return annotations._replace(shapes=annotations.shapes * scales[:, None], is_normalized=False)


class _CachingReader:
    """Decodes each source once, whichever `fmt` is then applied to it."""

    def __init__(self) -> None:
        self._read_entries = cache(read_entries)
        self._sources: dict[tuple[object, ...], Annotations] = {}

    def read_source(
        self,
        path: Path,
        is_detections: bool,
        fmt: str | None,
        columns: tuple[str, ...] | None = None,
        has_keypoints: bool | None = None,
    ) -> Annotations:
        """Return what `read_annotations` does, but with KITTI's `DontCare` regions. Detections may lack scores."""
        fmt, is_json = fmt and fmt.lower(), is_json_path(path) and not columns
        json_fmt = fmt if is_json and fmt not in FORMATS_3D else None
        if (key := (path, is_detections, json_fmt, columns, has_keypoints)) not in self._sources:
            self._sources[key] = (
                self._read_json(path, is_detections, json_fmt)
                if is_json
                else _read_text(path, is_detections, columns, has_keypoints)
            )
        return select_boxes(self._sources[key], fmt)

    def _read_json(self, path: Path, is_detections: bool, fmt: str | None) -> Annotations:
        content = self._read_entries(path)
        has_scores = is_detections and not np.isnan(content.annotations.read_numbers("score")).all()
        return collect_entries(content, fmt, REQUIRED_JSON_KEYS[has_scores])


def _read_text(
    path: Path, is_detections: bool, columns: tuple[str, ...] | None, has_keypoints: bool | None
) -> Annotations:
    read = partial(read_annotations, path, columns=columns, has_keypoints=has_keypoints)
    try:
        return read(has_scores=is_detections)
    except ValueError:
        with suppress(ValueError):
            if is_detections and "scores" not in (unscored := read(has_scores=False)).attributes:
                return unscored
        raise


def _index_images(ground_truth_path: Path, directory: Path | None) -> NameIndex[Path]:
    paths = list_image_files(directory, "**/*") if directory else list_source_images(ground_truth_path)
    return NameIndex(((path.stem, path) for path in paths), normalize_image_name)


class UnknownImageSizeError(ValueError):
    """Normalized coordinates cannot be converted to pixels."""


def _convert_to_common_format(
    ground_truth: Annotations, detections: Annotations, uses_bounding_boxes: bool
) -> tuple[Annotations, Annotations]:
    if uses_bounding_boxes or detections.file_format == "dota-task2":
        return _compute_bounding_boxes(ground_truth), _compute_bounding_boxes(detections)
    if ground_truth.fmt == detections.fmt:
        return ground_truth, detections
    if {ground_truth.fmt, detections.fmt} == set(FORMATS_3D):
        raise ValueError(f"the 3-D boxes of {ground_truth.path} and {detections.path} are in different frames")
    if ground_truth.is_axis_aligned and detections.is_axis_aligned:
        return ground_truth, detections.convert_shapes(ground_truth.fmt)
    # In these file formats, an axis-aligned box is a rotated one at an angle of 0.
    has_optional_angle = ground_truth.file_format in ("cvat", "voc") or detections.file_format == "cvat"
    expected, actual = _describe_shapes(ground_truth), _describe_shapes(detections)
    if actual != expected and (not has_optional_angle or "3-D boxes" in (expected, actual)):
        raise ValueError(
            f"{ground_truth.path} has {expected}, but {detections.path} has {actual}; they must match. "
            "To evaluate the axis-aligned bounding boxes of both, pass --bounding-boxes"
        )
    return ground_truth.convert_shapes("polygon"), detections.convert_shapes("polygon")


def _describe_shapes(annotations: Annotations) -> str:
    if annotations.is_axis_aligned:
        return "axis-aligned boxes"
    return "3-D boxes" if annotations.fmt in FORMATS_3D else "rotated boxes"


def _compute_bounding_boxes(annotations: Annotations) -> Annotations:
    if annotations.is_axis_aligned:
        return annotations.convert_shapes("xyxy")
    corners = annotations.convert_shapes("polygon").shapes
    counts = {"Rotated boxes evaluated as their bounding boxes": len(corners)}
    return annotations._replace(fmt="xyxy", shapes=compute_polygon_bounds(corners)).add_counts(counts)


def _merge_class_spellings(
    ground_truth: Annotations, detections: Annotations, is_case_sensitive: bool | None
) -> tuple[Annotations, Annotations, list[str]]:
    """Return the sources with one class for the spellings of a name that no list of classes declares separately."""
    if is_case_sensitive:
        return ground_truth, detections, []
    tables = ground_truth.classes, detections.classes
    declared_names = [name for table in tables if table.is_complete for name in table.names.values() if name]
    if is_case_sensitive is None:
        shared_names = set.intersection(*({id_ for id_ in table.names if isinstance(id_, str)} for table in tables))
        groups = defaultdict(list)
        for name in sorted(shared_names - set(declared_names)):
            groups[normalize_name(name)].append(name)
        for names in (group for group in groups.values() if len(group) > 1):
            raise ValueError(
                f"both the ground truth and the detections have the classes {format_names(names)}. "
                "Pass --case-sensitive if they are different classes, or --no-case-sensitive if they are one"
            )
    sources, notes = [], []
    for source in ground_truth, detections:
        table = source.classes
        names = [id_ for id_ in table.names if isinstance(id_, str)] if not table.is_complete else []
        spellings, merge_notes = merge_spellings(names, declared_names)
        if merge_notes:
            merged = IdTable.from_labels([spellings[id_] if isinstance(id_, str) else id_ for id_ in table.shape_ids])
        sources.append(source._replace(classes=merged) if merge_notes else source)
        notes += merge_notes
    return sources[0], sources[1], list(dict.fromkeys(notes))
