"""Selects the annotation files at a path, and the reader for them."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .annotations import FORMATS_3D, Annotations
from .coco import read_coco
from .columns import Columns
from .discovery import LABEL_DIRECTORY_NAMES, DatasetLayout, find_image_directory, find_label_directory
from .files import find_subdirectory, group_by_directory, list_image_files, list_visible_paths
from .id_mapping import match_stems
from .image_lists import find_voc_root, is_image_list, read_image_list, read_voc_list
from .kitti import drop_dont_care
from .messages import format_names
from .text_files import read_text_files
from .voc import read_voc
from .yolo_config import YoloConfig, find_config, read_class_names, read_config

REQUIRED_JSON_KEYS = {None: (), False: ("image_id", "category_id"), True: ("image_id", "category_id", "score")}
UNUSED_FILES_DESCRIPTION = "Label files with no image"
_METADATA_FILE_PATTERN = re.compile(r"(classes|labelmap|readme(\..*)?)\.txt", re.IGNORECASE)
_SPLIT_STEM_PATTERN = re.compile(r"(train|val|test)[a-z]*", re.IGNORECASE)


def read_annotations(
    path: str | Path,
    *,
    has_scores: bool | None = None,
    fmt: str | None = None,
    columns: Sequence[str] | None = None,
    has_keypoints: bool | None = None,
) -> Annotations:
    """Return the ground truth or the detections at `path`.

    Args:
        path: A JSON, XML or text file, a directory of XML or text files, a list of images, or a `data.yaml` for its
            validation split. The file format is detected from the content.
        has_scores: True requires detections, and False ground truth. None reads ground truth if the files can be that.
        fmt: The format of a JSON `bbox`, by default `ltwh` for four numbers and `cxcywh_rad` for five. `box3d`
            selects KITTI's 3-D boxes, and `corners3d` Omni3D's.
        columns: The name of each field of a text line, such as `["class", "score", "cx", "cy", "w", "h"]`.
        has_keypoints: Whether YOLO rows that are longer than a box are poses or segmentation polygons. The default
            follows `data.yaml`, or else the rows' values.

    Raises:
        ValueError: With the file, the line or entry, and the cause.
    """
    path, fmt = Path(path), fmt and fmt.lower()
    if not is_json_path(path):
        annotations = _read_files(path, has_scores, columns, has_keypoints)
    elif columns:
        raise ValueError(f"--columns applies only to text files; got {path}")
    else:
        annotations = read_coco(path, None if fmt in FORMATS_3D else fmt, REQUIRED_JSON_KEYS[has_scores])
    annotations = select_boxes(annotations, fmt)
    return drop_dont_care(annotations) if annotations.fmt == "box3d" else annotations  # they have no 3-D boxes


def is_json_path(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() not in (".txt", ".xml", ".yaml", ".yml")


def select_boxes(annotations: Annotations, fmt: str | None) -> Annotations:
    """Return `annotations` with their 3-D boxes as the shapes if `fmt` is among `FORMATS_3D`."""
    if annotations.file_format == "kitti" and fmt not in (None, "xyxy", "box3d"):
        raise ValueError(f"{annotations.path} has KITTI's boxes, for which --fmt must be xyxy or box3d; got {fmt!r}")
    return annotations.select_3d_boxes() if fmt in FORMATS_3D else annotations


def list_label_files(directory: Path) -> list[Path]:
    """Return the XML and text files in `directory` that can contain annotations."""
    # Unlike `glob`, `iterdir` raises for a directory that cannot be read.
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in (".txt", ".xml"))
    files = [path for path in paths if not (path.name.startswith(".") or _METADATA_FILE_PATTERN.fullmatch(path.name))]
    files = [path for path in files if not (_SPLIT_STEM_PATTERN.fullmatch(path.stem) and is_image_list(path))]
    for name, count in Counter(path.stem + path.suffix.lower() for path in files).items():
        if count > 1:
            raise ValueError(f"{directory} has {count} files {name!r} whose suffixes differ only in letter case")
    return files


def list_source_images(path: Path) -> list[Path]:
    """Return the image files that accompany the annotations at `path`, as `read_annotations` takes it."""
    if path.is_dir():
        return list_image_files(find_image_directory(_find_annotation_directory(path)[0]))
    if path.suffix.lower() in (".yaml", ".yml"):
        layout = DatasetLayout(path)
        return [image for source in layout.find_sources("val") for image in layout.list_images(source)]
    return (
        read_image_list(path, path.parent)
        if is_image_list(path)
        else list_image_files(find_image_directory(path.parent))
    )


def count_unused_files(image_directory: Path, label_files: Sequence[Path]) -> int:
    """Return the number of `label_files` that belong to no image in `image_directory`."""
    used_files = {file for files in match_stems(list_image_files(image_directory), label_files) for file in files}
    return sum(file not in used_files and not is_image_list(file) for file in label_files)


def split_label_files(files: Sequence[Path]) -> tuple[list[Path], list[Path], dict[str, int]]:
    """Return the XML `files`, the text `files` of other images, and the count of those that an XML file replaces."""
    xml_files = [path for path in files if path.suffix.lower() == ".xml"]
    xml_stems = {path.stem for path in xml_files}
    text_files = [path for path in files if path.stem not in xml_stems]
    skipped_count = len(files) - len(xml_files) - len(text_files)
    return xml_files, text_files, {"Text files skipped for an XML file of the same name": skipped_count}


def _read_files(
    path: Path, has_scores: bool | None, column_names: Sequence[str] | None, has_keypoints: bool | None
) -> Annotations:
    unlabeled_images: list[str] = []
    if path.is_dir():
        directory, counts = _find_annotation_directory(path)
        files = list_label_files(directory)
        config = find_config(directory)
        if has_scores:  # a dataset's names need not be those of the model
            config = config._replace(class_names=read_class_names(directory) or read_class_names(path))
    elif path.suffix.lower() in (".yaml", ".yml") or is_image_list(path):
        files, unlabeled_images, config, counts = _find_listed_files(path)
    else:
        files, config, counts = [path], find_config(path.parent), {}
    xml_files, text_files, skipped_counts = split_label_files(files)
    if xml_files and (text_files or has_scores):
        cause = (
            "which have no scores" if has_scores else f"and text files such as {text_files[0].name!r}. Remove either"
        )
        raise ValueError(f"{path} has XML files such as {xml_files[0].name!r}, {cause}")
    if xml_files:
        annotations = read_voc(path, xml_files)
    else:
        columns = Columns.from_names(column_names, bool(has_scores)) if column_names else None
        config = config if has_keypoints is None else config._replace(has_keypoints=has_keypoints)
        annotations = read_text_files(path, text_files, has_scores, config, columns)
    if not path.is_dir() and files != [path]:  # a list declares all its images
        images = annotations.images.add_labels(unlabeled_images)._replace(is_complete=True)
        annotations = annotations._replace(images=images)
    return annotations.add_counts(counts | skipped_counts)


def _find_annotation_directory(directory: Path) -> tuple[Path, dict[str, int]]:
    """Return `directory`, or the subdirectory that has its annotation files, and the count of those not read."""
    entries = list_visible_paths(directory)
    subdirectories = [path for path in entries if path.is_dir() and _has_label_files(path)]
    if files := list_label_files(directory):
        if named := [path for path in subdirectories if path.name.lower() in LABEL_DIRECTORY_NAMES]:
            raise ValueError(f"{directory} has both {files[0].name!r} and the directory {named[0].name!r}; pass one")
        return directory, {"Subdirectories whose annotation files were not read": len(subdirectories)}
    if label_directory := find_subdirectory(directory, *LABEL_DIRECTORY_NAMES):
        return _find_annotation_directory(label_directory)
    if len(subdirectories) > 1:
        names = format_names([path.name for path in subdirectories])
        raise ValueError(f"{directory} has annotation files in several subdirectories: {names}. Pass one of them")
    if subdirectories:
        return _find_annotation_directory(subdirectories[0])
    if other_entries := [path for path in entries if not _METADATA_FILE_PATTERN.fullmatch(path.name)]:
        raise ValueError(
            f"{directory} contains no .txt files or .xml files, only others such as {other_entries[0].name!r}"
        )
    return directory, {}


def _has_label_files(directory: Path) -> bool:
    return bool(list_label_files(directory) or find_subdirectory(directory, *LABEL_DIRECTORY_NAMES))


def _find_listed_files(path: Path) -> tuple[list[Path], list[str], YoloConfig, dict[str, int]]:
    """Return the label files of the images in a list or a YAML file, the other images, its config and counts."""
    root = find_voc_root(path)
    if root and (
        directory := find_subdirectory(root, "annotations") or find_subdirectory(root / "training", "label_2")
    ):
        return read_voc_list(path, list_label_files(directory), directory), [], YoloConfig(), {}  # needs no images
    if not (image_paths := list_source_images(path)):
        raise ValueError(f"{path} has no validation images. Pass the directory of the labels")
    config = find_config(path.parent) if path.suffix.lower() == ".txt" else read_config(path)
    files, unlabeled_images, unused_count = [], [], 0
    for image_directory, images in group_by_directory(image_paths).items():
        label_files = list_label_files(find_label_directory(image_directory))
        matches = match_stems(images, label_files)
        unused_count += count_unused_files(image_directory, label_files)
        files += [file for image_files in matches for file in image_files]
        unlabeled_images += [image.stem for image, image_files in zip(images, matches, strict=True) if not image_files]
    if duplicates := [stem for stem, count in Counter(x.stem for x in set(image_paths)).items() if count > 1]:
        raise ValueError(f"{path} has several images named {format_names(duplicates)}. Pass one directory of labels")
    return list(dict.fromkeys(files)), unlabeled_images, config, {UNUSED_FILES_DESCRIPTION: unused_count}
