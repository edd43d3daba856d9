"""Decodes the lists of a COCO JSON file, and reads their entries one key at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched, chain
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, msgpack
from msgspec.structs import astuple
from numpy.typing import NDArray

from .annotations import Id, IdTable
from .json_files import JsonTypeError, iterate_list_chunks, read_json
from .text import MAX_COORDINATE

_JsonId = int | float | str | None
_CHUNK_LENGTH = 512


# The fields of a struct decode faster than a list. Without `gc`, the collector does not scan millions of entries.
class _AlignedBox(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    x: float
    y: float
    width: float
    height: float


class _Box(_AlignedBox, gc=False):
    angle: float = math.nan


class _PlainResult(Struct, forbid_unknown_fields=True, gc=False):
    """The usual entry of a large file, which decodes faster than `_Annotation`."""

    image_id: float  # which has a fixed width in MessagePack
    category_id: float
    bbox: _AlignedBox
    score: float


class _Annotation(Struct, gc=False):
    image_id: _JsonId = None
    category_id: _JsonId = None
    bbox: _Box | None = None
    score: float | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    file_name: Any = None  # Ultralytics' results name the image in each entry
    rbox: _Box | None = None  # Ultralytics' OBB
    poly: Any = None
    attributes: Any = None  # CVAT's has a rotation
    ignore: Any = None
    difficult: Any = None
    bbox3D: Any = None  # Omni3D's results
    depth: Any = None


class _DatasetAnnotation(_Annotation, gc=False):
    """Adds the keys of Omni3D's labels."""

    bbox3D_cam: Any = None
    bbox2D_trunc: Any = None
    bbox2D_proj: Any = None
    bbox2D_tight: Any = None
    center_cam: Any = None
    dimensions: Any = None
    valid3D: Any = None
    behind_camera: Any = None
    lidar_pts: Any = None
    segmentation_pts: Any = None
    depth_error: Any = None
    truncation: Any = None
    visibility: Any = None


class _Image(Struct, gc=False):
    id: _JsonId = None
    file_name: Any = None
    filename: Any = None
    coco_url: Any = None  # LVIS has no file name
    file_path: Any = None  # nor has Omni3D
    width: Any = None
    height: Any = None
    neg_category_ids: list[_JsonId] | None = None  # LVIS
    not_exhaustive_category_ids: list[_JsonId] | None = None


class _Category(Struct, gc=False):
    id: _JsonId = None
    name: Any = None
    frequency: Any = None  # LVIS


class _Dataset(Struct):
    annotations: list[_DatasetAnnotation] | None = None
    images: list[_Image] | None = None
    categories: list[_Category] | None = None
    info: Any = None


_MISSING_BOX = _Box(*[math.nan] * 4)
_MAX_EXACT_INTEGER = 2**53 - 1
# The layouts in MessagePack. A key is a tag and its characters, and an array or a map starts with a tag.
_PACKED_NUMBER = np.dtype([("tag", "u1"), ("value", ">f8")])
_PACKED_BOX = np.dtype([("tag", "u1"), ("numbers", _PACKED_NUMBER, 5)])
_PACKED_RESULT = np.dtype(
    [
        *(("tag", "u1"), ("first key", "S9"), ("image_id", _PACKED_NUMBER)),
        *(("second key", "S12"), ("category_id", _PACKED_NUMBER)),
        *(("third key", "S5"), ("bbox tag", "u1"), ("bbox", _PACKED_NUMBER, 4)),
        *(("fourth key", "S6"), ("score", _PACKED_NUMBER)),
    ]
)
_EXPECTED_VALUES = {
    **dict.fromkeys(["id", "image_id", "category_id"], "an integer or a string"),
    **dict.fromkeys(["bbox", "rbox"], "4 or 5 finite numbers"),
    **dict.fromkeys(["neg_category_ids", "not_exhaustive_category_ids"], "a list of ids"),
}


