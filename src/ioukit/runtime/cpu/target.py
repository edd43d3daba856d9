"""The CPU that kernels are compiled for."""

import os
from typing import NamedTuple

from ...utils.lookup import look_up

# The microarchitecture levels of the x86-64 ABI, by LLVM's feature names.
_V2 = {"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


class Target(NamedTuple):
    cpu_name: str
    features: str  # as in "+avx,-avx2"

    @property
    def register_bytes(self) -> int:
        """The width of a vector register."""
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


def get_target() -> Target:
    """Return the host CPU, or the level in `IOUKIT_CPU` if the host supports it, so that CPUs can share a cache."""
    from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

    host_features, level = get_host_cpu_features(), os.environ.get("IOUKIT_CPU")
    if level and all(map(host_features.get, required := look_up(_LEVELS, level, "IOUKIT_CPU"))):
        return Target(level.lower(), ",".join(f"+{feature}" for feature in sorted(required)))
    return Target(get_host_cpu_name(), host_features.flatten())
