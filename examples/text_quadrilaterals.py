"""Compares MGIoU+ with L1 on vertices, on ICDAR 2015's text quadrilaterals, when the first vertex is arbitrary.

The vertices of each detection with an IoU of at least 0.5 are shifted cyclically by a random amount. First, each
detection is regressed directly to its ground truth. Then a small network is trained to refine detections, and is
evaluated on the held-out last quarter of the words.
"""

from functools import partial
from pathlib import Path

import harness
import real_data
import torch
from torch import Tensor

import ioukit
from ioukit.lab.common.optimize import create_adam_step


def compute_l1_loss(pred: Tensor, target: Tensor) -> Tensor:
    return (pred - target).abs().mean((-2, -1))


def compute_best_order_l1_loss(pred: Tensor, target: Tensor) -> Tensor:
    """Return the minimum L1 loss of `pred` over the four cyclic orders of the vertices of `target`."""
    return compute_l1_loss(pred, torch.stack([target.roll(shift, -2) for shift in range(4)])).amin(0)


LOSSES = {
    "L1": compute_l1_loss,
    "L1, best vertex order": compute_best_order_l1_loss,
    "MGIoU+": partial(ioukit.iou_loss, kind="mgiou+", fmt="polygon", reduction="none"),
}


def roll_vertices(quads: Tensor) -> Tensor:
    """Return `quads`, each with its vertices shifted cyclically by a random amount."""
    return quads.take_along_dim(((torch.randint(4, (len(quads), 1)) + torch.arange(4)) % 4)[..., None], 1)


def compute_iou(pred: Tensor, target: Tensor) -> Tensor:
    return ioukit.iou(pred.detach(), target, fmt="polygon")


def run_regression(detections: Tensor, target: Tensor, step_count: int, loss_name: str) -> dict[str, float]:
    """Return the metrics of regressing the vertices of `detections` to `target` with the loss `loss_name`."""
    pred, mean_ious = roll_vertices(detections).requires_grad_(), []
    apply_step = create_adam_step([pred], 0.05, step_count)
    for _ in range(step_count):
        apply_step(LOSSES[loss_name](pred, target).sum())
        mean_ious.append(compute_iou(pred, target).mean().item())
    return {
        "Lowest mean IoU": min(mean_ious),
        "Final IoU": mean_ious[-1],
        "Fraction with IoU >= 0.95": (compute_iou(pred, target) >= 0.95).float().mean().item(),
    }


def run_training(
    detections: Tensor, target: Tensor, train_count: int, step_count: int, loss_name: str
) -> dict[str, float]:
    """Return the test metrics of a network trained on the first `train_count` `detections` with `loss_name`."""
    network = harness.create_mlp(8, 8)

    def refine_detections(indices: Tensor) -> Tensor:
        quads = roll_vertices(detections[indices])
        return quads + network(quads.flatten(1)).view_as(quads)

    apply_step = create_adam_step(network.parameters(), 0.003, step_count)
    for _ in range(step_count):
        indices = torch.randint(train_count, (128,))
        apply_step(LOSSES[loss_name](refine_detections(indices), target[indices]).mean())
    ious = compute_iou(refine_detections(torch.arange(train_count, len(target))), target[train_count:])
    return {"Test IoU": ious.mean().item(), "Fraction with IoU >= 0.75": (ious >= 0.75).float().mean().item()}


def main(data_directory: Path, seed_count: int, step_count: int) -> None:
    ((pairs, _),) = real_data.read_available_pairs(data_directory, ["icdar2015"], min_iou=0.5).values()
    if len(pairs) < 4:
        raise ValueError(f"at least 4 detected words are required; {data_directory} has {len(pairs)}")
    # Normalize each pair to its detection's center and size.
    pairs = pairs - pairs[:, :1].mean(2, keepdim=True)
    detections, target = (pairs / pairs[:, :1].std((2, 3), keepdim=True)).float().unbind(1)
    initial_ious, train_count = compute_iou(detections, target), len(pairs) * 3 // 4

    title = f"Regression of {len(target):,} words, initial IoU {initial_ious.mean():.3f}"
    harness.print_comparison(title, LOSSES, partial(run_regression, detections, target, step_count), seed_count)

    title = f"Network on {len(target) - train_count:,} test words, initial IoU {initial_ious[train_count:].mean():.3f}"
    run_trial = partial(run_training, detections, target, train_count, 5 * step_count)
    harness.print_comparison(title, LOSSES, run_trial, seed_count)


if __name__ == "__main__":
    harness.run_script(main, __doc__, seed_count=5, step_count=200)
