"""Every Numba internal that ioukit imports. Only a kernel cache miss imports this module, and so Numba."""

from numba.core import cgutils
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

__all__ = ["COMPILE_OPTIONS", "cgutils", "leading_zeros", "trailing_zeros"]

# Without its runtime (`_nrt`), cached machine code loads in a process that never imports Numba.
COMPILE_OPTIONS = {"error_model": "numpy", "forceinline": True, "_nrt": False}
