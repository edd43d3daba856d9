"""The box loss that every adapter installs. Pickled models name this module, so it cannot be renamed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import IoULoss


@dataclass
class BoxLoss:  # pickled by name: do not rename or move
    """An `IoULoss` times `gain`. It is not an `nn.Module`, so it adds no key to a model's state dict."""

    criterion: IoULoss
    gain: float

    def compute_sum(self, pred: Tensor, target: Tensor, weight: Tensor | None = None, *, training: bool) -> Tensor:
        """Return `gain` times the sum of `weight * loss` over the `(N, k)` boxes `pred` and `target`.

        Wise-IoU's running mean is updated only if `training`. Under `torch.distributed`, every rank must then make
        the same number of calls, with empty tensors if it has no pairs.
        """
        if self.criterion.running_mean is not None:
            self.criterion.train(training).to(pred.device)
        mean: Tensor = self.criterion(pred, target, weight)  # Focal-EIoU normalizes its weights only for a mean
        return mean * (self.gain * len(pred))


@dataclass
class StepLoss:
    """A `BoxLoss` for one step, in which only the first call updates Wise-IoU's mean.

    The number of calls can differ between ranks: one without ground truth makes no denoising calls, for example.
    """

    box_loss: BoxLoss
    training: bool
    was_called: bool = False

    def compute_sum(self, pred: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        is_first, self.was_called = not self.was_called, True
        return self.box_loss.compute_sum(pred, target, weight, training=self.training and is_first)

    def synchronize_if_skipped(self, device: torch.device) -> None:
        """Join Wise-IoU's `all_reduce` if the framework made no call, as some do for a batch without ground truth."""
        if not self.was_called and self.box_loss.criterion.running_mean is not None:
            self.compute_sum(*torch.empty(2, 0, device=device))


def __getattr__(name: str) -> type:
    """Resolve `Choice`, the name under which ioukit 0.1.0 pickled a `LossConfig` in the callbacks of a `YOLO`."""
    if name != "Choice":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .config import LossConfig  # `config` imports this module

    return LossConfig
