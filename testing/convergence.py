"""How often gradient descent recovers a target polygon."""

import torch

import ioukit
from testing.generators import make_shapes


def measure_convergence_rate(start, learning_rate, is_near_target=True, **options):
    """Return the fraction of quadrilaterals that reach an IoU of 0.95 after 1,000 steps of Adam on MGIoU+.

    `start` is "dart" for concave initial predictions, or "bow-tie" for self-intersecting ones. They are made from noisy
    copies of the targets if `is_near_target`, and otherwise from independent polygons.
    """
    torch.manual_seed(0)
    target, other = make_shapes("polygon", 2, 200, vertex_count=4)
    pred = target + torch.randn_like(target) * 0.4 if is_near_target else other
    if start == "dart":
        pred[:, 0] = pred[:, 1:].mean(1)
    else:
        pred = pred[:, [0, 2, 1, 3]]
    optimizer = torch.optim.Adam([pred.requires_grad_()], lr=learning_rate)
    for _ in range(1000):
        optimizer.zero_grad()
        ioukit.iou_loss(pred, target, "mgiou+", fmt="polygon", reduction="sum", **options).backward()
        optimizer.step()
    return (ioukit.iou(pred.detach(), target, fmt="polygon") >= 0.95).float().mean().item()
