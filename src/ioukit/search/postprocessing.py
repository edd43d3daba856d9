"""Score thresholds, top-k, NMS and a limit per image, over a batch. To `torch.compile` it is one operator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..runtime.compiled import NUMBA, TRITON
from ..runtime.custom_ops import OPERATOR
from ..runtime.dispatch import select_backend
from ..runtime.thread_pool import CancelFlag, run_parallel
from ..utils.errors import BackendError
from ..utils.sorting import Indices, argsort_by, compute_run_ranks
from .cpu.score_selection import mark_best, select_candidates
from .nms import run_nms
from .nms_request import NmsRequest
from .pairwise import PairwiseFormula
from .postprocessing_request import PADDING, PostprocessingRequest, get_constant_tensor, sort_candidates

_MIN_SCORES_PER_THREAD = 2**20


def run_postprocessing(request: PostprocessingRequest) -> Tensor:
    """Return `(B, max_detections)` flat indices into each image's `(A, C)` scores, by descending score, and then -1."""
    pairwise, operands, scalars, scores, iou_thresholds, score_thresholds, *limits_and_modes = request
    backend = select_backend(pairwise.formula, (operands[0], scores))
    if backend is OPERATOR:
        thresholds = list(iou_thresholds), list(score_thresholds)
        ids: Tensor = _operator(*pairwise.keys, list(operands), list(scalars), scores, *thresholds, *limits_and_modes)
        return ids
    if not (scores.numel() and request.max_detections):
        return scores.new_full((len(scores), request.max_detections), PADDING, dtype=torch.int64)
    if backend.has_native_kernels:
        try:
            return _run_natively(request)
        except BackendError as error:
            NUMBA.report_failure(-1, error)
    if backend.runs_triton:
        from .gpu import postprocessing_kernels

        try:
            return postprocessing_kernels.postprocess(request)
        except BackendError as error:
            TRITON.report_failure(scores.get_device(), error)
    return _run_image_by_image(request)


