"""Case-insensitive lookup by name, with errors that list the valid names."""

from collections.abc import Mapping
from difflib import get_close_matches


def look_up[T](table: Mapping[str, T], name: str, category: str) -> T:
    """Return `table[name.lower()]`. `category`, such as `"format"`, describes the name in error messages."""
    if not isinstance(name, str):
        raise TypeError(f"the {category} must be a name, one of {', '.join(table)}; got {type(name).__name__}")
    try:
        return table[name.lower()]
    except KeyError:
        raise ValueError(describe_unknown_name(table, name, category)) from None


def describe_unknown_name(table: Mapping[str, object], name: str, category: str) -> str:
    """Return the error message for a `name` that is not in `table`, with the closest key and all valid keys."""
    close_matches = get_close_matches(name.lower(), table, n=1, cutoff=0.5)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return f"unknown {category} {name!r}.{suggestion} Choose from: {', '.join(table) or 'none'}"
