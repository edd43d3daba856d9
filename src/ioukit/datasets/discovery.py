"""Finds the splits, images and label directories of a dataset, as VOC, COCO, YOLO and their exporters lay them out."""

import re
from pathlib import Path

from .files import IMAGE_DIRECTORY_NAMES, find_subdirectory, list_files, list_image_files, list_visible_paths
from .image_lists import find_voc_root, is_image_list, read_image_list, resolve_path
from .messages import format_names
from .yolo_config import read_class_names, read_config

LABEL_DIRECTORY_NAMES = "labels", "annotations", "labeltxt", "label_2", "gt"
_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val"}


class DatasetLayout:
    """The dataset at `path`, which is its root directory or its `data.yaml`.

    A split consists of sources. A source is a COCO JSON file, a text file that lists images, or a directory of images.
    """

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise ValueError(f"the dataset {path} does not exist")
        self.root = path if path.is_dir() else path.parent
        self.config = read_config(path)
        if not self.config.class_names:  # LabelImg writes them beside the labels, often of only one split
            directories = list_visible_paths(self.root, "*/") + list_visible_paths(self.root, "*/*/")
            name_lists = [
                names for x in directories if (x / "classes.txt").is_file() and (names := read_class_names(x))
            ]
            if name_lists and all(names == name_lists[0] for names in name_lists):
                self.config = self.config._replace(class_names=name_lists[0])

    def find_sources(self, split: str) -> list[Path]:
        """Return the sources of `split`, which is a name such as `val` or a path relative to the root."""
        if (self.root / split).is_file():
            return [self.root / split]
        values = [value for key, value in self.config.settings.items() if _split_words(key) == _split_words(split)]
        entries = [entry for value in values[:1] for entry in (value if isinstance(value, list) else [value])]
        if not all(isinstance(entry, str) for entry in entries):
            raise ValueError(f"{split!r} in the YAML file of {self.root} must be a path or a list of paths")
        paths = [self._resolve_config_path(entry) for entry in entries]
        if paths and all(paths):
            return [path for path in paths if path]
        sources = self._search_sources(split)
        if len(entries) == len(sources) == 1 and self._is_in_split(sources[0], entries[0]):  # `valid`, renamed to `val`
            return sources
        if entries and (sources or any(paths) or split != "val"):  # an export of one split still names the others
            raise ValueError(
                f"the YAML file of {self.root} names {entries[paths.index(None)]!r:.200}, which does not exist"
            )
        return sources

    def find_unsplit_sources(self) -> list[Path]:
        """Return the source of a dataset that has no splits, or an empty list."""
        if json_files := self._select_unique(self._list_json_files(), "the annotation file"):
            return json_files
        image_directory = _find_image_subdirectory(self.root)
        return [image_directory] if list_image_files(image_directory) else []

    def list_images(self, source: Path) -> list[Path]:
        """Return the images of `source`, a directory or a list."""
        return list_image_files(source, "**/*") if source.is_dir() else read_image_list(source, self.root)

    def _search_sources(self, split: str) -> list[Path]:
        paths = list_visible_paths(self.root) + list_visible_paths(self.root, "*/*")
        directories = sorted({_find_image_subdirectory(path) for path in paths if path.is_dir()})
        image_sets = [path for path in paths if "imagesets" in (path.name.lower(), path.parent.name.lower())]
        voc_lists = [path for x in image_sets if x.name.lower() == "main" for path in _list_split_files(x, split)]
        kitti_lists = [
            path for x in image_sets if x.name.lower() == "imagesets" for path in _list_split_files(x, split)
        ]
        # KITTI's `training` has the images of both splits, which only its lists separate.
        candidates = (
            voc_lists
            or [path for path in self._list_json_files() if self._is_in_split(path, split)]
            or [path for path in kitti_lists if find_voc_root(path) == self.root.absolute()]
            or [path for path in directories if self._is_in_split(path, split) and list_image_files(path)]
            or [x for x in directories if _split_words(x.name) == _split_words(split) and list_image_files(x, "**/*")]
            or [path for path in _list_split_files(self.root, split) if is_image_list(path)]
        )
        return self._select_unique(candidates, f"the split {split!r}")

    def _list_json_files(self) -> list[Path]:
        if find_subdirectory(self.root, "labels"):  # in a YOLO dataset, JSON files hold only metadata
            return []
        return list_files(self.root, {".json"}) + list_files(self.root, {".json"}, "*/*")

    def _is_in_split(self, path: Path, split: str) -> bool:
        name = str(path.relative_to(self.root))
        words = _split_words(name) + _split_words(re.sub(r"\d+", " ", name))  # val2017 matches val
        return set(_split_words(split)) <= set(words)

    def _select_unique(self, candidates: list[Path], description: str) -> list[Path]:
        """Return at most one of `candidates`, preferring COCO's instances to its captions. Raises if several remain."""
        candidates = [path for path in candidates if "instances" in path.name.lower()] or candidates
        if len(candidates) > 1:
            names = format_names([str(path.relative_to(self.root)) for path in candidates])
            raise ValueError(
                f"{description} of {self.root} could be any of {names}. Pass its path with --train or --val"
            )
        return candidates

    def _resolve_config_path(self, entry: str) -> Path | None:
        base = self.config.settings.get("path")
        base_directory = resolve_path(base, self.root) if isinstance(base, str) else None
        path = resolve_path(entry.removeprefix("../"), self.root, base_directory or self.root)
        path = path or resolve_path(entry, self.root)
        return _find_image_subdirectory(path) if path and path.is_dir() else path


