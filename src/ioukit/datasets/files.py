"""File access. Listings are sorted, omit hidden files, and ignore the letter case of suffixes."""

from collections import defaultdict
from collections.abc import Container, Iterable
from operator import attrgetter
from pathlib import Path

from .messages import escape_unprintable

IMAGE_DIRECTORY_NAMES = "images", "jpegimages", "image_2"
COMMON_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES = COMMON_IMAGE_SUFFIXES | {".avif", ".gif", ".jfif", ".jp2", ".jpe", ".mpo", ".pgm", ".ppm"}
UNSUPPORTED_IMAGE_SUFFIXES = {".dng", ".heic", ".heif", ".jxl"}  # Pillow needs a plugin for these


def read_bytes(path: Path, max_mebibytes: int) -> bytes:
    check_size(path, max_mebibytes)
    return path.read_bytes()


def check_size(path: Path, max_mebibytes: int) -> None:
    if (size := path.stat().st_size) > max_mebibytes * 2**20:
        raise ValueError(
            f"{escape_unprintable(path)} has {size:,} bytes; the limit for such a file is {max_mebibytes:,} MiB"
        )


def list_visible_paths(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the paths in `directory` that match the glob `pattern` and whose names do not start with a dot."""
    return sorted((path for path in directory.glob(pattern) if not path.name.startswith(".")), key=attrgetter("parts"))


def list_files(directory: Path, suffixes: Container[str], pattern: str = "*") -> list[Path]:
    """Return the visible paths in `directory` that match `pattern` and have one of the lowercase `suffixes`."""
    return [path for path in list_visible_paths(directory, pattern) if path.suffix.lower() in suffixes]


def list_image_files(directory: Path, pattern: str = "*") -> list[Path]:
    return list_files(directory, IMAGE_SUFFIXES, pattern)


def find_subdirectory(directory: Path, *names: str) -> Path | None:
    """Return the first subdirectory of `directory` whose lowercased name is among `names`, or None."""
    return next((path for path in list_visible_paths(directory, "*/") if path.name.lower() in names), None)


def group_by_directory(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[path.parent].append(path)
    return groups
