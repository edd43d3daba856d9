"""Scatter plots of each kind's similarity against the exact IoU."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from ..experiments.correlation import Correlation, Scatter
from .style import COLORS, create_subplot_grid, format_title

_MAX_MARKER_COUNT = 10_000


def draw_figures(result: Correlation) -> dict[str, Figure]:
    """Return a figure per format of `result`, or one figure of all formats if it has a single kind."""
    first = result.scatters[0]
    pairs = f"{len(first.exact_iou):,} {'random ' if result.is_random else ''}pairs"
    if len(result.scatters) > 1 and all(scatter.loss == first.loss for scatter in result.scatters):
        titles = [scatter.fmt for scatter in result.scatters]
        return {"formats": _draw_scatters(result.scatters, titles, format_title(first.loss), f"{pairs} of each format")}
    figures = {}
    for fmt in dict.fromkeys(scatter.fmt for scatter in result.scatters):
        scatters = [scatter for scatter in result.scatters if scatter.fmt == fmt]
        titles = [format_title(scatter.loss, wrap=True) for scatter in scatters]
        figures[fmt] = _draw_scatters(scatters, titles, "similarity", f"{pairs} of {fmt}")
    return figures


def _draw_scatters(scatters: Sequence[Scatter], titles: Sequence[str], ylabel: str, caption: str) -> Figure:
    figure, subplots = create_subplot_grid(len(scatters), 1.7, sharey=False)
    for axes, scatter, title in zip(subplots, scatters, titles, strict=True):
        stride = len(scatter.exact_iou) // _MAX_MARKER_COUNT + 1
        x, y = scatter.exact_iou[::stride], scatter.similarity[::stride]
        axes.plot([0, 1], [0, 1], color="0.6", linewidth=0.6, linestyle="--", zorder=3)
        alpha = min(1, max(0.1, 600 / len(x)))
        axes.plot(x, y, ".", color=COLORS[0], markersize=3, markeredgewidth=0, alpha=alpha, rasterized=True)
        axes.set(title=title, xlim=(-0.04, 1.04), xticks=[0, 0.5, 1], box_aspect=1)
        axes.locator_params("y", nbins=3, steps=[1, 2, 5, 10])
        annotation = "$\\rho$ = {spearman:.3f}\n$\\tau$ = {kendall:.3f}".format_map(scatter.metrics)
        axes.text(0.98, 0.03, annotation, transform=axes.transAxes, ha="right", va="bottom", size=7)
    figure.suptitle(f"{caption}, with Spearman's $\\rho$ and Kendall's $\\tau$", wrap=True)
    figure.supxlabel("exact IoU", size="medium")
    figure.supylabel(ylabel, size="medium")
    return figure
