"""Evaluates a file or directory of detections against one of ground truth."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from .. import DetectionEvaluator, Evaluation, Scores
from ..datasets.alignment import ReadingOptions
from ..datasets.pairing import DetectionRows, PairedFiles, pair_files
from .eval_options import MetricOptions

_PROGRESS_FORMAT = "{desc}: stage {n} of {total} [{elapsed}]"
_BENCHMARKS = {  # by file format: the name, and the protocol
    "kitti": ("KITTI", "kitti"),
    "dota": ("DOTA", "dota"),
    "dota-task1": ("DOTA", "dota"),
    "voc": ("Pascal VOC", "voc07 or --protocol voc12"),
    "voc-results": ("Pascal VOC", "voc07 or --protocol voc12"),
    "lvis": ("LVIS", "lvis"),
    "omni3d": ("Omni3D", "omni3d"),
    "icdar": ("ICDAR", "icdar2015"),
}


class Inventory(NamedTuple):
    """What a report needs of the files. The rest is released before the evaluation, which needs the memory."""

    protocol: str | None
    fmt: str
    image_names: list[str]
    class_names: list[str]
    labels: list[Any]  # one for each of `class_names`
    detection_counts: dict[Any, int]  # by label, before any limit
    detection_rows: DetectionRows | None
    has_automatic_limit: bool  # which is COCO's unless the ground truth exceeds it
    notes: list[str]


class EvaluationReport(NamedTuple):
    evaluation: Evaluation
    scores: Scores  # COCO's twelve metrics, which are NaN where the protocol lacks them
    baseline: Evaluation | None
    inventory: Inventory
    notes: list[str]  # warnings about anything that was assumed or excluded

    @property
    def class_names(self) -> dict[Any, str]:
        """The name of each evaluated class, by label. ICDAR's protocol has a label of its own."""
        names = dict(zip(self.inventory.labels, self.inventory.class_names, strict=True))
        return {label: names.get(label, label) for label in self.evaluation.class_metrics}

    @property
    def headline(self) -> str:
        """The name of the metric that ranks detectors."""
        return "map" if "map" in self.evaluation.metrics else "f1"


def score_files(
    ground_truth_path: Path,
    detections_path: Path,
    *,
    protocol: str | None = None,
    baseline: Path | None = None,
    keeps_rows: bool = False,
    **options: Any,
) -> EvaluationReport:
    """Return the evaluation of the detections in `detections_path` against the objects in `ground_truth_path`.

    Args:
        ground_truth_path: A path that `read_annotations` takes.
        detections_path: Likewise.
        protocol: As in `evaluate_detections`. None is COCO's, with the default limit of `average_precision`.
        baseline: Another detector's results, to evaluate on the same images.
        keeps_rows: Whether the report has `inventory.detection_rows`.
        **options: The fields of `MetricOptions` and of `ReadingOptions`.
    """
    metric_options = MetricOptions(**{name: options.pop(name) for name in MetricOptions._fields if name in options})
    paths = [Path(path) for path in (detections_path, baseline) if path is not None]
    with tqdm(desc="Starting", total=2 * len(paths) + 1, bar_format=_PROGRESS_FORMAT, leave=False, disable=None) as bar:

        def start_stage(description: str) -> None:
            bar.n += 1
            bar.set_description_str(description)

        read = partial(pair_files, Path(ground_truth_path), protocol, ReadingOptions(**options), start_stage)
        evaluators, inventory = _fill_evaluators(list(map(read, paths)), metric_options, keeps_rows)
        start_stage("Evaluating")
        evaluations = {role: evaluator.compute() for role, evaluator in evaluators.items()}
    evaluation = evaluations["detections"]
    scores = Scores.from_evaluation(evaluations.get("file order", evaluation))
    notes = inventory.notes + _describe_limit(inventory, evaluation)
    return EvaluationReport(evaluation, scores, evaluations.get("baseline"), inventory, notes)


