"""Tables for IoU matrices, best matches and NMS. See `benchmarks.report` for the form of a table."""

import json
from functools import partial
from importlib.util import find_spec
from itertools import product

import numpy as np
import powerboxes
import torch
from torchvision import ops

import ioukit
from benchmarks.formatting import (
    COMPARISON_HEADER,
    IN_OTHER_TABLE,
    format_comparison,
    format_microseconds,
    format_ratio,
    format_size,
)
from benchmarks.inputs import make_detections, make_pairs
from benchmarks.memory import measure_peak_megabytes
from benchmarks.timing import benchmark_interleaved, find_fastest_peer, make_training_step

_FORMAT_NAMES = {"xyxy": "axis-aligned", "cxcywh_deg": "rotated"}
_SCENES = "crowded", "clustered", "scattered", "identical", "one huge"
_TORCHVISION_MATRICES = {"iou": ops.box_iou, "giou": ops.generalized_box_iou, "ciou": ops.complete_box_iou}


def compare_matrices():
    """`pairwise_iou`, no gradient"""
    yield "Kind", "Size", "ioukit (µs)", "Speedup over torchvision", "Speedup over powerboxes"
    for kind, fmt, row_count, column_count in [
        ("iou", "xyxy", 1000, 1000),
        ("iou", "xyxy", 20, 300),
        ("iou", "xyxy", 300, 20),
        ("iou", "xyxy", 8400, 3),
        ("iou", "xyxy", 37, 25_200),
        ("giou", "xyxy", 900, 100),
        ("ciou", "xyxy", 1000, 1000),
        ("iou", "cxcywh_deg", 1000, 1000),
        ("iou", "cxcywh_deg", 20, 300),
        ("iou", "cxcywh_deg", 8400, 3),
    ]:
        a, b = _make_matrix_operands(row_count, column_count, fmt)
        call = partial(ioukit.pairwise_iou, a, b, kind, fmt=fmt)
        seconds, *peer_times = benchmark_interleaved(call, *_make_matrix_peers(a, b, kind, fmt))
        labels = f"`{kind}`, {_FORMAT_NAMES[fmt]}", format_size(row_count, column_count)
        yield *labels, format_microseconds(seconds), *(format_ratio(time / seconds) for time in peer_times)


def measure_culling():
    """`pairwise_iou` of 500 shapes with 500, by format: ns per pair"""
    yield "`fmt`", "Overlapping pairs", "Forward", "Forward and backward", "Forward, if all pairs overlap"
    for fmt in "xyxy", "cxcywh_rad", "polygon", "box3d", "cuboid":
        a, b = make_pairs(500, fmt)
        compute_matrix = partial(ioukit.pairwise_iou, fmt=fmt)
        overlapping = a[:1] + torch.rand_like(a) * 0.1
        times = benchmark_interleaved(
            partial(compute_matrix, a, b),
            make_training_step(lambda a, b, function=compute_matrix: function(a, b).sum(), a, b),
            partial(compute_matrix, overlapping, overlapping),
        )
        overlap_fraction = (compute_matrix(a, b) > 0).float().mean()
        yield f"`{fmt}`", f"{overlap_fraction:.1%}", *(f"{seconds * 1e9 / 500**2:.1f}" for seconds in times)


def compare_best_match():
    """`best_match` against a matrix and its row and column maxima"""
    yield "Kind", "Size", "`best_match` (ms)", "Peak memory (MB)", "ioukit's matrix (ms)", "torchvision's matrix (ms)"
    for kind, fmt, row_count, column_count in [
        ("iou", "xyxy", 20, 8400),
        ("iou", "xyxy", 100, 100_000),
        ("iou", "xyxy", 500, 400_000),
        ("ciou", "xyxy", 100, 100_000),
        ("iou", "cxcywh_deg", 100, 100_000),
        ("iou", "cxcywh_deg", 500, 400_000),
    ]:
        a, b = _make_matrix_operands(row_count, column_count, fmt)
        call = partial(ioukit.best_match, a, b, kind, fmt=fmt)
        matrix_functions = []
        if row_count < 500:
            matrix_functions.append(partial(ioukit.pairwise_iou, kind=kind, fmt=fmt))
            if fmt == "xyxy":
                matrix_functions.append(_TORCHVISION_MATRICES[kind])
        baselines = [partial(_compute_maxima, function, a, b) for function in matrix_functions]
        cell, *baseline_cells = (f"{seconds * 1e3:,.2f}" for seconds in benchmark_interleaved(call, *baselines))
        labels = f"`{kind}`, {_FORMAT_NAMES[fmt]}", format_size(row_count, column_count)
        yield *labels, cell, f"{measure_peak_megabytes(call):.1f}", *baseline_cells, *[""] * (2 - len(baselines))


