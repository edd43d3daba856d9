"""A YOLO dataset's configuration: `data.yaml`, or a file of class names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from .annotations import Id
from .files import list_files, list_visible_paths, read_bytes
from .messages import escape_unprintable, format_names
from .text import read_lines

_CLASS_NAMES_FILES = "classes.txt", "obj.names", "_darknet.labels"  # by precedence, before any other *.names
_STANDARD_YAML_FILES = "data.yaml", "data.yml", "dataset.yaml", "dataset.yml"
_MAX_YAML_MEBIBYTES = 4
_YAML_NULLS = "", "~", "null", "Null", "NULL"


class YoloConfig(NamedTuple):
    class_names: Mapping[Id, str | None] = {}  # by class index
    settings: Mapping[str, Any] = {}  # the content of `data.yaml`, with lowercase keys and strings as values
    has_keypoints: bool | None = None  # whether long rows are poses and not polygons, if that is known


def read_config(path: Path) -> YoloConfig:
    """Return the config in the YAML file `path`, or in the dataset's root directory `path`.

    A YAML file is a dataset's config if it has the key `names`.
    """
    files = list_files(path, {".yaml", ".yml"}) if path.is_dir() else [path]
    configs = {file.name: settings for file in files if "names" in (settings := _read_yaml(file))}
    if len(configs) > 1:
        names = format_names(list(configs))
        raise ValueError(f"{path} has several dataset configs: {names}. Pass one of them instead of the directory")
    if not configs and not path.is_dir():
        raise ValueError(f'expected a directory, or a YOLO data.yaml with "names"; got {path}')
    settings = {key: value for key, value in next(iter(configs.values()), {}).items() if value not in _YAML_NULLS}
    root = path if path.is_dir() else path.parent
    class_names = _parse_class_names(settings.get("names", []), root) or read_class_names(root)
    task = "pose" if "kpt_shape" in settings else settings.get("task")
    return YoloConfig(class_names, settings, task == "pose" if task in ("pose", "segment") else None)


def find_config(label_directory: Path) -> YoloConfig:
    """Return the config of the dataset that contains `label_directory`, such as `labels/val` or `val/labels`."""
    directory = label_directory.absolute()
    is_in_dataset = "labels" in (directory.name.lower(), directory.parent.name.lower()) or directory.match("obj_*_data")
    for root in [directory, *directory.parents][: 3 if is_in_dataset else 1]:
        for file in list_visible_paths(root):
            if file.name.lower() in _STANDARD_YAML_FILES and "names" in _read_yaml(file):
                return read_config(file)
        if class_names := read_class_names(root):
            return YoloConfig(class_names)
    return YoloConfig()


def read_class_names(directory: Path) -> dict[Id, str | None]:
    """Return the names by class index from the file in `directory` that lists them, one per line."""
    files = {path.name.lower(): path for path in list_visible_paths(directory)}
    standard_files = [files[name] for name in _CLASS_NAMES_FILES if name in files]
    candidates = standard_files[:1] or list_files(directory, {".names"})
    if len(candidates) > 1:
        raise ValueError(f"{directory} has several lists of class names: {format_names([x.name for x in candidates])}")
    return dict(enumerate(name for path in candidates for _, name in read_lines(path)))


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # The base loader keeps every scalar a string, so that the classes `no` and `off` are not both False.
        content = yaml.load(read_bytes(path, _MAX_YAML_MEBIBYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = escape_unprintable(" ".join(str(error).split()))
        raise ValueError(f"{escape_unprintable(path)} is not YAML: {cause:.400}") from None
    return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def _parse_class_names(names: Any, root: Path) -> dict[Id, str | None]:
    items = {str(index): name for index, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(items, dict) or not all(
        index.isdecimal() and len(index) < 10 and isinstance(name, str) for index, name in items.items()
    ):
        raise ValueError(f'"names" in the YAML file of {root} must be a list of names, or a mapping from their indices')
    return {int(index): name or index for index, name in items.items()}
