"""Tables for reading annotation files. See `benchmarks.report` for the form of a table."""

import json
import os
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from hotcoco import COCO

from benchmarks.formatting import format_ratio
from benchmarks.timing import benchmark_interleaved
from ioukit.datasets import read_annotations

_DETECTIONS_PER_IMAGE = 100
_CLASS_COUNT = 80


def compare_coco_reading():
    """`read_annotations` of COCO results, which uses one core, against hotcoco's `load_res`"""
    yield "Detections", "MB", "Peak memory (MB)", "Cores", "ioukit (ms)", "hotcoco (ms)", "Speedup"
    cores = sorted(os.sched_getaffinity(0))
    for count in 5000, 500_000, 2_000_000:
        with tempfile.TemporaryDirectory() as directory:
            ground_truth_path, results_path = _write_files(Path(directory), count)
            call = partial(read_annotations, results_path, has_scores=True)
            peer_call = partial(COCO(str(ground_truth_path)).load_res, str(results_path))
            labels = f"{count:,}", f"{results_path.stat().st_size / 1e6:.1f}", f"{_measure_peak_bytes(call) / 1e6:,.0f}"
            for core_count in 2, 1:
                _set_affinity(cores[:core_count])
                times = benchmark_interleaved(call, peer_call, rounds=7)
                yield *labels, str(core_count), *(f"{x * 1e3:,.1f}" for x in times), format_ratio(times[1] / times[0])
            _set_affinity(cores)


def _measure_peak_bytes(call):
    call()  # the first call imports modules
    tracemalloc.start()
    call()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def _set_affinity(cores):
    """Restrict every thread to `cores`, including those of hotcoco's pool."""
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), cores)


def _write_files(directory, count):
    """Write a dataset's images and classes, and `count` random results, into `directory`. Return both paths."""
    rng = np.random.default_rng(0)
    boxes, scores = rng.uniform(0, 500, (count, 4)).round(2).tolist(), rng.random(count).round(5).tolist()
    results = [
        {"image_id": index // _DETECTIONS_PER_IMAGE, "category_id": index % _CLASS_COUNT, "bbox": box, "score": score}
        for index, (box, score) in enumerate(zip(boxes, scores, strict=True))
    ]
    dataset = {
        "images": [{"id": id_, "width": 1000, "height": 1000} for id_ in range(count // _DETECTIONS_PER_IMAGE)],
        "categories": [{"id": id_, "name": str(id_)} for id_ in range(_CLASS_COUNT)],
        "annotations": [],
    }
    paths = directory / "labels.json", directory / "results.json"
    for path, content in zip(paths, (dataset, results), strict=True):
        path.write_text(json.dumps(content))
    return paths
