"""A long training run with changing batch sizes, options and modules does not leak memory."""

import random
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import ioukit
from testing.generators import make_shapes

from .harness import CheckResult, measure_retained_megabytes

_MAX_BATCH_SIZE = 3000  # this many distinct batch sizes overflow the bounded caches
_MAX_GROWTH_MEGABYTES = 4


def run_checks(short: bool) -> Iterator[CheckResult]:
    # The warm-up fills the bounded caches. The short run has few batch sizes, so it needs fewer steps for that.
    if short:
        yield check_memory_growth(make_training_step(max_batch_size=8), warmup_steps=2000, measured_steps=5000)
    else:
        yield check_memory_growth(make_training_step(_MAX_BATCH_SIZE), warmup_steps=30_000, measured_steps=100_000)


def check_memory_growth(run_step: Callable[[int], None], warmup_steps: int, measured_steps: int) -> CheckResult:
    """Return whether memory stays constant over `measured_steps` calls of `run_step` that follow `warmup_steps`."""
    samples = []
    for step in range(warmup_steps + measured_steps + 1):
        run_step(step)
        if step >= warmup_steps and (step - warmup_steps) % (measured_steps // 10) == 0:
            samples.append(measure_retained_megabytes("RssAnon"))  # excludes library pages, which are paged in and out
    deltas = " ".join(f"{sample - samples[0]:+.1f}" for sample in samples[1:])
    details = f"{samples[0]:,.0f} MB, and after each tenth {deltas}"
    return CheckResult(f"{measured_steps:,} steps", details, max(samples) - samples[0] <= _MAX_GROWTH_MEGABYTES)


def make_training_step(max_batch_size: int) -> Callable[[int], None]:
    """Return a function of the step index that cycles through six losses, on batches of up to `max_batch_size`."""
    wise_iou_loss = ioukit.IoULoss("wiou-v3")

    def compute_loss_after_nms(pred: Tensor, target: Tensor, step: int) -> Tensor:
        kept_indices = ioukit.nms(pred.detach(), torch.rand(len(pred)), 0.5)
        return -ioukit.best_match(pred[kept_indices], target[:20])[0].values.mean()

    losses = [
        ("xyxy", lambda pred, target, step: ioukit.iou_loss(pred, target, "n-ciou", n=9 - step * 1e-5)),
        ("xyxy", lambda pred, target, step: wise_iou_loss(pred, target, torch.rand(len(pred)))),
        ("cxcywh_rad", lambda pred, target, step: ioukit.IoULoss("iou", fmt="cxcywh_rad")(pred, target)),
        ("polygon", lambda pred, target, step: ioukit.iou_loss(pred, target, "mgiou", fmt="polygon")),
        ("cxcywh_rad", lambda pred, target, step: ioukit.collision_loss(pred[:30], fmt="cxcywh_rad")),
        ("xyxy", compute_loss_after_nms),
    ]
    pairs = {fmt: make_shapes(fmt, 2, _MAX_BATCH_SIZE, vertex_count=9) for fmt, _ in losses}

    def run_step(step: int) -> None:
        fmt, loss = losses[step % len(losses)]
        pred, target = pairs[fmt][:, : 1 + random.randrange(max_batch_size)]
        leaf = pred.detach().requires_grad_()
        loss(leaf, target, step).backward()
        assert leaf.grad.isfinite().all()
        pred.sub_(leaf.grad, alpha=1e-3)

    return run_step