def compare_nms():
    """`nms` at an IoU threshold of 0.5"""
    yield "Scene", "Boxes", "Kept", *COMPARISON_HEADER
    for fmt, scene, count in product(_FORMAT_NAMES, _SCENES, (1000, 10_000)):
        samples = (make_detections(count, scene, fmt, seed) for seed in range(100))
        boxes, scores = next(sample for sample in samples if _is_supported_by_peers(*sample))
        call = partial(ioukit.nms, boxes, scores, 0.5, fmt=fmt)
        labels = f"{scene.capitalize()}, {_FORMAT_NAMES[fmt]}", f"{count:,}", f"{len(call()):,}"
        yield *labels, *_compare_with_fastest_peer(call, _make_nms_peers(boxes, scores))


def measure_nms_scaling():
    """NMS of 10,000 and of 100,000 boxes"""
    yield "Call", "Scene", "10,000 (µs)", "100,000 (µs)", "Ratio", "Peak memory at 100,000 (MB)"
    nms = partial(ioukit.nms, threshold=0.5)
    for name, function, fmt, scene in [
        ("`nms`", nms, "xyxy", "scattered"),
        ("`nms`", nms, "cxcywh_deg", "scattered"),
        ("`nms`", nms, "xyxy", "identical"),
        ("`nms`", nms, "xyxy", "one huge"),
        ("`nms`, `diou`", partial(nms, kind="diou"), "xyxy", "scattered"),
        ("`nms`, `max_kept=300`", partial(nms, max_kept=300), "xyxy", "crowded"),
        ("`soft_nms`", ioukit.soft_nms, "xyxy", "scattered"),
    ]:
        calls = [partial(function, *make_detections(count, scene, fmt), fmt=fmt) for count in (10_000, 100_000)]
        small_seconds, large_seconds = benchmark_interleaved(*calls)
        yield (
            name,
            f"{scene.capitalize()}, {_FORMAT_NAMES[fmt]}",
            IN_OTHER_TABLE if function is nms else format_microseconds(small_seconds),
            format_microseconds(large_seconds),
            format_ratio(large_seconds / small_seconds),
            f"{measure_peak_megabytes(calls[1]):.1f}",
        )


def compare_nms_on_datasets(data_directory):
    """`nms` on real data"""
    yield "Data", "Shapes", *COMPARISON_HEADER
    voc = json.loads((data_directory / "voc100_detections/coco_dets.json").read_bytes())
    yield from _compare_batched_nms("VOC", voc["annotations"])
    coco_path = data_directory / "coco_val2014_100/instances_val2014_fakebbox100_results.json"
    yield from _compare_batched_nms("COCO", json.loads(coco_path.read_bytes()))

    dota_path = data_directory / "dota_examples/labelTxt/P0706.txt"
    polygons = torch.from_numpy(np.loadtxt(dota_path, "f4", skiprows=2, usecols=range(8))).view(-1, 4, 2)
    scores, rotated_boxes = torch.rand(len(polygons)), ioukit.convert(polygons, "polygon", "cxcywh_deg")
    for fmt, shapes in ("cxcywh_deg", rotated_boxes), ("polygon", polygons):
        call = partial(ioukit.nms, shapes, scores, 0.5, fmt=fmt)
        comparison = _compare_with_fastest_peer(call, _make_nms_peers(rotated_boxes, scores))
        yield f"DOTA ground truth of one image, `{fmt}`", f"{len(shapes):,}", *comparison