class EntryList:
    """The decoded `entries` of one `section` of the file `path`, validated and read one key at a time."""

    def __init__(self, path: Path, section: str, entries: Sequence[Any]) -> None:
        self.path, self.section, self.entries = path, section, entries

    def read_values(self, key: str) -> list[Any]:
        """Return each entry's value of `key`, which is None where it is absent or null."""
        return list(map(attrgetter(key), self.entries))

    def read_ids(self, key: str) -> list[Id]:
        ids = self.read_values(key)
        for index, id_ in enumerate(ids):
            if type(id_) is float and not id_.is_integer():
                raise self.make_error(index, f'needs an integer or a string as "{key}"; got {id_}')
        return [int(id_) if type(id_) is float else id_ for id_ in ids]

    def read_names(self, id_key: str, name_keys: Sequence[str], is_required: bool) -> IdTable:
        """Return each entry's `id_key`, and the name of each id from any of `name_keys`."""
        table = self._index_ids(id_key)
        names = dict(table.names)
        if is_required and None in names:
            raise self.make_error(table.find_first_shape(None), f'has no "{id_key}"')
        for values in filter(any, map(self.read_values, name_keys)):
            for index, (id_, name) in enumerate(zip(table.shape_ids, values, strict=True)):
                if name is not None and names[id_] != name:
                    if names[id_] not in (None, str(name)):
                        cause = f"assigns the id {id_!r:.80} to {name!r:.80}, but it belongs to {names[id_]!r:.80}"
                        raise self.make_error(index, cause)
                    names[id_] = str(name)
        return table._replace(names=names)

    def make_error(self, index: int, cause: str) -> ValueError:
        entry_name = "annotation" if self.section == "annotations" else f'in "{self.section}", entry'
        return ValueError(f"{self.path}: {entry_name} {index + 1} {cause}")

    def _index_ids(self, key: str) -> IdTable:
        table = IdTable.from_ids(self.read_values(key))
        return IdTable.from_ids(self.read_ids(key)) if float in map(type, table.used_ids) else table


class AnnotationList(EntryList):
    """The annotations, which may be millions. Each of `chunks` is split into columns, so that no entry is kept."""

    def __init__(self, path: Path, chunks: Iterable[Sequence[Any]]) -> None:
        super().__init__(path, "annotations", [])
        self.count, self._id_tables = 0, dict[str, IdTable]()
        self._lists: dict[str, list[Any]] = defaultdict(list)  # each ends with the last chunk that has its key
        array_chunks: dict[str, list[NDArray[Any]]] = defaultdict(list)
        for chunk in filter(None, chunks):
            split_chunk = _split_plain_results if isinstance(chunk[0], _PlainResult) else _split_annotations
            for key, values in split_chunk(chunk).items():
                if isinstance(values, np.ndarray):
                    array_chunks[key].append(values)
                else:
                    self._lists[key] += chain([None] * (self.count - len(self._lists[key])), values)
            self.count += len(chunk)
        self._arrays = {key: np.concatenate(array_chunks.pop(key)) for key in list(array_chunks)}
        for key in "image_id", "category_id":
            if key in self._arrays:
                self._id_tables[key] = IdTable.from_ids(_convert_to_integers(self._arrays.pop(key)))

    def has_key(self, key: str) -> bool:
        """Return whether the first entry has `key`."""
        if key in self._arrays:
            return not np.isnan(self._arrays[key].flat[0])
        return key in self._lists and self._lists[key][0] is not None

    def read_values(self, key: str) -> list[Any]:
        """Return each entry's value of `key`, or an empty list if no entry has it."""
        values = self._lists.get(key, [])
        return values and values + [None] * (self.count - len(values))

    def read_flags(self, key: str) -> NDArray[np.bool_]:
        """Return whether each entry's value of `key` is true. Converters from XML write it as a string."""
        is_set = [bool(value) and value not in ("0", "false", "False") for value in self.read_values(key)]
        return np.array(is_set) if is_set else np.zeros(self.count, np.bool_)

    def read_arrays(self, key: str, shape: tuple[int, ...] = ()) -> NDArray[np.float64]:
        """Return each entry's numbers under `key`, or NaN where it has no array of `shape`."""
        values = self._lists.get(key)
        arrays = np.full((self.count, *shape), np.nan)
        for index, value in enumerate(values or []):
            arrays[index] = _parse_array(value, shape)
        self._check_numbers(key, arrays.reshape(self.count, math.prod(shape)), is_required=False)
        return arrays

    def read_numbers(self, key: str, is_required: bool = False) -> NDArray[np.float64]:
        """Return each entry's number under `key`, or NaN where it has none."""
        if key in self._arrays:
            numbers = self._arrays[key]
        elif values := self.read_values(key):
            numbers = np.array(values, np.float64)
        else:
            numbers = np.broadcast_to(np.nan, self.count)
        self._check_numbers(key, numbers[:, None], is_required)
        return numbers

    def read_boxes(self, key: str) -> NDArray[np.float64]:
        """Return each entry's box under `key`. All must have 4 numbers, or all 5."""
        boxes = self._arrays[key] if key in self._arrays else _stack_boxes(self.read_values(key))
        self._check_numbers(key, boxes, is_required=True)
        has_angle = ~np.isnan(boxes[:, 4:]).all(1)
        for index in np.flatnonzero(has_angle != has_angle[:1]).tolist():
            raise self.make_error(index, f"has {4 + has_angle[index]} numbers, but the first has {4 + has_angle[0]}")
        return boxes if has_angle.any() else boxes[:, :4]

    def _index_ids(self, key: str) -> IdTable:
        if key not in self._id_tables:
            is_present = key in self._lists
            self._id_tables[key] = super()._index_ids(key) if is_present else IdTable.from_ids([None] * self.count)
        return self._id_tables[key]

    def _check_numbers(self, key: str, rows: NDArray[np.float64], is_required: bool) -> None:
        if is_required and (is_missing := np.isnan(rows[:, 0])).any():
            raise self.make_error(int(is_missing.argmax()), f'has no "{key}"')
        if max(np.fmax.reduce(rows, None, initial=0), -np.fmin.reduce(rows, None, initial=0)) > MAX_COORDINATE:
            is_large = np.abs(rows) > MAX_COORDINATE
            cause = f'needs finite numbers up to {MAX_COORDINATE:g} as "{key}"; got {rows[is_large][0]:g}'
            raise self.make_error(int(is_large.any(1).argmax()), cause)


