"""Launches the routine that lists a batch's candidates: the class scores above their thresholds."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...utils.sorting import Indices, argsort_by
from .launcher import call_routine
from .structs import Int64Pointer, RealPointer

_SPARE_CAPACITY = 2**20  # candidates beyond one image's maximum. Pages that stay unwritten take no memory


class SelectScoresArgs(NamedTuple):
    """The routine returns the number of candidates. It stops before an image whose candidates might not fit."""

    scores: RealPointer
    image_stride: int
    row_stride: int  # a row is contiguous, and holds one class if `is_class_major`, or else one anchor
    is_class_major: int
    anchor_count: int
    class_count: int
    start_image: int
    stop_image: int
    thresholds: RealPointer  # one per class, and then their minimum
    is_multi_label: int
    capacity: int
    candidate_ids: Int64Pointer  # flat indices into (B, A, C)
    candidate_scores: RealPointer
    image_ends: Int64Pointer  # the number of candidates after each image that it has read


def select_candidates(
    scores: Tensor, images: range, thresholds: NDArray[Any], is_multi_label: bool, max_candidates: int
) -> tuple[Indices, NDArray[Any]]:
    """Return the ascending flat indices into `scores`, `(B, A, C)`, of the candidates in `images`, and their scores.

    The anchors or the classes of `scores` must be contiguous. `thresholds` has its dtype, and one element or C.
    """
    _, anchor_count, class_count = scores.shape
    is_class_major = scores.stride(2) != 1 or (class_count == 1 and scores.stride(1) == 1)
    layout = scores.stride(0), scores.stride(2 if is_class_major else 1), int(is_class_major), anchor_count, class_count
    capacity = min(anchor_count * class_count + _SPARE_CAPACITY, len(images) * anchor_count * class_count)
    limits, ids = np.empty(class_count + 1, thresholds.dtype), np.empty(capacity, np.int64)
    limits[:-1], limits[-1], values = thresholds, thresholds.min(), np.empty(capacity, thresholds.dtype)
    id_parts, score_parts, start = [], [], images.start
    while start < images.stop:
        ends = np.full(images.stop - start, -1)
        inputs = scores.data_ptr(), *layout, start, images.stop, limits.ctypes.data, int(is_multi_label), capacity
        count = call_routine(
            SelectScoresArgs._make([*inputs, *(x.ctypes.data for x in (ids, values, ends))]), scores.dtype
        )
        is_kept, first = np.ones(count, bool), 0
        for end in ends[ends >= 0].tolist():
            if end - first > max_candidates:
                is_kept[first:end] = mark_best(ids[first:end], values[first:end], max_candidates)
            first, start = end, start + 1
        (kept,) = is_kept.nonzero()
        kept = kept.take(argsort_by(ids.take(kept))) if is_class_major else kept
        id_parts.append(ids.take(kept))
        score_parts.append(values.take(kept))
    return np.concatenate(id_parts), np.concatenate(score_parts)


def mark_best(ids: Indices, scores: NDArray[Any], count: int) -> NDArray[np.bool_]:
    """Return a mask of the `count` highest scores. Ties go to the lower id."""
    lowest = np.partition(scores, -count)[-count]
    is_best: NDArray[np.bool_] = scores > lowest
    (ties,) = (scores == lowest).nonzero()
    tie_count = count - np.count_nonzero(is_best)
    is_best[ties.take(ids.take(ties).argpartition(tie_count - 1)[:tie_count])] = True
    return is_best
