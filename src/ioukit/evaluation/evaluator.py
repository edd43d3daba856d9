"""Evaluation by a benchmark's protocol, as a function and as an accumulator for a validation loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..frontend.config import get_call_config
from ..frontend.declared_formats import DEFAULT_FORMAT
from ..kinds.registry import find_kind
from ..kinds.shadowing import reject_shadowed_options
from ..utils.graph_breaks import run_uncompiled
from ..utils.lookup import look_up
from ..utils.static_arguments import make_hashable
from .batches import BatchStore, PerImage
from .protocols import PROTOCOLS, Protocol
from .result import Evaluation
from .settings import (
    Settings,
    validate_classes,
    validate_iou_thresholds,
    validate_max_detections,
    validate_recall_points,
)

type IouThresholds = float | Sequence[float] | Mapping[Any, float | Sequence[float]]


@reject_shadowed_options
def evaluate_detections(
    predictions: PerImage,
    targets: PerImage,
    *,
    protocol: str = "coco",
    fmt: str | None = None,
    iou_thresholds: IouThresholds | None = None,
    kind: str = "iou",
    recall_points: float | Sequence[float] | None = None,
    max_detections: float | str | None = None,
    classes: Iterable[Any] | None = None,
    **options: Any,
) -> Evaluation:
    """Evaluate detections by a benchmark's protocol: mean average precision (mAP), or precision, recall and F1.

    Every protocol takes every format. To evaluate batch by batch, use `DetectionEvaluator`.

    Args:
        predictions: One dict of detections per image, with `"boxes"` (shapes in any format), `"labels"` (integers or
            strings) and `"scores"`. Without scores, the metrics are precision, recall and F1. The values are tensors on
            any device, NumPy arrays or lists. The flag `"ignore"` excludes a detection.
        targets: One dict of ground truth per image, with `"boxes"` and `"labels"`. Optional keys are the flags
            `"iscrowd"`, `"difficult"` and `"ignore"`; `"area"`; a unique `"image_id"`; and those of the protocol.
        protocol: `"coco"`, `"lvis"`, `"voc07"`, `"voc12"`, `"dota"`, `"kitti"`, `"omni3d"` or `"icdar2015"`. It sets
            the defaults of the following arguments.
        fmt: The coordinate format, such as `"cxcywh_rad"`. The default is the format of torchvision `BoundingBoxes`,
            and `"xyxy"` for any other input.
        iou_thresholds: One or more thresholds, or a dict of those by label. Its key None stands for all other classes.
        kind: The IoU variant that gives the similarity: one of `list_kinds(fmt)`.
        recall_points: The number of evenly spaced recalls at which precision is sampled, a list of those recalls, or
            `math.inf` for the exact area under the curve.
        max_detections: The number of highest-scoring detections to evaluate per image and class (under `"lvis"`, per
            image), `math.inf`, or `"auto"` for the default of `average_precision`.
        classes: The labels to evaluate, if not all.
        **options: The kind's options, and the protocol's: `sizes` for `"coco"` and `"lvis"`, `frequencies` for
            `"lvis"`, `inclusive_pixels` for VOC, and `proximity` for `"omni3d"`.

    Returns:
        The metrics, overall and per class, with methods for curves, matches, errors and confidence intervals.

    Examples:
        >>> predictions = [{"boxes": [[50, 50, 40, 20, 0.3], [9, 9, 5, 5, 0]], "scores": [0.8, 0.9], "labels": [1, 1]}]
        >>> targets = [{"boxes": [[51, 50, 40, 20, 0.3]], "labels": [1]}]
        >>> evaluation = ioukit.evaluate_detections(predictions, targets, protocol="dota", fmt="cxcywh_rad")
        >>> evaluation.metrics["map"], evaluation.list_matches()
        (0.5, [array([ 0, -1])])
    """
    evaluator = DetectionEvaluator(
        protocol=protocol,
        fmt=fmt,
        iou_thresholds=iou_thresholds,
        kind=kind,
        recall_points=recall_points,
        max_detections=max_detections,
        classes=classes,
        synchronize=False,
        **options,
    )
    evaluator.update(predictions, targets)
    return evaluator.compute()


class Accumulator:
    """The methods that `DetectionEvaluator` and `AveragePrecision` share."""

    synchronize: bool
    _store: BatchStore

    @run_uncompiled
    def update(self, predictions: PerImage, targets: PerImage) -> None:
        """Copy a batch of images to the CPU. If the batch is invalid, raise and add nothing.

        Args:
            predictions: One dict of detections per image.
            targets: One dict of ground truth per image.
        """
        self._store.add_images(predictions, targets)

    def merge(self, *others: "Accumulator") -> None:
        """Add the images of other accumulators, except those whose `"image_id"` and target boxes are here already.

        `DistributedSampler` creates such duplicates when it pads the ranks to equal length.

        Args:
            *others: Accumulators with the same format. They are not modified.
        """
        self._store.merge([other._store for other in others])

    def reset(self) -> None:
        """Remove all images, for example between epochs."""
        self._store = BatchStore(self._store.requested_fmt, self._store.keys)

    @run_uncompiled
    def _evaluate(self, protocol: type[Protocol], settings: Settings) -> Evaluation:
        store = self._store.gather_ranks() if self.synchronize else self._store
        return Evaluation(protocol(store.concatenate_batches(), store.fmt or DEFAULT_FORMAT, settings))


class DetectionEvaluator(Accumulator):
    """Accumulates batches for `evaluate_detections`, with `update`, `compute` and `reset` as in TorchMetrics.

    It takes that function's options, stores the batches on the CPU, and can be pickled.

    Args:
        synchronize: Whether `compute` gathers the images of all ranks under `torch.distributed`. If so, every rank
            must call it. False evaluates only this process's images.

    Examples:
        >>> evaluator = ioukit.DetectionEvaluator(protocol="voc12")
        >>> target = {"boxes": [[1, 1, 40, 40]], "labels": ["cat"]}
        >>> evaluator.update([{"boxes": [[1, 1, 40, 30]], "scores": [0.9], "labels": ["cat"]}], [target])
        >>> evaluator.compute()
        Evaluation(protocol='voc12', map=1.0000, map_50=1.0000)
    """

    @reject_shadowed_options
    def __init__(
        self,
        *,
        protocol: str = "coco",
        fmt: str | None = None,
        iou_thresholds: IouThresholds | None = None,
        kind: str = "iou",
        recall_points: float | Sequence[float] | None = None,
        max_detections: float | str | None = None,
        classes: Iterable[Any] | None = None,
        synchronize: bool = True,
        **options: Any,
    ) -> None:
        protocol_type = look_up(PROTOCOLS, protocol, "protocol")
        protocol_options = _pop_protocol_options(protocol_type, options)
        if fmt is None:  # the boxes may declare one
            find_kind(kind).resolve_options({name: make_hashable(value) for name, value in options.items()})
        else:
            fmt = get_call_config(kind, fmt, options).fmt.name
        self.protocol, self.synchronize = protocol_type.name, synchronize
        self._settings = Settings(
            _validate_if_given(validate_iou_thresholds, iou_thresholds),
            kind,
            options,
            _validate_if_given(validate_recall_points, recall_points),
            "auto" if max_detections == "auto" else _validate_if_given(validate_max_detections, max_detections),
            _validate_if_given(validate_classes, classes),
            protocol_options,
        )
        protocol_type.check_settings(self._settings)
        self._store = BatchStore(fmt, protocol_type.keys)

    def compute(self) -> Evaluation:
        """Return the evaluation of all images since the last `reset`."""
        return self._evaluate(PROTOCOLS[self.protocol], self._settings)


def _validate_if_given(validate: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else validate(value)


def _pop_protocol_options(protocol: type[Protocol], options: dict[str, Any]) -> dict[str, Any]:
    """Remove the protocols' options from `options`, and return them validated."""
    validated = {}
    for name in [name for name in options if any(name in x.option_validators for x in PROTOCOLS.values())]:
        value = options.pop(name)
        if value is not None and name not in protocol.option_validators:
            owners = " and ".join(repr(x.name) for x in PROTOCOLS.values() if name in x.option_validators)
            raise TypeError(f"{name} is an option of {owners}, not of the protocol {protocol.name!r}")
        if value is not None:
            validated[name] = protocol.option_validators[name](value)
    return validated
