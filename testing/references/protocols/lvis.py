"""LVIS by the package `lvis`, for `ltwh` boxes."""

import json
import math
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from .coco import SIZE_NAMES, convert_to_json, summarize_arrays
from .common import ReferenceResult, register_package

_METRIC_NAMES = {"AP": "map", "AP50": "map_50", "AP75": "map_75"}
_METRIC_NAMES |= {f"AP{name[0]}": f"map_{name}" for name in (*SIZE_NAMES, "rare", "common", "frequent")}


def prepare_lvis(predictions, targets, frequencies, max_detections=300):
    """The returned function excludes loading and indexing, and applying `max_detections`."""
    register_package("lvis", "lvis")
    from lvis.eval import LVIS, LVISEval, LVISResults

    dataset, results = convert_to_json(predictions, targets)
    dataset["categories"] = [{"id": label, "frequency": frequency} for label, frequency in frequencies.items()]
    for entry, target in zip(dataset["images"], targets, strict=True):
        entry |= {key: [*map(int, target[key])] for key in ("neg_category_ids", "not_exhaustive_category_ids")}
    with tempfile.TemporaryDirectory() as directory:
        dataset_path, results_path = Path(directory, "dataset.json"), Path(directory, "results.json")
        dataset_path.write_text(json.dumps(dataset))
        results_path.write_text(json.dumps(results))
        ground_truth = LVIS(str(dataset_path))
        detections = LVISResults(ground_truth, str(results_path), max_detections)

    def run_lvis():
        evaluator = LVISEval(ground_truth, detections, "bbox")
        with mock.patch.object(np, "float", float, create=True):  # removed in NumPy 1.24
            evaluator.run()
        arrays = (evaluator.eval[key][..., None] for key in ("precision", "recall"))
        levels = {"50": evaluator.params.iou_thrs == 0.5, "75": evaluator.params.iou_thrs == 0.75}
        result = summarize_arrays(*arrays, evaluator.params.cat_ids, levels, SIZE_NAMES, [max_detections])
        metrics = {name: float(evaluator.results[key]) for key, name in _METRIC_NAMES.items()}
        metrics = {name: math.nan if value == -1 else value for name, value in metrics.items()}
        return ReferenceResult(result.metrics | metrics, result.class_metrics)

    return run_lvis
