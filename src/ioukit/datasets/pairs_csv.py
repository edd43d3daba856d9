"""CSV of pairs: each line has the coordinates of a prediction and of its target, in that order or as a header names."""

import csv
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from .. import convert, get_format_info
from .columns import COORDINATE_NAMES, normalize_column_name
from .text import is_header, is_in_range, is_number, parse_number, read_text

_POLYHEDRON_VERTEX_COUNT = 8  # the experiments' polyhedra are triangulated cuboids
_ROLE_WORDS = {
    **dict.fromkeys(["pred", "prediction", "predicted", "det", "detection", "dt"], 0),
    **dict.fromkeys(["gt", "target", "tgt", "label", "true", "truth", "groundtruth"], 1),
}
# The coordinates' names by format, or by family. Both `x1` and `cx` are often called `x`.
_NAMES = {
    **{fmt: COORDINATE_NAMES[fmt] for fmt in ("xyxy", "ltwh", "cxcywh")},
    **dict.fromkeys(["rotated", "ellipse"], ("cx", "cy", "w", "h", "angle")),
    "box3d": ("cx", "cy", "cz", "l", "w", "h", "angle"),
}


def read_pairs(path: str | Path, fmt: str) -> tuple[Tensor, Tensor]:
    """Return the predictions and the targets in the file `path`, as float64 tensors in the format `fmt`.

    Raises `ValueError` with the line number and the cause.
    """
    fmt = get_format_info(fmt).name
    numbers, item_shape, named_columns, first_column = array("d"), None, None, 0
    for location, cells, header in _read_rows(Path(path)):
        if item_shape is None:
            named_columns = _find_named_columns(header, fmt, path)
            first_column = next(index for index, cell in enumerate(header or cells) if cell)  # a table may be indented
            first_column = min(first_column, next(index for index, cell in enumerate(cells) if cell))
        if named_columns and len(cells) > len(header):
            raise ValueError(f"{location} has {len(cells)} cells, but the header has {len(header)}")
        columns = named_columns or range(0 if any(cells[:first_column]) else first_column, len(cells))
        row = [_parse_cell(cells[column] if column < len(cells) else "", column, location) for column in columns]
        item_shape = item_shape or _infer_item_shape(fmt, len(row) // 2, location)
        if len(row) != 2 * item_shape.numel():
            raise ValueError(f"{location} has {len(row)} numbers, but a pair in {fmt} needs {2 * item_shape.numel()}")
        numbers.extend(row)
    if item_shape is None:
        raise ValueError(f"{path} contains no pairs: expected lines with a prediction's coordinates, then its target's")
    pairs = torch.frombuffer(numbers, dtype=torch.float64).view(-1, 2, *item_shape)
    return pairs[:, 0], pairs[:, 1]


def _parse_cell(cell: str, column: int, location: str) -> float:
    if not cell:
        raise ValueError(f"{location}: column {column + 1} is empty")
    if not is_in_range(value := parse_number(cell)):
        raise ValueError(f"{location}: {cell!r:.40} is not a finite number written as 1234.5, in column {column + 1}")
    return value


def _find_named_columns(header: list[str], fmt: str, path: str | Path) -> list[int] | None:
    """Return the column of each of the prediction's and then the target's coordinates, if `header` names them all.

    Raises `ValueError` if it names those of another format, or only one shape's in another order.
    """
    parsed = [_parse_column_name(cell) for cell in header]
    names = [name for name, _ in parsed]
    if "x0" in names:  # the points are counted from 0
        names = [re.sub(r"^([xy])(\d{1,4})$", lambda match: f"{match[1]}{int(match[2]) + 1}", name) for name in names]
    key = fmt if fmt in _NAMES else get_format_info(fmt).family
    expected_names = list(_NAMES.get(key, ()))
    if fmt == "polygon":
        vertex_numbers = sorted({int(name[1:]) for name in names if re.fullmatch(r"x\d{1,4}", name, re.ASCII)})
        expected_names = [f"{axis}{number}" for number in vertex_numbers for axis in "xy"] * (len(vertex_numbers) > 2)
    half = len(header) // 2
    is_target_first = half > 1 and [role == 1 for _, role in parsed] == [True] * half + [False] * half
    positional_columns = [*range(half, 2 * half), *range(half)] if is_target_first else None
    if not expected_names:
        return positional_columns
    if fmt not in ("xyxy", "polygon"):
        names = [dict(zip("xyz", expected_names, strict=False)).get(name, name) for name in names]
    columns_by_name: dict[str, list[int]] = {name: [] for name in expected_names}
    for index, name in enumerate(names):
        columns_by_name.get(name, []).append(index)
    if all(len(columns) == 2 for columns in columns_by_name.values()):
        pairs = [sorted(columns, key=lambda index: parsed[index][1]) for columns in columns_by_name.values()]
        return [pair[role] for role in (0, 1) for pair in pairs]
    if fmt == "xyxy" and {"w", "h"} <= set(names) and "x2" not in names:
        raise ValueError(f"the header of {path} names a width and a height, which --fmt xyxy contradicts")
    stated_names = [name for name in names if name][: len(expected_names)]
    for other_key, other_names in _NAMES.items():
        if other_key != key and set(other_names) <= set(names) and not set(expected_names) <= set(names):
            raise ValueError(f"the header of {path} names {' '.join(other_names)}, which --fmt {fmt} contradicts")
    if stated_names != expected_names and sorted(stated_names) == sorted(expected_names):
        raise ValueError(
            f"the header of {path} names only one shape's columns, and not in the order {' '.join(expected_names)}. "
            "Repeat each name for the target, with the prefix gt_"
        )
    return positional_columns


def _parse_column_name(cell: str) -> tuple[str, float]:
    """Return the coordinate that `cell` names, and its role: 0 for the prediction, 1 for the target, 0.5 if unknown."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|\.\d+$", " ", cell).lower())  # pandas appends .1
    words = [word for word in words if word not in ("bbox", "box")]
    if len(words) > 1 and words[-1] in ("x", "y") and words[-2] not in (*_ROLE_WORDS, "center", "centre", "min", "max"):
        words.pop()  # the suffix of a pandas merge
    roles = [_ROLE_WORDS[word] for word in words if word in _ROLE_WORDS]
    return normalize_column_name("".join(word for word in words if word not in _ROLE_WORDS)), roles[0] if roles else 0.5


def _infer_item_shape(fmt: str, coordinate_count: int, location: str) -> torch.Size:
    """Return the trailing shape of one item. A polygon's vertex count follows from `coordinate_count`."""
    if fmt != "polygon":
        return torch.Size([size or _POLYHEDRON_VERTEX_COUNT for size in get_format_info(fmt).item_shape])
    item_shape = torch.Size([max(3, coordinate_count // 2), 2])
    try:
        convert(torch.empty(0, *item_shape), fmt, fmt)  # checks the vertex limit before the other lines are parsed
    except ValueError as error:
        raise ValueError(f"{location}: {error}") from None
    return item_shape


def _read_rows(path: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield the location and the cells of each line of data, with the cells of the widest header before the data."""
    header: list[str] = []
    is_in_header = True
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        location = f"{path}, line {line_number}"
        is_comment = line.lstrip().startswith("# ")  # as NumPy writes a header
        cells = _split_cells(line.lstrip().removeprefix("# ") if is_comment else line, location)
        if cells and is_in_header and (is_comment or _is_header(line, cells)):
            if len(cells) == len(header) and set(map(str.lower, header)) <= {"", *_ROLE_WORDS}:  # a row of roles
                cells = [f"{role} {name}" for role, name in zip(header, cells, strict=True)]
            header = max(cells, header, key=lambda row: len(set(row)) * any(map(str.isalpha, "".join(row))))
        elif cells and not is_comment:
            is_in_header = False
            yield location, cells, header


def _is_header(line: str, cells: list[str]) -> bool:
    """Return whether `cells` are a title, column names, or column indices as pandas writes them."""
    has_text = any(cell and not is_number(cell) for cell in cells)
    return (has_text and is_header(re.sub(r"(?<=[a-zA-Z])[ _](?=\d\b)", "", line))) or cells == [
        *map(str, range(len(cells)))
    ]


def _split_cells(line: str, location: str) -> list[str]:
    """Return the cells of `line`, without the empty ones at its end."""
    delimiter = next((character for character in "\t;,|" if character in line.strip()), " ")
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
    except csv.Error as error:
        raise ValueError(f"{location} is not CSV: {error}") from None
    while cells and not cells[-1]:
        cells.pop()
    return list(filter(None, cells)) if delimiter == " " else cells
