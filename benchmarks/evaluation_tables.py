"""Tables for the speed of matching and of evaluation. See `benchmarks.report` for the form of a table."""

import contextlib
import io
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import hotcoco
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import generalized_box_iou

import ioukit
from benchmarks import scenes
from benchmarks.formatting import format_microseconds, format_milliseconds, format_ratio
from benchmarks.inputs import make_pairs
from benchmarks.timing import benchmark_interleaved
from ioukit.cli.scoring import score_files
from testing.references.protocols.coco import convert_to_json
from testing.references.protocols.dota import DIRECTORY_NAMES, prepare_dotadevkit
from testing.references.protocols.kitti import compute_rotated_overlaps, prepare_mmdet3d
from testing.references.protocols.lvis import prepare_lvis

os.environ["RAYON_NUM_THREADS"] = "1"  # hotcoco reads it at its first parallel call

# Each script defines `run`, after the imports and the warm-up whose memory is not counted.
_MEASUREMENT_SCRIPT = """
import re, sys, time
def read_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
{script}
initial_bytes, initial_seconds = read_peak_bytes(), time.process_time()
run(*sys.argv[1:])
print(initial_seconds, time.process_time() - initial_seconds, read_peak_bytes() - initial_bytes)
"""
_COMMAND_SCRIPT = """
import torch
def run(*paths):
    from ioukit.cli.main import main
    main(["eval", *paths])
"""
_HOTCOCO_SCRIPT = """
def run(labels_path, results_path):
    from hotcoco import COCO, COCOeval
    ground_truth = COCO(labels_path)
    COCOeval(ground_truth, ground_truth.load_res(results_path), "bbox").run()
"""
_GREEDY_MATCH_SCRIPT = """
import torch, ioukit
def run(count):
    corners = torch.rand(int(count), 2) * 50 * int(count) ** 0.5
    boxes = torch.cat([corners, corners + 30], 1)
    ioukit.greedy_match(boxes + 2 * torch.randn_like(boxes), boxes, torch.rand(len(boxes)), 0.5)
run(600)
"""


def compare_matching():
    """`optimal_match` with GIoU and a cost matrix, against torchvision and SciPy per image"""
    yield "Images, queries, maximum targets", "ioukit (µs)", "Peer (µs)", "Speedup", "Solver alone (µs)"
    for image_count, query_count, max_targets in (2, 100, 20), (16, 100, 20), (16, 300, 50), (16, 900, 100):
        generator = torch.Generator().manual_seed(0)
        pred = make_pairs(image_count * query_count)[0].view(image_count, -1, 4)
        target = make_pairs(image_count * max_targets)[1].view(image_count, -1, 4)
        cost = torch.rand(image_count, query_count, max_targets, generator=generator)
        target_counts = torch.randint(1, max_targets + 1, (image_count,), generator=generator)
        mask = torch.arange(max_targets) < target_counts[:, None]
        images = [(pred[i], target[i, :count], cost[i, :, :count]) for i, count in enumerate(target_counts.tolist())]
        cost_matrices = [_compute_detr_cost(*image).T.double().contiguous().numpy() for image in images]
        seconds, peer_seconds, solver_seconds = benchmark_interleaved(
            partial(ioukit.optimal_match, pred, target, "giou", mask=mask, cost=cost, gain=2),
            partial(_run_detr_matcher, images),
            partial(_solve_assignments, cost_matrices),
        )
        yield (
            f"{image_count}, {query_count}, {max_targets}",
            format_microseconds(seconds),
            format_microseconds(peer_seconds),
            format_ratio(peer_seconds / seconds),
            format_microseconds(solver_seconds),
        )


def compare_coco_evaluation():
    """COCO's metrics for 100 detections per image, against hotcoco: from loaded data, and from JSON files"""
    yield "Images", "Classes", "From", "ioukit (ms)", "hotcoco (ms)", "Speedup"
    for image_count, class_count in (5000, 80), (5000, 1), (500, 80), (16, 80), (1, 80):
        images = scenes.make_coco_scenes(image_count, class_count)
        with _write_coco_files(*images) as paths:
            calls = {
                "Arrays": (
                    partial(ioukit.evaluate_detections, *images, fmt="ltwh"),
                    partial(_run_hotcoco, *_load_hotcoco(*paths)),
                ),
                "Files": (
                    lambda: score_files(*paths, protocol="coco").evaluation,
                    lambda: _run_hotcoco(*_load_hotcoco(*paths)),
                ),
            }
            for source, (call, peer_call) in calls.items():
                assert math.isclose(call().metrics["map"], peer_call(), abs_tol=1e-6)
                times = benchmark_interleaved(call, peer_call, rounds=5)
                cells = *map(format_milliseconds, times), format_ratio(times[1] / times[0])
                yield f"{image_count:,}", str(class_count), source, *cells


