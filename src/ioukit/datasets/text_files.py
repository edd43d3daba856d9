"""Reads text files of annotations, and detects their file format from their names and lines."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from . import dota, icdar, kitti, voc, yolo
from .annotations import Annotations, Id, IdTable, Record, collect_records
from .columns import COORDINATE_NAMES, Columns
from .messages import escape_unprintable
from .text import (
    MAX_NORMALIZED_COORDINATE,
    Line,
    is_comment,
    is_header,
    is_normalized,
    is_number,
    read_lines,
    split_fields,
)
from .text_tables import Table, read_tables
from .yolo_config import YoloConfig


class _Syntax(NamedTuple):
    title: str  # for error messages
    parse_line: Callable[[Line], Record]
    file_format: str
    fmt: str
    has_file_per_image: bool = True


_YOLO = _Syntax("YOLO", yolo.parse_line, "yolo", "cxcywh")
_KITTI = _Syntax("KITTI", kitti.parse_line, "kitti", "xyxy")
_KITTI_TRACKING = _Syntax("KITTI tracking", kitti.parse_tracking_line, "kitti", "xyxy", has_file_per_image=False)
_ICDAR = _Syntax("ICDAR", icdar.parse_line, "icdar", "polygon")
_DOTA = _Syntax("DOTA", dota.parse_image_line, "dota", "polygon")
_DOTA_TASKS = {
    1: _Syntax("DOTA Task 1", dota.parse_task1_line, "dota-task1", "polygon", has_file_per_image=False),
    2: _Syntax("DOTA Task 2", dota.parse_task2_line, "dota-task2", "xyxy", has_file_per_image=False),
}
_VOC_RESULTS = _Syntax("VOC results", voc.parse_result_line, "voc-results", "xyxy", has_file_per_image=False)


def read_text_files(
    path: Path,
    files: Sequence[Path],
    has_scores: bool | None,
    config: YoloConfig,
    columns: Columns | None = None,
) -> Annotations:
    """Return the ground truth in the `files` of the source `path`, or its detections if `has_scores`.

    None reads detections only if the files cannot be ground truth. `columns` replace the detection of the file
    format. Raises `ValueError` with the file, the line number and the cause.
    """
    if has_scores is None:
        try:
            return read_text_files(path, files, False, config, columns)
        except ValueError:
            with suppress(ValueError):
                return read_text_files(path, files, True, config, columns)
            raise
    is_icdar = columns is None and _has_icdar_lines(files, has_scores)
    plain_result = None if is_icdar else _read_plain_files(path, files, has_scores, config, columns)
    annotations, syntax = plain_result or _parse_files(path, files, has_scores, config, columns, is_icdar)
    if syntax.file_format == "columns":
        annotations = annotations._replace(is_normalized=_is_normalized(annotations))
    stems = [file.stem for file in files if syntax.has_file_per_image and not is_class_file(file)]
    images = annotations.images.add_labels(map(icdar.get_image_name, stems) if is_icdar else stems)
    return annotations._replace(images=images, classes=_declare_classes(annotations.classes, config))


def _read_plain_files(
    path: Path, files: Sequence[Path], has_scores: bool, config: YoloConfig, columns: Columns | None
) -> tuple[Annotations, _Syntax] | None:
    """Return the result of `_parse_files` if all lines have the plain columns of the first, and otherwise None."""
    with suppress(ValueError, StopIteration):
        line = next(line for file in files for _, line, _ in _iterate_lines(file, has_scores))
        syntax, score = _make_syntax(columns) if columns else _detect_syntax(line), ("score",) * has_scores
        if syntax is _YOLO and not any(map(is_class_file, files)):
            fmt = "polygon" if len(line.fields) > 8 and config.has_keypoints is None else "cxcywh"
            columns = Columns(("class", *COORDINATE_NAMES[fmt], *score), fmt)
        if columns:
            tables = [Table(file, columns) for file in files]
        elif syntax is _DOTA_TASKS[1] and all(dota.get_task(file.stem) == 1 for file in files):
            columns = Columns(("image", "score", *COORDINATE_NAMES["polygon"]), "polygon")
            tables = [Table(file, columns, dota.get_class_name(file.stem)) for file in files]
        else:
            return None
        annotations = read_tables(path, syntax.file_format, _track_progress(tables))
        for label in annotations.classes.used_ids:
            _check_class(label, config)
        if syntax is not _YOLO or _is_normalized(annotations):
            return annotations._replace(is_normalized=syntax is _YOLO), syntax
    return None


def _parse_files(
    path: Path, files: Sequence[Path], has_scores: bool, config: YoloConfig, columns: Columns | None, is_icdar: bool
) -> tuple[Annotations, _Syntax]:
    records: list[Record] = []
    syntax: _Syntax | None = None
    text_only_count = 0
    for file in _track_progress(files):
        file_columns, previous_count = columns, len(records)
        for line_number, line, header in _iterate_lines(file, has_scores):
            try:
                file_columns = file_columns or (_match_header(header, line) if header else None)
                line_syntax = (
                    _ICDAR if is_icdar else _make_syntax(file_columns) if file_columns else _detect_syntax(line)
                )
                syntax = syntax or line_syntax
                if line_syntax.title != syntax.title:
                    raise ValueError(f"this line is {line_syntax.title}, but the earlier lines are {syntax.title}")
                records.append(line_syntax.parse_line(line))
                _check_class(records[-1].label, config)
            except ValueError as error:
                location = f"{escape_unprintable(file)}, line {line_number}"
                raise ValueError(f"{location}: {error}; got {line.text[:120]!r}") from None
        if len(records) == previous_count:  # DOTA's metadata has a colon
            text_only_count += any(":" not in x and not is_comment(x) and split_fields(x) for _, x in read_lines(file))
    annotations = _collect_records(path, records, syntax or _YOLO, config)
    return annotations.add_counts({"Files with text but no objects": text_only_count}), syntax or _YOLO


def _track_progress[T](files: Sequence[T]) -> Iterable[T]:
    progress_bar: Iterable[T] = tqdm(files, "files", delay=1, leave=False, disable=None)
    return progress_bar


def _is_normalized(annotations: Annotations) -> bool:
    return bool(np.abs(annotations.shapes).max(initial=0) <= MAX_NORMALIZED_COORDINATE)


def is_class_file(path: Path) -> bool:
    """Return whether `path` is named as a devkit names the detections of one class."""
    return dota.get_task(path.stem) is not None or voc.is_results_file(path.stem)


def _iterate_lines(path: Path, has_scores: bool) -> Iterator[tuple[int, Line, list[str]]]:
    """Yield the number of each line of data in `path`, the line, and with the first one the last header's fields."""
    header: list[str] | None = []
    stem = path.stem
    for line_number, text in read_lines(path):
        if is_comment(text) or not (fields := split_fields(text)):
            continue
        if header is not None and not is_number(fields[0]) and is_header(text):
            header = fields
            continue
        yield line_number, Line(stem, text, fields, has_scores), header or []
        header = None


