"""Concurrent calls from eight threads, including the first compilation, return the same bits as serial calls."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import torch
from torch import Tensor

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import make_loss, make_scattered_shapes, make_shapes

from .harness import CheckResult

_THREAD_COUNT = 8


def run_checks(short: bool) -> Iterator[CheckResult]:
    torch.set_num_threads(2)  # so that a large call shares the worker pool with the other calls
    sys.setswitchinterval(1e-5)
    calls = _make_calls()
    round_count = 3 if short else 200
    barrier = Barrier(_THREAD_COUNT)

    def run_rounds(order: list[int]) -> tuple[dict[int, Sequence[Tensor]], int]:
        """Return the first result of each call by index, and the number of later results that differ from it."""
        barrier.wait()
        first_results = {i: calls[i]() for i in order}
        return first_results, sum(not _is_equal(calls[i](), first_results[i]) for i in order * (round_count - 1))

    orders = [random.sample(range(len(calls)), len(calls)) for _ in range(_THREAD_COUNT)]
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        thread_results = list(pool.map(run_rounds, orders))
    expected = [call() for call in calls]
    mismatch_count = 0
    for first_results, later_mismatch_count in thread_results:
        mismatch_count += sum(not _is_equal(actual, expected[i]) for i, actual in first_results.items())
        mismatch_count += later_mismatch_count
    call_count = _THREAD_COUNT * round_count * len(calls)
    yield CheckResult(f"{call_count:,} calls", f"{mismatch_count} differ in any bit", mismatch_count == 0)


def _make_calls() -> list[Callable[[], Sequence[Tensor]]]:
    boxes, scores = make_scattered_shapes("xyxy", 2, 2000), torch.rand(2000)
    losses_and_operands = [
        (make_loss("ciou"), make_shapes("xyxy", 2, 70_000)),
        (make_loss("iou", "cxcywh_rad"), make_shapes("cxcywh_rad", 2, 500)),
        (make_loss("iou", "polygon", "sum"), make_shapes("polygon", 2, 100, vertex_count=9)),
        (partial(ioukit.collision_loss, fmt="cxcywh_rad"), [make_scattered_shapes("cxcywh_rad", 60)]),
        *((make_loss("n-ciou", n=n), make_shapes("xyxy", 2, 99)) for n in (1, 5)),
    ]
    return [
        *(partial(compute_value_and_gradients, loss, *operands) for loss, operands in losses_and_operands),
        lambda: [ioukit.pairwise_iou(*boxes[:, :400])],
        lambda: [tensor for maxima in ioukit.best_match(*boxes) for tensor in maxima],
        lambda: [ioukit.nms(boxes[0], scores, 0.5)],
        lambda: ioukit.soft_nms(boxes[0], scores),
    ]


def _is_equal(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(map(torch.equal, actual, expected))
