"""DOTA's Task 1 by `dotadevkit`, for quadrilaterals."""

import contextlib
import io
import tempfile
from pathlib import Path
from unittest import mock

from .common import OVERLAP_DECIMALS, average_classes, break_score_ties, get_flags, list_labels

DIRECTORY_NAMES = "labelTxt", "detections"


def evaluate_with_dotadevkit(predictions, targets, iou_threshold=0.5, use_11_points=True):
    from dotadevkit.polyiou import polyiou

    def compute_rounded_iou(a, b, compute_iou=polyiou.iou_poly):
        return round(compute_iou(a, b), OVERLAP_DECIMALS)

    with tempfile.TemporaryDirectory() as directory, mock.patch.object(polyiou, "iou_poly", compute_rounded_iou):
        return prepare_dotadevkit(predictions, targets, Path(directory), iou_threshold, use_11_points)()


def prepare_dotadevkit(predictions, targets, directory, iou_threshold=0.5, use_11_points=True):
    """Write `DIRECTORY_NAMES` into `directory`. The returned function includes reading them."""
    from dotadevkit.evaluate.task1 import voc_eval

    for name in DIRECTORY_NAMES:
        (directory / name).mkdir()
    image_names = [f"P{index:05}" for index in range(len(targets))]
    (directory / "images.txt").write_text("\n".join(image_names))
    for name, image in zip(image_names, targets, strict=True):
        rows = zip(image["boxes"], image["labels"], get_flags(image, "difficult"), strict=True)
        lines = [f"{_format_quadrilateral(box)} {label} {int(is_difficult)}\n" for box, label, is_difficult in rows]
        (directory / "labelTxt" / f"{name}.txt").write_text("".join(lines))
    lines_by_label = {label: [] for label in list_labels(predictions, targets)}
    for name, image in zip(image_names, break_score_ties(predictions), strict=True):
        for box, label, score in zip(image["boxes"], image["labels"].tolist(), image["scores"], strict=True):
            lines_by_label[label].append(f"{name} {score / 1e7:.7f} {_format_quadrilateral(box)}\n")
    for label, lines in lines_by_label.items():
        (directory / "detections" / f"Task1_{label}.txt").write_text("".join(lines))
    labels = list_labels([{"labels": image["labels"][~get_flags(image, "difficult")]} for image in targets])
    paths = [str(directory / name) for name in ("detections/Task1_{}.txt", "labelTxt/{}.txt", "images.txt")]

    def evaluate_class(label):
        if not lines_by_label[label]:
            return 0.0  # the devkit fails on an empty file
        return float(voc_eval(*paths, str(label), iou_threshold, use_11_points)[2])

    def run_dotadevkit():
        with contextlib.redirect_stdout(io.StringIO()):
            return average_classes(["map"], {label: {"map": evaluate_class(label)} for label in labels})

    return run_dotadevkit


def _format_quadrilateral(vertices):
    return " ".join(map(str, vertices.ravel().tolist()))