def _has_icdar_lines(files: Sequence[Path], has_scores: bool) -> bool:
    """Return whether any line is distinctly ICDAR's. The search ends at a line that cannot be."""
    for file in files:
        for _, line, header in _iterate_lines(file, has_scores):
            if is_class_file(file) or _match_header(header, line):
                return False
            if icdar.is_distinctive_line(line):
                return True
            if "," not in line.text or len(line.fields) < 8:
                return False
    return False


def _match_header(header: list[str], line: Line) -> Columns | None:
    """Return the columns that `header` names, if they fit `line` and change its meaning."""
    try:
        columns = Columns.from_names(header, line.has_scores)
        record = columns.parse_line(line)
    except ValueError:
        return None
    if is_normalized(record.coordinates) and columns.fmt in ("xyxy", "ltwh"):  # YOLO's are the center and the size
        return None
    with suppress(ValueError):
        if _detect_syntax(line).parse_line(line) == record:
            return None
    return columns


def _make_syntax(columns: Columns) -> _Syntax:
    has_file_per_image = "image" not in columns.names
    return _Syntax(f"in named {columns.fmt} columns", columns.parse_line, "columns", columns.fmt, has_file_per_image)


def _detect_syntax(line: Line) -> _Syntax:
    if line.has_scores and (task := dota.get_task(line.file_stem)):
        return _DOTA_TASKS[task]
    if line.has_scores and voc.is_result_line(line):
        return _VOC_RESULTS
    if kitti.is_tracking_line(line):
        return _KITTI_TRACKING
    if dota.is_image_line(line):
        return _DOTA
    if kitti.is_object_line(line):
        return _KITTI
    if yolo.has_valid_field_count(line):
        return _YOLO
    yolo_suffix, dota_suffix = (" score", "score") if line.has_scores else ("", "difficult")
    raise ValueError(
        f"expected YOLO's 'class cx cy w h{yolo_suffix}' or 'class x1 y1 x2 y2 ...{yolo_suffix}', "
        f"DOTA's 'x1 y1 ... x4 y4 name {dota_suffix}', or a line of KITTI or ICDAR"
        + (". For another order, pass --columns" if line.has_scores else "")
    )


def _check_class(label: Id, config: YoloConfig) -> None:
    if isinstance(label, int) and config.class_names and label not in config.class_names:
        raise ValueError(f"the class {label} is not among the {len(config.class_names):,} that have names")


def _collect_records(path: Path, records: list[Record], syntax: _Syntax, config: YoloConfig) -> Annotations:
    if syntax is _KITTI:
        return kitti.collect_objects(path, records)
    if syntax is _KITTI_TRACKING:
        return kitti.collect_frames(path, records)
    if syntax is _YOLO and records:
        return yolo.collect_rows(path, records, config.has_keypoints)
    return collect_records(path, syntax.file_format, records, syntax.fmt)


def _declare_classes(classes: IdTable, config: YoloConfig) -> IdTable:
    """Return `classes` with the names in `config`: as those of the indices, or as further classes."""
    if not config.class_names:
        return classes
    if not classes.has_names:
        return classes._replace(names=dict(config.class_names), is_complete=True)
    is_declared = classes.names.keys() <= set(config.class_names.values())
    return classes.add_labels(config.class_names.values())._replace(is_complete=True) if is_declared else classes
