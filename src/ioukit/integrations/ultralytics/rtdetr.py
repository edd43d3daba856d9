"""Adapts RT-DETR's criterion. Its boxes are `cxcywh`, normalized to [0, 1] along each axis."""

from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from ..choice import StepLoss
from ..config import OverlapFunction
from ..hungarian import Matches, QueryMatcher
from ..rebinding import copy_with, rebind_global
from ..verification import are_results_close, check_reproduced, make_query_scene

_OVERLAP_NAME = "bbox_iou"  # the function that gives the GIoU of both the loss and the matcher


def build_attributes(
    criterion: Any, loss: StepLoss | None, overlap: OverlapFunction | None, similarity: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the attributes of `criterion` to replace for one step."""
    attributes: dict[str, Any] = {}
    if loss:
        attributes["_get_loss_bbox"] = _replace_giou(criterion, "_get_loss_bbox", partial(_compute_complement, loss))
    if similarity:
        attributes["matcher"] = partial(_match_queries, criterion.matcher, similarity)
    elif overlap:
        forward = _replace_giou(criterion.matcher, "forward", partial(_compute_overlap, overlap))
        attributes["matcher"] = copy_with(criterion.matcher, forward=forward)
    return attributes


def check_assigner(criterion: Any, similarity: dict[str, Any]) -> None:
    """Raise unless `_match_queries` reproduces the matcher of `criterion`."""

    def is_reproduced() -> bool:
        logits, boxes, labels, targets = make_query_scene()
        args = boxes, logits, torch.cat(targets), torch.cat(labels), [len(x) for x in labels]
        actual, expected = _match_queries(criterion.matcher, similarity, *args), criterion.matcher(*args)
        return are_results_close([*chain(*actual)], [*chain(*expected)])

    check_reproduced("ultralytics", type(criterion.matcher).__name__, is_reproduced)


def _replace_giou(module: Any, method_name: str, function: Any) -> Any:
    method = getattr(module, method_name)
    if _OVERLAP_NAME not in getattr(getattr(method, "__code__", None), "co_names", ()):
        name = f"{type(module).__name__}.{method_name}"
        raise TypeError(f"{name} does not use {_OVERLAP_NAME}: this version or patch is not supported")
    return partial(rebind_global(method.__func__, _OVERLAP_NAME, function), module)


def _compute_complement(loss: StepLoss, pred: Tensor, target: Tensor, **_: bool) -> Tensor:
    """Return 1 minus the summed loss, since the caller subtracts the result from 1 and then sums it."""
    return 1 - loss.compute_sum(pred, target)


def _compute_overlap(overlap: OverlapFunction, pred: Tensor, target: Tensor, **_: bool) -> Tensor:
    return overlap(pred, target).unsqueeze(-1)


def _match_queries(
    original: Any,
    similarity: dict[str, Any],
    boxes: Tensor,
    logits: Tensor,
    targets: Tensor,
    labels: Tensor,
    counts: list[int],
) -> Matches:
    """Return the matches of each layer and image in one list, with indices into the concatenated `targets`."""
    gains, focal = original.cost_gain, (original.alpha, original.gamma) if original.use_fl else None
    matcher = QueryMatcher(gains["class"], gains["bbox"], gains["giou"], focal, similarity)
    # The original accepts boxes that overflowed, so that the gradient scaler skips the step.
    boxes = boxes.detach().nan_to_num(0, 0, 0)
    layer_logits, layer_boxes = (x.unbind() if x.ndim == 4 else [x] for x in (logits, boxes))
    layers = matcher.match_layers(layer_logits, layer_boxes, labels.split(counts), targets.split(counts))
    offsets = [*accumulate(counts[:-1], initial=0)]
    return [
        (queries, indices + offset)
        for layer in layers
        for (queries, indices), offset in zip(layer, offsets, strict=True)
    ]
