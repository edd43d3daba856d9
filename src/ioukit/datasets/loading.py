"""Joins image files with their annotations."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import numpy as np

from . import icdar, kitti
from .annotations import TARGET_ATTRIBUTES, Annotations, Id
from .coco import read_coco
from .discovery import DatasetLayout, find_label_directory
from .files import UNSUPPORTED_IMAGE_SUFFIXES, group_by_directory, list_files, list_image_files
from .id_mapping import NameIndex, match_stems
from .images import AnnotatedImage, read_image_size
from .messages import format_names
from .reading import UNUSED_FILES_DESCRIPTION, count_unused_files, list_label_files, split_label_files
from .text_files import read_text_files
from .voc import read_voc
from .yolo_config import read_class_names


class ImageLoader:
    """Loads the sources of `layout`. `fmt` is the format of a COCO `bbox`.

    Attributes:
        counts: How often each conversion or omission occurred, by its description.
        declared_class_names: The names in the sources' lists of classes.
    """

    def __init__(self, layout: DatasetLayout, fmt: str | None) -> None:
        self._layout, self._fmt = layout, fmt
        self._checked_directories: set[Path] = set()  # splits may share one
        self.counts = Counter[str]()
        self.declared_class_names: set[str] = set()

    def load_images(self, source: Path) -> Iterator[AnnotatedImage]:
        """Yield the images of `source`, with class names as their labels."""
        if source.suffix.lower() == ".json":
            yield from self._load_coco_images(source)
            return
        for image_directory, image_paths in group_by_directory(self._layout.list_images(source)).items():
            yield from self._load_directory(image_directory, image_paths)

    def _load_directory(self, image_directory: Path, image_paths: list[Path]) -> Iterator[AnnotatedImage]:
        label_directory = find_label_directory(image_directory)
        label_files = list_label_files(label_directory)
        self._count_unused_files(image_directory, label_files)
        matches = match_stems(image_paths, label_files)
        xml_files, text_files, counts = split_label_files(sorted({file for files in matches for file in files}))
        self.counts.update(counts)
        config = self._layout.config
        config = config._replace(class_names=config.class_names or read_class_names(label_directory))
        sources = [
            (xml_files, read_voc(label_directory, xml_files)),
            (text_files, read_text_files(label_directory, text_files, False, config)),
        ]
        objects_by_file: dict[Path, tuple[_ObjectsByImage, str]] = {}
        for files, annotations in sources:
            objects = self._group_objects(annotations)
            get_image_id = icdar.get_image_name if annotations.file_format == "icdar" else str
            objects_by_file |= {file: (objects, get_image_id(file.stem)) for file in files}
        for path, files in zip(image_paths, matches, strict=True):
            if file := next((file for file in files if file in objects_by_file), None):
                objects, image_id = objects_by_file[file]
                yield objects.build_image(path, image_id, file)
            else:
                no_objects = {"boxes": np.empty((0, 4)), "labels": np.empty(0, object)}
                yield AnnotatedImage(path, read_image_size(path), no_objects)

    def _count_unused_files(self, image_directory: Path, label_files: list[Path]) -> None:
        if image_directory not in self._checked_directories:
            self._checked_directories.add(image_directory)
            self.counts[UNUSED_FILES_DESCRIPTION] += count_unused_files(image_directory, label_files)
            unsupported_files = list_files(image_directory, UNSUPPORTED_IMAGE_SUFFIXES)
            self.counts["Images skipped for an unsupported file type"] += len(unsupported_files)

    def _load_coco_images(self, json_path: Path) -> Iterator[AnnotatedImage]:
        annotations, root = read_coco(json_path, self._fmt, ["image_id", "category_id"]), self._layout.root
        directories = (Path(directory) for directory, _, _ in os.walk(root, followlinks=True))
        name_index = NameIndex((path.name, path) for directory in directories for path in list_image_files(directory))
        objects = self._group_objects(annotations)
        for image_id, file_name in annotations.images.names.items():
            if file_name is None:
                raise ValueError(f'{json_path}: the image {image_id!r:.80} has no "file_name"')
            yield objects.build_image(_find_coco_image(file_name, name_index, json_path, root), image_id, json_path)

    def _group_objects(self, annotations: Annotations) -> "_ObjectsByImage":
        if annotations.file_format == "kitti":
            annotations = kitti.drop_dont_care(annotations)
        self.counts.update(annotations.counts)
        classes = annotations.classes
        if classes.is_complete:
            self.declared_class_names.update(filter(None, classes.names.values()))
        used_names = [classes.get_name(id_) for id_ in classes.used_ids]
        description = "Class ids merged with another of the same name"
        self.counts[description] = max(self.counts[description], len(used_names) - len(set(used_names)))
        return _ObjectsByImage(annotations.convert_shapes("xyxy" if annotations.is_axis_aligned else "polygon"))


class _ObjectsByImage:
    def __init__(self, annotations: Annotations) -> None:
        self._annotations = annotations
        self._arrays = {"boxes": annotations.shapes, "labels": np.array(annotations.classes.list_shape_names(), object)}
        self._arrays |= {key: values for key, values in annotations.attributes.items() if key in TARGET_ATTRIBUTES}
        self._indices: dict[Id, list[int]] = defaultdict(list)
        for index, image_id in enumerate(annotations.images.shape_ids):
            self._indices[image_id].append(index)

    def build_image(self, path: Path, image_id: Id, annotation_path: Path) -> AnnotatedImage:
        """Return the image `path` with the objects of `image_id`, which the file `annotation_path` lists."""
        objects = {key: values[self._indices[image_id]] for key, values in self._arrays.items()}
        image = AnnotatedImage(path, read_image_size(path), objects, self._annotations.file_format)
        image.check_size(self._annotations.image_sizes.get(image_id), annotation_path)
        if self._annotations.is_normalized:
            return image.replace_boxes(objects["boxes"] * image.coordinate_scale)
        return image


def _find_coco_image(file_name: str, name_index: NameIndex[Path], json_path: Path, dataset_root: Path) -> Path:
    """Return the image that `file_name` refers to.

    Splits often reuse names. The match is then the image with the most directory names that occur in `json_path` or
    in `file_name`.
    """
    candidates = name_index.find_matches(PureWindowsPath(file_name).name)
    if not candidates:
        raise ValueError(f"{json_path} names the image {file_name!r}, which is not found in {dataset_root}")
    context = f"{os.path.relpath(json_path, dataset_root)} {file_name}".lower()
    match_counts = [
        sum(directory_name.lower() in context for directory_name in path.relative_to(dataset_root).parent.parts)
        for path in candidates
    ]
    best_paths = [path for path, count in zip(candidates, match_counts, strict=True) if count == max(match_counts)]
    if len(best_paths) > 1:
        names = format_names([str(path) for path in best_paths])
        raise ValueError(f"{json_path}: the image {file_name!r} could be any of {names}")
    return best_paths[0]
