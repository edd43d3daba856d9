"""The demo's optimization: perturbs ground-truth boxes and regresses them back with several losses."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .. import convert, current_backend, iou, iou_loss
from ..datasets import read_annotations
from .common.optimize import create_adam_step

STEP_COUNT = 200
_LEARNING_RATE = 0.03
_LOSSES = (  # display name, kind and format
    ("CIoU", "ciou", "cxcywh"),
    ("N-CIoU", "n-ciou", "cxcywh"),
    ("MGIoU", "mgiou", "cxcywh_rad"),
    ("Exact rotated IoU", "iou", "cxcywh_rad"),
)


class GroundTruth(NamedTuple):
    boxes: Tensor  # (N, 5), in cxcywh_rad
    image_ids: list[str]  # one per box
    source_format: str
    notes: Sequence[str] = ()


class DemoResult(NamedTuple):
    """The regression of all boxes with one loss."""

    name: str
    fmt: str
    target: Tensor
    start: Tensor
    end: Tensor
    mean_ious: list[float]  # before each step, and after the last
    min_iou: float  # after the last step
    seconds: float
    backend: str


def create_default_scene() -> GroundTruth:
    """Return 28 rotated boxes along a spiral."""
    angles = (torch.arange(28.0) + 2).sqrt() * 3
    sizes = torch.tensor([30, 14]) + torch.rand(28, 2, generator=torch.Generator().manual_seed(0)) * 14
    centers = torch.stack([angles.cos(), angles.sin()], 1) * angles[:, None] * 11
    return GroundTruth(torch.cat([centers, sizes, angles[:, None] + math.pi / 2], 1), ["scene"] * 28, "cxcywh_rad")


def read_ground_truth(path: Path, fmt: str | None = None) -> GroundTruth:
    """Return the boxes of the annotations at `path`. `fmt` is the format of a JSON `bbox`, inferred by default."""
    file = read_annotations(path, fmt=fmt)
    if not len(file.shapes):
        raise ValueError(f"{path} contains no boxes")
    boxes = convert(torch.from_numpy(file.shapes), file.fmt, "cxcywh_rad")
    return GroundTruth(boxes, [str(image) for image in file.images.shape_ids], file.fmt, file.notes)


def fit_boxes(boxes: Tensor) -> Iterator[DemoResult]:
    """Yield each loss's result on the `cxcywh_rad` `boxes`. Axis-aligned losses regress their enclosing boxes."""
    noise = torch.rand(boxes.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    perturbation = noise * torch.tensor([0.35, 0.35, 0.5, 0.5, 0.4])
    for name, kind, fmt in _LOSSES:
        target = (_compute_enclosing_boxes(boxes) if fmt == "cxcywh" else boxes).float()
        start = _apply_offsets(target, perturbation[:, : target.shape[1]])
        _optimize_offsets(start, target, kind, fmt, step_count=1)  # warm-up: the first call compiles
        end, mean_ious, seconds = _optimize_offsets(start, target, kind, fmt, STEP_COUNT)
        final_ious = iou(end, target, fmt=fmt)
        mean_ious.append(final_ious.mean().item())
        yield DemoResult(name, fmt, target, start, end, mean_ious, final_ious.min().item(), seconds, current_backend())


def _optimize_offsets(
    start: Tensor, target: Tensor, kind: str, fmt: str, step_count: int
) -> tuple[Tensor, list[float], float]:
    """Return the final boxes, the mean IoU before each step, and the seconds taken, excluding that metric.

    The parameters are offsets from `start`, as a detector predicts offsets from its anchors.
    """
    offsets = torch.zeros_like(start, requires_grad=True)
    apply_step = create_adam_step([offsets], _LEARNING_RATE, step_count)
    mean_ious, seconds = [], 0.0
    for _ in range(step_count):
        start_time = time.perf_counter()
        pred = _apply_offsets(start, offsets)
        apply_step(iou_loss(pred, target, kind, fmt=fmt, reduction="sum"))
        seconds += time.perf_counter() - start_time
        mean_ious.append(iou(pred.detach(), target, fmt=fmt).mean().item())
    return _apply_offsets(start, offsets.detach()), mean_ious, seconds


def _apply_offsets(boxes: Tensor, offsets: Tensor) -> Tensor:
    """Return `boxes` with `offsets` applied: relative shifts along the box axes, log scales, and an angle."""
    size, angle = boxes[:, 2:4], boxes[:, 4:]
    shift = offsets[:, :2] * size
    if angle.shape[1]:
        shift = shift * angle.cos() + shift.flip(1) * angle.sin() * torch.tensor([-1, 1])
    return torch.cat([boxes[:, :2] + shift, size * offsets[:, 2:4].exp(), angle + offsets[:, 4:]], 1)


def _compute_enclosing_boxes(boxes: Tensor) -> Tensor:
    size, angle = boxes[:, 2:4], boxes[:, 4:]
    return torch.cat([boxes[:, :2], size * angle.cos().abs() + size.flip(1) * angle.sin().abs()], 1)