def _run_natively(request: PostprocessingRequest) -> Tensor:
    """Each thread takes some of the images, and runs one NMS on all their candidates."""
    scores, image_count = request.scores, len(request.scores)
    dtype = torch.promote_types(scores.dtype, torch.float32)
    limits = get_constant_tensor(tuple(request.score_thresholds), scores.dtype, scores.device).to(dtype).numpy()
    scores = scores.to(dtype)
    scores = scores.resolve_neg() if 1 in scores.stride()[1:] else scores.contiguous()
    thread_count = min(torch.get_num_threads(), image_count, scores.numel() // _MIN_SCORES_PER_THREAD) or 1
    result = np.full((image_count, request.max_detections), PADDING)

    def run_thread(thread_index: int, _: CancelFlag) -> None:
        images = range(*(image_count * i // thread_count for i in (thread_index, thread_index + 1)))
        candidates = select_candidates(scores, images, limits, request.is_multi_label, request.max_candidates)
        _write_best_detections_first(request, *candidates, result)

    run_parallel(run_thread, thread_count, 0)
    return torch.from_numpy(result)


def _write_best_detections_first(
    request: PostprocessingRequest, ids: Indices, scores: NDArray[Any], result: Indices
) -> None:
    """Low scores cannot suppress high ones, so an image needs all its candidates only if its best ones are too few."""
    prefix_size, score_count = 2 * request.max_detections, math.prod(request.scores.shape[1:])
    if len(ids) <= 2 * prefix_size:
        _write_detections(request, ids, scores, result)
        return
    bounds = ids.searchsorted(np.arange(len(result) + 1) * score_count)
    rows = {i: slice(*bounds[i : i + 2]) for i in np.flatnonzero(np.diff(bounds) > 2 * prefix_size)}
    is_best, is_needed = np.ones(len(ids), bool), np.zeros(len(ids), bool)
    for members in rows.values():
        is_best[members] = mark_best(ids[members], scores[members], prefix_size)
    _write_detections(request, ids[is_best], scores[is_best], result)
    for image, members in rows.items():
        is_needed[members] = result[image, -1] == PADDING
    if is_needed.any():
        _write_detections(request, ids[is_needed], scores[is_needed], result)


def _run_image_by_image(request: PostprocessingRequest) -> Tensor:
    """Tiled NMS compares shapes whatever their labels, so it must not see several images at once."""
    ids, scores = (x.cpu() for x in sort_candidates(request))
    result, score_count = np.full((len(ids), request.max_detections), PADDING), math.prod(request.scores.shape[1:])
    for image, is_valid in enumerate(scores > -math.inf):
        image_ids, order = ids[image, is_valid].sort()
        image_scores = scores[image, is_valid][order].to(torch.promote_types(scores.dtype, torch.float32))
        _write_detections(request, image_ids.numpy() + image * score_count, image_scores.numpy(), result)
    return torch.from_numpy(result).to(request.scores.device)


def _write_detections(request: PostprocessingRequest, ids: Indices, scores: NDArray[Any], result: Indices) -> None:
    """Suppress the candidates at the ascending flat `ids` into `(B, A, C)`, and fill their rows of `result`."""
    (_, anchor_count, class_count), shapes = request.scores.shape, request.operands[0]
    rows = ids // class_count  # NumPy vectorizes this, but not `divmod`
    images, classes = rows // anchor_count, ids - rows * class_count
    index = images, rows - images * anchor_count, classes * (shapes.shape[2] > 1)
    labels = images if request.is_class_agnostic else images * class_count + classes

    def suppress(members: Any, threshold: float) -> Indices:
        """Return the indices into `members` that NMS keeps, by descending score."""
        *positions, member_scores, member_labels = (torch.as_tensor(x[members], device=device) for x in columns)
        operands = (candidates := shapes[tuple(positions)]), candidates, *request.operands[2:]
        arguments = request.scalars, member_scores, member_labels, False, threshold, len(ids)
        return run_nms(NmsRequest(request.pairwise, operands, *arguments))[0].numpy(force=True)

    columns, device, thresholds = (*index, scores, labels), shapes.device, set(request.iou_thresholds)
    if len(thresholds) == 1:
        kept = suppress(slice(None), *thresholds)
    else:
        groups = {x: np.flatnonzero(np.take(request.iou_thresholds, classes) == x) for x in thresholds}
        kept = np.concatenate([members[suppress(members, threshold)] for threshold, members in groups.items()])
        kept = kept[argsort_by(-scores[kept], kept)]
    kept = kept.take(argsort_by(images.take(kept)))
    ranks = compute_run_ranks(images.take(kept))
    kept, ranks = (x.compress(ranks < request.max_detections) for x in (kept, ranks))
    result[images.take(kept), ranks] = (ids - images * (anchor_count * class_count)).take(kept)


@torch.library.custom_op("ioukit::postprocess", mutates_args=())
def _operator(
    key: str,
    bounds: str | None,
    operands: list[Tensor],
    scalars: list[float],
    scores: Tensor,
    iou_thresholds: Sequence[float],
    score_thresholds: Sequence[float],
    max_detections: int,
    max_candidates: int,
    is_multi_label: bool,
    is_class_agnostic: bool,
) -> Tensor:
    inputs = PairwiseFormula.from_keys(key, bounds), operands, scalars, scores, iou_thresholds, score_thresholds
    request = PostprocessingRequest(*inputs, max_detections, max_candidates, is_multi_label, is_class_agnostic)
    return run_postprocessing(request)


@_operator.register_fake
def _(key: str, bounds: str | None, *arguments: Any) -> Tensor:
    request = PostprocessingRequest(PairwiseFormula.from_keys(key, bounds), *arguments)
    return request.scores.new_empty(request.scores.shape[0], request.max_detections, dtype=torch.int64)
