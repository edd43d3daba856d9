"""Prepares a dataset for training: selects the splits, assigns class indices and filters the objects."""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import convert, iou
from .annotations import compute_polygon_bounds
from .discovery import DatasetLayout
from .id_mapping import NameIndex, merge_spellings, normalize_name
from .images import AnnotatedImage
from .loading import ImageLoader
from .messages import format_counts, format_names
from .yolo import POLYGON_DESCRIPTION

_HOLDOUT_DIVISOR = 5  # a dataset with one split has 1/5 of its images held out

SplitsArgument = str | Path | Sequence[str | Path] | None


class Dataset(NamedTuple):
    """A dataset as `ioukit train` reads it.

    Attributes:
        train: The training images. Their boxes are clipped to the image, and exclude crowds.
        val: The validation images.
        class_names: The sorted names. The objects' `labels` are indices into this list.
        fmt: The format of the objects' `boxes`: `xyxy` or `polygon`.
        notes: A sentence for everything that was assumed, converted or excluded.
    """

    train: list[AnnotatedImage]
    val: list[AnnotatedImage]
    class_names: list[str]
    fmt: str
    notes: list[str]


class RawDataset(NamedTuple):
    """A dataset's images as its files annotate them, with class names as labels."""

    path: Path
    train: list[AnnotatedImage]
    val: list[AnnotatedImage] | None  # None if it must be held out of `train`
    declared_class_names: Collection[str]
    counts: Counter[str]


def load_dataset(
    root: str | Path,
    *,
    train: SplitsArgument = None,
    val: SplitsArgument = None,
    classes: Sequence[str] | None = None,
    fmt: str | None = None,
) -> Dataset:
    """Return the training and validation images of a dataset, with their objects.

    Args:
        root: The dataset's directory, or its `data.yaml`.
        train: One or more training splits, as names or as paths relative to the root. The default is `train`.
        val: The validation splits, likewise. The default is `val`, or else a fixed fifth of the training images.
        classes: The names of the classes to keep. The default is all.
        fmt: The format of a COCO `bbox`, as in `read_annotations`.

    Raises:
        ValueError: With the file and the cause.
    """
    return prepare_dataset(read_raw_dataset(Path(root), train, val, fmt), classes)


def read_raw_dataset(path: Path, train: SplitsArgument, val: SplitsArgument, fmt: str | None) -> RawDataset:
    """Return the images of the dataset at `path`. The other arguments are those of `load_dataset`."""
    layout = DatasetLayout(path)
    loader = ImageLoader(layout, fmt)
    train_sources, val_sources = _find_sources(layout, train, "train"), _find_sources(layout, val, "val")
    if not train_sources and (val or (val_sources and layout.find_sources("test"))):
        raise ValueError(f"{layout.root} has no split 'train'. Pass its name or path with --train")
    if not train_sources:
        train_sources, val_sources = val_sources or layout.find_unsplit_sources(), []
    for split in () if val_sources or train else ("trainval", "test"):
        with suppress(ValueError):  # a YAML file may name a split that was not exported
            loader.counts[f"Splits named {split!r} that need --train or --val to be used as such"] += len(
                layout.find_sources(split)
            )
    train_images, val_images = (
        list({image.path: image for source in sources for image in loader.load_images(source)}.values())
        for sources in (train_sources, val_sources)
    )
    return RawDataset(
        path, train_images, val_images if val_sources else None, loader.declared_class_names, loader.counts
    )


def prepare_dataset(raw: RawDataset, classes: Sequence[str] | None) -> Dataset:
    """Return `raw` with both splits, one box format, and only the objects of `classes` that can be trained on."""
    counts = raw.counts.copy()
    train, val, notes = _hold_out_images(raw) if raw.val is None else (raw.train, raw.val, [])
    counts["Images in both the training and the validation split"] = len(
        {x.path for x in train} & {x.path for x in val}
    )
    all_names = {name for image in train + val for name in image.objects["labels"]}
    spellings, merge_notes = merge_spellings(all_names, raw.declared_class_names)
    class_names = _select_class_names(set(spellings.values()), [classes] if isinstance(classes, str) else classes)
    index_by_name = {name: index for index, name in enumerate(class_names)}
    class_indices = {name: index_by_name.get(spelling, -1) for name, spelling in spellings.items()}
    fmt = _select_box_format(train + val)
    train, val = (
        [_drop_empty_boxes(_encode_labels(_convert_boxes(x, fmt, counts), class_indices), fmt, counts) for x in images]
        for images in (train, val)
    )
    train = [_drop_empty_boxes(_clip_boxes(_drop_crowds(image, counts), counts), fmt, counts) for image in train]
    for split, images in ("training", train), ("validation", val):
        if not any(len(image.objects["boxes"]) for image in images):
            cause = f"the {len(images):,} {split} images of {raw.path} have no annotated objects."
            raise ValueError(" ".join([cause, *format_counts(counts)]))
    counts["Images with no objects"] = sum(not len(image.objects["boxes"]) for image in train + val)
    return Dataset(train, val, class_names, fmt, notes + merge_notes + format_counts(counts))


