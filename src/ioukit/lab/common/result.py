"""The `Result` protocol of the experiments, with their seeding, range checks and progress bars."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

import torch
from tqdm import tqdm

Table = Mapping[str, Any]  # equal-length columns, by name
Summary = dict[str, dict[str, Any]]


class Result(Protocol):
    def describe(self) -> str:
        """Return a sentence that describes the experiment and its settings."""

    def summary(self) -> Summary:
        """Return the main metrics by kind, as in `summary.json`."""

    def tables(self) -> dict[str, Table]:
        """Return the plotted data, by the stem of its CSV file."""


def make_generator(seed: int) -> torch.Generator:
    """Return a CPU generator seeded with `seed`. Raises `ValueError` unless it is an unsigned 32-bit integer."""
    check_range("seed", seed, 0, 2**32 - 1)
    return torch.Generator().manual_seed(seed)


def check_range(name: str, value: int, minimum: int, maximum: int) -> None:
    """Raise `ValueError` unless `minimum <= value <= maximum`. `name` identifies the argument in the message."""
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be from {minimum:,} to {maximum:,}; got {value:,}")


def track_progress[T](items: Collection[T], title: str) -> Iterable[T]:
    """Return an iterable over `items` that shows a progress bar named `title` on stderr after one second."""
    progress_bar: Iterable[T] = tqdm(items, title, delay=1, leave=False, disable=len(items) < 2)
    return progress_bar
