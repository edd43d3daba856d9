"""Matches images and classes between two sources, by name or by id. An ambiguous match raises `ValueError`."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .annotations import Id, IdTable
from .files import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from .icdar import get_image_name
from .messages import format_names

Normalizer = Callable[[str], str]


def normalize_name(name: str) -> str:
    """Return `name` stripped, case-folded and in Unicode NFC. macOS stores the accents of file names decomposed."""
    return unicodedata.normalize("NFC", name.strip().casefold())


class NameIndex[T]:
    """Looks up `items`, which are pairs of a name and a value, by exact name or else by normalized name."""

    def __init__(self, items: Iterable[tuple[str, T]], normalize: Normalizer = normalize_name) -> None:
        self._normalize = normalize
        self._items: dict[str, list[tuple[str, T]]] = defaultdict(list)
        for name, value in items:
            self._items[normalize(name)].append((name, value))

    def find_matches(self, name: str) -> list[T]:
        """Return the values with exactly `name` or, if there are none, those with the same normalized name."""
        candidates = self._items.get(self._normalize(name), [])
        exact_matches = [value for candidate_name, value in candidates if candidate_name == name]
        return exact_matches or [value for _, value in candidates]

    def find_last_match(self, name: str) -> T | None:
        matches = self.find_matches(name)
        return matches[-1] if matches else None


def match_stems(image_paths: Sequence[Path], label_files: Sequence[Path]) -> list[list[Path]]:
    """Return each image's label files: by its exact stem, or else by its normalized stem if no image claims them."""
    stems, files_by_stem = {path.stem for path in image_paths}, defaultdict(list)
    for file in label_files:
        files_by_stem[file.stem].append(file)
    unclaimed = NameIndex(
        (name, file)
        for file in label_files
        if file.stem not in stems
        for name in {file.stem, get_image_name(file.stem)}
    )
    return [files_by_stem.get(path.stem) or unclaimed.find_matches(path.stem) for path in image_paths]


def merge_spellings(names: Iterable[str], declared_names: Collection[str] = ()) -> tuple[dict[str, str], list[str]]:
    """Return the class of each of `names`, and a note if several are one class.

    Names that differ only in letter case or Unicode normalization are one class, unless `declared_names` has several.
    """
    declared_counts, groups = Counter(map(normalize_name, set(declared_names))), defaultdict(list)
    for name in sorted(set(names)):
        groups[name if declared_counts[normalize_name(name)] > 1 else (normalize_name(name),)].append(name)
    merged = [" = ".join(group) for group in groups.values() if len(group) > 1]
    notes = [f"Spellings merged into one class: {format_names(merged)}."] if merged else []
    return {name: group[0] for group in groups.values() for name in group}, notes


class IdMapping(NamedTuple):
    """Common indices of the images, or of the classes: first the ground truth's by id, then the unknown ones."""

    names: list[str]  # by index
    ground_truth_indices: NDArray[np.intp]  # one per object
    detection_indices: NDArray[np.intp]  # one per detection
    unknown_names: list[str]  # those that only the detections have
    matches: dict[Id, Id]  # the ground truth's id by the detections' id
    index_by_id: dict[Id, int]  # by the ground truth's id

    @property
    def known_count(self) -> int:
        """The number of the ground truth's ids."""
        return len(self.index_by_id)


def map_image_ids(ground_truth: IdTable, detections: IdTable, allow_unknown: bool, key: str | None = None) -> IdMapping:
    """Return common indices for the images of `ground_truth` and `detections`.

    `key` is what the detections identify an image by: `id` or `name`. The default is the name if both sources have
    names, and otherwise whichever matches more. An image that only `detections` have raises `ValueError` if no other
    image matches. Unless `allow_unknown`, it also raises if `ground_truth` is complete or the ids appear off by one.
    """
    matches = _match_ids(ground_truth, detections, "image", normalize_image_name, key)
    is_suspect = key is None and _is_off_by_one(ground_truth, detections)
    return _build_mapping(ground_truth, detections, matches, "image", allow_unknown, is_suspect)


def map_class_ids(
    ground_truth: IdTable, detections: IdTable, allow_unknown: bool, key: str | None = None, offset: int | None = None
) -> IdMapping:
    """Return common indices for the classes of `ground_truth` and `detections`, as `map_image_ids` does for images.

    `offset` is added to the detections' ids. The `key` `index` makes them indices into the ground truth's sorted ids.
    """
    if key == "index" or offset:
        if not all(isinstance(id_, int) for id_ in detections.names):
            raise ValueError("--class-offset and --class-key index need integers as the detections' classes")
        known_ids = _sort_ids(ground_truth)
        targets = dict(enumerate(known_ids)) if key == "index" else {id_: id_ for id_ in known_ids}
        shifted_ids = {id_: id_ + (offset or 0) for id_ in detections.names if isinstance(id_, int)}
        matches: dict[Id, Id] = {id_: targets[shifted] for id_, shifted in shifted_ids.items() if shifted in targets}
    else:
        matches = _match_ids(ground_truth, detections, "class", normalize_class_name, key)
    is_suspect = key is None and offset is None and _is_off_by_one(ground_truth, detections)
    return _build_mapping(ground_truth, detections, matches, "class", allow_unknown, is_suspect)


