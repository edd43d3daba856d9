"""DOTA text: one file per image, or the devkit's Task 1 and Task 2 results with one file per class."""

import re

from .annotations import Record
from .text import Line, is_number, parse_numbers

_CLASS_FILE_PATTERN = re.compile(r"task([12])_(.+)", re.IGNORECASE)
_DIFFICULT_VALUES = 0, 1, 2  # the devkit assigns 2 to an object that a tile boundary truncates


def get_task(file_stem: str) -> int | None:
    """Return 1 or 2 if `file_stem` is `Task1_NAME` or `Task2_NAME`, as the devkit names one class's detections."""
    return int(match[1]) if (match := _CLASS_FILE_PATTERN.fullmatch(file_stem)) else None


def get_class_name(file_stem: str) -> str:
    """Return the `NAME` of `Task1_NAME` or `Task2_NAME`."""
    return file_stem.partition("_")[2]


def is_image_line(line: Line) -> bool:
    """Return whether a class name follows eight fields, of which the first is a number."""
    return len(line.fields) > 8 and is_number(line.fields[0]) and not all(map(is_number, line.fields[8:]))


def parse_image_line(line: Line) -> Record:
    """Parse `x1 y1 ... x4 y4 name [difficult]`, which ends in a score in detections. A name may contain integers."""
    coordinates, name_words = parse_numbers(line.fields[:8]), line.fields[8:]
    last_number = parse_numbers(name_words[-1:])[0] if is_number(name_words[-1]) else None
    if last_number is not None and (line.has_scores or last_number in _DIFFICULT_VALUES):
        name_words.pop()
    elif line.has_scores:
        raise ValueError("expected the class name and then one number, the score")
    elif last_number is not None and not name_words[-1].isdecimal():
        raise ValueError("difficult must be 0, 1 or 2. If these are detections, pass the ground truth first")
    else:
        last_number = 0
    if any(is_number(word.replace(",", ".")) and not word.isdecimal() for word in name_words):
        raise ValueError(
            f"expected the class name and then one number, {'the score' if line.has_scores else 'difficult'}"
        )
    attributes = {"scores" if line.has_scores else "difficult": last_number}
    return Record(line.file_stem, " ".join(name_words), coordinates, attributes)


def parse_task1_line(line: Line) -> Record:
    """Parse `image score x1 y1 ... x4 y4`."""
    if len(line.fields) != 10:
        raise ValueError("expected 'image score x1 y1 x2 y2 x3 y3 x4 y4'")
    score, *coordinates = parse_numbers(line.fields[1:])
    return Record(line.fields[0], get_class_name(line.file_stem), coordinates, {"scores": score})


def parse_task2_line(line: Line) -> Record:
    """Parse `image score xmin ymin xmax ymax`, or the same box as four corners, into `xyxy`."""
    if len(line.fields) not in (6, 10):
        raise ValueError("expected 'image score xmin ymin xmax ymax', or four corners after the score")
    score, *box = parse_numbers(line.fields[1:])
    if len(box) == 8:
        box = [min(box[::2]), min(box[1::2]), max(box[::2]), max(box[1::2])]
    return Record(line.fields[0], get_class_name(line.file_stem), box, {"scores": score})