def _compare_batched_nms(dataset_name, detections):
    """Yield the rows for class-wise NMS of `detections`, a list in COCO's results format."""
    keys = "bbox", "score", "image_id", "category_id"
    boxes, scores, image_ids, labels = (torch.tensor([detection[key] for detection in detections]) for key in keys)
    boxes = ioukit.convert(boxes, "ltwh", "xyxy")
    single_batch = [(boxes, scores, image_ids * 100 + labels)]
    image_masks = [image_ids == image_id for image_id in image_ids.unique()]
    image_batches = [(boxes[mask], scores[mask], labels[mask]) for mask in image_masks]

    def run_ioukit(batches):
        return [ioukit.nms(boxes, scores, 0.5, labels=labels) for boxes, scores, labels in batches]

    def run_torchvision(batches):
        return [ops.batched_nms(*batch, 0.5) for batch in batches]

    for batching, batches in ("one call", single_batch), ("one call per image", image_batches):
        peers = {"torchvision": partial(run_torchvision, batches)}
        comparison = _compare_with_fastest_peer(partial(run_ioukit, batches), peers)
        yield f"{dataset_name} detections, {batching}", f"{len(boxes):,}", *comparison


def _make_matrix_operands(row_count, column_count, fmt):
    source_fmt = "xyxy" if fmt == "xyxy" else "cxcywh_rad"
    operands = make_pairs(row_count, source_fmt)[0], make_pairs(column_count, source_fmt)[1]
    return [ioukit.convert(operand, source_fmt, fmt) for operand in operands]


def _make_matrix_peers(a, b, kind, fmt):
    """Return torchvision's and powerboxes' calls for the matrix of `a` and `b`."""
    if fmt == "xyxy":
        powerboxes_call = partial(getattr(powerboxes, f"{kind}_distance"), a.numpy(), b.numpy())
        return partial(_TORCHVISION_MATRICES[kind], a, b), powerboxes_call
    counterclockwise = [ioukit.convert(boxes, fmt, "cxcywh_deg_ccw") for boxes in (a, b)]
    powerboxes_call = partial(powerboxes.rotated_iou_distance, a.double().numpy(), b.double().numpy())
    return partial(ops.box_iou, *counterclockwise, fmt="cxcywhr"), powerboxes_call


def _compute_maxima(compute_matrix, a, b):
    matrix = compute_matrix(a, b)
    return matrix.max(1), matrix.max(0)


def _make_nms_peers(boxes, scores):
    """Return each peer's call by name, with `boxes` and `scores` already in the dtype on which that peer is fastest."""
    boxes_float64, scores_float64 = boxes.double().numpy(), scores.double().numpy()
    if boxes.shape[1] == 5:
        return {
            "powerboxes": partial(powerboxes.rotated_nms, boxes_float64, scores_float64, 0.5, 0.0),
            "powerboxes, R-tree": partial(powerboxes.rtree_rotated_nms, boxes_float64, scores_float64, 0.5, 0.0),
        }
    peers = {
        "torchvision": partial(ops.nms, boxes, scores, 0.5),
        "powerboxes": partial(powerboxes.nms, boxes.numpy(), scores_float64, 0.5, 0.0),
        "powerboxes, R-tree": partial(powerboxes.rtree_nms, boxes.numpy(), scores_float64, 0.5, 0.0),
    }
    if find_spec("lsnms"):
        import lsnms

        peers["lsnms"] = partial(lsnms.nms, boxes_float64, scores_float64, 0.5)
    return peers


def _is_supported_by_peers(boxes, scores):
    """Return whether every peer completes NMS of `boxes`. powerboxes panics on some pairs of rotated boxes."""
    try:
        for call in _make_nms_peers(boxes, scores).values():
            call()
    except BaseException as error:  # Rust's PanicException does not derive from Exception
        if type(error).__name__ != "PanicException":
            raise
        return False
    return True


def _compare_with_fastest_peer(call, peers):
    """Return the comparison cells of `call`, skipping the `peers` that take twice the fastest one's time in a trial."""
    trial_seconds = dict(zip(peers, benchmark_interleaved(*peers.values(), rounds=1), strict=True))
    peers = {name: peer for name, peer in peers.items() if trial_seconds[name] < 2 * min(trial_seconds.values())}
    seconds, *peer_times = benchmark_interleaved(call, *peers.values())
    return format_comparison(seconds, *find_fastest_peer(peers, peer_times))
