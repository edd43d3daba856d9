"""The errors for a formula that cannot be compiled, and for a backend that cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class LoweringError(ValueError):
    """A formula uses an operation or a tensor that cannot be compiled to a kernel."""


class BackendError(RuntimeError):
    """A backend cannot compile or run kernels in this process.

    It is raised only for a backend that was selected explicitly. Under `"auto"`, ioukit warns and falls back to eager.
    """


@contextmanager
def raise_as_backend_error() -> Iterator[None]:
    """Re-raise any exception as `BackendError`, except for out-of-memory errors.

    Numba, LLVM and Triton report a missing tool or device with arbitrary exception types.
    """
    try:
        yield
    except (BackendError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise BackendError(f"{type(error).__name__}: {error}") from error