def _fill_evaluators(
    sources: Sequence[PairedFiles], options: MetricOptions, keeps_rows: bool
) -> tuple[dict[str, DetectionEvaluator], Inventory]:
    """Return an evaluator for each of `sources`, which are the detections and an optional baseline, by role."""
    files, *baselines = sources
    ground_truth, has_scores = files.ground_truth, files.detections.has_scores
    for baseline in (x for x in baselines if x.detections.has_scores != has_scores):
        paths = f"{files.detections.path} and {baseline.detections.path}"
        raise ValueError(f"only one of {paths} has scores, so they cannot be compared")
    unlabeled_images = list(dict.fromkeys(name for source in sources for name in source.unlabeled_images))
    arguments, rows = options.build_arguments(files), files.sort_detections(unlabeled_images)

    def fill_evaluator(source: PairedFiles, source_rows: DetectionRows) -> DetectionEvaluator:
        try:
            evaluator = DetectionEvaluator(fmt=source.ground_truth.fmt, synchronize=False, **arguments)
        except TypeError as error:  # an option of --kind
            raise ValueError(str(error)) from None
        evaluator.update(source.list_predictions(source_rows), source.list_targets(source_rows.image_count))
        return evaluator

    evaluators = {"detections": fill_evaluator(files, rows)}
    for baseline in baselines:
        evaluators["baseline"] = fill_evaluator(baseline, baseline.sort_detections(unlabeled_images))
    notes = files.notes + [f"Baseline: {note}" for x in baselines for note in x.notes if note not in files.notes]
    if not has_scores and files.protocol != "icdar2015":
        notes.append("The detections have no scores, so the metrics are precision, recall and F1.")
    if not has_scores and files.protocol is None and files.detections.file_format == "icdar":
        ranked_rows = rows._replace(arrays=rows.arrays | {"scores": np.ones(len(rows.image_indices))})
        evaluators["file order"] = fill_evaluator(files, ranked_rows)
        notes[-1] += " The JSON's AP and AR rank them in file order."
    labels = files.labels.tolist()
    detection_counts = Counter[Any]()
    for label, count in zip(labels, np.bincount(rows.class_indices).tolist(), strict=False):
        detection_counts[label] += count
    return evaluators, Inventory(
        files.protocol,
        ground_truth.fmt,
        files.images.names[: files.images.known_count] + unlabeled_images,
        files.classes.names,
        labels,
        detection_counts,
        rows if keeps_rows else None,
        arguments["max_detections"] == "auto" and has_scores and ground_truth.is_axis_aligned,
        notes + _describe_protocol(files, arguments),
    )


def _describe_limit(inventory: Inventory, evaluation: Evaluation) -> list[str]:
    if evaluation.max_detections < math.inf and evaluation.protocol != "icdar2015":
        kept_counts = evaluation.detection_counts
        count = sum(inventory.detection_counts[label] - kept_count for label, kept_count in kept_counts.items())
        scope = (
            "per image, or as their class is not verified" if evaluation.protocol == "lvis" else "per image and class"
        )
        return [f"Excluded by the limit {scope}: {count:,} detections. See --max-detections."] if count else []
    note = (
        "An image has over 100 objects of one class, so COCO's limit of 100 detections is not applied. "
        "For COCO's standard metrics, pass --max-detections 100."
    )
    return [note] if inventory.has_automatic_limit else []


def _describe_protocol(files: PairedFiles, arguments: dict[str, Any]) -> list[str]:
    ground_truth, notes = files.ground_truth, []
    file_formats = "lvis" if ground_truth.image_class_ids else ground_truth.file_format, files.detections.file_format
    if files.protocol is None and (benchmark := _BENCHMARKS.get(file_formats[0]) or _BENCHMARKS.get(file_formats[1])):
        name, protocol = benchmark
        notes.append(
            f"These metrics follow COCO's rules, but the files are {name}'s. For its rules, pass --protocol {protocol}."
        )
    if files.protocol == "lvis" and not ground_truth.image_class_ids:
        notes.append('The images have no "neg_category_ids", so every class counts as annotated in all of them.')
    if files.protocol in ("kitti", "omni3d") and "boxes_3d" in ground_truth.attributes:
        notes.append("Only the 2-D boxes were evaluated.")
    if arguments.get("proximity"):
        notes.append("This dataset is not exhaustively annotated, so detections far from all objects are ignored.")
    for option, effect in ("sizes", "there are no metrics by object size"), ("inclusive_pixels", "no pixel is added"):
        if ground_truth.is_normalized and option in arguments:
            notes.append(f"The coordinates are normalized, so {effect}. Pass --image-size or --images.")
    return notes
