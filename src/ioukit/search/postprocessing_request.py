"""The arguments of batched post-processing, and the selection of its candidates by tensor operations."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .pairwise import PairwiseFormula

PADDING = -1


class PostprocessingRequest(NamedTuple):
    """NMS of the `scores`, `(B, A, C)`, that exceed their thresholds.

    The first two operands are the shapes, `(B, A, 1 or C, *item)`. Each list of thresholds has one element or C.
    """

    pairwise: PairwiseFormula
    operands: Sequence[Tensor]
    scalars: Sequence[float]
    scores: Tensor
    iou_thresholds: Sequence[float]
    score_thresholds: Sequence[float]
    max_detections: int
    max_candidates: int
    is_multi_label: bool
    is_class_agnostic: bool


def sort_candidates(request: PostprocessingRequest) -> tuple[Tensor, Tensor]:
    """Return each image's best flat indices into `(A, C)` and their descending scores, which end in -inf for padding.

    The results' shapes do not depend on the scores' values, so nothing waits for the device.
    """
    scores, class_count = request.scores, request.scores.shape[2]
    thresholds = get_constant_tensor(tuple(request.score_thresholds), scores.dtype, scores.device)
    if not request.is_multi_label:
        scores, classes = scores.nan_to_num(-math.inf, math.inf, -math.inf).max(2)
        thresholds = thresholds.expand(class_count)[classes]
    scores, order = torch.where(scores > thresholds, scores, -math.inf).flatten(1).sort(descending=True, stable=True)
    scores, order = scores[:, : request.max_candidates], order[:, : request.max_candidates]
    return order if request.is_multi_label else order * class_count + classes.gather(1, order), scores


@cache
@torch.inference_mode(False)
def get_constant_tensor(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The tensor is never freed, because a CUDA graph may have captured its address."""
    return torch.tensor(values, dtype=dtype, device=device)
