"""The demo's plot. Requires the `plot` extra."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from ... import convert
from ..demo import DemoResult

_MAX_BOX_COUNT = 40


def save_plot(results: Sequence[DemoResult], image_ids: Sequence[str], path: Path) -> None:
    """Save to `path` the boxes of each of `results` on one image, and its convergence on all images.

    `image_ids` has one id per box. The image with the most boxes is shown.
    """
    ((shown_image_id, _),) = Counter(image_ids).most_common(1)
    indices = [index for index, image_id in enumerate(image_ids) if image_id == shown_image_id][:_MAX_BOX_COUNT]
    figure = Figure(figsize=(14, 8), layout="constrained")
    subplots = figure.subplot_mosaic("01c;23c", width_ratios=[1, 1, 0.8])
    convergence_axes = subplots["c"]
    for index, result in enumerate(results):
        axes, color = subplots[str(index)], f"C{index}"
        _draw_boxes(axes, result.target[indices], result.fmt, label="ground truth", color="0.85", linewidth=0)
        _draw_boxes(axes, result.start[indices], result.fmt, label="start", color="0.5", fill=False, linestyle=":")
        _draw_boxes(axes, result.end[indices], result.fmt, label="fitted", color=color, fill=False, linewidth=1.3)
        axes.set_title(f"{result.name}: mean IoU {result.mean_ious[0]:.2f} to {result.mean_ious[-1]:.4f}")
        axes.set_aspect("equal", adjustable="datalim")
        axes.autoscale()
        axes.invert_yaxis()
        convergence_axes.semilogy([max(1 - iou, 1e-7) for iou in result.mean_ious], color=color, label=result.name)
    figure.legend(handles=subplots["0"].patches[:: len(indices)], loc="outside lower left", ncols=3, frameon=False)
    convergence_axes.set(title=f"All {len(image_ids):,} boxes", xlabel="step", ylabel="1 - mean IoU")
    convergence_axes.legend()
    figure.savefig(path, dpi=110)


def _draw_boxes(axes: Axes, boxes: Tensor, fmt: str, **style: Any) -> None:
    for x, y, w, h, angle in convert(boxes, fmt, "cxcywh_deg").tolist():
        axes.add_patch(Rectangle((x - w / 2, y - h / 2), w, h, angle=angle, rotation_point="center", **style))
