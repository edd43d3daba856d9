"""Caches machine code on disk. Any failure is a cache miss, which costs a compile and changes no result."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CACHE_ERRORS = OSError, RuntimeError  # the second is raised for a user with no home directory


def read_entry(key: str) -> bytes | None:
    """Return the code stored under `key`, or None if it is missing or corrupt."""
    with suppress(*_CACHE_ERRORS):
        content = (_get_cache_directory() / key).read_bytes()
        if content[:_CHECKSUM_BYTES] == _compute_checksum(key, content[_CHECKSUM_BYTES:]):
            return content[_CHECKSUM_BYTES:]
    return None


def write_entry(key: str, code: bytes) -> None:
    """Store `code` under `key` by an atomic rename, so that no other process reads a partial file."""
    with suppress(*_CACHE_ERRORS):
        cache_directory = _get_cache_directory()
        with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
            Path(temporary_directory, key).write_bytes(_compute_checksum(key, code) + code)
            Path(temporary_directory, key).replace(cache_directory / key)


def _compute_checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _get_cache_directory() -> Path:
    """Its files are executed, so this raises if a user other than this one or root can write to it."""
    directory = Path(os.environ.get("IOUKIT_CACHE_DIR") or platformdirs.user_cache_dir("ioukit")) / "kernels"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.stat()
    if os.name == "posix" and (status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022):
        raise PermissionError(f"{directory} is writable by other users")
    return directory
