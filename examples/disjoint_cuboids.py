"""Compares the IoU, DIoU and MGIoU losses on cuboids that start 25 cm from their targets, on LM-O's poses.

Each real estimate with an IoU of at least 0.1 is translated in a random direction, and regressed to its ground truth.
The result depends on the optimizer's budget, so the table has two learning rates and two step counts.
"""

from functools import partial
from itertools import product
from pathlib import Path

import harness
import real_data
import torch
from cuboid_poses import apply_offsets, normalize_pairs
from torch import Tensor

import ioukit
from ioukit.lab.common.optimize import create_adam_step

DISTANCE = 250  # in millimeters
LEARNING_RATES = (0.02, 0.1)


def run_trial(pairs: Tensor, min_step_count: int, kind: str) -> dict[str, float]:
    """Return the final mean IoU with the loss `kind`, for each learning rate and step count."""
    displaced = pairs.clone()
    displaced[:, 0, :3] += DISTANCE * torch.nn.functional.normalize(torch.randn(len(pairs), 3))
    estimates, target = normalize_pairs(displaced)
    final_ious = {}
    for learning_rate, step_count in product(LEARNING_RATES, (min_step_count, 5 * min_step_count)):
        offsets = torch.zeros_like(estimates, requires_grad=True)
        apply_step = create_adam_step([offsets], learning_rate, step_count)
        for _ in range(step_count):
            apply_step(ioukit.iou_loss(apply_offsets(estimates, offsets), target, kind, fmt="cuboid", reduction="sum"))
        ious = ioukit.iou(apply_offsets(estimates, offsets.detach()), target, fmt="cuboid")
        final_ious[f"Rate {learning_rate}, {step_count:,} steps"] = ious.mean().item()
    return final_ious


def main(data_directory: Path, seed_count: int, step_count: int) -> None:
    pairs, _ = real_data.read_available_pairs(data_directory, ["lmo_poses"], min_iou=0.1)["lmo_poses"]
    title = f"Final IoU of {len(pairs):,} pairs"
    harness.print_comparison(title, ["iou", "diou", "mgiou"], partial(run_trial, pairs, step_count), seed_count)


if __name__ == "__main__":
    harness.run_script(main, __doc__, seed_count=5, step_count=200)
