"""YOLO text: a class index, then a box, an OBB's corners, a segmentation polygon, or a box with keypoints."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .annotations import Annotations, Record, collect_records, compute_polygon_bounds
from .text import Line, is_normalized, parse_numbers

POLYGON_DESCRIPTION = "Polygons read as their bounding boxes"
_POSE_DESCRIPTION = "Pose rows read without their keypoints"
_MIN_POSE_FRACTION = 0.8  # of the rows, since a keypoint may lie outside its box


def has_valid_field_count(line: Line) -> bool:
    """Return whether `line` can be a class, a box, a polygon or a pose, and a score if it needs one."""
    count = len(line.fields) - 1 - line.has_scores
    return count >= 4 and (count % 2 == 0 or count % 3 == 1)


def parse_line(line: Line) -> Record:
    """Parse a class index and normalized coordinates, which a score follows in detections."""
    if line.has_scores and line.fields[0].isalpha():
        raise ValueError(f"{line.fields[0]!r:.40} is not a YOLO class index. For class names, pass --columns")
    label, *coordinates = parse_numbers(line.fields)
    attributes = {"scores": coordinates.pop()} if line.has_scores else {"difficult": 0.0}
    if not is_normalized(coordinates):
        hint = ". For detections in pixels, pass --columns" if line.has_scores else ""
        raise ValueError(f"YOLO coordinates must be normalized to [0, 1], and DOTA classes must be names{hint}")
    if label < 0 or not label.is_integer():
        raise ValueError("the first field must be the YOLO class index, a non-negative integer")
    return Record(line.file_stem, int(label), coordinates, attributes)


def collect_rows(path: Path, records: Sequence[Record], has_keypoints: bool | None) -> Annotations:
    """Return the OBBs of `records` if all have four corners, and otherwise their axis-aligned bounding boxes.

    `has_keypoints` says whether rows that are longer than a box are poses. None infers it from their values.
    """
    lengths = np.array([len(record.coordinates) for record in records])
    if (lengths == 8).all() and has_keypoints is None:
        return collect_records(path, "yolo", records, "polygon")._replace(is_normalized=True)
    boxes, long_lengths = np.empty((len(records), 4)), set(lengths.tolist()) - {4}
    counts = {_POSE_DESCRIPTION: 0, POLYGON_DESCRIPTION: 0}
    for length in sorted(long_lengths | {4}):
        indices = np.flatnonzero(lengths == length).tolist()
        rows = np.array([records[index].coordinates for index in indices]).reshape(-1, length)
        try:
            is_box = length == 4 or has_keypoints or _infer_keypoints(rows, has_keypoints, len(long_lengths) == 1)
        except ValueError as error:
            raise ValueError(f"{path}, in the file of {records[indices[0]].image!r:.200}: {error}") from None
        if is_box:
            boxes[indices] = rows[:, :4]
            counts[_POSE_DESCRIPTION] += len(rows) * (length > 4)
        else:
            low, high = np.hsplit(compute_polygon_bounds(rows.reshape(len(rows), -1, 2)), 2)
            boxes[indices] = np.hstack([(low + high) / 2, high - low])
            counts[POLYGON_DESCRIPTION] += len(rows)
    annotations = collect_records(path, "yolo", records, "cxcywh", boxes)._replace(is_normalized=True, counts=counts)
    if counts[_POSE_DESCRIPTION]:
        annotations.attributes["keypoint_value_count"] = lengths - 4
    return annotations


def detect_pose_rows(annotations: Annotations) -> bool | None:
    """Return whether the long rows of `annotations` were poses or polygons, or None if it had neither or both."""
    has_poses, has_polygons = (bool(annotations.counts.get(key)) for key in (_POSE_DESCRIPTION, POLYGON_DESCRIPTION))
    return has_poses if has_poses != has_polygons else None


def check_pose_scores(ground_truth: Annotations, detections: Annotations) -> None:
    """Raise `ValueError` if the last keypoint value of pose `detections` was read as their score."""
    expected, actual = (x.attributes.get("keypoint_value_count", np.zeros(1)).max() for x in (ground_truth, detections))
    if actual and actual == expected - 1:
        raise ValueError(f"the poses in {detections.path} have no scores. Ultralytics needs save_conf=True")


def _infer_keypoints(rows: NDArray[np.float64], has_keypoints: bool | None, is_only_length: bool) -> bool:
    """Return whether `rows` are poses, or raise `ValueError` if that cannot be decided.

    All poses of a dataset have one length, and polygons rarely do. `is_only_length` says that no row has another.
    """
    length = rows.shape[1]
    if length % 3 == 1 and has_keypoints is None:
        visibilities = rows[:, 6::3]
        if np.isin(visibilities, (0, 1, 2)).all() and (is_only_length or length % 2 or (visibilities == 2).any()):
            return True
    # Without those flags, a keypoint has two values, or in detections a confidence as its third.
    can_infer = has_keypoints is None and is_only_length and length > 8
    value_counts = [n for n in (2, 3) if can_infer and (length - 4) % n == 0 and _fits_keypoints(rows, n)]
    if not value_counts and length % 2:
        raise ValueError(
            f"{length} coordinates are neither a polygon nor a pose. For a pose, set kpt_shape in data.yaml"
        )
    if not value_counts:
        return False
    # Read as a vertex, a box's size is usually far from the other points.
    if length % 2 or (abs(rows[:, 2:4] - rows[:, :2]) > rows[:, 2:4] / 2).any(1).mean() >= 0.5:
        return True
    raise ValueError(
        "the rows fit both polygons and boxes with keypoints. "
        f"In data.yaml, set 'task: segment' or 'kpt_shape: [{(length - 4) // value_counts[0]}, {value_counts[0]}]'"
    )


def _fits_keypoints(rows: NDArray[np.float64], value_count: int) -> bool:
    """Return whether most `rows` are a box in the image, and keypoints of `value_count` values that spread over it."""
    centers, sizes = rows[:, None, :2], rows[:, None, 2:4]
    points = rows[:, 4:].reshape(len(rows), -1, value_count)[..., :2]
    points = np.where(points.any(2, keepdims=True), points, centers)  # an unlabeled keypoint is at (0, 0)
    is_in_image = (abs(centers - 0.5) + sizes / 2 <= 0.52).all((1, 2))
    is_in_box = (abs(points - centers) <= 0.6 * sizes).all(2).mean(1) >= 0.7
    is_spread = (np.ptp(points, axis=1, keepdims=True) >= sizes / 5).any((1, 2))
    is_unlabeled = ~rows[:, 4:].any(1)
    return bool((is_in_image & is_in_box & (is_spread | is_unlabeled)).mean() >= _MIN_POSE_FRACTION)