def compare_evaluation():
    """`ioukit eval` on 5,000 images with 100 detections each: the process's CPU time and peak memory"""
    yield "Classes", "`import torch` (s)", "After it (s)", "After it (MB)", "hotcoco (s)", "hotcoco (MB)"
    for class_count in 80, 1:
        with _write_coco_files(*scenes.make_coco_scenes(5000, class_count)) as paths:
            import_seconds, seconds, size = _measure_process(_COMMAND_SCRIPT, *paths)
            _, peer_seconds, peer_size = _measure_process(_HOTCOCO_SCRIPT, *paths)
        cells = f"{seconds:.1f}", f"{size / 1e6:,.0f}", f"{peer_seconds:.1f}", f"{peer_size / 1e6:,.0f}"
        yield str(class_count), f"{import_seconds:.1f}", *cells


def compare_dota_evaluation():
    """DOTA's Task 1, against `dotadevkit`, which takes only files"""
    yield "Images", "Detections", "ioukit's input", "ioukit (ms)", "dotadevkit (ms)", "Speedup"
    images = scenes.make_dota_scenes(458)  # as many as in the validation set
    with tempfile.TemporaryDirectory() as directory:
        peer_call, paths = prepare_dotadevkit(*images, Path(directory)), [Path(directory, x) for x in DIRECTORY_NAMES]
        calls = {
            "Arrays": partial(ioukit.evaluate_detections, *images, protocol="dota", fmt="polygon"),
            "Files": lambda: score_files(*paths, protocol="dota").evaluation,
        }
        *times, peer_seconds = _benchmark_with_reference(*calls.values(), peer_call)
    for source, seconds in zip(calls, times, strict=True):
        yield *_format_counts(images), source, *_format_comparison(seconds, peer_seconds)


def compare_lvis_evaluation():
    """LVIS with 1,203 classes, against `LVISEval.run` of the package `lvis`, without its loading and indexing"""
    yield "Images", "Detections", "ioukit (ms)", "`lvis` (ms)", "Speedup"
    images, frequencies = scenes.make_lvis_scenes(500), scenes.LVIS_FREQUENCIES
    call = partial(ioukit.evaluate_detections, *images, protocol="lvis", fmt="ltwh", frequencies=frequencies)
    times = _benchmark_with_reference(call, prepare_lvis(*images, frequencies))
    yield *_format_counts(images), *_format_comparison(*times)


def compare_kitti_evaluation():
    """KITTI's AP in 2-D, BEV and 3-D, and AOS, against mmdet3d's compiled port, with shapely for its rotated IoU"""
    yield "Images", "Detections", "Rotated IoU in the port's time", "ioukit (ms)", "mmdet3d (ms)", "Speedup"
    images = scenes.make_kitti_scenes(3769)  # as many as in the usual validation split
    prepare_mmdet3d(*(side[:50] for side in images), use_jit=True)()
    run_port, matrices = prepare_mmdet3d(*images, use_jit=True), []

    def record_overlaps(*arguments):
        matrices.append(compute_rotated_overlaps(*arguments))
        return matrices[-1].copy()  # the port modifies it

    def replay_overlaps():
        iterator = iter(matrices)
        return run_port(lambda *_: next(iterator).copy())

    call = partial(ioukit.evaluate_detections, *images, protocol="kitti", fmt="box3d")
    for description, peer_call in ("Included", partial(run_port, record_overlaps)), ("Excluded", replay_overlaps):
        yield *_format_counts(images), description, *_format_comparison(*_benchmark_with_reference(call, peer_call))


