"""The tables and plots that `ioukit eval` writes into `--out`."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ..evaluation import ConfusionMatrix, PrecisionRecallCurve
from ..lab.common.result import Table
from .eval_summary import describe_iou_threshold
from .output import can_plot, save_summary
from .scoring import EvaluationReport

_OUTCOMES = np.array(["ignored", "false positive", "true positive"], object)  # by match, clipped to 0, plus 2
_BACKGROUND = "(background)"


def save_report(report: EvaluationReport, summary_json: str, output_directory: Path, pictures: str) -> None:
    """Write the summary, the CSV files, and the plots in the file format `pictures`."""
    evaluation, has_scores = report.evaluation, report.headline == "map"
    names = report.class_names
    confusion = evaluation.compute_confusion_matrix()
    curves, errors = (evaluation.compute_curves(), evaluation.analyze_errors()) if has_scores else ({}, None)
    tables = {
        "matches": _tabulate_matches(report),
        "worst_images": _tabulate_worst_images(report),
        "confusion_matrix": _tabulate_confusion_matrix(confusion, names),
    }
    if errors:
        tables["curves"] = _tabulate_curves(curves, names)
        gains = [errors.map_gains[name] for name in errors.counts]
        tables["errors"] = {"type": list(errors.counts), "count": list(errors.counts.values()), "map_gain": gains}
    save_summary(output_directory, summary_json, tables)
    if can_plot(pictures):
        from ..lab.plots.evaluation import EvaluationPlots

        threshold = describe_iou_threshold(evaluation.iou_thresholds.values())
        EvaluationPlots(evaluation, names, threshold).save_figures(confusion, errors, output_directory, pictures)


def _tabulate_matches(report: EvaluationReport) -> Table:
    inventory, matches = report.inventory, np.concatenate(report.evaluation.list_matches())
    assert inventory.detection_rows
    _, image_indices, class_indices, arrays = inventory.detection_rows
    table = {
        "image": np.array(inventory.image_names, object)[image_indices],
        "class": np.array(inventory.class_names, object)[class_indices],
        "outcome": _OUTCOMES[np.minimum(matches, 0) + 2],
        "object_index": np.where(matches >= 0, matches, np.array(None)),
    }
    if "scores" in arrays:
        table["score"] = arrays["scores"]
    columns = arrays["boxes"].reshape(len(matches), math.prod(arrays["boxes"].shape[1:])).T
    return table | {f"{inventory.fmt}_{index}": column for index, column in enumerate(columns)}


def _tabulate_worst_images(report: EvaluationReport) -> Table:
    names = report.inventory.image_names
    images = report.evaluation.find_worst_images(len(names))
    counts = {
        x: [getattr(image, x) for image in images] for x in ("true_positives", "false_positives", "false_negatives")
    }
    return {"image": np.array([names[image.image_index] for image in images], object), **counts}


def _tabulate_confusion_matrix(confusion: ConfusionMatrix, class_names: dict[Any, str]) -> Table:
    names = np.array([*map(class_names.__getitem__, confusion.labels), _BACKGROUND], object)
    rows, columns = confusion.counts.nonzero()
    return {"true_class": names[rows], "predicted_class": names[columns], "count": confusion.counts[rows, columns]}


def _tabulate_curves(curves: dict[Any, PrecisionRecallCurve], class_names: dict[Any, str]) -> Table:
    """Return the points at which recall rises. The others have a lower precision at the same recall."""
    points = [np.array([*curve, curve.f1])[:, np.diff(curve.recall, prepend=0) > 0] for curve in curves.values()]
    names = np.array([class_names[label] for label in curves], object).repeat([x.shape[1] for x in points])
    columns = np.hstack([np.empty((4, 0)), *points])
    return {"class": names, **dict(zip(("score", "precision", "recall", "f1"), columns, strict=True))}
