"""Writes a dataset in YOLO's layout, for Ultralytics to train on."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import yaml

from .. import convert
from .files import COMMON_IMAGE_SUFFIXES
from .images import AnnotatedImage


def write_split(dataset_root: Path, split: str, images: Sequence[AnnotatedImage]) -> None:
    """Copy `images` to `images/SPLIT` in `dataset_root`, named by index, and write their labels to `labels/SPLIT`.

    The objects' `"labels"` must be class indices.
    """
    image_directory, label_directory = dataset_root / "images" / split, dataset_root / "labels" / split
    for directory in image_directory, label_directory:
        directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        if image.path.suffix.lower() in COMMON_IMAGE_SUFFIXES:
            shutil.copyfile(image.path, image_directory / f"{index}{image.path.suffix}")
        else:  # Ultralytics would skip some of the other types
            image.load_pixels().save(image_directory / f"{index}.png")
        (label_directory / f"{index}.txt").write_text(_format_labels(image), "utf-8")


def write_data_yaml(path: Path, class_names: list[str]) -> None:
    """Write to `path` the config of a dataset whose splits `train` and `val` were written by `write_split`."""
    path.write_text(yaml.safe_dump({"train": "images/train", "val": "images/val", "names": class_names}))


def _format_labels(image: AnnotatedImage) -> str:
    normalized = (image.objects["boxes"] / image.coordinate_scale).clip(0, 1)
    shapes = convert(normalized, "xyxy", "cxcywh") if normalized.ndim == 2 else normalized.reshape(-1, 8)
    rows = zip(image.objects["labels"], shapes, strict=True)
    return "".join(" ".join([str(label), *(f"{x:.7f}" for x in shape)]) + "\n" for label, shape in rows)
