"""Results stay correct when the kernel cache has concurrent writers, killed writers or an unwritable disk."""

import errno
import os
import pwd
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ioukit
from ioukit.compiler.codegen.llvm import kernel

from .harness import CheckResult, ForkedCall, ProcessError

_BOXES = [0, 0, 4, 2], [1, 1, 4, 5]
_EXPECTED_BY_KIND = {"iou": 3 / 17, "dice": 3 / 10}
_KERNEL_COUNT = len(_EXPECTED_BY_KIND)
_PARTIAL_FILE_BYTES = 500


def run_checks(short: bool) -> Iterator[CheckResult]:
    if short:  # each child process then inherits the driver, which takes longest to compile
        ioukit.iou(*_BOXES, "iof")
    yield _check_concurrent_writers()
    yield _check_killed_writer("during a write", _kill_during_write)
    yield _check_killed_writer("before the rename", _kill_before_rename)
    yield from _check_unwritable_directories()


def _check_concurrent_writers() -> CheckResult:
    os.environ["IOUKIT_CACHE_DIR"] = "concurrent"
    writers = [ForkedCall(_count_compilations) for _ in range(8)]
    counts = [writer.get_result() for writer in writers]
    warm_count = _count_compilations_in_child()
    details = f"they compiled {counts} kernels, and the next process {warm_count}"
    return CheckResult("eight processes, one cold cache", details, warm_count == 0)


def _check_killed_writer(stage: str, inject_fault: Callable[[], None]) -> CheckResult:
    os.environ["IOUKIT_CACHE_DIR"] = stage
    try:
        _count_compilations_in_child(inject_fault)
    except ProcessError as error:
        counts = [_count_compilations_in_child(), _count_compilations_in_child()]
        details = f"{error}; the next two compiled {counts} kernels"
        return CheckResult(f"killed {stage}", details, counts == [_KERNEL_COUNT, 0])
    return CheckResult(f"killed {stage}", "the process was not killed", False)


def _check_unwritable_directories() -> Iterator[CheckResult]:
    del os.environ["IOUKIT_CACHE_DIR"]
    os.environ.pop("XDG_CACHE_HOME", None)
    for name, inject_fault in (
        ("full disk", partial(_limit_file_size, 0)),
        ("disk that fills during a write", partial(_limit_file_size, _PARTIAL_FILE_BYTES)),
        ("read-only home directory", _make_home_read_only),
        ("no home directory", _unset_home),
    ):
        home = Path(name).absolute()
        home.mkdir()
        os.environ["HOME"] = str(home)
        count = _count_compilations_in_child(inject_fault)
        leftover_paths = list(home.rglob("kernels/*"))
        details = f"compiled {count} kernels and left {len(leftover_paths)} files"
        yield CheckResult(name, details, count == _KERNEL_COUNT and not leftover_paths)

    _count_compilations_in_child()  # fills the cache
    count = _count_compilations_in_child(_make_home_read_only)
    yield CheckResult("read-only home directory with a warm cache", f"compiled {count} kernels", count == 0)


def _count_compilations_in_child(inject_fault: Callable[[], None] = lambda: None) -> int:
    return ForkedCall(lambda: inject_fault() or _count_compilations()).get_result()


def _count_compilations() -> int:
    """Assert the expected results, and return the number of kernels that were compiled for them."""
    with mock.patch.object(kernel, "emit_module", wraps=kernel.emit_module) as emit_module:
        for kind, expected in _EXPECTED_BY_KIND.items():
            assert abs(ioukit.iou(*_BOXES, kind) - expected) < 1e-12
    return emit_module.call_count


def _limit_file_size(max_bytes: int) -> None:
    """Make writes beyond `max_bytes` fail, as on a full disk."""
    sys.dont_write_bytecode = True
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115 (the limit would also apply to a redirected stderr)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


def _kill_during_write() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    _limit_file_size(_PARTIAL_FILE_BYTES)


def _kill_before_rename() -> None:
    sys.dont_write_bytecode = True
    sys.addaudithook(lambda event, _: event == "os.rename" and signal.raise_signal(signal.SIGKILL))


def _make_home_read_only() -> None:
    """Make writes under `$HOME` fail. This uses an audit hook, since permissions do not apply to root."""

    def reject_write(event: str, arguments: tuple[Any, ...]) -> None:
        is_write = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_write and str(arguments[0]).startswith(os.environ["HOME"]):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    sys.addaudithook(reject_write)


def _unset_home() -> None:
    """Simulate a container's user, who has a uid but no passwd entry."""
    del os.environ["HOME"]
    pwd.getpwuid = mock.Mock(side_effect=KeyError)
