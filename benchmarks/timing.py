"""Interleaved timing, so that a machine's varying load affects all compared calls equally."""

import statistics
import time

import torch

ROUNDS = 15
SECONDS_PER_SAMPLE = 0.03


def benchmark_interleaved(*calls, rounds=ROUNDS):
    """Return the median seconds per call of each of `calls`. Each of the `rounds` takes one sample of every call."""
    repeat_counts = [_calibrate_repeat_count(call) for call in calls]
    samples = [list(map(_measure_mean_seconds, calls, repeat_counts)) for _ in range(rounds)]
    return [statistics.median(seconds) for seconds in zip(*samples, strict=True)]


def find_fastest_peer(names, seconds):
    """Return the one of `names` with the lowest of `seconds`, and that time."""
    lowest_seconds, name = min(zip(seconds, names, strict=True))
    return name, lowest_seconds


def make_training_step(loss, pred, *arguments):
    """Return a function that runs `loss(pred, *arguments)` forward and backward."""
    pred = pred.clone().requires_grad_()

    def run_step():
        pred.grad = None
        loss(pred, *arguments).backward()

    return run_step


def run_with_threads(thread_count, call):
    """Run `call` with `thread_count` intra-op threads, then return to one thread."""
    torch.set_num_threads(thread_count)
    call()
    torch.set_num_threads(1)


def _calibrate_repeat_count(call):
    call()  # warm-up, which may compile
    if _measure_mean_seconds(call, 1) > SECONDS_PER_SAMPLE:
        return 1
    return max(1, round(SECONDS_PER_SAMPLE / _measure_mean_seconds(call, 3)))


def _measure_mean_seconds(call, repeat_count):
    start = _read_clock()
    for _ in range(repeat_count):
        call()
    return (_read_clock() - start) / repeat_count


def _read_clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
