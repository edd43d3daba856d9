"""Plots that explain an evaluation: precision-recall and F1 curves, the confusion matrix, and TIDE's errors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from ... import Evaluation
from ...evaluation import ConfusionMatrix, ErrorBreakdown, PrecisionRecallCurve
from ..common.result import track_progress
from .fonts import find_font_families, format_label
from .style import COLORS, add_legend, create_line_charts, get_line_style, use_paper_style

_MAX_COLORED_CURVES = 6  # the last of `COLORS` is for all classes together
_MAX_CURVE_POINTS = 400
_MAX_MATRIX_CLASSES = 100
_MAX_ANNOTATED_CLASSES = 25
_POOLED_STYLE: dict[str, Any] = {"color": COLORS[-1], "linewidth": 2, "zorder": 3}


class EvaluationPlots:
    """Draws `evaluation`, whose labels have `class_names`. `threshold` describes its lowest IoU threshold."""

    def __init__(self, evaluation: Evaluation, class_names: Mapping[Any, str], threshold: str) -> None:
        self._evaluation, self._threshold = evaluation, threshold
        self._font_families, missing_characters = find_font_families("".join(class_names.values()))
        self._names = {label: format_label(name, missing_characters) for label, name in class_names.items()}

    def save_figures(
        self, confusion: ConfusionMatrix, errors: ErrorBreakdown | None, output_directory: Path, suffix: str
    ) -> None:
        """Save each figure as `NAME.SUFFIX`. Without scores there are no `errors` and no curves."""
        with use_paper_style(), matplotlib.rc_context({"font.family": self._font_families, "text.parse_math": False}):
            for name, figure in track_progress(self.draw_figures(confusion, errors).items(), "plots"):
                figure.savefig(output_directory / f"{name}.{suffix}")

    def draw_figures(self, confusion: ConfusionMatrix, errors: ErrorBreakdown | None) -> dict[str, Figure]:
        if errors is None:
            return {"confusion_matrix": self._draw_confusion_matrix(confusion, "")}
        curves, pooled = self._evaluation.compute_curves(), self._evaluation.compute_pooled_curve()
        curves = {label: curve for label, curve in curves.items() if self._evaluation.object_counts[label]}
        best = pooled.find_best_f1()
        return {
            "precision_recall": self._draw_precision_recall(curves, pooled),
            "f1": self._draw_f1(curves, pooled),
            "confusion_matrix": self._draw_confusion_matrix(
                confusion, f", scores of at least {best.score_threshold:.3g}" if best.f1 > 0 else ""
            ),
            "errors": self._draw_errors(errors),
        }

    def _draw_precision_recall(self, curves: dict[Any, PrecisionRecallCurve], pooled: PrecisionRecallCurve) -> Figure:
        # The legend has the AP at the curves' threshold, if the evaluation has that metric.
        percentages = {f"{100 * thresholds[0]:.10g}" for thresholds in self._evaluation.iou_thresholds.values()}
        metric = f"map_{','.join(percentages)}"
        metric = metric if metric in self._evaluation.metrics else "map"
        figure, axes = self._draw_curves(
            {label: _trace_envelope(curve) for label, curve in curves.items()},
            _trace_envelope(pooled),
            {label: self._evaluation.class_metrics[label][metric] for label in curves},
            metric.replace("map", "AP").replace("_", ""),
        )
        axes.set(xlabel="recall", ylabel="precision, interpolated", xlim=(-0.01, 1.01))
        axes.set_title(f"Precision and recall at {self._threshold}")
        return figure

    def _draw_f1(self, curves: dict[Any, PrecisionRecallCurve], pooled: PrecisionRecallCurve) -> Figure:
        scores, best = pooled.scores[np.isfinite(pooled.scores)], pooled.find_best_f1()
        low, high = (0, 1) if ((scores >= 0) & (scores <= 1)).all() else (scores.min(), scores.max())
        thresholds = np.union1d(np.linspace(low, high, _MAX_CURVE_POINTS), np.clip(best.score_threshold, low, high))

        def trace_f1(curve: PrecisionRecallCurve) -> NDArray[np.float64]:
            kept_counts = np.searchsorted(-curve.scores, -thresholds, "right")
            return np.array([thresholds, np.append(0, curve.f1)[kept_counts]])

        figure, axes = self._draw_curves(
            {label: trace_f1(curve) for label, curve in curves.items()},
            trace_f1(pooled),
            {label: curve.find_best_f1().f1 for label, curve in curves.items()},
            "best F1",
        )
        axes.set(xlabel="score threshold", ylabel="F1", title=f"F1 at {self._threshold}")
        if best.f1 > 0:
            axes.plot(best.score_threshold, best.f1, "o", markeredgecolor="white", clip_on=False, **_POOLED_STYLE)
            axes.set_title(f"F1 at {self._threshold}: {best.f1:.3f} at a score of {best.score_threshold:.3g}")
        return figure

    def _draw_curves(
        self,
        class_points: dict[Any, NDArray[np.float64]],
        pooled_points: NDArray[np.float64],
        values: dict[Any, float],
        value_name: str,
    ) -> tuple[Figure, Axes]:
        """Of many classes, only those with the highest and the lowest `values` get a color and a legend entry."""
        figure, (axes,) = create_line_charts(1, 6.6, 3.6)
        labels, lines = sorted(values, key=lambda label: -values[label]), list[Any]()
        half = _MAX_COLORED_CURVES // 2
        other_labels = labels[half:-half]
        for index, label in enumerate(dict.fromkeys(labels[:half] + labels[-half:])):
            name = f"{self._names[label]} ({values[label]:.3f})"
            lines += axes.plot(*class_points[label], label=name, **get_line_style(index))
        others = [axes.plot(*class_points[x], color="0.78", linewidth=0.6, zorder=1.8)[0] for x in other_labels]
        if others:
            others[0].set_label(f"{len(others):,} other class{'es' * (len(others) > 1)}")
            lines.insert(half, others[0])
        if len(labels) != 1 or len(self._names) > 1:
            lines += axes.plot(*pooled_points, label="all classes, pooled", **_POOLED_STYLE)
        add_legend(axes, lines, title=f"class ({value_name})", alignment="left")
        axes.set_ylim(-0.01, 1.02)
        return figure, axes

    def _draw_confusion_matrix(self, confusion: ConfusionMatrix, condition: str) -> Figure:
        counts, title = confusion.counts, f"Confusion matrix at {self._threshold}{condition}"
        totals = (counts.sum(0) + counts.sum(1))[:-1]
        indices = np.flatnonzero(totals)
        if len(indices) > _MAX_MATRIX_CLASSES:
            title += f"\nThe {_MAX_MATRIX_CLASSES} of {len(indices):,} classes with the most errors"
            indices = np.sort(np.argsort(2 * counts.diagonal()[:-1] - totals, kind="stable")[:_MAX_MATRIX_CLASSES])
        names, indices = [self._names[confusion.labels[x]] for x in indices], np.append(indices, -1)
        row_totals, counts = counts.sum(1)[indices, None], counts[np.ix_(indices, indices)]
        fractions = np.ma.masked_equal(counts, 0) / np.maximum(row_totals, 1)
        is_annotated = len(names) <= _MAX_ANNOTATED_CLASSES
        cell_inches = max(0.3, 0.06 * len(str(counts.max())) + 0.06) if is_annotated else 0.11
        side = max(len(indices) * cell_inches, 2.6) + 0.06 * max(map(len, [*names, "(background)"]))
        figure = Figure(figsize=(side + 1.6, side + 0.8), layout="compressed")
        axes = figure.add_subplot(xlabel="predicted class", ylabel="true class", title=title)
        # The square root makes rare confusions visible.
        edges = np.arange(len(indices) + 1) - 0.5
        image = axes.pcolormesh(edges, edges, fractions, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
        axes.set(aspect="equal", ylim=(edges[-1], edges[0]))
        font_size = 7 if is_annotated else 6
        axes.set_xticks(range(len(indices)), [*names, "(missed)"], rotation=90, fontsize=font_size)
        axes.set_yticks(range(len(indices)), [*names, "(background)"], fontsize=font_size)
        axes.spines[:].set_visible(True)
        for position in np.arange(4.5, len(names), 5) if not is_annotated else ():  # guides the eye to the names
            axes.axhline(position, color="0.85", linewidth=0.4)
            axes.axvline(position, color="0.85", linewidth=0.4)
        for row, column in np.argwhere(counts).tolist() if is_annotated else ():
            color = "white" if fractions[row, column] > 0.4 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, fontsize=6.5)
        ticks, shrink = [0, 0.05, 0.25, 0.5, 1], min(1, 4 / side)
        figure.colorbar(
            image, label="share of the row", ticks=ticks, format=PercentFormatter(1), shrink=shrink, pad=0.02
        )
        return figure

    def _draw_errors(self, errors: ErrorBreakdown) -> Figure:
        figure = Figure(figsize=(6.6, 2.4), layout="constrained")
        names = list(errors.counts)
        gains = 100 * np.nan_to_num([errors.map_gains[name] for name in names])
        panels = (gains, "{:.2f}", "mAP gained by fixing them, points"), (errors.counts.values(), "{:,.0f}", "errors")
        for axes, (values, text_format, label) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
            axes.bar_label(axes.barh(names, list(values), color=COLORS[0]), fmt=text_format, padding=2)
            axes.set(xlabel=label, xticks=[], xlim=(0, 1.25 * max(values) or 1), ylim=(len(names) - 0.4, -0.6))
            axes.spines["bottom"].set_visible(False)
        figure.suptitle(f"Errors by type (TIDE) at {self._threshold}")
        return figure


def _trace_envelope(curve: PrecisionRecallCurve) -> NDArray[np.float64]:
    """Return the x and y coordinates of the interpolated precision, which falls to 0 at the last recall."""
    indices = np.flatnonzero(np.diff(curve.recall, prepend=0) > 0)
    if len(indices) > _MAX_CURVE_POINTS:
        indices = indices[np.linspace(0, len(indices) - 1, _MAX_CURVE_POINTS).astype(int)]
    if not len(indices):
        return np.array([[0.0, 1], [0, 0]])
    envelope = np.maximum.accumulate(curve.precision[::-1])[::-1]
    return np.array([np.append(0, curve.recall[indices].repeat(2)), np.append(envelope[indices].repeat(2), 0)])
