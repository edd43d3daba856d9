"""Migrates a comparison of stored format 1, which ioukit 0.1.0 wrote.

Its runs stay comparable with new ones only if those keep what that release did: it lowercased the strings inside
option values, and it evaluated axis-aligned boxes with COCO's detection limit regardless of the number of objects.
It also read some annotations differently, as `list_datasets` reproduces.
"""

import hashlib
from ast import literal_eval
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import yaml

from ...datasets import AnnotatedImage, Dataset, voc
from ...datasets.dataset import RawDataset, prepare_dataset
from ...datasets.discovery import DatasetLayout
from ...datasets.files import COMMON_IMAGE_SUFFIXES

_COCO_MAX_DETECTIONS = 100


def parse_value(text: str) -> Any:
    """Return the option value in `text` as ioukit 0.1.0 parsed it."""
    try:
        return literal_eval(text.capitalize())
    except (ValueError, SyntaxError, TypeError):
        return text


def hash_data(data: Dataset) -> str:
    """Return the digest by which format 1 identifies `data`: of the images' names, sizes and objects. It is stored."""
    digest = hashlib.sha256(repr((data.class_names, len(data.train))).encode())
    for image in data.train + data.val:
        digest.update(repr((image.path.name, image.size)).encode())
        digest.update(b"".join(np.float32(values).tobytes() for values in image.objects.values()))
    return digest.hexdigest()[:16]


def list_datasets(raw: RawDataset, classes: Sequence[str]) -> list[Dataset]:
    """Return the datasets that ioukit 0.1.0 may have read from the files of `raw`. The stored digest identifies it."""
    indices = {name: str(index) for index, name in DatasetLayout(raw.path).config.class_names.items()}
    datasets = []
    # Its YAML loader gave names a type, and it read neither `obj.names` nor a list of images that no config names.
    renamers: list[Callable[[str], str]] = [str, _retype_name, lambda name: indices.get(name, name)]
    for rename in renamers:
        train, val = (
            [_restore_image(image, rename) for image in images if image.path.suffix.lower() in COMMON_IMAGE_SUFFIXES]
            for images in (raw.train, raw.val or [])
        )
        for splits in (train, raw.val and val), (sorted(train + val, key=attrgetter("path")), None):
            with suppress(ValueError):
                datasets.append(prepare_dataset(RawDataset(raw.path, *splits, (), Counter()), classes))
    return datasets


def _restore_image(image: AnnotatedImage, rename_yolo_class: Callable[[str], str]) -> AnnotatedImage:
    if image.file_format == "voc":
        return image.replace_boxes(image.objects["boxes"] + voc.FIRST_PIXEL)
    rename = {"dota": str.lower, "yolo": rename_yolo_class}.get(image.file_format or "", str)
    return image._replace(objects=image.objects | {"labels": np.array([*map(rename, image.objects["labels"])], object)})


@cache
def _retype_name(name: str) -> str:
    try:
        return str(yaml.safe_load(name))
    except (yaml.YAMLError, ValueError):
        return name


def get_migration_fields(directory: Path, data: Dataset) -> dict[str, Any]:
    """Return the fields of format 2 that distinguish the migrated comparison in `directory` from a new one."""
    loss_names = {unquote(path.parent.name.rpartition("_seed")[0]) for path in directory.glob("runs/*/history.json")}
    return {
        "max_detections": _COCO_MAX_DETECTIONS if data.fmt == "xyxy" else None,
        "format_1_losses": sorted(loss_names),
    }


def describe_migration(data: Dataset, lowercased_values: list[str], has_format_1_labels: bool) -> list[str]:
    """Return the note for a migrated comparison.

    `lowercased_values` describes the values that format 1 changed. `has_format_1_labels` is whether `data` is from
    `list_datasets`.
    """
    notes = ["ioukit 0.1.0 began this comparison and stored no digests, so its runs are assumed to match these files."]
    if lowercased_values:
        notes.append(f"Its runs keep the values as 0.1.0 read them: {'; '.join(lowercased_values)}.")
    if has_format_1_labels:
        notes.append("Its runs keep the labels as 0.1.0 read them, such as VOC's without subtracting one pixel.")
    object_count = max(np.bincount(image.objects["labels"]).max(initial=0) for image in data.val)
    if data.fmt == "xyxy" and object_count > _COCO_MAX_DETECTIONS:
        notes.append(
            f"Its runs are all evaluated on {_COCO_MAX_DETECTIONS} detections per image and class, "
            f"although an image has {object_count:,} objects of one class, so AP is too low."
        )
    return [" ".join([*notes, "Pass another --out to start a new comparison."])]
