"""Lines, fields, headers and numbers of text files."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from .files import read_bytes
from .messages import escape_unprintable

MAX_COORDINATE = 1e20
MAX_NORMALIZED_COORDINATE = 2.0
_MAX_FILE_MEBIBYTES = 4096
# `float` alone would read 1_0 as 10. No two subpatterns match the same digits, which avoids quadratic backtracking.
_NUMBER_PATTERN = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE | re.ASCII)
_DECIMAL_CHARACTERS = "0123456789.+-eE"
_EMBEDDED_NUMBER_PATTERN = re.compile(r"(?<![\w.])\.?\d[\d.]*")  # not the digits of a name such as x1
_DATE_OR_TIME_PATTERN = re.compile(r"(?<![\d.:/-])(\d{1,4}([-/.])\d\d?\2\d{1,4}|\d\d?:\d\d(:\d\d)?)(?![\d.:/-])")
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/A|[A-Z/0]+[!?])")


class Line(NamedTuple):
    """One line of a text file of annotations."""

    file_stem: str
    text: str
    fields: list[str]
    has_scores: bool  # whether the file contains detections


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 file `path`, without a byte order mark and with line feeds as line ends."""
    try:
        text = read_bytes(path, _MAX_FILE_MEBIBYTES).decode("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{escape_unprintable(path)} is not UTF-8 text; save it as UTF-8 ({error})") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Return the number, from 1, and the stripped text of each non-blank line of `path`."""
    lines = map(str.strip, read_text(path).split("\n"))
    return ((line_number, line) for line_number, line in enumerate(lines, 1) if line)


def split_fields(line: str) -> list[str]:
    """Return the fields of an annotation `line`, which whitespace, semicolons or commas separate.

    A comma between digits is a separator only in a line that has no other, so that 0,5 is never read as two numbers.
    """
    if not ("," in line or ";" in line or '"' in line):
        return line.split()
    fields = line.replace('"', "").replace(";", " ").split()
    if len(fields) < 2 or fields[0].count(",") > 1:
        fields = " ".join(fields).split(",")
    return [field for raw_field in fields if (field := raw_field.strip(", "))]


def is_comment(line: str) -> bool:
    """Return whether `line` starts with `#`, but not with a spreadsheet's error value such as `#DIV/0!`."""
    return line.startswith("#") and not _SPREADSHEET_ERROR_PATTERN.match(line)


def is_header(line: str) -> bool:
    """Return whether `line` is a title, column names, or metadata such as `gsd:0.26`.

    A line with four numbers, even as in `np.float64(0.5)`, could be a malformed box, so it is not a header. Neither is
    one that consists mostly of numbers. Dates and times are not numbers.
    """
    line = _DATE_OR_TIME_PATTERN.sub("date", line)
    is_numeric = [is_number(token) for token in re.findall(r"[\w.+-]+", line)]
    return 2 * sum(is_numeric) <= len(is_numeric) and len(_EMBEDDED_NUMBER_PATTERN.findall(line)) < 4


def is_number(field: str) -> bool:
    return _NUMBER_PATTERN.fullmatch(field) is not None


def is_in_range(value: float) -> bool:
    """Return whether the magnitude of `value` is at most `MAX_COORDINATE`. It is False for NaN."""
    return abs(value) <= MAX_COORDINATE


def parse_number(field: str) -> float:
    """Return the number in `field`, or NaN if it is not one."""
    return float(field) if is_number(field) else math.nan


def parse_numbers(fields: list[str]) -> list[float]:
    """Return `fields` as floats. Raises `ValueError` if one is not a number or is out of range."""
    if not "".join(fields).strip(_DECIMAL_CHARACTERS):  # `float` then accepts exactly what the pattern does
        try:
            numbers = list(map(float, fields))
            if math.hypot(*numbers) <= MAX_COORDINATE:
                return numbers
        except ValueError:
            pass
    for field in filterfalse(_NUMBER_PATTERN.fullmatch, fields):
        raise ValueError(f"{field!r:.40} is not a number written as 1234.5")
    numbers = list(map(float, fields))
    if not all(map(MAX_COORDINATE.__ge__, map(abs, numbers))):
        raise ValueError(f"a number is not finite, or its magnitude exceeds {MAX_COORDINATE:g}")
    return numbers


def is_normalized(coordinates: Iterable[float]) -> bool:
    """Return whether `coordinates` can be fractions of an image's size. An OBB's corner may lie outside its image."""
    return all(map(MAX_NORMALIZED_COORDINATE.__ge__, map(abs, coordinates)))


def parse_image_size(width: object, height: object) -> tuple[float, float] | None:
    """Return a declared image size, or None if it is invalid. Some tools write 0, or omit it."""
    x, y = [length if type(length) is int else parse_number(str(length).strip()) for length in (width, height)]
    return (float(x), float(y)) if 0 < x <= MAX_COORDINATE and 0 < y <= MAX_COORDINATE else None
