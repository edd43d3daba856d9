"""The default output directories of the commands."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path


def iterate_output_directories(name: str) -> Iterator[Path]:
    """Yield `ioukit-NAME`, `ioukit-NAME-2`, `ioukit-NAME-3` and so on, for the command `name`."""
    return (Path(f"ioukit-{name}" + (f"-{number}" if number > 1 else "")) for number in count(1))
