"""Requests transparent huge pages for large outputs. NumPy does so too, and PyTorch does not."""

import ctypes
import mmap

from torch import Tensor

_MIN_BYTES = 2**25  # from this size on, glibc maps new pages for every allocation


def advise_huge_pages(uninitialized: Tensor) -> Tensor:
    """Return `uninitialized` after advising the OS. Faults on small pages can take ten times as long as a kernel."""
    if uninitialized.nbytes >= _MIN_BYTES and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        padding = -uninitialized.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(uninitialized.data_ptr() + padding)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(uninitialized.nbytes - padding), advice)
    return uninitialized
