"""TIDE's breakdown of errors by `tidecv`, for `ltwh` boxes."""

import sys
from importlib import import_module
from unittest import mock

from .common import get_flags, register_package

_ERROR_NAMES = {
    "Cls": "classification",
    "Loc": "localization",
    "Both": "both",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}


def analyze_with_tidecv(predictions, targets):
    """Return the gain in mAP at IoU 0.5, as a fraction, and the number of errors, each by the error's type."""
    register_package("tidecv", "tidecv")
    sys.modules["tidecv.plotting"] = mock.Mock()  # it needs pandas and seaborn
    tidecv = import_module("tidecv.quantify")
    ground_truth, detections = tidecv.Data("targets"), tidecv.Data("predictions")
    for index, (prediction, target) in enumerate(zip(predictions, targets, strict=True)):
        ground_truth.add_image(index, str(index))
        for box, label, is_crowd in zip(target["boxes"], target["labels"], get_flags(target, "iscrowd"), strict=True):
            add_object = ground_truth.add_ignore_region if is_crowd else ground_truth.add_ground_truth
            add_object(index, int(label), box.tolist())
        for box, label, score in zip(prediction["boxes"], prediction["labels"], prediction["scores"], strict=True):
            detections.add_detection(index, int(label), float(score), box.tolist())
    run = tidecv.TIDE().evaluate(ground_truth, detections)
    map_gains = {_ERROR_NAMES[error.short_name]: gain / 100 for error, gain in run.fix_main_errors().items()}
    return map_gains, {_ERROR_NAMES[error.short_name]: count for error, count in run.count_errors().items()}
