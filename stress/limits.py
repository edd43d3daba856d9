"""Input that exceeds a documented limit is rejected in bounded memory and time, with a message that names the limit."""

import random
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ioukit
from ioukit.cli.main import main

from .harness import CheckResult, ForkedCall, ProcessError, read_memory_megabytes

Call = Callable[[], Any]

_MAX_EXTRA_MEGABYTES, _MAX_CPU_SECONDS = 100, 1
_LARGE_COUNT = 10**6


def run_checks(short: bool) -> Iterator[CheckResult]:
    _capture_error_message(_make_cli_call("simulate --points 0"))  # imports the commands outside the resource limits
    for limit, calls in _make_oversized_calls().items():
        yield check_limit(limit, dict(random.sample(list(calls.items()), 2)) if short else calls)


def check_limit(limit: str, calls: dict[str, Call]) -> CheckResult:
    """Return whether each of `calls` raises an error that contains the number with which `limit` starts."""
    failures, max_seconds = [], 0.0
    for name, call in calls.items():
        try:
            message, seconds = ForkedCall(partial(_run_with_resource_limits, call)).get_result()
        except ProcessError as error:
            message, seconds = str(error), 0
        max_seconds = max(max_seconds, seconds)
        if limit.split()[0] not in message:
            failures.append(f"{name}: {message}")
    summary = f"{len(calls) - len(failures)} of {len(calls)} calls rejected, within {max_seconds * 1000:.0f} ms"
    return CheckResult(limit, "\n        ".join([summary, *failures]), not failures)


def _run_with_resource_limits(call: Call) -> tuple[str, float]:
    """Return the error message of `call` and its CPU time in seconds."""
    address_space_bytes = int(read_memory_megabytes("VmSize") + _MAX_EXTRA_MEGABYTES) << 20
    resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes, address_space_bytes))
    resource.setrlimit(resource.RLIMIT_CPU, (_MAX_CPU_SECONDS, _MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    start = time.process_time()
    return _capture_error_message(call), time.process_time() - start


def _capture_error_message(call: Call) -> str:
    try:
        call()
    except (ValueError, SystemExit) as error:
        return str(error)
    except (MemoryError, RuntimeError) as error:
        return f"out of memory ({type(error).__name__})"
    return "accepted"


def _make_cli_call(command_line: str) -> Call:
    return partial(main, command_line.split())


def _make_broadcast_zeros(*shape: int) -> dict[str, Any]:
    """Return zeros of `shape` for each input conversion path, by name. They use no memory unless a call copies them."""
    dtypes = torch.float32, torch.float16, torch.int32
    tensors = {str(dtype): torch.zeros((), dtype=dtype).expand(shape) for dtype in dtypes}
    return tensors | {"read-only NumPy": np.broadcast_to(0.0, shape)}


def _make_oversized_calls() -> dict[str, dict[str, Call]]:
    """Return, for each limit, the calls that exceed it, by name."""
    scores, cube = torch.zeros(_LARGE_COUNT), torch.zeros(8, 3)
    polygon_functions = {
        "iou": lambda x: ioukit.iou(x, x, fmt="polygon"),
        "iou_loss": lambda x: ioukit.iou_loss(x, x, "mgiou", fmt="polygon"),
        "pairwise_iou": lambda x: ioukit.pairwise_iou(x, x, fmt="polygon"),
        "best_match": lambda x: ioukit.best_match(x, x, fmt="polygon"),
        "optimal_match": lambda x: ioukit.optimal_match(x, x, fmt="polygon"),
        "greedy_match": lambda x: ioukit.greedy_match(x, x, scores, 0.5, fmt="polygon"),
        "nms": lambda x: ioukit.nms(x, scores, 0.5, fmt="polygon"),
        "soft_nms": lambda x: ioukit.soft_nms(x, scores, fmt="polygon"),
        "collision_loss": lambda x: ioukit.collision_loss(x, fmt="polygon"),
        "convert": lambda x: ioukit.convert(x, "polygon", "cxcywh_rad"),
        "average_precision": lambda x: ioukit.average_precision(
            [{"boxes": x, "scores": scores, "labels": scores}], [{"boxes": x, "labels": scores}], fmt="polygon"
        ),
    }
    Path("long.csv").write_text(("0," * 4 * 1025 + "\n") * 2000)
    compute_mgiou = partial(ioukit.iou, kind="mgiou", fmt="polyhedron")
    vertex_calls = {
        f"{function_name} of {input_type}": partial(function, polygons)
        for function_name, function in polygon_functions.items()
        for input_type, polygons in _make_broadcast_zeros(_LARGE_COUNT, 1025, 2).items()
    }
    vertex_calls["polyhedra"] = partial(compute_mgiou, torch.zeros(1025, 3), cube, faces=ioukit.CUBOID_FACES)
    vertex_calls["CSV file of pairs"] = _make_cli_call("correlate --pairs long.csv --fmt polygon")
    return {
        "1,024 vertices": vertex_calls,
        "4,096 triangles": {
            f"{count:,} as {convert.__name__}": partial(compute_mgiou, cube, cube, faces=convert([[0, 1, 2]] * count))
            for count in (4097, _LARGE_COUNT)
            for convert in (list, np.array, torch.tensor)
        },
        "16,777,216 agents": {
            input_type: partial(ioukit.collision_loss, boxes, fmt="xyxy")
            for input_type, boxes in _make_broadcast_zeros(2**24 + 1, 4).items()
        },
        "10,000 steps": {steps: _make_cli_call(f"fit --steps {steps}") for steps in ("10001", "1" + "0" * 30)},
        "100,000 points or pairs": {
            command: _make_cli_call(f"{command} 100001")
            for command in ("simulate --points", "simulate --sweep-points", "correlate --count")
        },
    }
