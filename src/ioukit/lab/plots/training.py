"""Plots of a loss comparison's validation mAP against the epoch."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..training.results import METRIC_LABELS, Comparison
from .style import add_legend, create_line_charts, format_title, get_line_style


def draw_figures(result: Comparison) -> dict[str, Figure]:
    """Return the figures of `result`, by name."""
    figure, subplots = create_line_charts(3, 8.6, 2.8)
    epochs = np.arange(1, result.epoch_count + 1)
    for axes, metric in zip(subplots, ("ap", "ap50", "ap75"), strict=True):
        for index, trial in enumerate(result.trials):
            curves, style = trial.get_curves(metric), get_line_style(index)
            axes.plot(epochs, curves.mean(0), label=format_title(trial.loss), marker=".", markersize=3, **style)
            axes.fill_between(epochs, curves.min(0), curves.max(0), color=style["color"], alpha=0.15, linewidth=0)
        axes.set(xlabel="epoch", ylabel=f"{METRIC_LABELS[metric]}, %", ylim=(0, None), xlim=(0, len(epochs) * 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    add_legend(subplots[-1], subplots[-1].get_lines())
    figure.suptitle(f"{result.model}: mean and range over the seeds", parse_math=False)
    return {"curves": figure}