def measure_evaluation_growth():
    """Time and memory for ten times the input"""
    yield "Job", "Sizes", "Smaller", "Larger", "Ratio"
    for name, counts, make_call in (
        ("mAP of one image's objects, with a crowd region over all (ms)", (400, 4000), _make_crowd_call),
        ("Merging accumulators of 8 images, one at a time (ms)", (200, 2000), _make_merge_call),
    ):
        times = benchmark_interleaved(*map(make_call, counts), rounds=5)
        yield name, _format_sizes(counts), *map(format_milliseconds, times), format_ratio(times[1] / times[0])
    counts = 10_000, 100_000
    _, times, sizes = zip(*(_measure_process(_GREEDY_MATCH_SCRIPT, str(count)) for count in counts), strict=True)
    for name, values in ("(ms)", np.multiply(times, 1e3)), ("(added peak MB)", np.divide(sizes, 1e6)):
        cells = *(f"{value:,.1f}" for value in values), format_ratio(values[1] / values[0])
        yield f"`greedy_match` of scattered boxes {name}", _format_sizes(counts), *cells


def _compute_detr_cost(pred, target, cost):
    return cost - 2 * generalized_box_iou(pred, target)


def _run_detr_matcher(images):
    return [list(map(torch.as_tensor, linear_sum_assignment(_compute_detr_cost(*image)))) for image in images]


def _solve_assignments(cost_matrices):
    return [linear_sum_assignment(matrix) for matrix in cost_matrices]


@contextlib.contextmanager
def _write_coco_files(predictions, targets):
    """Yield the paths of a temporary dataset file and results file."""
    dataset, results = convert_to_json(predictions, targets)
    for image in dataset["images"]:
        image |= {"file_name": f"{image['id']:012}.jpg", "width": 800, "height": 800}
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "labels.json"), Path(directory, "results.json")
        for path, content in zip(paths, (dataset, results), strict=True):
            path.write_text(json.dumps(content))
        yield paths


def _load_hotcoco(labels_path, results_path):
    ground_truth = hotcoco.COCO(str(labels_path))
    return ground_truth, ground_truth.load_res(str(results_path))


def _run_hotcoco(ground_truth, detections):
    evaluator = hotcoco.COCOeval(ground_truth, detections, "bbox")
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats[0]


def _benchmark_with_reference(*calls):
    """Return the seconds of each of `calls`, and assert an equal mAP. The last, a slow reference tool, runs once."""
    *own_calls, peer_call = calls
    start = time.process_time()
    expected = peer_call().metrics["map"]
    peer_seconds = time.process_time() - start
    assert all(math.isclose(call().metrics["map"], expected, abs_tol=1e-6) for call in own_calls)
    return *benchmark_interleaved(*own_calls, rounds=5), peer_seconds


def _measure_process(script, *arguments):
    """Return the CPU seconds before `script`'s `run`, those of `run`, and the bytes that it adds to the peak memory."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(ioukit.__file__).parents[1])}
    command = [sys.executable, "-c", _MEASUREMENT_SCRIPT.format(script=script), *arguments]
    for _ in range(2):  # the first run may compile
        output = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    return [*map(float, output.splitlines()[-1].split())]


def _make_crowd_call(count):
    rng, side = np.random.default_rng(0), 50 * count**0.5
    boxes = np.c_[rng.uniform(0, side, (count, 2)), rng.uniform(10, 40, (count, 2))]
    prediction = {"boxes": boxes + rng.normal(0, 1, boxes.shape), "labels": np.zeros(count, int)}
    target = {"boxes": np.vstack([boxes, [0, 0, side, side]]), "labels": np.zeros(count + 1, int)}
    prediction["scores"], target["iscrowd"] = rng.random(count), np.arange(count + 1) == count
    return partial(ioukit.average_precision, [prediction], [target], fmt="ltwh")


def _make_merge_call(count):
    predictions, targets = scenes.make_coco_scenes(8, 80)
    accumulators = [ioukit.DetectionEvaluator(fmt="ltwh") for _ in range(count)]
    for index, accumulator in enumerate(accumulators):
        accumulator.update(predictions, [target | {"image_id": 8 * index + i} for i, target in enumerate(targets)])

    def merge_accumulators():
        merged = ioukit.DetectionEvaluator(fmt="ltwh")
        for accumulator in accumulators:
            merged.merge(accumulator)

    return merge_accumulators


def _format_counts(images):
    return f"{len(images[0]):,}", f"{sum(len(image['boxes']) for image in images[0]):,}"


def _format_sizes(counts):
    return " and ".join(f"{count:,}" for count in counts)


def _format_comparison(seconds, peer_seconds):
    return format_milliseconds(seconds), format_milliseconds(peer_seconds), format_ratio(peer_seconds / seconds)
