"""Tables for the target assigners. See `benchmarks.report` for the form of a table."""

from functools import partial

import torch

from benchmarks.formatting import format_milliseconds, format_ratio
from benchmarks.memory import measure_peak_megabytes
from benchmarks.timing import benchmark_interleaved
from testing.fixtures.assignment_scenes import make_scene, map_tensors, run_assigner
from testing.fixtures.framework_assigners import FRAMEWORK_ASSIGNERS

_BATCH_SIZE = 16
_SIDES_BY_OBJECT_COUNT = {7: (16, 320), 300: (8, 64)}
_HEADER = "Peer", "Objects", "ioukit (ms)", "Peer (ms)", "Speedup", "ioukit (peak MB)", "Peer (peak MB)"


def compare_task_aligned():
    """`assign_task_aligned` against Ultralytics: 16 images, 8,400 anchors, 80 classes"""
    yield _HEADER
    for object_count in _SIDES_BY_OBJECT_COUNT:
        scene = _make_scene(object_count)
        for name in "Ultralytics", "Ultralytics, rotated":
            yield name, str(object_count), *_compare_calls(*FRAMEWORK_ASSIGNERS[name][1](scene))


def compare_per_image_assigners(names):
    yield _HEADER
    for object_count in _SIDES_BY_OBJECT_COUNT:
        scene = _make_scene(object_count)
        first_image = map_tensors(scene, lambda x: x[:1] if len(x) == _BATCH_SIZE else x)
        for name in names:
            prepare_calls = FRAMEWORK_ASSIGNERS[name][1]
            cells = _compare_calls(prepare_calls(scene)[0], prepare_calls(first_image)[1], _BATCH_SIZE)
            yield name, str(object_count), *cells


def compare_anchor_assigners():
    """`assign_max_iou`, `assign_atss` and `assign_task_aligned` on that batch, against 16 times a peer's one image"""
    return compare_per_image_assigners(["Matcher", "MaxIoUAssigner", "ATSSAssigner", "TaskAlignedAssigner"])


def compare_simota():
    """`assign_simota` on that batch, against 16 times a peer's one image"""
    return compare_per_image_assigners(["YOLOX", "SimOTAAssigner", "DynamicSoftLabelAssigner"])


def measure_large_assignment():
    """One image with 5,000 objects, 102,900 anchors and 80 classes"""
    yield "Function", "Time (ms)", "Peak memory (MB)"
    torch.manual_seed(0)
    scene = make_scene(1, 5000, 2240, (8, 64), 80, is_padded=False)
    for name in "max_iou", "atss", "task_aligned", "simota":
        call = partial(run_assigner, name, scene)
        (seconds,) = benchmark_interleaved(call, rounds=5)
        yield f"`assign_{name}`", format_milliseconds(seconds), f"{measure_peak_megabytes(call):.1f}"


def _make_scene(object_count):
    torch.manual_seed(0)
    return make_scene(_BATCH_SIZE, object_count, 640, _SIDES_BY_OBJECT_COUNT[object_count], 80, is_padded=False)


def _compare_calls(call, peer_call, peer_call_count=1):
    seconds, peer_seconds = benchmark_interleaved(call, peer_call, rounds=3)
    times = seconds, peer_seconds * peer_call_count
    sizes = (f"{measure_peak_megabytes(x):,.1f}" for x in (call, peer_call))
    return *map(format_milliseconds, times), format_ratio(times[1] / times[0]), *sizes
