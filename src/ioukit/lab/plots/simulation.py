"""Plots of the simulation's error against the step, the starting position and `n`."""

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from ..experiments.simulation import CASES_PER_POINT, CONVERGENCE_THRESHOLD, TARGET_CENTER, Run, Simulation
from ..experiments.updates import UPDATES
from .style import (
    COLORS,
    add_legend,
    compute_finite_range,
    create_line_charts,
    create_subplot_grid,
    format_title,
    get_line_style,
)

_METRIC_LABELS = {
    "final_error": "summed final error",
    "median_error": "median final error",
    "unconverged": f"fraction of cases above {CONVERGENCE_THRESHOLD}",
}


def draw_figures(result: Simulation) -> dict[str, Figure]:
    """Return the figures of `result`, by name."""
    figures = {"error": _draw_errors(result), "positions": _draw_positions(result)}
    return figures | ({"sweep": _draw_sweep(result)} if result.sweep else {})


def _format_caption(result: Simulation, run: Run) -> str:
    return f"{len(run.point_errors) * CASES_PER_POINT:,} cases of {result.fmt}, with {UPDATES[result.update]}"


def _draw_errors(result: Simulation) -> Figure:
    figure, (linear_axes, log_axes) = create_line_charts(2, 8.6, 3)
    for axes, scale in (linear_axes, "linear"), (log_axes, "log"):
        for index, run in enumerate(result.runs):
            axes.plot(run.errors, label=format_title(run.loss), **get_line_style(index))
        axes.set(xlabel="step", ylabel="error, summed over the cases", yscale=scale)
    linear_axes.set_ylim(bottom=0)
    add_legend(log_axes, log_axes.get_lines())
    figure.suptitle(_format_caption(result, result.runs[0]))
    return figure


def _draw_positions(result: Simulation) -> Figure:
    """Return a figure of the final error at each starting point. 3-D points are projected onto the xy plane."""
    figure, subplots = create_subplot_grid(len(result.runs), 1.9, margin_width=1.2)
    errors = np.array([run.point_errors.numpy() for run in result.runs]).clip(1e-9)
    (minimum, maximum), limits = compute_finite_range(errors), (TARGET_CENTER - 2.2, TARGET_CENTER + 2.2)
    errors, norm = errors.clip(max=maximum * 1.2), LogNorm(minimum / 1.2, maximum * 1.2)
    x, y, marker_area = result.points[:, 0], result.points[:, 1], np.clip(12_000 / len(result.points), 1, 60)
    for axes, run, point_errors in zip(subplots, result.runs, errors, strict=True):
        markers = axes.scatter(x, y, marker_area, point_errors, norm=norm, linewidths=0, rasterized=marker_area < 10)
        axes.plot(TARGET_CENTER, TARGET_CENTER, "+", color=COLORS[5])
        axes.set(title=format_title(run.loss, wrap=True), xlim=limits, ylim=limits, aspect=1)
        axes.set(xticks=range(1, 6), yticks=range(1, 6))
    figure.colorbar(markers, ax=subplots, label="mean final error", shrink=0.8, aspect=30)
    figure.suptitle(_format_caption(result, result.runs[0]), wrap=True)
    figure.supxlabel("starting x", size="medium")
    figure.supylabel("starting y", size="medium")
    return figure


def _draw_sweep(result: Simulation) -> Figure:
    figure, subplots = create_line_charts(3, 8.6, 2.7)
    n_values = [run.loss.options["n"] for run in result.sweep]
    for axes, (metric, label) in zip(subplots, _METRIC_LABELS.items(), strict=True):
        values = [run.metrics[metric] for run in result.sweep]
        axes.plot(n_values, values, "o-", color=COLORS[0], markersize=3.5, clip_on=False)
        axes.set(xlabel="n", ylabel=label, xticks=range(0, 16, 3), xlim=(-1.2, 15.7))
        if metric == "unconverged":
            axes.set_ylim(0, max(*values, 0.01) * 1.05)
        else:
            axes.set_yscale("log")
    first_run = result.sweep[0]
    fixed_options = {name: value for name, value in first_run.loss.options.items() if name != "n"}
    title = format_title(first_run.loss._replace(options=fixed_options))
    figure.suptitle(f"{title} at each n: {_format_caption(result, first_run)}")
    return figure
