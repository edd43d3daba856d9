"""ICDAR 2015 by mmeval's port of the competition's script, for polygons."""

import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np

from .common import ReferenceResult, get_flags, register_package


class _BaseMetricStub:
    """Replaces the base class, whose module does not load on Python 3.14."""

    def __init__(self):
        self._results = []


def evaluate_with_mmeval(predictions, targets, iou_threshold=0.5):
    """The targets' `"ignore"` means "do not care"."""
    register_package("mmeval", "mmeval")
    register_package("mmeval.metrics", "mmeval", "metrics")
    sys.modules["mmeval.core"] = SimpleNamespace(BaseMetric=_BaseMetricStub)
    metric = import_module("mmeval.metrics.hmean_iou").HmeanIoU(iou_threshold)
    metric.add(
        [image["boxes"] for image in predictions],
        [np.ones(len(image["boxes"])) for image in predictions],  # so that the port's score thresholds exclude nothing
        [image["boxes"] for image in targets],
        [get_flags(image, "ignore") for image in targets],
    )
    result = metric.compute_metric(metric._results)["best"]
    return ReferenceResult({"precision": result["precision"], "recall": result["recall"], "f1": result["hmean"]}, {})
