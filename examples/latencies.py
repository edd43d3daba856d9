"""Repeats the MGIoU paper's latency comparison: L1, KFIoU, GWD, KLD and MGIoU on DOTA's oriented boxes.

Each loss is timed forward and backward on one thread, as a fused kernel and in eager PyTorch. The predictions are the
ground truth plus noise.
"""

import statistics
import timeit
from functools import partial
from pathlib import Path

import harness
import real_data
import torch
from torch import Tensor

import ioukit

LOSSES = {"L1": torch.nn.functional.l1_loss} | {
    name: partial(ioukit.iou_loss, kind=name, fmt="cxcywh_rad") for name in ("KFIoU", "GWD", "KLD", "MGIoU")
}


def measure_milliseconds(loss_name: str, boxes: Tensor, pair_count: int, backend: str, call_count: int) -> float:
    """Return the median time of `call_count` forward and backward passes, on `pair_count` pairs from `boxes`."""
    target = boxes[torch.randint(len(boxes), (pair_count,))]
    noise_scales = torch.cat([target[:, 2:4], target[:, 2:4], torch.ones(pair_count, 1)], 1)
    pred = (target + 0.1 * noise_scales * torch.randn(pair_count, 5)).requires_grad_()
    with ioukit.backend(backend):
        timer = timeit.Timer(lambda: torch.autograd.grad(LOSSES[loss_name](pred, target), pred))
        seconds = timer.repeat(repeat=call_count + 1, number=1)
    return 1000 * statistics.median(seconds[1:])  # the first call compiles


def main(data_directory: Path, seed_count: int, call_count: int) -> None:
    torch.set_num_threads(1)
    boxes = ioukit.convert(
        real_data.read_dota_pairs(data_directory)[:, 0].unique(dim=0), "polygon", "cxcywh_rad"
    ).float()

    def run_trial(loss_name: str) -> dict[str, float]:
        return {
            f"{label}, {pair_count:,} pairs": measure_milliseconds(loss_name, boxes, pair_count, backend, call_count)
            for label, backend in (("Fused", ioukit.current_backend()), ("Eager", "eager"))
            for pair_count in (256, 65_536)
        }

    harness.print_comparison(f"Milliseconds, on pairs sampled from {len(boxes):,} boxes", LOSSES, run_trial, seed_count)


if __name__ == "__main__":
    harness.run_script(main, __doc__, seed_count=5, call_count=20)
