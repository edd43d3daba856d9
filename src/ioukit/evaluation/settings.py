"""Validates the options of an evaluation."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..frontend.numpy_arguments import as_array, as_real_array

# An overlap of exactly 0.75 must reach that threshold, even if rounding error leaves it slightly below.
ROUNDING_DECIMALS = 12

type Thresholds = tuple[float, ...]  # ascending
type ClassThresholds = Mapping[Any, Thresholds]  # by label. The key None stands for all other classes

_MAX_RECALL_POINTS = 10_001


class Settings(NamedTuple):
    """The arguments of `evaluate_detections`, in canonical form. None selects the protocol's default."""

    iou_thresholds: ClassThresholds | None = None
    kind: str = "iou"
    kind_options: Mapping[str, Any] = {}
    recall_points: float | tuple[float, ...] | None = None  # a count, infinity, or the recalls themselves
    max_detections: float | str | None = None
    classes: tuple[Any, ...] | None = None
    protocol_options: Mapping[str, Any] = {}


def validate_iou_thresholds(value: Any) -> ClassThresholds:
    thresholds = {
        label: _validate_threshold_list(x)
        for label, x in (value if isinstance(value, Mapping) else {None: value}).items()
    }
    if len({len(x) for x in thresholds.values()}) != 1:
        raise ValueError(f"iou_thresholds must give every class the same number of thresholds; got {value!r}")
    return thresholds


def _validate_threshold_list(value: Any) -> Thresholds:
    array = as_real_array(value, "iou_thresholds")
    if array.ndim > 1 or not array.size or not (abs(array) <= 1).all():
        raise ValueError(f"iou_thresholds must be one or more fractions from -1 to 1, such as 0.5; got {value!r}")
    # The float32 nearest to 0.55 means 0.55.
    decimals = np.finfo(array.dtype).precision if array.dtype.kind == "f" else 0
    return tuple(np.unique(array.astype(np.float64).round(min(decimals, ROUNDING_DECIMALS))).tolist())


def validate_recall_points(value: Any) -> float | tuple[float, ...]:
    if isinstance(value, Real):
        if value == math.inf or (isinstance(value, Integral) and 2 <= int(value) <= _MAX_RECALL_POINTS):
            return float(value)
    else:
        array = as_real_array(value, "recall_points")
        if array.ndim == 1 and 0 < array.size <= _MAX_RECALL_POINTS and ((array >= 0) & (array <= 1)).all():
            return tuple(sorted(array.tolist()))
    raise ValueError(
        f"recall_points must be a count from 2 to {_MAX_RECALL_POINTS:,}, a list of recalls from 0 to 1, or math.inf "
        f"for the exact area; got {value!r}"
    )


def validate_max_detections(value: Any) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"max_detections must be one number; got {value!r}")
    if not (float(value) >= 1 and (value == math.inf or float(value).is_integer())):
        raise ValueError(f"max_detections must be a positive integer or math.inf; got {value}")
    return float(value)


def validate_sizes(sizes: Any) -> tuple[float, ...]:
    thresholds = as_real_array(sizes, "sizes").astype(np.float64)
    if thresholds.size and not (thresholds.shape == (2,) and 0 < thresholds[0] < thresholds[1]):
        raise ValueError(f"sizes must be two increasing areas or volumes, such as (32**2, 96**2), or (); got {sizes!r}")
    return tuple(thresholds.tolist())


def validate_classes(value: Any) -> tuple[Any, ...]:
    labels: NDArray[Any] = as_array(value if hasattr(value, "shape") else _list_labels(value), "classes")
    if labels.ndim != 1 or not labels.size or labels.dtype.kind not in "iuU":
        raise ValueError(f"classes must list one or more labels, as integers or strings; got {value!r}")
    return tuple(labels.tolist())


def _list_labels(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
