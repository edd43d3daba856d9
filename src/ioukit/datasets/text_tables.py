"""Reads text files whose lines all have the same plain columns, ten times as fast as parsing each line.

The result is that of `text_files`, which takes all other files and locates any error.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .annotations import Annotations, Id, IdTable, collect_arrays
from .columns import COORDINATE_NAMES, Columns
from .text import MAX_COORDINATE, read_text

_MAX_CLASS_INDEX = 2**53


class Table(NamedTuple):
    """The `columns` of the file `path`. Without a class column, all rows have the class `label`."""

    path: Path
    columns: Columns
    label: Id = None


def read_tables(path: Path, file_format: str, tables: Iterable[Table]) -> Annotations:
    """Return the rows of `tables`, which have the same columns. Raises `ValueError` unless all files are plain."""
    parts: list[dict[str, NDArray[Any]]] = []
    image_indices, labels = dict[Id, int](), list[Id]()
    for file, columns, label in tables:
        rows = _load_rows(file, columns.names)
        images = rows["image"].tolist() if "image" in columns.names else [file.stem] * len(rows)
        for name in dict.fromkeys(images):
            image_indices.setdefault(name, len(image_indices))
        part: dict[str, Any] = {key: rows[key].copy() for key in ("class", "score") if key in columns.names}
        part["image"] = np.fromiter(map(image_indices.__getitem__, images), np.intp, len(rows))
        part["shape"] = np.column_stack([rows[name] for name in COORDINATE_NAMES[columns.fmt]])
        parts.append(part)
        labels += [label] * len(rows) if label is not None else []
    arrays = {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}
    if not all((np.abs(values) <= MAX_COORDINATE).all() for values in arrays.values()):
        raise ValueError(f"{path} has a number that is not finite, or is too large")
    classes = IdTable.from_labels(labels) if labels else _index_classes(arrays["class"])
    image_table = IdTable(list(image_indices), arrays["image"], dict.fromkeys(image_indices)).add_labels([])
    attributes = {"scores": arrays["score"]} if "score" in arrays else {"difficult": np.zeros(len(arrays["image"]))}
    return collect_arrays(path, file_format, columns.fmt, arrays["shape"], image_table, classes, attributes)


def _load_rows(file: Path, names: tuple[str, ...]) -> NDArray[Any]:
    text = read_text(file)
    if any(character in text for character in '#,;"'):
        raise ValueError(f"{file} has comments, or separators other than whitespace")
    dtype = np.dtype([(name or f"_{i}", object if name == "image" else np.float64) for i, name in enumerate(names)])
    return np.loadtxt(text.split("\n"), dtype, comments=None, ndmin=1) if text.strip() else np.empty(0, dtype)


def _index_classes(numbers: NDArray[np.float64]) -> IdTable:
    if not ((numbers >= 0) & (numbers < _MAX_CLASS_INDEX) & (numbers == np.rint(numbers))).all():
        raise ValueError("a class is not a non-negative integer")
    return IdTable.from_ids(numbers.astype(np.int64))
