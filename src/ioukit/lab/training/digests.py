"""Content digests of files and annotated images. They are stored in `comparison.json`, so they must not change."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ...datasets.images import AnnotatedImage

_DIGEST_LENGTH = 16


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


def hash_content(content: Any) -> str:
    """Return the digest of `content`, nested lists and dicts. The order of a dict's items does not matter."""
    with_string_keys = json.loads(json.dumps(content, default=str))  # keys of mixed types cannot be sorted
    return hashlib.sha256(json.dumps(with_string_keys, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


class FileSnapshot:
    """The digests of the files `paths` at the start of a command."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stats = {path: _read_stat(path) for path in paths}
        with ThreadPoolExecutor() as pool:
            digests = tqdm(pool.map(hash_file, self._stats), "hashing images", len(self._stats), leave=False, delay=1)
            self.digests: dict[Path, str] = dict(zip(self._stats, digests, strict=True))

    def check_unchanged(self) -> None:
        """Raise `ValueError` if a file's bytes have changed. Only files with a new size or timestamp are read."""
        for path, stat in self._stats.items():
            if (current_stat := _read_stat(path)) != stat and hash_file(path) != self.digests[path]:
                raise ValueError(
                    f"{path} changed during the comparison. Restore it to resume, or run the command again"
                )
            self._stats[path] = current_stat


def hash_image(image: AnnotatedImage, files: FileSnapshot) -> str:
    """Return the digest of `image`'s bytes, from `files`, and its objects. An all-zero array counts as absent."""
    objects = {key: values.astype(np.float32).tolist() for key, values in image.objects.items() if values.any()}
    return hash_content([files.digests[image.path], objects])


def _read_stat(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
