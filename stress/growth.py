"""At ten times the base size, CPU time and peak memory grow no faster than the workload."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ioukit
from ioukit.cli.scoring import score_files
from ioukit.lab.experiments import read_pairs
from testing.assertions import compute_value_and_gradients
from testing.fixtures.annotation_files import make_text_directory, save_annotations
from testing.generators import make_loss, make_scattered_shapes, make_shapes
from testing.references.coco import convert_to_coco, make_scenes

from .harness import CheckResult, measure_retained_megabytes, read_memory_megabytes

Call = Callable[[], Any]

# A workload that outgrows the CPU caches takes longer per item. One more power of the size would be a factor of 10.
_TIME_TOLERANCE = 3
_MEMORY_TOLERANCE = 1.5
_NOISE_MEGABYTES = 4


class Workload(NamedTuple):
    """A workload that is measured at `base_size` and at ten times that."""

    name: str  # a format string for the size
    base_size: int
    prepare_call: Callable[[int], Call]  # takes the size
    work_ratio: int = 10  # the growth of the work at ten times the size
    is_in_short_run: bool = False


def run_checks(short: bool) -> Iterator[CheckResult]:
    return (check_growth(workload, timed=not short) for workload in _WORKLOADS if workload.is_in_short_run or not short)


def check_growth(workload: Workload, timed: bool) -> CheckResult:
    """Return whether the peak memory of `workload`, and its CPU time if `timed`, grow within the tolerances."""
    base_seconds, base_peak = _measure_cost(workload.prepare_call(workload.base_size), timed)
    large_seconds, large_peak = _measure_cost(workload.prepare_call(workload.base_size * 10), timed)
    passed = large_peak <= 10 * _MEMORY_TOLERANCE * base_peak + _NOISE_MEGABYTES
    summary = f"{base_peak:.1f} to {large_peak:.1f} MB"
    if timed:
        passed &= large_seconds <= workload.work_ratio * _TIME_TOLERANCE * base_seconds
        summary += f", {base_seconds * 1000:,.1f} ms to {large_seconds / base_seconds:.1f} times that"
        summary += f", for {workload.work_ratio} times the work"
    return CheckResult(workload.name.format(f"{workload.base_size:,}"), summary, passed)


def _measure_cost(call: Call, timed: bool) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of `call`, from the fastest of three runs if `timed`."""
    call()  # a warm-up, which may compile
    costs = []
    for _ in range(3 if timed else 1):
        # Trimming the heap makes every call take page faults. Otherwise only large ones would, inflating the ratio.
        baseline_megabytes, start_time = measure_retained_megabytes(), time.process_time()
        call()
        costs.append((time.process_time() - start_time, read_memory_megabytes("VmHWM") - baseline_megabytes))
    return min(costs)


def _make_scene(fmt: str, count: int) -> Tensor:
    """Return `count` scattered shapes, at a density that does not depend on `count`."""
    return make_scattered_shapes(fmt, count, offset_range=3 * count**0.5)


def _make_scene_with_outlier(fmt: str, count: int) -> Tensor:
    shapes = _make_scene(fmt, count)
    shapes[0] = 1e9
    return shapes


def _prepare_loss(kind: str, fmt: str, count: int, vertex_count: int = 4) -> Call:
    loss = make_loss(kind, fmt)
    return partial(compute_value_and_gradients, loss, *make_shapes(fmt, 2, count, vertex_count=vertex_count))


def _prepare_conversion(count: int) -> Call:
    return partial(ioukit.convert, make_shapes("polygon", count), "polygon", "cxcywh_rad")


def _prepare_nms(fmt: str, make_input: Callable[[str, int], Tensor], count: int, **options: Any) -> Call:
    return partial(ioukit.nms, make_input(fmt, count), torch.rand(count), 0.5, fmt=fmt, **options)


def _prepare_nms_with_unique_labels(count: int) -> Call:
    return _prepare_nms("xyxy", make_shapes, count, labels=torch.randperm(count))


def _prepare_pairwise(function: Callable[..., Any], fmt: str, row_count: int, column_count: int, *args: Any) -> Call:
    return partial(function, _make_scene(fmt, row_count), _make_scene(fmt, column_count), *args, fmt=fmt)


