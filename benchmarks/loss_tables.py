"""Tables of the losses' time and memory. See `benchmarks.report` for the form of a table."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import ioukit
from benchmarks.formatting import (
    COMPARISON_HEADER,
    IN_OTHER_TABLE,
    format_comparison,
    format_loss_name,
    format_microseconds,
    format_ratio,
)
from benchmarks.inputs import make_loss, make_pairs
from benchmarks.peers import LOSS_PEERS
from benchmarks.timing import benchmark_interleaved, find_fastest_peer, make_training_step, run_with_threads

SMALL_COUNT, LARGE_COUNT = PAIR_COUNTS = 256, 65_536
_LARGE_KERNELS = [
    ("giou", "cxcywh_rad"),
    ("iou", "polygon"),
    ("giou", "polygon"),
    ("iou", "cuboid"),
    ("diou", "corners3d"),
]

_FIRST_CALL_SCRIPT = """
import sys, time, torch, ioukit
kind, fmt, *item_shape = sys.argv[1:]
pred, target = torch.rand(2, 256, *map(int, item_shape))
start = time.perf_counter()
ioukit.iou_loss(pred.clone().requires_grad_(), target, kind, fmt=fmt).backward()
print(f"{time.perf_counter() - start:.2f}")
"""


def compare_with_peers():
    """Losses against the fastest peer"""
    yield "Loss", "Pairs", *COMPARISON_HEADER, "Upper bound"
    for (kind, fmt), peers in LOSS_PEERS.items():
        for count in PAIR_COUNTS:
            losses = make_loss(kind, fmt), lambda pred, _: pred.sum(), *peers.values()
            steps = [make_training_step(loss, *make_pairs(count, fmt)) for loss in losses]
            seconds, autograd_seconds, *peer_times = benchmark_interleaved(*steps)
            peer_name, peer_seconds = find_fastest_peer(peers, peer_times)
            comparison = format_comparison(seconds, peer_name, peer_seconds)
            yield format_loss_name(kind, fmt), f"{count:,}", *comparison, format_ratio(peer_seconds / autograd_seconds)


def measure_kinds():
    """Every kind on axis-aligned and rotated boxes"""
    yield "Loss", *(title for count in PAIR_COUNTS for title in (f"{count:,} pairs (µs)", "Relative to `ciou`"))
    for fmt in "xyxy", "cxcywh_rad":
        for kind in ioukit.list_kinds(fmt):
            if kind == "ciou":
                continue
            cells = []
            for count in PAIR_COUNTS:
                step = make_training_step(make_loss(kind, fmt), *make_pairs(count, fmt))
                ciou_step = make_training_step(make_loss("ciou"), *make_pairs(count))
                seconds, ciou_seconds = benchmark_interleaved(step, ciou_step)
                cells.append(IN_OTHER_TABLE if (kind, fmt) in LOSS_PEERS else format_microseconds(seconds))
                cells.append(format_ratio(seconds / ciou_seconds))
            yield format_loss_name(kind, fmt), *cells


def compare_with_torch_compile():
    """Losses against `torch.compile` of the eager backend, at 65,536 pairs"""
    yield "Loss", "`torch.compile` (µs)", "Speedup"
    for kind, fmt in *LOSS_PEERS, ("iou", "box3d"):
        operands = [operand.clone() for operand in make_pairs(LARGE_COUNT, fmt)]
        # Value and gradient are traced into one graph first, so that no graph break slows the compiled function.
        graph = make_fx(torch.func.grad_and_value(make_loss(kind, fmt)))(*operands)
        compiled_graph = torch.compile(graph, fullgraph=True, dynamic=False)
        step = make_training_step(make_loss(kind, fmt), *operands)
        seconds, peer_seconds = benchmark_interleaved(step, partial(compiled_graph, *operands))
        yield format_loss_name(kind, fmt), format_microseconds(peer_seconds), format_ratio(peer_seconds / seconds)


def measure_thread_scaling():
    """Two threads, at one million pairs"""
    yield "Loss", "One thread (µs)", "Two threads (µs)", "Speedup"
    for kind, fmt in LOSS_PEERS:
        step = make_training_step(make_loss(kind, fmt), *make_pairs(1_000_000, fmt))
        times = benchmark_interleaved(partial(run_with_threads, 1, step), partial(run_with_threads, 2, step))
        yield format_loss_name(kind, fmt), *map(format_microseconds, times), format_ratio(times[0] / times[1])


def measure_first_call():
    """First call in a new process"""
    yield "Loss", "Cold cache (s)", "Warm cache (s)"
    for kind, fmt in *LOSS_PEERS, *_LARGE_KERNELS:
        item_shape = make_pairs(1, fmt)[0].shape[1:]
        command = [sys.executable, "-c", _FIRST_CALL_SCRIPT, kind, fmt, *map(str, item_shape)]
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"IOUKIT_CACHE_DIR": cache_directory}
            cold, warm = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
        yield format_loss_name(kind, fmt), cold, warm


def measure_memory():
    """Total tensor memory allocated for one million pairs"""
    yield "Loss", "Gradient alone (MB)", "ioukit (MB)", "Peer", "Peer (MB)"
    for (kind, fmt), peers in LOSS_PEERS.items():
        pred, target = make_pairs(1_000_000, fmt)
        peer_name, peer_loss = next(iter(peers.items()))
        steps = (make_training_step(loss, pred, target) for loss in (make_loss(kind, fmt), peer_loss))
        size, peer_size = (f"{_measure_allocated_bytes(step) / 1e6:,.0f}" for step in steps)
        yield format_loss_name(kind, fmt), f"{pred.nbytes / 1e6:.0f}", size, peer_name, peer_size


def _measure_allocated_bytes(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
