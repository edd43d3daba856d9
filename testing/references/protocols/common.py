"""The adapters' result type, and what several of them need to run their tool."""

import math
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

# A polygon library's rounding error would decide the pairs whose IoUs tie, or equal a threshold.
OVERLAP_DECIMALS = 9


class ReferenceResult(NamedTuple):
    metrics: dict
    class_metrics: dict  # by label, for the classes that have a metric

    def list_pairs(self, evaluation):
        """Return the value in `evaluation` and the reference value of each metric, by label (or None) and name."""
        actual, expected = ({None: x.metrics} | dict(x.class_metrics) for x in (evaluation, self))
        return {
            (label, name): (actual[label][name], value)
            for label, metrics in expected.items()
            for name, value in metrics.items()
        }

    def compute_max_difference(self, evaluation):
        """Return the largest absolute difference from `evaluation`, which is infinite if only one side is NaN."""
        pairs = np.array([pair for pair in self.list_pairs(evaluation).values() if not np.isnan(pair).all()])
        return float(np.nan_to_num(abs(pairs[:, 0] - pairs[:, 1]), nan=math.inf, posinf=math.inf).max())


def average_classes(names, class_metrics):
    """Return the result whose metrics `names` are the means over the classes for which they are not NaN."""
    metrics = {name: compute_defined_mean(np.array([x[name] for x in class_metrics.values()])) for name in names}
    return ReferenceResult(metrics, drop_undefined_classes(class_metrics))


def drop_undefined_classes(class_metrics):
    return {label: x for label, x in class_metrics.items() if not np.isnan([*x.values()]).all()}


def compute_defined_mean(values):
    """Return the mean of the `values` that are neither NaN nor pycocotools' -1, or NaN if there are none."""
    return float(values[values > -1].mean()) if (values > -1).any() else math.nan


def list_labels(*sides):
    return sorted({label for images in sides for image in images for label in image["labels"].tolist()})


def get_flags(image, key):
    return np.asarray(image.get(key, np.zeros(len(image["boxes"]))), bool)


def break_score_ties(predictions):
    """Return `predictions` with distinct scores, in the order of a stable sort.

    MATLAB's sort is stable. The ports of the VOC devkit use NumPy's default, whose order of ties depends on the CPU.
    """
    scores = np.concatenate([image["scores"] for image in predictions])
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    parts = np.split(len(scores) - ranks, np.cumsum([len(image["scores"]) for image in predictions])[:-1])
    return [image | {"scores": part.astype(float)} for image, part in zip(predictions, parts, strict=True)]


def register_package(name, source, subdirectory=""):
    """Make a directory of the installed package `source` importable as `name`, without running any `__init__.py`.

    Those import plotting libraries, compiled operators or packages that Python 3.14 cannot load.
    """
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(Path(find_spec(source).submodule_search_locations[0], subdirectory))]
    sys.modules.setdefault(name, module_from_spec(spec))
