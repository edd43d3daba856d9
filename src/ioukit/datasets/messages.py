"""Formats names from input files for error messages and tables."""

from collections.abc import Mapping, Sequence

_MAX_LISTED_NAMES = 3


def escape_unprintable(name: object) -> str:
    """Return `name` as a string, or its `repr` if it has control characters that a terminal would interpret."""
    return str(name) if str(name).isprintable() else repr(str(name))


def format_names(names: Sequence[str]) -> str:
    """Return the first few of `names`, quoted and truncated, with the count of the others."""
    text = ", ".join(f"{name!r:.200}" for name in names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_counts(counts: Mapping[str, int]) -> list[str]:
    """Return a note for each nonzero value of `counts`, whose keys describe what was counted."""
    return [f"{description}: {count:,}." for description, count in counts.items() if count]
