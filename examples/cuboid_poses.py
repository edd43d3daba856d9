"""Compares MGIoU and the exact IoU with L1 and Chamfer distance on corners, on LM-O's poses and KITTI's cars.

Each real estimate with an IoU of at least 0.1 is perturbed by seeded noise. Its position, size and rotation are then
regressed to the ground truth.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import real_data
import torch
from torch import Tensor

import ioukit
from ioukit.lab.common.optimize import create_adam_step

NOISE_STD = 0.05  # of the center relative to the target's size, of the log sizes, and of the angle in radians


def compute_corners(boxes: Tensor, fmt: str) -> Tensor:
    return ioukit.convert(boxes, fmt, "corners3d")


def compute_l1_loss(pred: Tensor, target: Tensor, fmt: str) -> Tensor:
    return (compute_corners(pred, fmt) - compute_corners(target, fmt)).abs().mean((1, 2)).sum()


def compute_chamfer_loss(pred: Tensor, target: Tensor, fmt: str) -> Tensor:
    distances = torch.cdist(compute_corners(pred, fmt), compute_corners(target, fmt))
    return (distances.amin(1) + distances.amin(2)).mean(1).sum()


LOSSES: dict[str, Callable[..., Tensor]] = {
    "L1 on corners": compute_l1_loss,
    "Chamfer on corners": compute_chamfer_loss,
    "MGIoU": partial(ioukit.iou_loss, kind="mgiou", reduction="sum"),
    "Exact IoU": partial(ioukit.iou_loss, kind="iou", reduction="sum"),
}


def normalize_pairs(pairs: Tensor) -> tuple[Tensor, ...]:
    """Return the estimates and the targets of `pairs`, translated and scaled so that each target has unit volume."""
    pairs = pairs.clone()
    pairs[..., :3] -= pairs[:, 1:, :3].clone()
    pairs[..., :6] /= pairs[:, 1:, 3:6].prod(2, keepdim=True) ** (1 / 3)
    return pairs.float().unbind(1)


def apply_offsets(boxes: Tensor, offsets: Tensor) -> Tensor:
    """Return `box3d` or `cuboid` `boxes` with `offsets` added to the center, the log sizes and the rotation."""
    rotation = boxes[:, 6:] + offsets[:, 6:] * (0.5 if boxes.shape[1] == 10 else 1)  # a quaternion has half the angle
    return torch.cat([boxes[:, :3] + offsets[:, :3], boxes[:, 3:6] * offsets[:, 3:6].exp(), rotation], 1)


def run_trial(estimates: Tensor, target: Tensor, fmt: str, step_count: int, loss_name: str) -> dict[str, float]:
    """Return the metrics of regressing noisy `estimates` to `target` with the loss `loss_name`."""
    offsets = (torch.randn_like(estimates) * NOISE_STD).requires_grad_()
    apply_step = create_adam_step([offsets], 0.02, step_count)
    for step in range(1, step_count + 1):
        apply_step(LOSSES[loss_name](apply_offsets(estimates, offsets), target, fmt=fmt))
        if step == max(1, step_count // 10):
            early_ious = ioukit.iou(apply_offsets(estimates, offsets.detach()), target, fmt=fmt)
    pred = apply_offsets(estimates, offsets.detach())
    final_ious = ioukit.iou(pred, target, fmt=fmt)
    # A box rotated by one of its symmetries has IoU 1 but the wrong pose.
    corner_errors = (compute_corners(pred, fmt) - compute_corners(target, fmt)).norm(dim=2).mean(1)
    return {
        "IoU after 10 % of the steps": early_ious.mean().item(),
        "Final IoU": final_ious.mean().item(),
        "Fraction with IoU >= 0.95": (final_ious >= 0.95).float().mean().item(),
        "Fraction with the correct pose": (corner_errors < 0.1).float().mean().item(),
    }


def main(data_directory: Path, seed_count: int, step_count: int) -> None:
    datasets = real_data.read_available_pairs(data_directory, ["lmo_poses", "kitti_tracking"], min_iou=0.1)
    for dataset_name, (pairs, fmt) in datasets.items():
        estimates, target = normalize_pairs(pairs)
        title = (
            f"{dataset_name}: {len(target):,} pairs, initial IoU {ioukit.iou(estimates, target, fmt=fmt).mean():.3f}"
        )
        harness.print_comparison(title, LOSSES, partial(run_trial, estimates, target, fmt, step_count), seed_count)


if __name__ == "__main__":
    harness.run_script(main, __doc__, seed_count=5, step_count=200)
