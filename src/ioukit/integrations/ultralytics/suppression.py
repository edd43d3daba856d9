"""`postprocess_detections` behind the interface of Ultralytics' `non_max_suppression`."""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ... import Detections, backend, postprocess_detections
from ..verification import are_results_close, make_grid_scene

# A time limit, the offset that separates classes, permission to return CPU tensors, and boxes that no caller passes.
_UNUSED_PARAMETERS = "max_time_img", "max_wh", "host", "labels"
_END_TO_END_WIDTH = 6  # a box, a score and a class

_get_signature = cache(inspect.signature)


def suppress_predictions(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return what `original`, Ultralytics' function, returns for these arguments, but with exact NMS."""
    call = _get_signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    arguments = {name: value for name, value in call.arguments.items() if name not in _UNUSED_PARAMETERS}
    output = arguments.pop("prediction")
    while not isinstance(output, Tensor):
        output = output[0]
    if arguments.pop("end2end") or output.shape[-1] == _END_TO_END_WIDTH:  # final detections, which are only filtered
        return original(*args, **kwargs)
    return _suppress_output(output, **arguments)


def _suppress_output(
    output: Tensor,
    *,
    conf_thres: float,
    iou_thres: float,
    classes: Any,
    agnostic: bool,
    multi_label: bool,
    max_det: int,
    nc: int,
    max_nms: int,
    rotated: bool,
    return_idxs: bool,
    candidates: list[Tensor] | None = None,
) -> Any:
    """The channels of `output`, `(B, 4 + C + E, A)`, are `cxcywh`, the scores, and extras that end with any angle."""
    class_count = nc or output.shape[1] - 4
    scores, extras = output[:, 4 : 4 + class_count].mT, output[:, 4 + class_count :].mT
    shapes = torch.cat([output[:, :4], output[:, -1:]], 1) if rotated else output[:, :4]
    postprocess = partial(
        postprocess_detections,
        shapes.mT,
        scores,
        fmt="cxcywh_rad" if rotated else "cxcywh",
        score_threshold=conf_thres if classes is None else _mask_threshold(conf_thres, classes, class_count),
        multi_label=multi_label,
        class_agnostic=agnostic,
    )
    # The results are padded to `max_detections`, and trackers pass 2**30 to mean no limit.
    capacity = scores.shape[1] * (class_count if multi_label else 1)
    if candidates is not None:  # an output argument: trackers recover boxes that NMS suppresses
        unsuppressed = postprocess(iou_threshold=1, max_detections=capacity, max_candidates=capacity)
        candidates += _split_by_image(unsuppressed, extras, rotated)[0]
    detections = postprocess(
        iou_threshold=iou_thres, max_detections=min(max_det, max_nms, capacity), max_candidates=max_nms
    )
    rows, indices = _split_by_image(detections, extras, rotated)
    return (rows, indices) if return_idxs else rows


def _mask_threshold(threshold: float, classes: Any, class_count: int) -> list[float]:
    """Return a score threshold per class, which is infinite outside `classes`: one index or several."""
    selected = set(torch.as_tensor(classes).flatten().tolist())
    return [threshold if label in selected else math.inf for label in range(class_count)]


def _split_by_image(detections: Detections, extras: Tensor, is_rotated: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Return each image's float32 rows (box, score, class, extras) and their anchor indices, without padding."""
    counts = detections.counts.tolist()
    boxes, scores, labels, anchors = (field[:, : max(counts)] for field in detections[:4])
    centers, sizes = boxes[..., :4].float().chunk(2, -1)
    # Not `convert`: a negative size must stay negative, as in Ultralytics' results.
    columns = (centers, sizes) if is_rotated else (centers - sizes / 2, centers + sizes / 2)
    extras = extras[torch.arange(len(counts), device=anchors.device)[:, None], anchors]
    rows = torch.cat([*columns, scores[..., None].float(), labels[..., None].float(), extras.float()], -1)
    row_list, index_list = ([x[:count] for x, count in zip(padded, counts, strict=True)] for padded in (rows, anchors))
    return row_list, index_list


def is_reproduced(original: Callable[..., Any]) -> bool:
    """Return whether `suppress_predictions` equals `original` on a fixed scene of axis-aligned boxes.

    Raises:
        TypeError: If `original` has an unknown parameter.
    """
    with backend("eager"), torch.device("cpu"):
        scene = make_grid_scene([64], class_count=3)
        output = torch.cat([scene.pred[:, :4], scene.scores, scene.pred[:, 4:]], 1).T[None]
        for is_multi_label, is_agnostic in product([False, True], repeat=2):
            options = {"multi_label": is_multi_label, "agnostic": is_agnostic, "classes": [0, 2], "nc": 3}
            actual, expected = (
                function(output.clone(), 0.3, 0.5, max_det=40, return_idxs=True, **options)
                for function in (partial(suppress_predictions, original), original)
            )
            if not all(are_results_close(x, y) for x, y in zip(actual, expected, strict=True)):
                return False
    return True