class CocoEntries(NamedTuple):
    """The decoded content of a COCO JSON file."""

    annotations: AnnotationList
    images: EntryList
    categories: EntryList
    info: Any


def read_entries(path: Path) -> CocoEntries:
    annotations, dataset = None, _Dataset()
    for entry_type in (_PlainResult, _Annotation) if path.is_file() else ():  # a pipe can be read only once
        with suppress(ValueError, RecursionError):  # `_read_dataset` locates any error
            annotations = annotations or AnnotationList(path, iterate_list_chunks(path, entry_type))
    if annotations is None:
        dataset = _read_dataset(path)
        annotations = AnnotationList(path, batched(dataset.annotations or [], _CHUNK_LENGTH))
    images = EntryList(path, "images", dataset.images or [])
    return CocoEntries(annotations, images, EntryList(path, "categories", dataset.categories or []), dataset.info)


def _split_plain_results(chunk: Sequence[_PlainResult]) -> dict[str, Any]:
    rows = _pack_structs(chunk, _PACKED_RESULT)
    return {key: rows[key]["value"].astype(np.float64) for key in _PlainResult.__struct_fields__}


def _convert_to_integers(ids: NDArray[np.float64]) -> NDArray[np.int64]:
    if np.abs(ids).max() > _MAX_EXACT_INTEGER or (ids != np.rint(ids)).any():
        raise ValueError("an id is not an integer that a float64 represents exactly")
    return ids.astype(np.int64)


def _split_annotations(chunk: Sequence[_Annotation]) -> dict[str, Any]:
    """Return the columns of `chunk`, except those of the keys that no entry has."""
    columns: dict[str, Any] = dict(zip(chunk[0].__struct_fields__, zip(*map(astuple, chunk), strict=True), strict=True))
    arrays = {"bbox": _stack_boxes(columns["bbox"]), "score": np.array(columns["score"], np.float64)}
    columns = {
        key: values for key, values in columns.items() if values[0] is not None or values.count(None) < len(chunk)
    }
    for key in columns.keys() & {"bbox3D", "bbox3D_cam"}:  # nested lists take three times the memory
        columns[key] = [_parse_array(value, (8, 3)) for value in columns[key]]
    return columns | arrays


def _parse_array(value: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return the JSON `value` as an array, or NaN if it is not numbers in that `shape`."""
    try:
        return np.asarray(value, np.float64).reshape(shape).copy()
    except (ValueError, TypeError, OverflowError):
        return np.full(shape, np.nan)


def _stack_boxes(boxes: Sequence[_Box | None]) -> NDArray[np.float64]:
    rows = _pack_structs([box or _MISSING_BOX for box in boxes], _PACKED_BOX)
    return rows["numbers"]["value"].astype(np.float64)


def _pack_structs(structs: Sequence[Struct], layout: np.dtype[Any]) -> NDArray[Any]:
    """Return `structs` as an array, through MessagePack, which is faster than iterating over their numbers."""
    packed = msgpack.encode(structs)
    return np.frombuffer(packed, layout, offset=len(packed) - len(structs) * layout.itemsize)


def _read_dataset(path: Path) -> _Dataset:
    no_boxes_message = f'{path} contains no boxes: expected {{"annotations": [{{"bbox": [...]}}, ...]}}, or that list'
    try:
        content = read_json(path, _Dataset | list[_Annotation])
    except JsonTypeError as error:
        is_list = bool(error.location) and isinstance(error.location[0], int)
        match ["annotations"] * is_list + error.location:
            case [str(section), int(index), str(key), *_]:
                expected, value = _EXPECTED_VALUES.get(key, "a finite number"), error.format_value(3 - is_list)
                cause = f'needs {expected} as "{key}"; got {value}'
            case [str(section), int(index)]:
                cause = f"must be an object; got {error.format_value(2 - is_list)}"
            case ["images" | "categories" as section]:
                raise ValueError(f'{path}: "{section}" must be a list') from None
            case _:
                raise ValueError(no_boxes_message) from None
        raise EntryList(path, section, []).make_error(index, cause) from None
    dataset = content if isinstance(content, _Dataset) else _Dataset(content)
    if dataset.annotations is None:
        raise ValueError(no_boxes_message)
    return dataset
