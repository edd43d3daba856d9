"""Tables for `merge_detections`. See `benchmarks.report` for the form of a table."""

from functools import partial

import numpy as np
import torch
from ensemble_boxes import weighted_boxes_fusion
from sahi.postprocess.combine import GreedyNMMPostprocess, batched_greedy_nmm

import ioukit
from benchmarks.formatting import format_microseconds, format_ratio
from benchmarks.timing import benchmark_interleaved
from testing.references.merging import make_duplicated_boxes, make_sahi_predictions, split_by_model

_CASES = (200, 3), (2000, 1), (2000, 3), (2000, 80)  # boxes and classes
_MODEL_WEIGHTS = [2, 1, 1, 1]
_ROUNDS = 7


def compare_fusion():
    """Weighted boxes fusion of four models, against ensemble-boxes"""
    yield "Boxes, classes", "ioukit (µs)", "ensemble-boxes (µs)", "Speedup"
    for box_count, class_count in _CASES:
        boxes, scores, labels, model_indices = _make_detections(box_count, class_count)
        options = {"labels": labels, "model_indices": model_indices, "model_weights": _MODEL_WEIGHTS}
        lists = split_by_model(model_indices, len(_MODEL_WEIGHTS), boxes, scores, labels)
        seconds, peer_seconds = benchmark_interleaved(
            partial(ioukit.merge_detections, boxes, scores, 0.55, **options),
            partial(weighted_boxes_fusion, *lists, _MODEL_WEIGHTS, 0.55),
            rounds=_ROUNDS,
        )
        yield f"{box_count:,}, {class_count}", format_microseconds(seconds), *_format_peer(seconds, peer_seconds)


def compare_tile_merging():
    """Merging into enclosing boxes by `ios`, against SAHI's grouping alone and its whole post-processing"""
    yield "Boxes, classes", "ioukit (µs)", "Grouping (µs)", "Speedup", "Whole (µs)", "Speedup"
    for box_count, class_count in _CASES:
        boxes, scores, labels, _ = _make_detections(box_count, class_count)
        seconds, *peer_seconds = benchmark_interleaved(
            partial(ioukit.merge_detections, boxes, scores, 0.5, method="enclosing", kind="ios", labels=labels),
            partial(batched_greedy_nmm, np.column_stack([boxes, scores, labels]).astype(np.float32), "IOS", 0.5),
            partial(GreedyNMMPostprocess(0.5, "IOS", False), make_sahi_predictions(boxes, scores, labels)),
            rounds=_ROUNDS,
        )
        cells = (cell for peer in peer_seconds for cell in _format_peer(seconds, peer))
        yield f"{box_count:,}, {class_count}", format_microseconds(seconds), *cells


def measure_merge_scaling():
    """Fusion at a constant density of objects, in µs per shape"""
    box_counts = 1000, 10_000, 100_000
    yield "Format, backend", *(f"{count:,} shapes" for count in box_counts)
    for fmt, backend in ("xyxy", "numba"), ("cxcywh_rad", "numba"), ("xyxy", "eager"):
        cells = []
        for box_count in box_counts:
            boxes, scores, labels, _ = _make_detections(box_count, 3)
            shapes = ioukit.convert(torch.from_numpy(boxes), "xyxy", fmt)
            shapes[:, 4:] = torch.rand(box_count, shapes.shape[1] - 4, generator=torch.Generator().manual_seed(0)) / 5
            with ioukit.backend(backend):
                call = partial(ioukit.merge_detections, shapes, scores, 0.55, labels=labels, fmt=fmt)
                (seconds,) = benchmark_interleaved(call, rounds=1 if backend == "eager" else _ROUNDS)
            cells.append(f"{seconds / box_count * 1e6:,.2f}")
        yield f"`{fmt}`, `{backend}`", *cells


def _make_detections(box_count, class_count):
    boxes, scores, *indices = make_duplicated_boxes(box_count, len(_MODEL_WEIGHTS), class_count)
    return boxes.astype(np.float32), scores.astype(np.float32), *indices


def _format_peer(seconds, peer_seconds):
    return format_microseconds(peer_seconds), format_ratio(peer_seconds / seconds)