def normalize_image_name(name: str) -> str:
    """Also remove directories, the suffix, and the leading zeros that a numeric name loses as an integer id."""
    file_name = normalize_name(name).replace("\\", "/").rpartition("/")[2]
    stem, dot, suffix = file_name.rpartition(".")
    stem = stem if dot + suffix in IMAGE_SUFFIXES or dot + suffix in UNSUPPORTED_IMAGE_SUFFIXES else file_name
    return stem.lstrip("0") if stem.isdecimal() else stem


def normalize_class_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", normalize_name(name))


def _build_mapping(
    ground_truth: IdTable,
    detections: IdTable,
    matches: dict[Id, Id],
    entity: str,
    allow_unknown: bool,
    is_suspect: bool,
) -> IdMapping:
    known_ids = _sort_ids(ground_truth)
    unknown_ids = [id_ for id_ in detections.used_ids if id_ not in matches]
    known_names, unknown_names = (
        list(map(ground_truth.get_name, known_ids)),
        list(map(detections.get_name, unknown_ids)),
    )
    if unknown_ids and (not matches or ((ground_truth.is_complete or is_suspect) and not allow_unknown)):
        hint = ". If the others do correspond, pass --allow-unknown" if matches else ""
        if entity == "class" and not (matches or detections.has_names):
            hint = ". A classes.txt beside text detections names their classes"
        raise ValueError(
            f"the ground truth has no {entity} {format_names(unknown_names)}, which the detections have; "
            f"it has {format_names(known_names)}. Both must use the same ids or the same names{hint}"
        )
    index_by_ground_truth_id = {id_: index for index, id_ in enumerate(known_ids)}
    index_by_detection_id = {id_: index_by_ground_truth_id[match] for id_, match in matches.items()}
    index_by_detection_id |= {id_: index for index, id_ in enumerate(unknown_ids, len(known_ids))}
    return IdMapping(
        known_names + unknown_names,
        _map_shapes(ground_truth, index_by_ground_truth_id),
        _map_shapes(detections, index_by_detection_id),
        unknown_names,
        matches,
        index_by_ground_truth_id,
    )


def _map_shapes(table: IdTable, index_by_id: dict[Id, int]) -> NDArray[np.intp]:
    return np.array([index_by_id[id_] for id_ in table.used_ids], np.intp)[table.shape_indices]


def _sort_ids(table: IdTable) -> list[Id]:
    return sorted(table.names, key=lambda id_: (isinstance(id_, str), id_))


def _match_ids(
    ground_truth: IdTable, detections: IdTable, entity: str, normalize: Normalizer, key: str | None
) -> dict[Id, Id]:
    """Return the ground-truth id for each id of `detections` that has a match."""
    if key == "name" or (key is None and ground_truth.has_names and detections.has_names):
        return _match_names(ground_truth, detections, entity, normalize)
    id_by_string = {str(id_): id_ for id_ in ground_truth.names}
    matches = {id_: id_by_string[str(id_)] for id_ in detections.names if str(id_) in id_by_string}
    if key == "id" or len(matches) == len(detections.names):
        return matches
    # Some tools write an image's name as its id.
    return max(matches, _match_names(ground_truth, detections, entity, normalize), key=len)


def _match_names(ground_truth: IdTable, detections: IdTable, entity: str, normalize: Normalizer) -> dict[Id, Id]:
    name_index = NameIndex(((ground_truth.get_name(id_), id_) for id_ in ground_truth.names), normalize)
    # Roboflow's unused first category often has the name of a real one.
    used_ids = set(ground_truth.used_ids) if entity == "class" else set()
    matches = {}
    for id_ in detections.names:
        name = detections.get_name(id_)
        if ground_truth.names.get(id_) == name:
            matches[id_] = id_
        elif candidates := name_index.find_matches(name):
            candidates = [candidate for candidate in candidates if candidate in used_ids] or candidates
            if len(candidates) > 1:
                names = format_names(list(map(ground_truth.get_name, candidates)))
                raise ValueError(f"the detections' {entity} {name!r:.200} could be any of the ground truth's {names}")
            matches[id_] = candidates[0]
    detected_ids = set(detections.used_ids) if entity == "class" else matches.keys()
    for match, match_count in Counter(matches[id_] for id_ in matches if id_ in detected_ids).items():
        if match_count > 1:
            name = ground_truth.get_name(match)
            names = format_names([detections.get_name(id_) for id_ in matches if matches[id_] == match])
            raise ValueError(f"the ground truth's {entity} {name!r:.200} could be any of the detections' {names}")
    return matches


def _is_off_by_one(ground_truth: IdTable, detections: IdTable) -> bool:
    """Return whether one table's ids appear to be 0-based and the other's 1-based."""
    return any(
        all(isinstance(id_, int) and id_ + offset in ground_truth.names for id_ in detections.names)
        for offset in (-1, 1)
    )