def _prepare_greedy_match(count: int) -> Call:
    return _prepare_pairwise(ioukit.greedy_match, "xyxy", count, 100, torch.rand(count), 0.5)


def _prepare_collision_loss(count: int) -> Call:
    loss = partial(ioukit.collision_loss, fmt="cxcywh_rad")
    return partial(compute_value_and_gradients, loss, _make_scene("cxcywh_rad", count))


def _prepare_average_precision(count: int) -> Call:
    labels = torch.zeros(count).long()
    prediction, target = ({"boxes": _make_scene("cxcywh_rad", count), "labels": labels} for _ in range(2))
    return partial(ioukit.average_precision, [prediction | {"scores": torch.rand(count)}], [target], fmt="cxcywh_rad")


def _prepare_coco_files(image_count: int) -> Call:
    paths = Path("labels.json"), Path("results.json")
    for path, content in zip(paths, convert_to_coco(*make_scenes(0, image_count)), strict=True):
        path.write_text(json.dumps(content))
    return partial(score_files, *paths)


def _prepare_dota_directories(image_count: int) -> Call:
    predictions, targets = make_scenes(0, image_count)
    ground_truth_path = save_annotations(f"labels {image_count}", make_text_directory(targets, "dota"))
    detections_path = save_annotations(f"detections {image_count}", make_text_directory(predictions, "dota"))
    return partial(score_files, Path(ground_truth_path), Path(detections_path))


def _prepare_pairs_csv(line_count: int) -> Call:
    Path("pairs.csv").write_text("0,0,1.5,1,0,0,2,1.25\n" * line_count)
    return partial(read_pairs, "pairs.csv", "xyxy")


_WORKLOADS = [
    Workload("CIoU of {} pairs", 100_000, partial(_prepare_loss, "ciou", "xyxy"), is_in_short_run=True),
    Workload("Rotated IoU of {} pairs", 100_000, partial(_prepare_loss, "iou", "cxcywh_rad")),
    Workload("Cuboid IoU of {} pairs", 10_000, partial(_prepare_loss, "iou", "cuboid")),
    Workload("IoU of 32 polygons of {} vertices", 100, partial(_prepare_loss, "iou", "polygon", 32), work_ratio=100),
    Workload("Minimum-area boxes of {} polygons", 20_000, _prepare_conversion),
    Workload(
        "Rotated matrix, {} by 1,000", 1000, lambda n: _prepare_pairwise(ioukit.pairwise_iou, "cxcywh_rad", n, 1000)
    ),
    Workload("Best matches, {0} by {0}", 10_000, lambda n: _prepare_pairwise(ioukit.best_match, "xyxy", n, n), 100),
    Workload("Optimal matching, {} by 100", 900, lambda n: _prepare_pairwise(ioukit.optimal_match, "xyxy", n, 100)),
    Workload("Greedy matching, {} by 100", 1000, _prepare_greedy_match),
    Workload("NMS of {}", 10_000, partial(_prepare_nms, "xyxy", _make_scene), is_in_short_run=True),
    Workload("NMS of {} in one cluster", 10_000, partial(_prepare_nms, "xyxy", make_shapes)),
    Workload("NMS of {} with a distant outlier", 10_000, partial(_prepare_nms, "xyxy", _make_scene_with_outlier)),
    Workload("NMS of {} with unique labels", 10_000, _prepare_nms_with_unique_labels),
    Workload("Rotated NMS of {}", 10_000, partial(_prepare_nms, "cxcywh_rad", _make_scene)),
    Workload("Soft-NMS of {}", 10_000, lambda n: partial(ioukit.soft_nms, _make_scene("xyxy", n), torch.rand(n))),
    Workload("Collisions of {} agents", 500, _prepare_collision_loss, work_ratio=100, is_in_short_run=True),
    Workload("Average precision of one image of {} objects", 500, _prepare_average_precision, work_ratio=100),
    Workload("Evaluating COCO files of {} images", 500, _prepare_coco_files),
    Workload("Evaluating DOTA directories of {} images", 100, _prepare_dota_directories),
    Workload("Reading {} pairs", 10_000, _prepare_pairs_csv),
]
