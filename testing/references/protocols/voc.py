"""Pascal VOC by MMDetection's port of the devkit, for `xyxy` boxes."""

from importlib import import_module
from multiprocessing.pool import ThreadPool
from unittest import mock

import numpy as np

from .common import ReferenceResult, break_score_ties, get_flags, list_labels, register_package

_MODES = {"voc07": "11points", "voc12": "area"}


def evaluate_with_mmdet(predictions, targets, protocol, iou_threshold=0.5, inclusive_pixels=True):
    """Unlike the devkit, the port moves an image's difficult objects last, which matters if their IoUs tie."""
    register_package("mmdet_functional", "mmdet", "evaluation/functional")
    port, labels = import_module("mmdet_functional.mean_ap"), list_labels(predictions, targets)
    detections = [
        [np.c_[image["boxes"], image["scores"]][image["labels"] == label] for label in labels]
        for image in break_score_ties(predictions)
    ]
    annotations = []
    for image in targets:
        is_difficult, classes = get_flags(image, "difficult"), np.searchsorted(labels, image["labels"])
        annotation = {"bboxes": image["boxes"][~is_difficult], "labels": classes[~is_difficult]}
        annotation |= {"bboxes_ignore": image["boxes"][is_difficult], "labels_ignore": classes[is_difficult]}
        annotations.append(annotation)
    options = {"iou_thr": iou_threshold, "use_legacy_coordinate": inclusive_pixels, "eval_mode": _MODES[protocol]}
    with mock.patch.object(port, "Pool", ThreadPool):  # another process could not import the registered package
        mean, results = port.eval_map(detections, annotations, logger="silent", nproc=1, **options)
    class_metrics = {label: {"map": float(x["ap"])} for label, x in zip(labels, results, strict=True) if x["num_gts"]}
    return ReferenceResult({"map": mean if class_metrics else np.nan}, class_metrics)
