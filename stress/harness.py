"""Check results, forked processes and memory measurement for the stress tests. Requires Linux with glibc."""

import ctypes
import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_FORK_CONTEXT = multiprocessing.get_context("fork")  # so that no child process imports PyTorch again


class CheckResult(NamedTuple):
    """The outcome of one check. `details` reports what was measured."""

    name: str
    details: str
    passed: bool


class ProcessError(Exception):
    """A child process raised an exception, crashed or was killed."""


class ForkedCall:
    """A call of `function` that starts immediately in a forked process."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._receiver, sender = _FORK_CONTEXT.Pipe(duplex=False)
        self._process = _FORK_CONTEXT.Process(target=lambda: sender.send(function()))
        self._process.start()
        sender.close()

    def get_result(self) -> Any:
        """Wait for the process and return the function's result. Raise `ProcessError` if it exits without one."""
        try:
            return self._receiver.recv()
        except EOFError:
            self._process.join()
            raise ProcessError(f"the process exited with status {self._process.exitcode}") from None
        finally:
            self._process.join()


def read_memory_megabytes(field: str) -> float:
    """Return `field` of /proc/self/status in MB: `VmRSS` is resident, `VmHWM` its peak, `VmSize` the address space."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_retained_megabytes(field: str = "VmRSS") -> float:
    """Return the memory counter `field` in MB after the allocator has released its free pages. Resets `VmHWM`."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return read_memory_megabytes(field)
