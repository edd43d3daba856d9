"""Optimizes an LLVM module and links its machine code into this process, through the disk cache."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import wait
from functools import cache
from pathlib import Path
from typing import Any

from ...utils.errors import raise_as_backend_error
from ..thread_pool import submit
from .target import get_target

_COMPILE_LOG_DELAY_SECONDS = 1
_HASHED_PACKAGES = "compiler", "runtime", "search", "utils"

_compiled: dict[Hashable, Any] = {}
_logged_keys: set[Hashable] = set()  # so that threads that wait for the same kernel log it once
_engines: list[Any] = []  # they own the machine code
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child process must not inherit a compile in progress
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def get_or_compile[T](key: Hashable, name: str, build: Callable[[], T]) -> T:
    """Return `build()`, which runs once per `key` on a worker thread. If it is slow, log `name`."""

    def build_under_lock() -> None:
        with _lock:  # held by the worker, which continues after Ctrl-C has ended the caller's wait
            if key not in _compiled:
                _compiled[key] = build()

    if key not in _compiled:
        future = submit(build_under_lock)
        if wait([future], _COMPILE_LOG_DELAY_SECONDS).not_done and key not in _logged_keys:
            _logged_keys.add(key)
            logging.getLogger("ioukit").warning("ioukit: compiling a kernel for %s (once)", name)
        future.result()
    result: T = _compiled[key]
    return result


@raise_as_backend_error()
def link_function(cache_key: Any, emit_module: Callable[[], tuple[str, str]]) -> int:
    """Return the address of a function. On a cache miss, `emit_module` gives its LLVM module and its name there.

    The `repr` of `cache_key`, the target and `list_hashed_sources()` must together determine the code.
    """
    import llvmlite.binding as llvm

    from . import disk_cache

    llvm.check_jit_execution()  # where memory cannot be made executable, linking succeeds and the call segfaults
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, (cpu_name, features) = llvm.get_process_triple(), get_target()
    target = llvm.Target.from_triple(triple)
    machine = target.create_target_machine(cpu_name, features, opt=3, codemodel="jitdefault", jit=True)

    digest = hashlib.sha256(repr((cache_key, triple, cpu_name, features, _hash_sources())).encode()).hexdigest()
    code = disk_cache.read_entry(digest)
    if code is None:
        source, function_name = emit_module()
        module = llvm.parse_assembly(source)
        module.get_function(function_name).name = "kernel"
        if not module.data_layout:  # a module from Numba has one, and is already optimized
            module.triple, module.data_layout = triple, str(machine.target_data)
            tuning = llvm.create_pipeline_tuning_options(speed_level=2)
            tuning.loop_vectorization = tuning.slp_vectorization = False
            for _ in range(2):  # the second run makes a collision loss 7% faster
                passes = llvm.create_pass_builder(machine, tuning)
                passes.getModulePassManager().run(module, passes)
        code = machine.emit_object(module)
        # Under Numba's debug flags the code calls Numba's runtime, which a later process would not have loaded.
        if all(x.name.startswith("llvm.") for x in module.functions if x.is_declaration):
            disk_cache.write_entry(digest, code)

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    address: int = engine.get_function_address("kernel")
    return address


def list_hashed_sources() -> list[Path]:
    """Return the source files that can affect machine code other than through a traced graph."""
    root = Path(__file__).parents[2]
    return sorted(file for package in _HASHED_PACKAGES for file in (root / package).rglob("*.py"))


@cache
def _hash_sources() -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in list_hashed_sources())).digest()
