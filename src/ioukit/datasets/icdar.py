"""ICDAR 2015 text localization: `gt_IMAGE.txt` with transcriptions, and `res_IMAGE.txt` with optional scores."""

import re

from .annotations import Record
from .text import Line, is_normalized, is_number, parse_numbers, split_fields

CLASS_NAME = "text"
_ILLEGIBLE = "###"
_PREFIX_PATTERN = re.compile(r"(gt|res)_(?=.)", re.IGNORECASE)
_STANDARD_STEM_PATTERN = re.compile(r"(gt|res)_img_\d+", re.IGNORECASE)


def get_image_name(file_stem: str) -> str:
    """Return `file_stem` without the prefix `gt_` or `res_`."""
    return file_stem[match.end() :] if (match := _PREFIX_PATTERN.match(file_stem)) else file_stem


def is_distinctive_line(line: Line) -> bool:
    """Return whether `line` identifies its directory as ICDAR's. Other lines also fit DOTA, with a word as a class."""
    if _is_rectangle(line) and get_image_name(line.file_stem) != line.file_stem:
        return not is_normalized(map(float, line.fields[:4]))
    if len(line.fields) < 8 or not all(map(is_number, line.fields[:8])) or is_normalized(map(float, line.fields[:8])):
        return False
    has_prefix_and_commas = get_image_name(line.file_stem) != line.file_stem and line.text.count(",") >= 7
    is_standard_file = _STANDARD_STEM_PATTERN.fullmatch(line.file_stem) is not None
    return is_standard_file or has_prefix_and_commas or line.fields[8:] in ([], [_ILLEGIBLE])


def parse_line(line: Line) -> Record:
    """Parse `x1,y1,...,x4,y4`, followed by a transcription, or in detections by an optional score."""
    if _is_rectangle(line):
        (left, top, right, bottom), other_fields = parse_numbers(line.fields[:4]), line.fields[4:]
        coordinates = [left, top, right, top, right, bottom, left, bottom]
    elif len(line.fields) < 8:
        raise ValueError("expected ICDAR's 'x1,y1,x2,y2,x3,y3,x4,y4,text'")
    else:
        coordinates, other_fields = parse_numbers(line.fields[:8]), line.fields[8:]
    if not line.has_scores:  # a "do not care" region excuses the detections inside it, as a crowd does
        attributes = {"iscrowd": float(other_fields[-1:] == [_ILLEGIBLE])}
    else:  # a transcription can be a number too, but a score is at most 1
        has_score = bool(other_fields) and is_number(other_fields[0]) and 0 <= float(other_fields[0]) <= 1
        attributes = {"scores": float(other_fields[0]) if has_score else float("nan")}
    return Record(get_image_name(line.file_stem), CLASS_NAME, coordinates, attributes)


def _is_rectangle(line: Line) -> bool:
    """Return whether `line` is ICDAR 2013's `left top right bottom "text"`. Detections have no text."""
    unquoted_text, quote, _ = line.text.partition('"')
    fields = split_fields(unquoted_text)
    return (
        (bool(quote) or line.has_scores)
        and len(fields) == 4
        and fields == line.fields[:4]
        and all(map(is_number, fields))
    )
