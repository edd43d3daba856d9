"""Mean average precision (mAP), as a function and as an accumulator for a validation loop.

Pickles store this module's name, the names of `AveragePrecision`, its attributes and `_Image`, and `_Image`'s field
order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..frontend.declared_formats import DEFAULT_FORMAT
from ..geometry.formats import EXACT_IOU_FAMILIES, find_format, join_format_names
from .batches import Batch, BatchStore, ImageInfo, InputKeys, PerImage
from .evaluator import Accumulator
from .objects import Objects, concatenate_objects
from .protocols import Coco
from .scores import Scores
from .settings import Settings, validate_max_detections, validate_sizes

_KEYS = InputKeys(requires_scores=True)


def average_precision(
    predictions: PerImage,
    targets: PerImage,
    *,
    fmt: str | None = None,
    max_detections: float | None = None,
    sizes: Sequence[float] | None = None,
) -> Scores:
    """Return COCO-style mean average precision (mAP) and average recall (AR) for object detection.

    It applies pycocotools' protocol to the exact IoU of axis-aligned boxes, rotated boxes (OBB), polygons or 3-D
    boxes. To evaluate batch by batch, use `AveragePrecision`. For other protocols and for curves, use
    `evaluate_detections`.

    Args:
        predictions: One dict of detections per image, with `"boxes"` (shapes in any format), `"scores"` and
            `"labels"` (integers or strings). The values are tensors on any device, NumPy arrays or lists.
        targets: One dict of ground truth per image, with `"boxes"` and `"labels"`. Optional keys are the flags
            `"iscrowd"`, `"difficult"` and `"ignore"`; `"area"`, which overrides the shapes' areas; and a unique
            `"image_id"`.
        fmt: The coordinate format, such as `"cxcywh_rad"`: any with an exact IoU. The default is the format of
            torchvision `BoundingBoxes`, and `"xyxy"` for any other input.
        max_detections: The number of highest-scoring detections to evaluate per image and class, or `math.inf`. The
            default is COCO's 100 for axis-aligned boxes with at most 100 objects per image and class, and otherwise
            no limit.
        sizes: The two area or volume thresholds between small, medium and large objects, or `()` to skip those
            metrics. The default is COCO's 32² and 96² pixels for 2-D shapes, and `()` for 3-D shapes.

    Returns:
        COCO's twelve metrics, overall and per class. `ap` is mAP at IoU 0.50 to 0.95, and `ap50` is mAP at IoU 0.50.

    Examples:
        >>> predictions = [{"boxes": [[50, 50, 40, 20, 0.3]], "scores": [0.9], "labels": ["ship"]}]
        >>> targets = [{"boxes": [[51, 50, 40, 20, 0.3]], "labels": ["ship"]}]
        >>> scores = ioukit.average_precision(predictions, targets, fmt="cxcywh_rad")
        >>> round(scores.ap, 2), round(scores.ap50, 2)
        (0.9, 1.0)
    """
    metric = AveragePrecision(fmt=fmt, max_detections=max_detections, sizes=sizes, synchronize=False)
    metric.update(predictions, targets)
    return metric.compute()


class _Image(NamedTuple):
    """One image in a pickle of stored format 1."""

    id: Any
    detections: Objects
    ground_truth: Objects


class AveragePrecision(Accumulator):
    """Accumulates batches for mean average precision (mAP), with `update`, `compute` and `reset` as in TorchMetrics.

    It stores the batches on the CPU, and can be pickled.

    Args:
        fmt: The coordinate format, as for `average_precision`.
        max_detections: The limit per image and class, as for `average_precision`.
        sizes: The thresholds between small, medium and large objects, as for `average_precision`.
        synchronize: Whether `compute` gathers the images of all ranks under `torch.distributed`. If so, every rank
            must call it. False evaluates only this process's images.

    Examples:
        >>> metric = ioukit.AveragePrecision()
        >>> target = {"boxes": [[0, 0, 40, 40]], "labels": [1]}
        >>> metric.update([{"boxes": [[0, 0, 40, 30]], "scores": [0.9], "labels": [1]}], [target])
        >>> round(metric.compute().ap, 2)
        0.6
    """

    def __init__(
        self,
        *,
        fmt: str | None = None,
        max_detections: float | None = None,
        sizes: Sequence[float] | None = None,
        synchronize: bool = True,
    ) -> None:
        shape_format = find_format(DEFAULT_FORMAT if fmt is None else fmt)
        if not shape_format.has_exact_iou or shape_format.compute_volume is None:
            raise ValueError(
                f"{shape_format.name!r} has no exact IoU, which average precision needs; fmt must be one of "
                f"{join_format_names(*EXACT_IOU_FAMILIES)}"
            )
        self.fmt, self.synchronize = None if fmt is None else shape_format.name, synchronize
        self.max_detections = None if max_detections is None else validate_max_detections(max_detections)
        self.sizes = None if sizes is None else validate_sizes(sizes)
        self._store = BatchStore(self.fmt, _KEYS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_images" in state:  # stored format 1
            self._store = BatchStore(self.fmt, _KEYS)
            images: list[_Image] = vars(self).pop("_images")
            if images:
                _, detections, ground_truth = zip(*images, strict=True)
                infos = [ImageInfo(x.id, len(x.detections.boxes), len(x.ground_truth.boxes)) for x in images]
                self._store.add_batch(Batch(infos, concatenate_objects(detections), concatenate_objects(ground_truth)))

    def compute(self) -> Scores:
        """Return the metrics of all images since the last `reset`."""
        options = {} if self.sizes is None else {"sizes": self.sizes}
        settings = Settings(max_detections=float(self.max_detections or 0) or "auto", protocol_options=options)
        return Scores.from_evaluation(self._evaluate(Coco, settings))
