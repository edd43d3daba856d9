"""Translates the options of `ioukit eval`, which name classes, into the arguments of `evaluate_detections`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..datasets.id_mapping import NameIndex, normalize_class_name
from ..datasets.messages import format_names
from ..datasets.pairing import PairedFiles
from ..datasets.text import parse_number
from ..lab.common.loss_spec import LossSpec

_ASSIGNMENT_SEPARATOR_PATTERN = re.compile(r"(?<=\d),(?=[^,]*=)")  # car=0.7,person=0.5


class MetricOptions(NamedTuple):
    """What to measure. Each field is an option of `ioukit eval`, and None selects the protocol's default."""

    iou_thresholds: Sequence[str] | None = None
    classes: Sequence[str] | None = None
    kind: str = "iou"
    recall_points: float | None = None
    max_detections: float | None = None

    def build_arguments(self, files: PairedFiles) -> dict[str, Any]:
        """Return the keyword arguments of `evaluate_detections` for `files`, except `fmt`."""
        if files.protocol == "icdar2015" and self.classes:
            raise ValueError("--classes does not apply to --protocol icdar2015, which has no classes")
        index, kind, points = _ClassIndex(files), LossSpec.from_string(self.kind), self.recall_points
        classes = self.classes and [label for name in self.classes for label in index.find_labels(name, "--classes")]
        default_limit = None if files.protocol else "auto"
        return {
            "protocol": files.protocol or "coco",
            "iou_thresholds": self.iou_thresholds and _resolve_thresholds(self.iou_thresholds, index, files, classes),
            "classes": classes,
            "kind": kind.kind,
            "recall_points": int(points) if points is not None and float(points).is_integer() else points,
            "max_detections": default_limit if self.max_detections is None else self.max_detections,
            **_get_protocol_options(files),
            **kind.options,
        }


class _ClassIndex:
    """Looks up the ground truth's classes by name, or else by id."""

    def __init__(self, files: PairedFiles) -> None:
        self._names, labels = files.classes.names[: files.classes.known_count], files.labels.tolist()
        self._by_name = NameIndex(zip(self._names, labels, strict=False), normalize_class_name)
        self._by_id = {str(id_): [labels[index]] for id_, index in files.classes.index_by_id.items()}

    def find_labels(self, text: str, option: str) -> list[Any]:
        """Return the labels of the class `text`, or of a comma-separated list. `option` is for the error message."""
        if labels := self._by_name.find_matches(text) or self._by_id.get(text.strip()):
            return labels
        if "," in text and text.strip(", "):
            return [label for name in text.split(",") if name.strip() for label in self.find_labels(name, option)]
        raise ValueError(f"{option} names the class {text!r:.200}, but the labels have {format_names(self._names)}")


def _resolve_thresholds(
    items: Sequence[str], index: _ClassIndex, files: PairedFiles, classes: Sequence[Any] | None
) -> dict[Any, list[float]]:
    """Return the thresholds by label, from `items` such as `0.5` and `car=0.7`. The key None is for other classes."""
    thresholds: dict[Any, list[float]] = {}
    for item in (part for text in items for part in _ASSIGNMENT_SEPARATOR_PATTERN.split(text)):
        name, separator, values = item.rpartition("=")
        numbers = [parse_number(value) for value in values.replace(",", " ").split()]
        if not numbers or not all(abs(number) <= 1 for number in numbers):
            raise ValueError(f"--iou-thresholds needs fractions up to 1, as in 0.5 or car=0.7; got {item!r:.200}")
        for label in index.find_labels(name, "--iou-thresholds") if separator else [None]:
            thresholds.setdefault(label, []).extend(numbers)
    if list(thresholds) == [None] or files.protocol == "kitti":  # KITTI has defaults by class
        return thresholds
    present_labels = dict.fromkeys(files.classes.ground_truth_indices.tolist())
    missing = [label for label in present_labels if label not in thresholds and (not classes or label in classes)]
    if missing and None not in thresholds:
        raise ValueError(
            f"--iou-thresholds has no threshold for {format_names([files.classes.names[x] for x in missing])}. "
            "Add a number for all other classes, or select classes with --classes"
        )
    return thresholds | dict.fromkeys(missing, thresholds.get(None, []))


def _get_protocol_options(files: PairedFiles) -> dict[str, Any]:
    ground_truth, options = files.ground_truth, dict[str, Any]()
    if ground_truth.is_normalized and files.protocol in (None, "coco", "lvis"):
        options["sizes"] = ()
    if ground_truth.is_normalized and files.protocol in ("voc07", "voc12"):
        options["inclusive_pixels"] = False
    if files.protocol == "lvis" and (frequencies := ground_truth.class_frequencies):
        for id_ in (id_ for id_ in ground_truth.classes.used_ids if id_ not in frequencies):
            name = ground_truth.classes.get_name(id_)
            raise ValueError(f'{ground_truth.path}: the category {name!r:.200} needs "r", "c" or "f" as "frequency"')
        options["frequencies"] = {files.classes.index_by_id[id_]: code for id_, code in frequencies.items()}
    if files.protocol == "omni3d" and not ground_truth.is_exhaustive and "boxes_2d" in ground_truth.attributes:
        options["proximity"] = True
    return options