def _find_sources(layout: DatasetLayout, splits: SplitsArgument, default_split: str) -> list[Path]:
    if not splits:
        return layout.find_sources(default_split)
    all_sources = []
    for split in map(str, [splits] if isinstance(splits, str | Path) else splits):
        if not (sources := layout.find_sources(split)):
            raise ValueError(f"{layout.root} has no split {split!r}. Pass its name or path with --train or --val")
        all_sources += sources
    return all_sources


def _hold_out_images(raw: RawDataset) -> tuple[list[AnnotatedImage], list[AnnotatedImage], list[str]]:
    images = raw.train.copy()
    if len(images) < 2:
        found = "only one annotated image" if images else "no annotated images"
        raise ValueError(f"found {found} in {raw.path}. Expected the layout of COCO, YOLO, VOC, DOTA, KITTI or ICDAR")
    random.Random(0).shuffle(images)
    val_count = max(len(images) // _HOLDOUT_DIVISOR, 1)
    note = (
        f"The dataset has only one split, so {val_count:,} of its {len(images):,} images are held out for validation."
    )
    return images[val_count:], images[:val_count], [note]


def _select_class_names(names: set[str], requested_names: Sequence[str] | None) -> list[str]:
    name_index = NameIndex((name, name) for name in names)
    if unknown_names := [name for name in requested_names or () if not name_index.find_matches(name)]:
        known_names = format_names(sorted(names))
        raise ValueError(f"no object has the class {format_names(unknown_names)}; the classes are {known_names}")
    selected_names = {match for name in requested_names or () for match in name_index.find_matches(name)} or names
    return sorted(selected_names, key=lambda name: (normalize_name(name), name))


def _select_box_format(images: list[AnnotatedImage]) -> str:
    """Return the format for all `images`, whose directories may each have been read in another."""
    annotated = [image for image in images if len(image.objects["boxes"])]
    aligned, rotated = ([image for image in annotated if image.objects["boxes"].ndim == ndim] for ndim in (2, 3))
    if not (aligned and rotated):
        return "polygon" if rotated else "xyxy"
    file_formats = {image.file_format for image in annotated}
    if file_formats == {"yolo"}:  # some directory has only segmentation polygons of four vertices
        return "xyxy"
    if file_formats <= {"coco", "cvat", "voc"} and all(image.file_format != "coco" for image in rotated):
        return "polygon"  # some directory has only rotations of 0
    raise ValueError(f"{aligned[0].path} has axis-aligned boxes, but {rotated[0].path} has rotated boxes")


def _convert_boxes(image: AnnotatedImage, fmt: str, counts: Counter[str]) -> AnnotatedImage:
    boxes = image.objects["boxes"]
    if boxes.ndim == 3 and fmt == "xyxy":
        counts[POLYGON_DESCRIPTION] += len(boxes)
        return image.replace_boxes(compute_polygon_bounds(boxes))
    return image.replace_boxes(convert(boxes, "xyxy", fmt)) if boxes.ndim == 2 and fmt == "polygon" else image


def _encode_labels(image: AnnotatedImage, class_indices: dict[str, int]) -> AnnotatedImage:
    """Return `image` with class indices as its labels, and without the objects whose index is -1."""
    labels = np.array([class_indices[name] for name in image.objects["labels"]], np.int64)
    return image._replace(objects=image.objects | {"labels": labels}).select_objects(labels >= 0)


def _drop_empty_boxes(image: AnnotatedImage, fmt: str, counts: Counter[str]) -> AnnotatedImage:
    boxes = image.objects["boxes"].astype(np.float32)  # the dtype that the frameworks use
    has_area = iou(boxes, boxes, fmt=fmt) > 0
    counts["Boxes dropped for zero area"] += int((~has_area).sum())
    return image.select_objects(has_area)


def _drop_crowds(image: AnnotatedImage, counts: Counter[str]) -> AnnotatedImage:
    is_crowd = image.objects.get("iscrowd", np.zeros(len(image.objects["boxes"]))) != 0
    counts["Crowd regions excluded from training"] += int(is_crowd.sum())
    return image.select_objects(~is_crowd)


def _clip_boxes(image: AnnotatedImage, counts: Counter[str]) -> AnnotatedImage:
    """Return `image` with its boxes clipped to it. Ultralytics would skip the whole image for one corner outside."""
    boxes = image.objects["boxes"]
    clipped = boxes.clip(0, image.coordinate_scale)
    counts["Training boxes clipped to their image"] += sum(bool(moved.any()) for moved in abs(clipped - boxes) > 0.5)
    return image.replace_boxes(clipped)
