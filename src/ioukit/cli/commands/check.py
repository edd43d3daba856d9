"""Verify the compiled kernels on this machine, by comparing each type of kernel with eager PyTorch."""

import platform
import sys
from argparse import ArgumentParser
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from ... import current_backend
from ..checking import TOLERANCES, list_cases, run_case

# Each row is printed when its case ends, so the column widths are fixed.
_ROW_TEMPLATE = "{:<26}{:<12}{:>9}{:>11}{:>16}{:>11}{:>11}  {}"
_HEADER = "Case", "Format", "Error", "Tolerance", "First call, s", "Next, ms", "Eager, ms", ""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda, or a GPU such as cuda:1 (default: %(default)s)")


def run(device: str) -> None:
    torch_device = _parse_device(device)
    print(_describe_environment(torch_device), flush=True)
    backend_name = current_backend(torch_device)
    if backend_name == "eager":
        raise ValueError(f"no compiled backend runs on {device}; see any warning above, and IOUKIT_BACKEND")
    print(f"Backend: {backend_name}\n")
    print(_ROW_TEMPLATE.format(*_HEADER).rstrip())
    cases, failure_count = list(list_cases()), 0
    for case in cases:
        try:
            result, tolerance = run_case(case, torch_device), TOLERANCES[case.dtype]
            times = (
                f"{result.first_call_seconds:.2f}",
                f"{result.second_call_seconds * 1e3:.2f}",
                f"{result.eager_seconds * 1e3:.2f}",
            )
            cells = [f"{result.error:.1e}", f"{tolerance:.0e}", *times, "ok" if result.error <= tolerance else "FAILED"]
        except Exception as error:  # continue, since the remaining cases show which kernels are affected
            cells = [*[""] * 5, f"FAILED: {type(error).__name__}: {error}"]
        failure_count += cells[-1] != "ok"
        print(_ROW_TEMPLATE.format(case.name, case.fmt, *cells), flush=True)
    if failure_count:
        sys.exit(f"ioukit: {failure_count} of {len(cases)} cases failed. IOUKIT_BACKEND=eager avoids the kernels")
    print(f"\nAll {len(cases)} cases agree with eager")


def _parse_device(name: str) -> torch.device:
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    name = "cuda:0" if name.lower() == "cuda" else name.lower()
    if name not in devices:
        raise ValueError(f"--device must be one that PyTorch finds here, {' or '.join(devices)}; got {name!r}")
    return torch.device(name)


def _describe_environment(device: torch.device) -> str:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in "ioukit", "numpy", "numba", "llvmlite", "triton":
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    processor = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return f"{hardware}, {platform.system()}\n{', '.join(versions)}"
