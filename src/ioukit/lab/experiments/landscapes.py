"""Loss landscapes: each loss as a function of the IoU, and of the prediction's position, size and angle."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ... import backend, get_format_info, list_formats
from ..common.loss_spec import KindsArgument, LossSpec, parse_losses
from ..common.random_shapes import convert_rotated_boxes, is_axis_aligned
from ..common.result import Summary, Table, track_progress

_N_IOU_SWEEP = [f"n-iou:n={n}" for n in (-0.9, -0.75, -0.5, -0.25, *range(16))]
_DEFAULT_KINDS = [*_N_IOU_SWEEP, "iou", "dice", "alpha-iou:alpha=0.5", "alpha-iou:alpha=3", "riou"]

TARGET = torch.tensor([0, 0, 2, 1, 0], dtype=torch.float64)  # in cxcywh_rad
# Excludes 0 and 1, where the intersection is not differentiable.
IOUS = (torch.arange(201, dtype=torch.float64) / 200).clamp(1e-9, 1 - 1e-9)
_create_axis = partial(torch.linspace, steps=81, dtype=torch.float64)
# The names and values of each heatmap's horizontal and vertical axis.
HEATMAP_AXES = {
    "position": {"x": _create_axis(-3, 3), "y": _create_axis(-3, 3)},
    "size": {"width": _create_axis(0.05, 4.05), "height": _create_axis(0.05, 4.05)},
    "angle": {"degrees": _create_axis(-90, 90), "log2_aspect": _create_axis(-3, 3)},
}


@dataclass
class Landscape:
    """The curves and heatmaps of one loss."""

    loss: LossSpec
    values: Tensor  # at `IOUS`
    gradient: Tensor  # with respect to the IoU
    heatmaps: dict[str, Tensor]  # a row per value of the vertical axis; no "angle" for axis-aligned kinds


@dataclass
class Curves:
    """The result of `curves`."""

    landscapes: list[Landscape]

    def describe(self) -> str:
        return "Loss and gradient against the IoU, for a 2 x 1 box shifted along x from an identical target"

    def summary(self) -> Summary:
        return {
            landscape.loss.name: {
                f"{name}_at_{iou}": float(np.interp(iou, IOUS, column))
                for name, column in (("loss", landscape.values), ("gradient", landscape.gradient))
                for iou in (0.1, 0.5, 0.9)
            }
            for landscape in self.landscapes
        }

    def tables(self) -> dict[str, Table]:
        tables: dict[str, Table] = {
            "loss": {"IoU": IOUS, **{landscape.loss.name: landscape.values for landscape in self.landscapes}},
            "gradient": {"IoU": IOUS, **{landscape.loss.name: landscape.gradient for landscape in self.landscapes}},
        }
        for name, axes in HEATMAP_AXES.items():
            if landscapes := self.filter_by_heatmap(name):
                coordinates = {axis: grid.flatten() for axis, grid in zip(axes, _create_grid(name), strict=True)}
                values = {landscape.loss.name: landscape.heatmaps[name].flatten() for landscape in landscapes}
                tables[name] = coordinates | values
        return tables

    def filter_by_heatmap(self, name: str) -> list[Landscape]:
        """Return the landscapes that have the heatmap `name`."""
        return [landscape for landscape in self.landscapes if name in landscape.heatmaps]


@backend("eager")  # too few pairs to amortize compiling a kernel per kind
def curves(kinds: KindsArgument | None = None, *, fmt: str | None = None) -> Curves:
    """Return each loss as a function of the IoU, and of a prediction's position, size and angle, for a 2 x 1 target.

    Args:
        kinds: Such as `"iou,n-iou:n=5"`. The default is the N-IoU family, IoU, Dice, Alpha-IoU and RIoU.
        fmt: The format of the shapes. The default is, for each kind and plot, the simplest format that supports both.
    """
    formats = [get_format_info(fmt).name] if fmt else list_formats()
    losses = parse_losses(_DEFAULT_KINDS if kinds is None else kinds)
    supported_formats = {loss.name: loss.filter_formats(formats) for loss in losses}
    return Curves([_compute_landscape(loss, supported_formats[loss.name]) for loss in track_progress(losses, "kinds")])


@torch.enable_grad()
def _compute_landscape(loss: LossSpec, formats: list[str]) -> Landscape:
    compute_losses = partial(_compute_losses, loss, formats[0])
    ious = IOUS.clone().requires_grad_()
    values = compute_losses(x=TARGET[2] * (1 - ious) / (1 + ious))
    (gradient,) = torch.autograd.grad(values.sum(), ious)
    (x, y), (w, h), (degrees, log2_aspect) = map(_create_grid, HEATMAP_AXES)
    heatmaps = {"position": compute_losses(x=x, y=y), "size": compute_losses(w=w, h=h)}
    if rotated_formats := [fmt for fmt in formats if not is_axis_aligned(fmt)]:
        mean_size, sqrt_aspect = TARGET[2:4].prod().sqrt(), 2 ** (log2_aspect / 2)
        w, h = mean_size * sqrt_aspect, mean_size / sqrt_aspect
        heatmaps["angle"] = _compute_losses(loss, rotated_formats[0], w=w, h=h, angle=degrees.deg2rad())
    return Landscape(loss, values.detach(), gradient, heatmaps)


def _create_grid(name: str) -> Iterable[Tensor]:
    return torch.meshgrid(*HEATMAP_AXES[name].values(), indexing="xy")


def _compute_losses(loss: LossSpec, fmt: str, **overrides: Tensor) -> Tensor:
    """Return the losses of predictions that equal `TARGET` except for the coordinates in `overrides`."""
    coordinates = dict(zip(("x", "y", "w", "h", "angle"), TARGET, strict=True)) | overrides
    pred = torch.stack(torch.broadcast_tensors(*coordinates.values()), -1)
    criterion = loss.create_module(fmt, "none").eval()
    values: Tensor = criterion(convert_rotated_boxes(pred, fmt), convert_rotated_boxes(TARGET, fmt))
    return values
