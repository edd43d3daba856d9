"""Box decoding and matching that torchvision's detectors share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..config import LossConfig, OverlapFunction


def decode_boxes(coder: Any, deltas: Tensor, anchors: Tensor) -> Tensor:
    """Return the boxes that `coder` decodes from `deltas` and `anchors`, in at least float32.

    A coder computes in the dtype of `deltas`, and bfloat16 has a resolution of 4 pixels above 512.
    """
    decode: Callable[[Tensor, Tensor], Tensor] = getattr(coder, "decode_single", coder.decode)  # FCOS has only `decode`
    return decode(deltas.to(torch.promote_types(deltas.dtype, torch.float32)), anchors)


@dataclass
class BoxOps:  # pickled by name: do not rename or move
    """Replaces the module `torchvision.ops.boxes` in a method that assigns targets."""

    overlap: OverlapFunction

    def box_iou(self, targets: Tensor, anchors: Tensor) -> Tensor:
        return self.overlap(anchors, targets).T


def build_box_ops(config: LossConfig) -> BoxOps | None:
    """Return the `BoxOps` for `config.matcher`, or None if there is no matcher."""
    overlap = config.build_overlap("xyxy")
    return None if overlap is None else BoxOps(overlap)
