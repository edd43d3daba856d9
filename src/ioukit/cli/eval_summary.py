"""The summary that `ioukit eval` prints, as JSON or as text."""

import math
from collections.abc import Iterable
from typing import Any

from .. import Scores
from ..datasets.messages import escape_unprintable
from .output import format_table
from .scoring import EvaluationReport

_CONFIDENCE = 0.95
_COCO_HEADERS = "AP", "AP50", "AP75", "small", "medium", "large", "AR1", "AR10", "AR", "small", "medium", "large"
_METRIC_TITLES = {"map": "AP", "mar": "AR", "precision": "Precision", "recall": "Recall"}


def summarize_report(report: EvaluationReport, resample_count: int | None, seed: int) -> dict[str, Any]:
    """Return the content of the JSON. With a `resample_count`, it has the bootstrap intervals."""
    evaluation, class_scores = report.evaluation, report.scores.classes or {}
    class_names, has_scores = report.class_names, report.headline == "map"
    curves = evaluation.compute_curves() if has_scores else {}
    classes = [
        {"name": class_names[label]}
        | _serialize_scores(class_scores[label])
        | {"metrics": metrics, "iou_thresholds": list(evaluation.iou_thresholds[label])}
        | {"best_f1": curves[label].find_best_f1()._asdict() if has_scores else None}
        for label, metrics in evaluation.class_metrics.items()
    ]
    summary = _serialize_scores(report.scores) | {
        "images": len(report.inventory.image_names),
        "fmt": report.inventory.fmt,
        "max_detections": _get_limit(report.scores.max_detections),
        "protocol": evaluation.protocol,
        "metrics": evaluation.metrics,
        "best_f1": evaluation.find_best_f1()._asdict() if has_scores else None,
    }
    if resample_count is not None:
        settings: dict[str, Any] = {"confidence": _CONFIDENCE, "resamples": resample_count, "seed": seed}
        description = {"metric": report.headline} | settings
        summary["interval"] = description | evaluation.estimate_interval(**settings)._asdict()
        if baseline := report.baseline:
            difference = description | evaluation.estimate_interval(baseline, **settings)._asdict()
            summary["baseline"] = {"metrics": baseline.metrics, "difference": difference}
    return summary | {"notes": report.notes, "classes": classes}


def format_summary(report: EvaluationReport, summary: dict[str, Any], has_coco_columns: bool) -> str:
    """Return `summary` as text. With `has_coco_columns`, the table has all of COCO's twelve metrics."""
    evaluation = report.evaluation
    names = list(Scores().figures() if has_coco_columns else evaluation.metrics)
    rows = [["Class", "Objects", "Detections", *(_COCO_HEADERS if has_coco_columns else _format_headers(names))]]
    # The mean over classes comes last, so that it stays on screen after a long table.
    for entry in *summary["classes"], summary | {"name": "All classes"}:
        metrics: Any = entry if has_coco_columns else entry["metrics"]
        cells = (_format_fraction(metrics.get(name, math.nan), 3 if has_coco_columns else 4) for name in names)
        rows.append([escape_unprintable(entry["name"]), f"{entry['objects']:,}", f"{entry['detections']:,}", *cells])
    limit = _get_limit(evaluation.max_detections)
    title = (
        f"{summary['images']:,} images, scored as {summary['fmt']}"
        + (f" by the protocol {evaluation.protocol}" if report.inventory.protocol else "")
        + f", with {f'at most {limit:,}' if limit else 'all'} detections per image"
        + ("" if evaluation.protocol == "lvis" else " and class")
    )
    paragraphs = (
        "\n".join([title, *_format_best_f1(summary)]),
        format_table(rows),
        "\n".join(_format_intervals(summary)),
    )
    return "\n\n".join(filter(None, paragraphs))


def describe_iou_threshold(thresholds: Iterable[Iterable[float]]) -> str:
    """Return the threshold at which curves and errors are computed, from the `thresholds` of each class."""
    lowest = {min(values) for values in thresholds}
    return f"IoU {lowest.pop():g}" if len(lowest) == 1 else "each class's IoU threshold"


def _serialize_scores(scores: Scores) -> dict[str, Any]:
    return scores.figures() | {"objects": scores.objects, "detections": scores.detections}


def _get_limit(max_detections: float) -> int | None:
    return None if max_detections == math.inf else int(max_detections)


def _format_fraction(value: float, decimals: int) -> str:
    return "-" if math.isnan(value) else f"{value:.{decimals}f}"


def _format_headers(names: list[str]) -> list[str]:
    """Return short headers. Those of one group, as in `3D easy`, `moderate` and `hard`, name it once."""
    headers, previous_group = [], None
    for name in names:
        metric, *words = name.split("_")
        title, group = _METRIC_TITLES.get(metric, metric.upper()), [metric, *words[:-1]]
        if not words or (len(words) == 1 and not words[0].isalpha()):
            headers.append(title + "".join(words))
        elif group == previous_group:
            headers.append(words[-1])
        else:
            headers.append(f"{words[0].upper() if len(words) > 1 else title} {words[-1]}")
        previous_group = group
    return headers


def _format_best_f1(summary: dict[str, Any]) -> list[str]:
    if not (best := summary["best_f1"]) or not best["f1"] > 0:
        return []
    threshold = describe_iou_threshold(entry["iou_thresholds"] for entry in summary["classes"])
    return [
        f"Best F1 at {threshold}: {best['f1']:.3f}, with scores of at least {best['score_threshold']:.6g} "
        f"(precision {best['precision']:.3f}, recall {best['recall']:.3f})"
    ]


def _format_intervals(summary: dict[str, Any]) -> list[str]:
    if not (interval := summary.get("interval")):
        return []
    name, level = interval["metric"], f"{interval['confidence']:.0%} interval"
    title = _format_headers([name])[0]
    lines = [
        f"{title} {interval['estimate']:.4f}, {level} {interval['low']:.4f} to {interval['high']:.4f}, "
        f"from {interval['resamples']:,} resamples of the images"
    ]
    if baseline := summary.get("baseline"):
        estimate, low, high = (baseline["difference"][key] for key in ("estimate", "low", "high"))
        verdict = "better than" if low > 0 else "worse than" if high < 0 else "not distinguishable from"
        lines.append(
            f"Baseline {title} {baseline['metrics'][name]:.4f}. Difference {estimate:+.4f}, {level} {low:+.4f} to "
            f"{high:+.4f}: {verdict} the baseline"
        )
    return lines
