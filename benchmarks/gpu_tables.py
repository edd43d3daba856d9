"""Tables for a GPU, which need only PyTorch and Triton. See `benchmarks.report` for the form of a table."""

from functools import partial
from importlib.util import find_spec
from itertools import product

import torch

import ioukit
from benchmarks.formatting import (
    COMPARISON_HEADER,
    format_comparison,
    format_loss_name,
    format_microseconds,
    format_ratio,
    format_size,
)
from benchmarks.inputs import make_detections, make_loss, make_pairs, make_trajectories
from benchmarks.peers import HAS_MGIOU, LOSS_PEERS, compute_mgiou_collision_loss
from benchmarks.timing import benchmark_interleaved, find_fastest_peer, make_training_step

DEVICE = "cuda"
SMALL_COUNT, LARGE_COUNT = 4096, 4_000_000
MATRIX_SIZES = (20, 300), (1000, 1000), (8400, 100), (10_000, 10_000)
_LOSSES = LOSS_PEERS | {("iou", "polygon"): {}, ("iou", "cuboid"): {}}


def compare_losses():
    """Losses at 4,096 pairs"""
    yield "Loss", *COMPARISON_HEADER, "Speedup over the eager backend"
    for (kind, fmt), peers in _LOSSES.items():
        operands = [operand.to(DEVICE) for operand in make_pairs(SMALL_COUNT, fmt)]
        step = make_training_step(make_loss(kind, fmt), *operands)
        seconds, eager_seconds = benchmark_interleaved(step, ioukit.backend("eager")(step), rounds=5)
        peer_steps = {name: make_training_step(loss, *operands) for name, loss in peers.items()}
        yield format_loss_name(kind, fmt), *_compare_with_peers(step, peer_steps), format_ratio(eager_seconds / seconds)


def compare_large_losses():
    """Losses at 4 million pairs, against the peers under `torch.compile`"""
    yield "Loss", *COMPARISON_HEADER, "Speedup over the uncompiled peer"
    for (kind, fmt), peers in _LOSSES.items():
        yield _compare_large_loss(kind, fmt, peers)


def compare_matrices():
    """`pairwise_iou`, no gradient"""
    yield "`fmt`", "Size", *COMPARISON_HEADER
    for fmt, (row_count, column_count) in product(("xyxy", "cxcywh_rad"), MATRIX_SIZES):
        a, b = make_pairs(row_count, fmt)[0].to(DEVICE), make_pairs(column_count, fmt)[1].to(DEVICE)
        call, peers = partial(ioukit.pairwise_iou, a, b, fmt=fmt), {}
        if fmt == "xyxy" and find_spec("torchvision"):
            from torchvision.ops import box_iou

            peers["torchvision"] = partial(box_iou, a, b)
        yield f"`{fmt}`", format_size(row_count, column_count), *_compare_with_peers(call, peers)


def compare_nms():
    """`nms` at an IoU threshold of 0.5"""
    yield "`fmt`", "Scene", "Boxes", *COMPARISON_HEADER
    for fmt, scene, count in product(("xyxy", "cxcywh_rad"), ("crowded", "clustered", "scattered"), (1000, 10_000)):
        boxes, scores = (tensor.to(DEVICE) for tensor in make_detections(count, scene, fmt))
        call, peers = partial(ioukit.nms, boxes, scores, 0.5, fmt=fmt), {}
        if fmt == "xyxy" and find_spec("torchvision"):
            from torchvision.ops import nms

            peers["torchvision"] = partial(nms, boxes, scores, 0.5)
        yield f"`{fmt}`", scene, f"{count:,}", *_compare_with_peers(call, peers)


def compare_collisions():
    """`collision_loss` of rotated boxes"""
    yield "Agents by steps", *COMPARISON_HEADER
    for agent_count, extent in (64, 200), (2000, 1000):
        boxes = make_trajectories(agent_count, 80, extent).to(DEVICE)
        step, peers = make_training_step(partial(ioukit.collision_loss, fmt="cxcywh_rad", dim=0), boxes), {}
        if HAS_MGIOU and agent_count == 64:
            peers["`mgiou` package"] = make_training_step(compute_mgiou_collision_loss, boxes)
        yield format_size(agent_count, 80), *_compare_with_peers(step, peers)


def _compare_large_loss(kind, fmt, peers):
    """Return one row. Returning frees its tensors before the next row allocates."""
    operands = [operand.to(DEVICE) for operand in make_pairs(LARGE_COUNT, fmt)]
    step = make_training_step(make_loss(kind, fmt), *operands)
    eager_steps = (make_training_step(loss, *operands) for loss in peers.values())
    seconds, *eager_times = benchmark_interleaved(step, *eager_steps, rounds=3)
    eager_speedup = format_ratio(min(eager_times) / seconds) if peers else ""
    compiled_losses = {name: torch.compile(loss, dynamic=False) for name, loss in peers.items()}
    compiled_steps = {name: make_training_step(loss, *operands) for name, loss in compiled_losses.items()}
    return format_loss_name(kind, fmt), *_compare_with_peers(step, compiled_steps), eager_speedup


def _compare_with_peers(call, peers):
    """Return the cells that compare `call` with the fastest of `peers`, all from one interleaved measurement."""
    seconds, *peer_times = benchmark_interleaved(call, *peers.values())
    if not peers:
        return format_microseconds(seconds), "None", "", ""
    return format_comparison(seconds, *find_fastest_peer(peers, peer_times))
