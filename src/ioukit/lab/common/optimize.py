"""Adam with a cosine learning rate schedule."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def create_adam_step(parameters: Iterable[Tensor], learning_rate: float, step_count: int) -> Callable[[Tensor], None]:
    """Return a function that backpropagates a scalar loss and updates `parameters` by one step of Adam.

    The learning rate decays from `learning_rate` to 0 over `step_count` calls, on a cosine schedule.
    """
    optimizer = torch.optim.Adam(parameters, learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)

    def apply_step(loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    return apply_step
