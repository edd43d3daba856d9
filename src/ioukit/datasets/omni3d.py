"""Omni3D's JSON: COCO's layout, with a 2-D box and the eight corners of a cuboid in the camera's frame."""

import re

import numpy as np
from numpy.typing import NDArray

from .annotations import Annotations
from .coco_entries import AnnotationList, CocoEntries

_UNAVAILABLE = -1
_IGNORED_CLASS_NAMES = "dontcare", "ignore", "void"
_NOT_EXHAUSTIVE_PATTERN = re.compile("objectron|sunrgbd", re.IGNORECASE)
# The limits of the benchmark's test configuration. Heights are fractions of the image's.
_MIN_HEIGHT, _MAX_HEIGHT = 0.0625, 1.5
_MIN_VISIBILITY = _MAX_TRUNCATION = 0.33333333
_MAX_DEPTH_ERROR = 0.5


def read_2d_boxes(entries: AnnotationList) -> NDArray[np.float64]:
    """Return each label's box in `xyxy`: the truncated projection, or else the full one, or else the annotated box."""
    boxes = _read_projections(entries)
    tight_boxes = np.nan_to_num(entries.read_arrays("bbox2D_tight", (4,)), nan=_UNAVAILABLE)
    return np.where(_is_unavailable(boxes)[:, None], tight_boxes, boxes)


def add_label_attributes(annotations: Annotations, content: CocoEntries) -> Annotations:
    """Return the labels with `boxes_3d` and `depth`. Those that the benchmark ignores are `difficult`."""
    entries = content.annotations
    corners = entries.read_arrays("bbox3D_cam", (8, 3))
    is_valid = entries.read_arrays("valid3D") != 0
    is_valid &= ~(entries.read_arrays("dimensions", (3,)) <= 0).any(1)
    _check_corners(entries, "bbox3D_cam", corners, is_valid)
    corners[~is_valid] = 0
    is_ignored = ~is_valid | _apply_ignore_rules(annotations, entries)
    attributes = {
        "boxes_3d": corners,
        "depth": _compute_depths(entries.read_arrays("center_cam", (3,))[:, 2], corners),
        "difficult": is_ignored,
    }
    has_2d_box = ~_is_unavailable(annotations.shapes)
    counts = {
        "Objects that Omni3D's rules ignore": int((is_ignored & has_2d_box).sum()),
        "Objects skipped for having no 2-D box": int((~has_2d_box).sum()),
    }
    is_exhaustive = not _NOT_EXHAUSTIVE_PATTERN.search(f"{entries.path.name} {_get_dataset_name(content)}")
    annotations = annotations._replace(file_format="omni3d", attributes=attributes, is_exhaustive=is_exhaustive)
    return annotations.select_shapes(np.flatnonzero(has_2d_box)).add_counts(counts)


def add_result_attributes(annotations: Annotations, entries: AnnotationList) -> Annotations:
    """Return the results with `boxes_3d` and `depth`, unless their `bbox3D` is not in Omni3D's layout."""
    corners = entries.read_arrays("bbox3D", (8, 3))
    if np.isnan(corners).all():
        return annotations
    _check_corners(entries, "bbox3D", corners, True)
    attributes = {"boxes_3d": corners, "depth": _compute_depths(entries.read_arrays("depth"), corners)}
    return annotations._replace(attributes=annotations.attributes | attributes)


def _apply_ignore_rules(annotations: Annotations, entries: AnnotationList) -> NDArray[np.bool_]:
    """Return whether each label is too occluded, truncated, small, large or uncertain. An absent key passes."""
    images, classes = annotations.images, annotations.classes
    for id_ in (id_ for id_ in images.used_ids if id_ not in annotations.image_sizes):
        raise entries.make_error(images.find_first_shape(id_), 'is in an image that has no "width" and "height"')
    image_heights = np.array([annotations.image_sizes[id_][1] for id_ in images.used_ids])[images.shape_indices]
    projections, visibility = _read_projections(entries), entries.read_arrays("visibility")
    heights = projections[:, 3] - projections[:, 1]
    rules = [
        np.isin(classes.list_shape_names(), _IGNORED_CLASS_NAMES),
        entries.read_flags("behind_camera"),
        entries.read_arrays("lidar_pts") == 0,
        entries.read_arrays("segmentation_pts") == 0,
        entries.read_arrays("depth_error") > _MAX_DEPTH_ERROR,
        entries.read_arrays("truncation") >= _MAX_TRUNCATION,
        (visibility >= 0) & (visibility <= _MIN_VISIBILITY),
        (heights <= _MIN_HEIGHT * image_heights) | (heights >= _MAX_HEIGHT * image_heights),
    ]
    return np.asarray(np.any(rules, 0))


def _read_projections(entries: AnnotationList) -> NDArray[np.float64]:
    truncated, full = (
        np.nan_to_num(entries.read_arrays(key, (4,)), nan=_UNAVAILABLE) for key in ("bbox2D_trunc", "bbox2D_proj")
    )
    return np.where(_is_unavailable(truncated)[:, None], full, truncated)


def _is_unavailable(boxes: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray((boxes == _UNAVAILABLE).all(1))


def _check_corners(
    entries: AnnotationList, key: str, corners: NDArray[np.float64], is_required: NDArray[np.bool_] | bool
) -> None:
    for index in np.flatnonzero(np.isnan(corners).any((1, 2)) & is_required).tolist():
        raise entries.make_error(index, f'needs 8 corners of 3 finite numbers as "{key}"')


def _compute_depths(declared_depths: NDArray[np.float64], corners: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(np.isnan(declared_depths), corners[..., 2].mean(1), declared_depths)


def _get_dataset_name(content: CocoEntries) -> str:
    info = content.info[0] if isinstance(content.info, list) and content.info else content.info
    return f"{info.get('name')} {info.get('source')}" if isinstance(info, dict) else ""
