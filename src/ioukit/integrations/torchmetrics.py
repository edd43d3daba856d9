"""A replacement for TorchMetrics' `MeanAveragePrecision` on boxes, which also evaluates rotated and 3-D shapes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import DetectionEvaluator, Evaluation, evaluate_detections, get_format_info
from ..utils.optional_imports import add_install_hint
from .torchmetrics_state import PREDICTION_KEYS, TARGET_KEYS, Images, pack_images, unpack_images
from .torchmetrics_summary import SIZE_RANGES, compute_box_areas, compute_extended_summary

with add_install_hint():
    from torchmetrics import Metric
    from torchmetrics.utilities import rank_zero_warn
    from torchmetrics.utilities.distributed import gather_all_tensors

__all__ = ["MeanAveragePrecision"]

_FORMAT_BY_BOX_FORMAT = {"xyxy": "xyxy", "xywh": "ltwh", "cxcywh": "cxcywh"}
_STATE_NAMES = "array_shapes", "array_values"
_UNDEFINED = -1.0


class MeanAveragePrecision(Metric):  # type: ignore[misc]
    """COCO's mean average precision (mAP) as a TorchMetrics `Metric`, with the original's arguments and result keys.

    Args:
        box_format: `"xyxy"`, `"xywh"` (the top-left corner and the size) or `"cxcywh"`.
        iou_type: Must be `"bbox"`.
        iou_thresholds: The IoU thresholds. The default is 0.5, 0.55, ..., 0.95, in float32 as in the original.
        rec_thresholds: The recalls at which precision is sampled. The default is 0, 0.01, ..., 1, also in float32.
        max_detection_thresholds: Three limits on the detections per image and class, by default `[1, 10, 100]`. Each
            gets a recall, and the largest applies to all other metrics.
        class_metrics: Whether to compute `"map_per_class"` and `"mar_100_per_class"`.
        extended_summary: Whether to add `"ious"`, `"precision"`, `"recall"` and `"scores"`, for axis-aligned boxes.
        average: `"macro"` for the mean over the classes, or `"micro"` to treat all labels as one class.
        backend: `"pycocotools"` or `"faster_coco_eval"`. Neither is used, or needs to be installed.
        fmt: One of ioukit's formats, such as `"cxcywh_rad"`, in place of `box_format`.
        **kwargs: The arguments of `torchmetrics.Metric`, such as `sync_on_compute`.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    warn_on_many_detections = True

    # Lists of tensors, or one tensor each while the ranks are synchronized.
    array_shapes: Any
    array_values: Any

    def __init__(
        self,
        box_format: str = "xyxy",
        iou_type: str | Sequence[str] = "bbox",
        iou_thresholds: Sequence[float] | None = None,
        rec_thresholds: Sequence[float] | None = None,
        max_detection_thresholds: Sequence[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: str = "macro",
        backend: str = "pycocotools",
        *,
        fmt: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        _check_choice("box_format", box_format, [*_FORMAT_BY_BOX_FORMAT], "; pass any other format as fmt")
        _check_choice("iou_type", iou_type, ["bbox", ("bbox",), ["bbox"]], "; masks need TorchMetrics' own class")
        _check_choice("class_metrics", class_metrics, [False, True])
        _check_choice("extended_summary", extended_summary, [False, True])
        _check_choice("average", average, ["macro", "micro"])
        _check_choice("backend", backend, ["pycocotools", "faster_coco_eval"])
        if fmt is not None and box_format != "xyxy":
            raise ValueError(f"pass either box_format or fmt; got box_format={box_format!r} and fmt={fmt!r}")
        self.box_format, self.iou_type, self.average = box_format, ("bbox",), average
        self.class_metrics, self.extended_summary = class_metrics, extended_summary
        self.fmt = _FORMAT_BY_BOX_FORMAT[box_format] if fmt is None else get_format_info(fmt).name
        if extended_summary and not self._is_axis_aligned:
            raise ValueError(f"extended_summary needs axis-aligned boxes; for fmt={fmt!r}, use compute_evaluation()")
        self.iou_thresholds = _read_list("iou_thresholds", iou_thresholds, torch.linspace(0.5, 0.95, 10))
        self.rec_thresholds = _read_list("rec_thresholds", rec_thresholds, torch.linspace(0, 1, 101))
        limits = sorted(_read_list("max_detection_thresholds", max_detection_thresholds, torch.tensor([1, 10, 100])))
        if len(limits) != 3 or not all(isinstance(limit, int) and limit > 0 for limit in limits):
            raise ValueError(f"max_detection_thresholds must be three positive integers; got {limits}")
        if len(set(self.iou_thresholds)) < len(self.iou_thresholds):
            raise ValueError(f"iou_thresholds must be distinct; got {self.iou_thresholds}")
        self.max_detection_thresholds = limits
        DetectionEvaluator(**self._get_settings())  # validates them
        for name in _STATE_NAMES:
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, preds: Sequence[Mapping[str, Tensor]], target: Sequence[Mapping[str, Tensor]]) -> None:
        """Add a batch of images. If it is invalid, raise and add nothing.

        Args:
            preds: One dict per image, with the tensors `"boxes"`, `"scores"` and `"labels"`.
            target: One dict per image, with `"boxes"`, `"labels"`, and optionally `"iscrowd"` and `"area"`.
        """
        predictions = _select_tensors(preds, "preds", PREDICTION_KEYS, required_keys=PREDICTION_KEYS)
        targets = _select_tensors(target, "target", TARGET_KEYS, required_keys=("boxes", "labels"))
        DetectionEvaluator(fmt=self.fmt).update(predictions, targets)  # raises now, rather than at the epoch's end
        limit = self.max_detection_thresholds[-1]
        if self.warn_on_many_detections and any(len(image["boxes"]) > limit for image in predictions):
            rank_zero_warn(
                f"Encountered more than {limit} detections in a single image. Only the {limit} highest scores of each "
                "class are evaluated. Increase max_detection_thresholds, or set warn_on_many_detections = False."
            )
        shapes, values = pack_images(predictions, targets)
        self.array_shapes.append(shapes)
        self.array_values.append(values)

    def compute(self) -> dict[str, Any]:
        """Return the metrics of all images since the last `reset`, as CPU tensors. An undefined metric is -1."""
        images, limits, settings = self._load_images(), self.max_detection_thresholds, self._get_settings()
        averaged_images = self._apply_average(images)
        evaluation = evaluate_detections(*averaged_images, **settings)
        metrics = dict(evaluation.metrics)
        for limit in limits:
            if (name := f"mar_{limit}") not in metrics:
                metrics[name] = evaluate_detections(*averaged_images, **self._get_settings(limit)).metrics[name]
        names = ["map", "map_50", "map_75", *(f"map_{size}" for size in SIZE_RANGES)]
        names += [f"mar_{suffix}" for suffix in (*limits, *SIZE_RANGES)]
        result: dict[str, Any] = {name: _make_result([metrics.get(name, math.nan)]) for name in names}
        if self.extended_summary:
            result |= compute_extended_summary(
                *averaged_images, self.fmt, self.iou_thresholds, self.rec_thresholds, limits
            )
        labels = sorted({label for side in images for image in side for label in image["labels"].tolist()})
        if self.class_metrics and self.average == "micro":
            evaluation = evaluate_detections(*images, **settings)
        for name in "map", f"mar_{limits[-1]}":
            values = [evaluation.class_metrics.get(label, {}).get(name, math.nan) for label in labels]
            result[f"{name}_per_class"] = _make_result(values if self.class_metrics else [math.nan])
        return result | {"classes": torch.tensor(labels, dtype=torch.int32)}

    def compute_evaluation(self) -> Evaluation:
        """Return the `Evaluation` behind `compute`, with its curves and errors. It synchronizes as `compute` does."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return evaluate_detections(*self._apply_average(self._load_images()), **self._get_settings())

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result of `compute` or a list of them, by default the current one. Return the figure and axes."""
        return self._plot(val, ax)

    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        """The base class would send the state from the CPU, and a float tensor from a rank without batches."""
        for name in _STATE_NAMES:
            setattr(self, name, [_concatenate_state(getattr(self, name)).to(self.device)])
        super()._sync_dist(dist_sync_fn, process_group)

    @property
    def _is_axis_aligned(self) -> bool:
        return self.fmt in _FORMAT_BY_BOX_FORMAT.values()

    def _get_settings(self, max_detections: int | None = None) -> dict[str, Any]:
        return {
            "fmt": self.fmt,
            "iou_thresholds": self.iou_thresholds,
            "recall_points": self.rec_thresholds,
            "max_detections": max_detections or self.max_detection_thresholds[-1],
        }

    def _load_images(self) -> tuple[Images, Images]:
        predictions, targets = unpack_images(*map(_concatenate_state, (self.array_shapes, self.array_values)))
        for image in targets:
            if self._is_axis_aligned and "area" in image and (image["area"] <= 0).any():  # the original's "unknown"
                image["area"] = np.where(image["area"] > 0, image["area"], compute_box_areas(image["boxes"], self.fmt))
        return predictions, targets

    def _apply_average(self, images: tuple[Images, Images]) -> tuple[Images, Images]:
        if self.average == "macro":
            return images
        predictions, targets = ([x | {"labels": np.zeros_like(x["labels"])} for x in side] for side in images)
        return predictions, targets


def _check_choice(name: str, value: Any, choices: list[Any], hint: str = "") -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}; got {value!r}{hint}")


def _read_list(name: str, values: Any, default: Tensor) -> list[Any]:
    if values is not None and not isinstance(values, list | tuple):
        raise ValueError(f"{name} must be a list of numbers or None; got {values!r}")
    return list(values or default.tolist())


def _select_tensors(
    images: Any, name: str, keys: Sequence[str], required_keys: Sequence[str]
) -> list[dict[str, Tensor]]:
    """Return only the `keys` of each of `images`, since the original reads no others."""
    if not (isinstance(images, Sequence) and all(isinstance(image, Mapping) for image in images)):
        raise ValueError(f"{name} must be a list with one dict per image; got {type(images).__name__}")
    selected = [{key: image.get(key) for key in keys if key in image or key in required_keys} for image in images]
    for index, image in enumerate(selected):
        for key, value in image.items():
            if not isinstance(value, Tensor):
                raise ValueError(f"{name}[{index}][{key!r}] must be a tensor; got {type(value).__name__}")
    return selected


def _concatenate_state(state: list[Tensor] | Tensor) -> Tensor:
    parts = [state] if isinstance(state, Tensor) else state
    return torch.cat([torch.empty(0, dtype=torch.int64), *(part.cpu() for part in parts)])


def _make_result(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).nan_to_num(_UNDEFINED)
