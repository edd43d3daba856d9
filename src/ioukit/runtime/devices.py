"""Which compiled backend serves a type of device."""

import os

from .compiled import NUMBA, TRITON, CompiledBackend
from .preference import get_requested_name

# Each library reads its variable at import too.
DEFAULT_CPU_BACKEND = NUMBA if os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0") else None
IS_TRITON_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def get_compiled_backend(device_type: str) -> CompiledBackend | None:
    """Return the backend for `device_type` under this thread's preference, not yet probed; or None for eager."""
    name = get_requested_name()
    if device_type == "cpu":
        if name in ("auto", "numba"):
            return DEFAULT_CPU_BACKEND
        return TRITON if name == "triton" and IS_TRITON_INTERPRETED else None
    return TRITON if device_type == "cuda" and name in ("auto", "triton") else None