def find_label_directory(image_directory: Path) -> Path:
    """Return the label directory for `image_directory`, such as `labels/val` for `images/val`, or else itself."""
    if directory := _find_counterpart(image_directory, IMAGE_DIRECTORY_NAMES, LABEL_DIRECTORY_NAMES):
        return directory
    # ICDAR's are in `ch4_training_localization_transcription_gt`, or beside `images` in Datumaro's export.
    prefix, parent = image_directory.name.lower().removesuffix("images"), image_directory.parent
    if prefix != image_directory.name.lower():
        siblings = [path for path in list_visible_paths(parent, "*gt/") if path.name.lower().startswith(prefix)]
        if len(siblings) == 1 or (not prefix and list_files(parent, {".txt"}, "gt_*")):
            return siblings[0] if siblings else parent
    return image_directory


def find_image_directory(label_directory: Path) -> Path:
    """Return the image directory for `label_directory`, such as `images/val` for `labels/val`, or else itself."""
    directory = _find_counterpart(label_directory.absolute(), LABEL_DIRECTORY_NAMES, IMAGE_DIRECTORY_NAMES)
    return directory or _find_image_subdirectory(label_directory)


def _find_counterpart(directory: Path, names: tuple[str, ...], other_names: tuple[str, ...]) -> Path | None:
    """Return the existing directory that has one of `other_names` where `directory`'s path has one of `names`."""
    for ancestor in directory, *directory.parents:
        if ancestor.name.lower() in names:
            other_roots = [x for x in list_visible_paths(ancestor.parent, "*/") if x.name.lower() in other_names]
            counterparts = [path for x in other_roots if (path := x / directory.relative_to(ancestor)).is_dir()]
            if counterparts:  # `annotations` may have only COCO's JSON, beside YOLO's `labels`
                return min(counterparts, key=lambda path: all(file.suffix == ".json" for file in path.iterdir()))
    return None


def _find_image_subdirectory(directory: Path) -> Path:
    return find_subdirectory(directory, *IMAGE_DIRECTORY_NAMES) or directory


def _list_split_files(directory: Path, split: str) -> list[Path]:
    """Return the text files named `split`. VOC's `train_train.txt` is not one: it lists the class `train`."""
    return [path for path in list_files(directory, {".txt"}) if _split_words(path.stem) == _split_words(split)]


def _split_words(name: str) -> list[str]:
    return [_SPLIT_ALIASES.get(word, word) for word in re.findall(r"[^\W_]+", name.lower())]
