"""The Matplotlib style and the layouts that all plots share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from ..common.loss_spec import LossSpec

# Based on Okabe and Ito's colorblind-safe palette.
COLORS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#222222"
_LINE_STYLES = "-", (0, (4, 1.5)), (0, (1, 1)), "-."
_RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.xmargin": 0,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.wspace": 0.04,
    "grid.color": "0.92",
    "lines.linewidth": 1.3,
    "legend.frameon": False,
    "legend.handlelength": 2.4,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
}


@contextmanager
def use_paper_style() -> Iterator[None]:
    """Apply Matplotlib settings for print within the context."""
    with matplotlib.rc_context(_RC_PARAMS):
        yield


def get_line_style(index: int) -> dict[str, Any]:
    """Return the color and dash pattern of the line at `index`, as keyword arguments of `Axes.plot`."""
    style_index, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": _LINE_STYLES[style_index % len(_LINE_STYLES)]}


def format_title(loss: LossSpec, *, wrap: bool = False) -> str:
    """Return the title of `loss`, on two lines if it is long and `wrap` is set.

    A custom kind's name is arbitrary text, so `$` is escaped to disable mathtext.
    """
    text = loss.title.replace("$", r"\$").replace("(alpha =", "(\N{GREEK SMALL LETTER ALPHA} =")
    return text.replace(" (", "\n(", 1) if wrap and len(text) > 22 else text


def compute_finite_range(values: ArrayLike) -> tuple[float, float]:
    """Return the minimum and maximum of the finite `values`, or (1, 1) if a custom kind returned only NaN."""
    finite_values = np.ma.masked_invalid(values).compressed()
    return (float(finite_values.min()), float(finite_values.max())) if finite_values.size else (1, 1)


def create_line_charts(column_count: int, width: float, height: float, row_count: int = 1) -> tuple[Figure, list[Axes]]:
    """Return a figure of `width` by `height` inches and its subplots, with grid lines, in row-major order."""
    figure = Figure(figsize=(width, height), layout="constrained")
    subplots = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for axes in subplots:
        axes.grid()
    return figure, subplots


def create_subplot_grid(
    count: int, subplot_size: float = 1.6, margin_width: float = 0.5, sharey: bool = True
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `count` square subplots of `subplot_size` inches, in balanced rows.

    `margin_width` is the inches added for labels and a color bar. Only the bottom subplots have x tick labels and,
    with `sharey`, only the left ones have y tick labels.
    """
    max_column_count = 6 if count > 12 else 4 if count > 6 else 3
    row_count = math.ceil(count / max_column_count)
    column_count, subplot_size = math.ceil(count / row_count), subplot_size * (1.5 if count < 3 else 1)
    width, height = column_count * subplot_size + margin_width, row_count * (subplot_size + 0.1) + 0.6
    figure = Figure(figsize=(width, height), layout="constrained")
    subplots = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for index, axes in enumerate(subplots):
        axes.tick_params(labelbottom=index + column_count >= count, labelleft=index % column_count == 0 or not sharey)
    return figure, subplots


def add_legend(axes: Axes, lines: Sequence[Any], **options: Any) -> None:
    """Add a legend of `lines` to the right of `axes`. `options` are passed to `Axes.legend`."""
    labels = [line.get_label() for line in lines]  # passed explicitly, or Matplotlib drops those that start with `_`
    axes.legend(lines, labels, loc="center left", bbox_to_anchor=(1.02, 0.5), **options)
