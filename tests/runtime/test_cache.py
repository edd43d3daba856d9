"""A stale, corrupt or unwritable cache costs time and never changes a result."""

import logging
import os
import re
import sys
from pathlib import Path

import pytest

import ioukit
from ioukit.compiler.codegen.llvm import kernel
from ioukit.runtime.cpu import jit, launcher, loader
from testing.processes import run_python

A, B = [0, 0, 4, 2], [1, 1, 4, 5]


@pytest.fixture(autouse=True)
def _load_driver():
    """So that a kernel's file is the only one in the test's directory."""
    loader._load_driver()


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("IOUKIT_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def call_needs_compile(monkeypatch):
    """A function that makes one call as a new process would, checks its result, and returns whether it compiled."""
    emissions, emit_module = [], kernel.emit_module
    monkeypatch.setattr(kernel, "emit_module", lambda *arguments: emissions.append(1) or emit_module(*arguments))

    def call(kind="iou", expected=3 / 17, **options):
        emissions.clear()
        monkeypatch.setattr(jit, "_compiled", {})
        launcher._get_plan.cache_clear()
        assert ioukit.iou(A, B, kind, **options) == pytest.approx(expected)
        return bool(emissions)

    return call


@pytest.mark.slow
def test_warm_cache_does_not_import_numba(cache_directory):
    code = """
        import sys, torch, ioukit
        pred = torch.tensor([0, 0, 4, 2, 0.3], requires_grad=True)
        loss = ioukit.iou_loss(pred, torch.tensor([1, 0.5, 3, 2, -0.2]), "iou", fmt="cxcywh_rad")
        print(f"{loss:.5f}", "numba" in sys.modules)
    """
    assert [run_python(code).stdout.split() for _ in range(2)] == [["0.58013", "True"], ["0.58013", "False"]]


@pytest.mark.parametrize("variable", ["NUMBA_DISABLE_JIT", "NUMBA_BOUNDSCHECK"])
@pytest.mark.slow
def test_numba_debug_flags_do_not_corrupt_the_cache(variable, cache_directory, monkeypatch):
    code = f"import ioukit; print(ioukit.nms([{A}, {B}], [1, 2], 0.1))"
    monkeypatch.setenv(variable, "1")
    assert run_python(code).stdout.strip() == "[1]"
    # The search indexes an array, so that checking bounds would make it call Numba's runtime.
    assert not any(b"numba_" in file.read_bytes() for file in cache_directory.glob("*"))


def test_new_option_values_compile_nothing(cache_directory, call_needs_compile):
    assert [call_needs_compile("n-iou", (1 + n) * 3 / (17 + 3 * n), n=n) for n in (1, 2.5, 9)] == [True, False, False]


@pytest.mark.parametrize(
    "corrupt",
    [lambda code: b"", lambda code: code[:-50], lambda code: code[:500] + bytes([code[500] ^ 1]) + code[501:]],
)
def test_corrupt_file_is_replaced(corrupt, cache_directory, call_needs_compile):
    call_needs_compile()
    (file,) = cache_directory.iterdir()
    file.write_bytes(corrupt(file.read_bytes()))
    assert [call_needs_compile(), call_needs_compile()] == [True, False]


def test_file_of_another_kernel_is_not_run(cache_directory, call_needs_compile):
    call_needs_compile()
    (file,) = cache_directory.iterdir()
    call_needs_compile("dice", 0.3)
    (set(cache_directory.iterdir()) - {file}).pop().replace(file)
    assert call_needs_compile()


def test_changed_formula_or_compiler_invalidates_the_entry(cache_directory, call_needs_compile, monkeypatch):
    for factor in 2, 3:
        ioukit.register_kind("changing", curve=lambda u, factor=factor: u * factor)
        assert call_needs_compile("changing", factor * 3 / 17)
    monkeypatch.setattr(jit, "_hash_sources", lambda: b"another release")
    assert call_needs_compile("changing", 9 / 17)


def test_unwritable_cache_compiles_each_time(cache_directory, call_needs_compile):
    cache_directory.write_text("a file where the directory should be")
    assert [call_needs_compile(), call_needs_compile()] == [True, True]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_world_writable_directory_is_not_used(cache_directory, call_needs_compile):
    call_needs_compile()
    cache_directory.chmod(0o777)
    assert call_needs_compile()


@pytest.mark.skipif(os.name != "posix" or os.getuid() != 0, reason="needs root for chown")
def test_directory_of_another_user_is_used_only_if_root_owns_it(cache_directory, call_needs_compile, monkeypatch):
    call_needs_compile()
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    assert not call_needs_compile()
    os.chown(cache_directory, 4321, -1)
    assert call_needs_compile()


@pytest.mark.skipif(sys.platform != "linux", reason="the cache path is specific to Linux")
def test_user_without_home_directory(tmp_path, monkeypatch, call_needs_compile):
    for name in "IOUKIT_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert call_needs_compile()


@pytest.mark.skipif(sys.platform != "linux", reason="the cache path is specific to Linux")
def test_default_directory_is_private(tmp_path, monkeypatch, call_needs_compile):
    monkeypatch.delenv("IOUKIT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    call_needs_compile()
    (file,) = (tmp_path / "ioukit/kernels").iterdir()
    assert file.parent.stat().st_mode & 0o077 == 0


def test_slow_compile_logs_one_line(cache_directory, call_needs_compile, monkeypatch, caplog):
    monkeypatch.setattr(jit, "_COMPILE_LOG_DELAY_SECONDS", 0)
    monkeypatch.setattr(jit, "_logged_keys", set())
    with caplog.at_level(logging.WARNING):
        call_needs_compile()
    assert caplog.messages == ["ioukit: compiling a kernel for 'iou' on 'xyxy' (once)"]


def test_cache_key_covers_every_module_that_emits_machine_code():
    hashed = set(jit.list_hashed_sources())
    emits_code = re.compile(r"^ *(from|import) .*(llvmlite|numba_compat|intrinsics|codegen)", re.MULTILINE)
    emitters = {
        file for file in Path(ioukit.__file__).parent.rglob("*.py") if emits_code.search(file.read_text("utf-8"))
    }
    assert {"driver.py", "nms_kernels.py", "row_loop.py"} <= {file.name for file in emitters}
    assert emitters <= hashed
    assert {"scheduler.py", "layout.py", "structs.py"} <= {file.name for file in hashed}
