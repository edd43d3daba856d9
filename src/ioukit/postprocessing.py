"""From a detector's raw output to its detections, for a whole batch."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .frontend.arguments import ArrayLike, as_auxiliary_tensor, convert_to_input_type, prepare_shapes, validate_count
from .frontend.config import get_call_config
from .frontend.culling import select_bounds
from .frontend.declared_formats import resolve_format
from .frontend.numpy_arguments import as_real_array
from .kinds.shadowing import reject_shadowed_options
from .search.pairwise import PairwiseFormula
from .search.postprocessing import run_postprocessing
from .search.postprocessing_request import PADDING, PostprocessingRequest
from .utils.static_arguments import specialize_scalars
from .utils.torch_compat import is_exporting_to_onnx


class Detections(NamedTuple):
    """The detections of B images, each by descending score and padded to K = `max_detections`.

    Attributes:
        shapes: `(B, K, *shape)`, in the input's format. Padding is 0.
        scores: `(B, K)`. Padding is -inf.
        labels: The int64 class indices, `(B, K)`. Padding is -1.
        indices: The int64 anchor indices, `(B, K)`, with which to gather masks or keypoints. Padding is -1.
        counts: The int64 number of detections in each image, `(B,)`.
    """

    shapes: Any
    scores: Any
    labels: Any
    indices: Any
    counts: Any


@reject_shadowed_options
def postprocess_detections(
    shapes: Tensor | ArrayLike,
    class_scores: Tensor | ArrayLike,
    *,
    iou_threshold: float | Sequence[float],
    score_threshold: float | Sequence[float],
    max_detections: int,
    max_candidates: int = 30_000,
    multi_label: bool = True,
    class_agnostic: bool = False,
    fmt: str | None = None,
    kind: str = "iou",
    **options: Any,
) -> Detections:
    """Apply a score threshold, top-k, exact non-maximum suppression (NMS) and a limit to each image of a batch.

    A candidate is an anchor with one class. Of equal scores, the lower anchor and then the lower class ranks first.

    Args:
        shapes: The predicted shapes of A anchors, such as boxes `(B, A, 4)`, or `(B, A, C, 4)` with one per class.
        class_scores: `(B, A, C)`. A transposed view of `(B, C, A)` is not copied. NaN exceeds no threshold.
        iou_threshold: A candidate is suppressed if its similarity to a kept one exceeds this. One number, or C.
        score_threshold: The score that a candidate must exceed. One number, or C.
        max_detections: The number of detections to keep per image, and the length of the results.
        max_candidates: The number of highest-scoring candidates per image that enter NMS.
        multi_label: Whether every class of an anchor may be a candidate, rather than its best class alone.
        class_agnostic: Whether candidates of different classes suppress each other.
        fmt: The coordinate format, as for `nms`.
        kind: The IoU variant, as for `nms`.
        **options: The kind's options, as for `iou`.

    Returns:
        Padded detections, whose shapes and scores are differentiable. They are NumPy if neither input is a tensor.

    Examples:
        >>> boxes = torch.tensor([[[0.0, 0, 4, 4], [0, 0, 4, 3], [9, 9, 12, 12]]])
        >>> scores = torch.tensor([[[0.8, 0.0], [0.9, 0.1], [0.0, 0.5]]])
        >>> result = ioukit.postprocess_detections(
        ...     boxes, scores, iou_threshold=0.5, score_threshold=0.25, max_detections=3
        ... )
        >>> result.indices, result.labels, result.counts
        (tensor([[ 1,  2, -1]]), tensor([[ 0,  1, -1]]), tensor([2]))
    """
    fmt, (predictions,) = resolve_format(fmt, shapes)
    config = get_call_config(kind, fmt, options)
    predictions = prepare_shapes(predictions, config.fmt, "shapes")
    scores = as_auxiliary_tensor(class_scores, "class_scores", predictions).to(predictions.device)
    scores = scores if scores.is_floating_point() else scores.double()
    batch_shape = config.fmt.get_batch_shape(predictions)
    if scores.ndim != 3 or batch_shape not in (scores.shape[:2], scores.shape):
        raise ValueError(
            f"class_scores must be (B, A, C), and shapes (B, A, ...) or (B, A, C, ...); got {tuple(scores.shape)} and "
            f"{tuple(predictions.shape)}. Transpose (B, C, A) with .mT, and give a single image a batch dimension"
        )
    predictions = predictions if len(batch_shape) == 3 else predictions.unsqueeze(2)
    iou_thresholds = _validate_thresholds(iou_threshold, "iou_threshold", scores.shape[2], 1)
    if class_agnostic and len(set(iou_thresholds)) > 1:
        raise ValueError("with class_agnostic=True a pair has two classes, so iou_threshold must be one number")
    bounds, cutoff_scalars = select_bounds(config, min(iou_thresholds))
    request = PostprocessingRequest(
        PairwiseFormula(config.similarity_without_target_check, bounds),
        config.make_operands(*[predictions.detach()] * 2),
        (*config.scalars, *cutoff_scalars),
        scores.detach(),
        iou_thresholds,
        _validate_thresholds(score_threshold, "score_threshold", scores.shape[2], math.inf),
        validate_count("max_detections", max_detections, 0),
        validate_count("max_candidates", max_candidates, 1),
        bool(multi_label),
        bool(class_agnostic),
    )
    results = _gather_detections(predictions, scores, run_postprocessing(request))
    return Detections(*(convert_to_input_type(result, shapes, class_scores) for result in results))


def _gather_detections(shapes: Tensor, scores: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    """Return the fields of `Detections`, for flat `ids` into each image's `(A, C)` scores."""
    if is_exporting_to_onnx():  # the model may get no anchors, whatever the example input has
        shapes, scores = (torch.cat([x, x.new_zeros(x.shape[0], 1, *x.shape[2:])], 1) for x in (shapes, scores))
    if not (scores.shape[1] and scores.shape[2]):  # padding still needs an element to index
        shapes, scores = (x.new_zeros(x.shape[0], 1, 1, *x.shape[3:]) for x in (shapes, scores))
    (image_count, length), class_count, is_padding = ids.shape, scores.shape[2], ids == PADDING
    images, anchors = torch.arange(image_count, device=ids.device).unsqueeze(1), ids // class_count  # -1 for padding
    labels = ids.sub(anchors, alpha=class_count)
    selected = shapes[images, anchors, labels] if shapes.shape[2] > 1 else shapes.squeeze(2)[images, anchors]
    return (
        selected.masked_fill_(is_padding.view(image_count, length, *[1] * (selected.ndim - 2)), 0),
        scores[images, anchors, labels].masked_fill_(is_padding, -math.inf),
        torch.where(is_padding, ids, labels),
        anchors,
        length - is_padding.sum(1),
    )


def _validate_thresholds(value: Any, name: str, class_count: int, max_magnitude: float) -> tuple[float, ...]:
    """Return one threshold, or one per class."""
    if not isinstance(value, Real | list | tuple):
        value = as_real_array(value, name).tolist()
    values = specialize_scalars(tuple(value) if isinstance(value, list | tuple) else (value,))
    if not values or len(values) not in (1, class_count) or not all(isinstance(x, Real) for x in values):
        raise ValueError(f"{name} must be one number, or one for each of the {class_count} classes; got {value!r}")
    if not all(abs(x) <= max_magnitude for x in values):
        raise ValueError(f"{name} must be from {-max_magnitude} to {max_magnitude}; got {value!r}")
    return tuple(map(float, values))
