"""Text files that list the images of a split: by path as in YOLO, or by name as in VOC and KITTI."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path, PureWindowsPath

from .files import IMAGE_DIRECTORY_NAMES, IMAGE_SUFFIXES, find_subdirectory, list_image_files
from .id_mapping import NameIndex
from .text import read_lines


def find_voc_root(list_path: Path) -> Path | None:
    """Return the dataset's root if `list_path` is in its directory `ImageSets`, or in a subdirectory of that."""
    return next((x.parent for x in list_path.absolute().parents[:2] if x.name.lower() == "imagesets"), None)


def is_image_list(path: Path) -> bool:
    if path.suffix.lower() != ".txt":
        return False
    first_entries = islice(_read_entries(path), 1)
    return bool(find_voc_root(path)) or any(Path(entry).suffix.lower() in IMAGE_SUFFIXES for _, entry in first_entries)


def read_image_list(list_path: Path, dataset_root: Path) -> list[Path]:
    """Return the images that `list_path` lists. Raises `ValueError` if one does not exist."""
    list_directory, voc_root = list_path.absolute().parent, find_voc_root(list_path)
    image_root = voc_root and (find_subdirectory(voc_root, "training") or voc_root)  # KITTI has that level
    voc_directory = image_root and find_subdirectory(image_root, *IMAGE_DIRECTORY_NAMES)
    name_index = (
        _index_files(list_image_files(voc_directory, "**/*"), voc_directory) if voc_directory else NameIndex([])
    )
    paths = []
    for line_number, entry in _read_entries(list_path):
        path = name_index.find_last_match(entry) or resolve_path(entry, list_directory, dataset_root.absolute())
        if path is None or not path.is_file():
            directory = voc_directory or list_directory
            raise ValueError(f"{list_path}, line {line_number}: there is no image {entry[:120]!r} in {directory}")
        paths.append(path)
    return paths


def read_voc_list(list_path: Path, files: Sequence[Path], directory: Path) -> list[Path]:
    """Return those of `directory`'s annotation `files` that `list_path` names."""
    name_index, paths = _index_files(files, directory), []
    for line_number, entry in _read_entries(list_path):
        if not (path := name_index.find_last_match(entry) or name_index.find_last_match(Path(entry).stem)):
            raise ValueError(f"{list_path}, line {line_number}: there is no file for {entry[:120]!r} in {directory}")
        paths.append(path)
    return list(dict.fromkeys(paths))


def resolve_path(entry: str, *directories: Path) -> Path | None:
    """Return the path `entry` in one of `directories`, without as few leading components as necessary, or None.

    Exporters start a path with `data/`, `../`, the dataset's own name, or a directory of another machine.
    """
    for path in (directory / entry.replace("\\", "/") for directory in directories):
        if path.exists():
            return path
    parts = [part for part in PureWindowsPath(entry).parts if part != ".."]
    parts = parts[bool(PureWindowsPath(entry).anchor) :]
    for start in range(len(parts)):
        is_generic = start > 0 and start == len(parts) - 1 and parts[-1].lower() in IMAGE_DIRECTORY_NAMES
        for path in (directory.joinpath(*parts[start:]) for directory in directories):
            if not is_generic and path.exists():  # `images` alone would be the images of all splits
                return path
    return None


def _read_entries(list_path: Path) -> Iterator[tuple[int, str]]:
    return ((number, line.strip('"')) for number, line in read_lines(list_path) if not line.startswith("# "))


def _index_files(paths: Sequence[Path], directory: Path) -> NameIndex[Path]:
    relative_paths = ((path.relative_to(directory), path) for path in paths)
    return NameIndex({name.as_posix(): path for x, path in relative_paths for name in (x.with_suffix(""), x)}.items())
