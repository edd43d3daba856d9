"""Snapshots, convergence curves and an animation of the descents of `fit`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba, to_rgba_array
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from ..experiments.descents import Descent
from ..experiments.fitting import Fit
from .outlines import compute_outlines
from .style import COLORS, add_legend, create_line_charts, create_subplot_grid, format_title, get_line_style

_SNAPSHOT_STEPS = 0, 10, 50, 100, 200
_MAX_FRAME_COUNT = 60
_MIN_PLOTTED_ERROR = 1e-6
_MAX_SINGLE_BLOCK_ROWS = 7
_MAX_LINES_PER_CHART = 5
_METRIC_TEMPLATES = {"iou": "IoU {:.3f}", "mgiou": "MGIoU {:.3f}", "colliding": "{} colliding"}
_ERROR_LABELS = {"iou": "$1 - $IoU", "mgiou": "$1 - $MGIoU", "colliding": "shapes in collision"}


def draw_figures(result: Fit) -> dict[str, Figure]:
    """Return the figures of `result`, by name."""
    figures = {"snapshots": _draw_snapshots(result), "convergence": _draw_convergence(result)}
    return figures | ({"coordinates": _draw_coordinates(result)} if result.scene == "pair" else {})


def save_animation(result: Fit, path: Path) -> None:
    """Save `result` as a GIF at `path`. The early steps change most, so they get more frames."""
    steps = np.unique(np.rint(np.linspace(0, 1, _MAX_FRAME_COUNT) ** 2 * result.step_count).astype(int)).tolist()
    figure, subplots = create_subplot_grid(len(result.descents), 1.7, margin_width=0.1)
    view_points, views = _collect_view_points(result, steps), []
    for axes, descent, title in zip(subplots, result.descents.values(), _format_titles(result, wrap=True), strict=True):
        views.append(_DescentView(axes, descent, view_points[descent.fmt]))
        axes.set_title(title)
    canvas: Any = FigureCanvasAgg(figure)  # its methods have no type annotations
    step_label, frames = figure.suptitle("step"), []
    canvas.draw()
    figure.set_layout_engine("none")
    step_label.set_text("")
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)  # rendered once, since it dominates the time of a frame
    for step in steps:
        canvas.restore_region(background)
        step_label.set_text(f"step {step:,}")
        for artist in step_label, *(artist for view in views for artist in view.show_step(step)):
            figure.draw_artist(artist)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).quantize(128))
    durations_ms = [600, *[80] * (len(frames) - 2), 1500]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations_ms, loop=0)


class _DescentView:
    """A subplot that shows one step of a descent over its gray target. Its axis limits contain `view_points`."""

    def __init__(self, axes: Axes, descent: Descent, view_points: Tensor) -> None:
        self.descent = descent
        *batch_shape, self.face_count = compute_outlines(descent.trajectory[0], descent.fmt).shape[:-2]
        self.alpha = alpha = 0.3 / self.face_count**0.8  # the projected faces of a 3-D shape overlap
        if descent.target is not None:
            target = compute_outlines(descent.target, descent.fmt).tolist()
            axes.add_collection(PolyCollection(target, fc=to_rgba("0.3", alpha), ec="0.45", lw=0.6, joinstyle="round"))
        self.polygons = PolyCollection([], lw=0.35 if batch_shape and self.face_count > 1 else 0.9, joinstyle="round")
        axes.add_collection(self.polygons)
        low, high = view_points[view_points.isfinite().all(1)].aminmax(dim=0)
        (x, y), half_width = ((low + high) / 2).tolist(), (high - low).max().item() * 0.6
        xlim, ylim = (x - half_width, x + half_width), (y - half_width * 1.1, y + half_width * 0.9)
        axes.set(xlim=xlim, ylim=ylim, aspect=1, xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="0.85")
        self.text = axes.text(0.97, 0.02, "", transform=axes.transAxes, ha="right", va="bottom", size=6.5, color="0.25")

    def show_step(self, step: int) -> tuple[Artist, ...]:
        """Update the subplot to `step`, and return the artists that changed."""
        descent = self.descent
        self.polygons.set_verts(compute_outlines(descent.trajectory[step], descent.fmt).flatten(0, -3).tolist())
        collision_mask = [False] if descent.collision_mask is None else descent.collision_mask[step].tolist()
        colors = [COLORS[5 if is_colliding else 0] for is_colliding in collision_mask for _ in range(self.face_count)]
        self.polygons.set(edgecolor=colors, facecolor=to_rgba_array(colors, self.alpha * 0.7))
        self.text.set_text(_METRIC_TEMPLATES[descent.metric_name].format(descent.metric_values[step].item()))
        return self.polygons, self.text


def _collect_view_points(result: Fit, steps: list[int]) -> dict[str, Tensor]:
    """Return the vertices drawn at `steps`, by format, so that descents in one format share their axis limits."""
    points = defaultdict[str, list[Tensor]](list)
    for descent in result.descents.values():
        for shapes in descent.trajectory[steps], descent.target:
            if shapes is not None:
                points[descent.fmt].append(compute_outlines(shapes, descent.fmt).reshape(-1, 2))
    return {fmt: torch.cat(tensors) for fmt, tensors in points.items()}


def _format_titles(result: Fit, *, wrap: bool) -> list[str]:
    separator = "\n" if wrap else ", "
    return [
        format_title(descent.loss, wrap=wrap) + (separator + descent.fmt if result.scene == "shapes" else "")
        for descent in result.descents.values()
    ]


def _draw_snapshots(result: Fit) -> Figure:
    """Return a figure with a row of snapshots per descent. Many rows are split into two blocks, to fit a page."""
    steps = [*(step for step in _SNAPSHOT_STEPS if step < result.step_count), result.step_count]
    block_count = 2 if len(result.descents) > _MAX_SINGLE_BLOCK_ROWS else 1
    row_count, size = math.ceil(len(result.descents) / block_count), 1.5 if block_count == 1 else 1
    width, height = block_count * (len(steps) * size + 0.5), row_count * size + 0.3
    figure, view_points = Figure(figsize=(width, height)), _collect_view_points(result, steps)
    titles = _format_titles(result, wrap=True)
    for index, descent in enumerate(result.descents.values()):
        block, row = divmod(index, row_count)
        for column, step in enumerate(steps):
            left, bottom = block * width / block_count + 0.45 + column * size, (row_count - 1 - row) * size + 0.05
            axes = figure.add_axes((left / width, bottom / height, 0.96 * size / width, 0.96 * size / height))
            _DescentView(axes, descent, view_points[descent.fmt]).show_step(step)
            axes.set_title(f"step {step:,}" if row == 0 else "")
            axes.set_ylabel(titles[index] if column == 0 else "", size=8 if block_count == 1 else 7)
    return figure


def _draw_convergence(result: Fit) -> Figure:
    def get_series(descent: Descent) -> list[Tensor]:
        values = descent.metric_values
        return [descent.loss_values, values if result.scene == "crowd" else (1 - values).clamp(min=_MIN_PLOTTED_ERROR)]

    error_labels = dict.fromkeys(_ERROR_LABELS[descent.metric_name] for descent in result.descents.values())
    figure = _draw_step_charts(result, ["loss", ", or else ".join(error_labels)], get_series)
    figure.axes[1].set_yscale("linear" if result.scene == "crowd" else "log")
    return figure


def _draw_coordinates(result: Fit) -> Figure:
    figure = _draw_step_charts(result, "xywh", lambda descent: descent.trajectory.unbind(1))
    target = next(iter(result.descents.values())).target
    assert target is not None
    for axes, target_value in zip(figure.axes, cycle(target.tolist())):
        axes.axhline(target_value, color="0.8", linewidth=3, zorder=1.6)
    return figure


def _draw_step_charts(result: Fit, ylabels: Sequence[str], get_series: Callable[[Descent], Sequence[Tensor]]) -> Figure:
    """Return a figure of `get_series(descent)` against the step, with a column of charts for each of `ylabels`.

    A row has only a few descents, because each one oscillates near the target and would hide the others.
    """
    descents, titles = list(result.descents.values()), _format_titles(result, wrap=result.scene == "pair")
    row_count, column_count = math.ceil(len(descents) / _MAX_LINES_PER_CHART), len(ylabels)
    figure, subplots = create_line_charts(column_count, 6.4 + 1.1 * column_count, 0.7 + 2 * row_count, row_count)
    for row, indices in enumerate(np.array_split(range(len(descents)), row_count)):
        row_subplots = subplots[row * column_count : (row + 1) * column_count]
        for line_index, index in enumerate(indices):
            for axes, values in zip(row_subplots, get_series(descents[index]), strict=True):
                axes.plot(values, label=titles[index], linewidth=0.9, **get_line_style(line_index))
        for axes, top_axes, ylabel in zip(row_subplots, subplots, ylabels, strict=False):
            axes.set(xlabel="step" if row == row_count - 1 else "", ylabel=ylabel)
            axes.sharey(top_axes)
        add_legend(row_subplots[-1], row_subplots[-1].get_lines())
    figure.suptitle(result.describe())
    return figure
