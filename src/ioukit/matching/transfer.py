"""Copies several tensors to the CPU in one transfer, since each transfer synchronizes the device."""

from typing import Any

import torch
from torch import Tensor


def move_to_cpu(first: Any, *others: Any) -> list[Any]:
    """Return the arguments, with CPU copies in place of the tensors that are on the device of `first`."""
    values = [first, *others]
    if not isinstance(first, Tensor) or first.is_cpu:
        return values
    indices = [index for index, x in enumerate(values) if isinstance(x, Tensor) and x.device == first.device]
    indices.sort(key=lambda index: -values[index].element_size())  # keeps each tensor aligned in the buffer
    parts = [values[index].detach()[..., None].view(torch.uint8).flatten() for index in indices]
    for index, part in zip(indices, torch.cat(parts).cpu().split([len(x) for x in parts]), strict=True):
        values[index] = part.view(values[index].dtype).view(values[index].shape)
    return values
