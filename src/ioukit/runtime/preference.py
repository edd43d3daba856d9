"""The name of the backend that the user has requested for the current thread."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_NAMES = "auto", "eager", "numba", "triton"
HAS_TRITON = find_spec("triton") is not None


class _Preference(threading.local):
    """A thread-local, because `torch.compile` can read and guard one, and cannot guard a context variable."""

    def __init__(self, name: str) -> None:
        self.name = name


_preference = _Preference(os.environ.get("IOUKIT_BACKEND") or "auto")


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's calls on `"eager"`, `"numba"`, `"triton"` or `"auto"`, overriding `IOUKIT_BACKEND`."""
    previous, _preference.name = _preference.name, _normalize_name(name)
    try:
        yield
    finally:
        _preference.name = previous


def get_requested_name() -> str:
    name = _preference.name
    return name if name == "auto" else _normalize_name(name)  # the environment variable is validated on first use


def _normalize_name(name: str) -> str:
    if str(name).lower() not in _NAMES:
        raise ValueError(f"backend {name!r} is not available: backend() and IOUKIT_BACKEND take {', '.join(_NAMES)}")
    if name.lower() == "triton" and not HAS_TRITON:
        raise ValueError("backend 'triton' needs the package triton. Run pip install triton, or use 'auto'")
    return name.lower()
