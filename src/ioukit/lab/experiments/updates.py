"""The N-IoU paper's update rule: `box -= learning_rate * (2 - IoU) * gradient`, on center, sizes and rotation."""

from collections.abc import Callable

import torch
from torch import Tensor

from ... import iou
from ..common.loss_spec import LossSpec
from ..common.random_shapes import convert_boxes, get_box_format, is_axis_aligned

Update = Callable[[Tensor, Tensor, float], None]  # (pred, target, learning_rate); modifies `pred` in place

UPDATES = {"gradient": "the true gradient", "published": "the DIoU authors' published update"}


def list_learning_rates(step_count: int) -> list[float]:
    """Return the learning rate of each of `step_count` steps: 0.1, then 0.01 after 80 %, and 0.001 after 90 %."""
    return [
        0.1 if step < 0.8 * step_count else 0.01 if step < 0.9 * step_count else 0.001 for step in range(step_count)
    ]


def create_update(update: str, loss: LossSpec, fmt: str) -> Update:
    """Return the update rule named `update` for `loss`, on boxes in the box format of `fmt`.

    Create one per descent, since a loss may be stateful. Raises `ValueError` if the arguments are incompatible.
    """
    if update not in UPDATES:
        raise ValueError(f"update must be one of {', '.join(UPDATES)}; got {update!r}")
    loss.create_module(fmt, "sum")  # validates the kind and its options
    if update == "published":
        if not is_axis_aligned(fmt):
            raise ValueError(f"update 'published' supports only axis-aligned boxes; got fmt {fmt!r}")
        from .published_step import create_published_update  # Numba is slow to import

        return create_published_update(loss)
    return _create_gradient_update(loss, fmt)


def _create_gradient_update(loss: LossSpec, fmt: str) -> Update:
    box_format = get_box_format(fmt)
    # A loss is the same in every format of a family, so boxes need no conversion to another format of boxes.
    loss_format = fmt if fmt in ("polygon", "polyhedron", "ellipse", "ellipsoid") else box_format
    criterion = loss.create_module(loss_format, "sum")

    @torch.enable_grad()
    def apply_update(pred: Tensor, target: Tensor, learning_rate: float) -> None:
        leaf, weight = pred.detach().requires_grad_(), 2 - iou(pred, target, fmt=box_format)
        total_loss = criterion(convert_boxes(leaf, loss_format), convert_boxes(target, loss_format), weight)
        (gradient,) = torch.autograd.grad(total_loss, leaf)
        if box_format == "cuboid":  # a unit quaternion encodes half the angle, so it would rotate 4 times as far
            gradient[:, 6:] *= 0.25
        pred.sub_(gradient, alpha=learning_rate)
        if box_format == "cuboid":
            pred[:, 6:] /= torch.linalg.vector_norm(pred[:, 6:], dim=1, keepdim=True)

    return apply_update
