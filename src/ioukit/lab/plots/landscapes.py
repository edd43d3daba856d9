"""Curves of each loss against the IoU, and heatmaps over the prediction's position, size and angle."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..experiments.landscapes import HEATMAP_AXES, IOUS, Curves, Landscape
from .style import (
    add_legend,
    compute_finite_range,
    create_line_charts,
    create_subplot_grid,
    format_title,
    get_line_style,
)

_MIN_SWEEP_SIZE = 6
_AXIS_LABELS = {
    "position": ("offset in x", "offset in y"),
    "size": ("width", "height"),
    "angle": ("angle, degrees", r"$\log_2$(width / height)"),
}
_GRADIENT_LABEL = r"$-\,\partial\,$loss$\,/\,\partial\,$IoU"


def draw_figures(result: Curves) -> dict[str, Figure]:
    """Return the figures of `result`, by name."""
    figures = {"curves": _draw_curves(result.landscapes)}
    for name in HEATMAP_AXES:
        if landscapes := result.filter_by_heatmap(name):
            figures[name] = _draw_heatmaps(landscapes, name)
    return figures


def _draw_curves(landscapes: Sequence[Landscape]) -> Figure:
    """Return a figure of the losses and their gradients.

    A parameter sweep (one kind with many option values) has its own row and is repeated in gray behind the others.
    """
    ((kind, count),) = Counter(landscape.loss.kind for landscape in landscapes).most_common(1)
    sweep = [landscape for landscape in landscapes if landscape.loss.kind == kind and count >= _MIN_SWEEP_SIZE]
    others = [landscape for landscape in landscapes if not sweep or landscape.loss.kind != kind]
    row_count = bool(sweep) + bool(others)
    figure, subplots = create_line_charts(2, 8.6, 2.9 * row_count, row_count)
    if sweep:
        colors = colormaps["viridis"](np.linspace(0, 0.92, len(sweep)))
        lines = [
            _plot_landscape(subplots[:2], landscape, color=color, linewidth=1)
            for landscape, color in zip(sweep, colors, strict=True)
        ]
        add_legend(subplots[1], lines, ncols=1 + (count > 14), fontsize=6.5, handlelength=1.4, columnspacing=1)
    if others:
        for landscape in sweep:
            _plot_landscape(subplots[-2:], landscape, color="0.85", linewidth=0.6)
        lines = [_plot_landscape(subplots[-2:], landscape, **get_line_style(i)) for i, landscape in enumerate(others)]
        add_legend(subplots[-1], lines)
    gradient_limits = _compute_gradient_limits(landscapes)
    for loss_axes, gradient_axes in zip(subplots[::2], subplots[1::2], strict=True):
        loss_axes.set(xlabel="IoU", ylabel="loss", xlim=(0, 1))
        gradient_axes.set(xlabel="IoU", ylabel=_GRADIENT_LABEL, xlim=(0, 1), ylim=gradient_limits)
    return figure


def _compute_gradient_limits(landscapes: Sequence[Landscape]) -> tuple[float, float]:
    """Return the y limits. Some gradients are unbounded near IoU 0 or 1, so those at IoU 0.1 to 0.9 set a cap."""
    gradients = np.array([-landscape.gradient.numpy() for landscape in landscapes])
    minimum, maximum = compute_finite_range(gradients)
    is_interior = ((IOUS >= 0.1) & (IOUS <= 0.9)).numpy()
    cap = 2 * compute_finite_range(abs(gradients[:, is_interior]))[1] or 1
    return 1.05 * np.clip(minimum, -cap, 0), 1.05 * np.clip(maximum, cap / 2, cap)


def _plot_landscape(subplots: Sequence[Axes], landscape: Landscape, **style: Any) -> Line2D:
    loss_axes, gradient_axes = subplots
    loss_axes.plot(IOUS, landscape.values, **style)
    return gradient_axes.plot(IOUS, -landscape.gradient, label=format_title(landscape.loss), **style)[0]


def _draw_heatmaps(landscapes: Sequence[Landscape], name: str) -> Figure:
    figure, subplots = create_subplot_grid(len(landscapes), 1.45, margin_width=1.2)
    heatmaps = np.array([landscape.heatmaps[name].numpy() for landscape in landscapes])
    minimum, maximum = compute_finite_range(heatmaps)
    levels = MaxNLocator(20).tick_values(min(minimum, 0), maximum or 1)
    for axes, landscape, heatmap in zip(subplots, landscapes, heatmaps, strict=True):
        contours = axes.contourf(*HEATMAP_AXES[name].values(), heatmap, levels, cmap="viridis")
        axes.set(title=format_title(landscape.loss, wrap=True), box_aspect=1)
        if name == "angle":
            axes.set_xticks([-60, 0, 60])
    figure.colorbar(contours, ax=subplots, label="loss", shrink=0.8, aspect=30, ticks=MaxNLocator(6))
    figure.suptitle(f"Loss over the prediction's {name}, for a 2 $\\times$ 1 target")
    figure.supxlabel(_AXIS_LABELS[name][0], size="medium")
    figure.supylabel(_AXIS_LABELS[name][1], size="medium")
    return figure
