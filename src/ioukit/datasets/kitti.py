"""KITTI's object files, one per image, and tracking files, one per sequence. A line has a 2-D and a 3-D box."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .annotations import Annotations, Record, collect_records
from .text import Line, is_number, parse_numbers

_NUMBER_COUNT = 14  # without the score
_FRAME_AND_TRACK_PATTERN = re.compile(r"\d{1,18} -?\d+", re.ASCII)
_UNKNOWN_ALPHA = -10
_MAX_SEQUENCE_LENGTH = 10_000  # a higher frame number may be a timestamp, so it implies no earlier frames


def is_object_line(line: Line) -> bool:
    """Return whether `line` is a class name followed by about as many fields as KITTI has."""
    return len(line.fields) >= _NUMBER_COUNT and not is_number(line.fields[0])


def is_tracking_line(line: Line) -> bool:
    """Return whether `line` is a frame number and a track id, followed by an object."""
    return (
        len(line.fields) >= 2 + _NUMBER_COUNT
        and not is_number(line.fields[2])
        and _FRAME_AND_TRACK_PATTERN.fullmatch(" ".join(line.fields[:2])) is not None
    )


def parse_tracking_line(line: Line) -> Record:
    """Parse `frame track` and an object. The image's name is `SEQUENCE_FRAME`, as in `0001_000042`."""
    return parse_line(line._replace(file_stem=f"{line.file_stem}_{int(line.fields[0]):06}", fields=line.fields[2:]))


def parse_line(line: Line) -> Record:
    """Parse `type truncated occluded alpha left top right bottom height width length x y z rotation_y [score]`."""
    name_length = next((index for index, field in enumerate(line.fields) if is_number(field)), 1)
    name, numbers = " ".join(line.fields[:name_length]), parse_numbers(line.fields[name_length:])
    if len(numbers) not in (_NUMBER_COUNT + line.has_scores, _NUMBER_COUNT + 1):
        raise ValueError(f"expected KITTI's class name, {_NUMBER_COUNT} numbers{' and a score' * line.has_scores}")
    attributes = dict(zip(("truncated", "occluded", "alpha"), numbers, strict=False))
    attributes["iscrowd"] = float(name.lower() == "dontcare")
    if len(numbers) > _NUMBER_COUNT:
        attributes["scores"] = numbers[-1]
    return Record(line.file_stem, name, numbers[3:_NUMBER_COUNT], attributes)


def collect_objects(path: Path, records: Sequence[Record]) -> Annotations:
    """Return the 2-D boxes of `records`, with `boxes_3d` and `alpha` as attributes unless those are placeholders."""
    numbers = np.array([record.coordinates for record in records])
    annotations = collect_records(path, "kitti", records, "xyxy", numbers[:, :4])
    attributes = annotations.attributes
    is_object = attributes["iscrowd"] == 0
    if (attributes["alpha"][is_object] == _UNKNOWN_ALPHA).any():  # the devkit then omits AOS
        del attributes["alpha"]
    # The camera's axes are right, down and forward, and its y is the bottom face's. Ours are forward, left and up.
    height, width, length, x, y, z, rotation_y = numbers[:, 4:].T
    boxes = np.column_stack([z, -x, height / 2 - y, length, width, height, -rotation_y - math.pi / 2])
    has_3d_box = is_object & (boxes[:, 3:6] > 0).all(1)
    if has_3d_box.any():
        attributes["boxes_3d"] = np.where(has_3d_box[:, None], boxes, 0)
        attributes["depth"] = np.where(has_3d_box, z, 0)
    return annotations


def collect_frames(path: Path, records: Sequence[Record]) -> Annotations:
    """Return the `records` of tracking files. Each frame up to a sequence's last is an image, even without objects."""
    if path.is_file():  # the frames of a single sequence match those of a file with any name
        records = [record._replace(image=f"frame_{record.image.rpartition('_')[2]}") for record in records]
    annotations, frame_counts = collect_objects(path, records), Counter[str]()
    for name in annotations.images.used_ids:
        sequence, _, frame = str(name).rpartition("_")
        if int(frame) < _MAX_SEQUENCE_LENGTH:
            frame_counts[sequence] = max(frame_counts[sequence], int(frame) + 1)
    names = (f"{sequence}_{frame:06}" for sequence, count in frame_counts.items() for frame in range(count))
    return annotations._replace(images=annotations.images.add_labels(names))


def drop_dont_care(annotations: Annotations) -> Annotations:
    """Return `annotations` without KITTI's `DontCare` regions."""
    is_region = annotations.attributes["iscrowd"] != 0
    counts = {"DontCare regions skipped": int(is_region.sum())}
    return annotations.select_shapes(np.flatnonzero(~is_region)).add_counts(counts)
