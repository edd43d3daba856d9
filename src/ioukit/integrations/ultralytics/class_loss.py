"""A binary cross-entropy for the assigner's soft labels that computes in place.

With few objects, the `(B, A, C)` temporaries of PyTorch's version take longer than the whole assignment.
"""

from typing import Any

import torch
from torch import Tensor, nn


def compute_class_loss(original: Any, logits: Tensor, targets: Tensor) -> Tensor:
    """Return `original(logits, targets)`, in less time if `original` is a plain, unreduced `BCEWithLogitsLoss`."""
    is_plain = type(original) is nn.BCEWithLogitsLoss and original.weight is original.pos_weight is None
    is_supported = logits.dtype is targets.dtype is torch.float32 and not targets.requires_grad
    function = _CrossEntropy.apply if is_plain and original.reduction == "none" and is_supported else original
    losses: Tensor = function(logits, targets)
    return losses


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        context.save_for_backward(logits, targets)
        losses = nn.functional.logsigmoid(logits)  # not `softplus`, so that a target of 0 rounds as in PyTorch
        return torch.sub(logits, losses, out=losses).addcmul_(logits, targets, value=-1)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        logits, targets = context.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the intermediate results
            return (logits.sigmoid() - targets) * grad_output, None
        return logits.sigmoid().sub_(targets).mul_(grad_output), None
