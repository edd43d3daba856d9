"""Greedy NMS of a batch's sorted candidates in one launch, with one program per image."""

import math

import torch
import triton.language as tl
from torch import Tensor

from ...runtime.gpu.formula_kernel import FormulaKernel
from ..postprocessing_request import PADDING, PostprocessingRequest, get_constant_tensor, sort_candidates


def postprocess(request: PostprocessingRequest) -> Tensor:
    """Return the result of `run_postprocessing`. Nothing waits for the device."""
    ids, scores = sort_candidates(request)
    ids, shapes = torch.where(scores > -math.inf, ids, PADDING).contiguous(), request.operands[0].contiguous()
    result = ids.new_full((len(ids), request.max_detections), PADDING)
    thresholds = get_constant_tensor(tuple(request.iou_thresholds), torch.float64, ids.device)
    sizes = ids.shape[1], request.max_detections, *request.scores.shape[1:], shapes.shape[2], len(thresholds)
    formula_inputs = request.pairwise.formula, (shapes, shapes, *request.operands[2:]), request.scalars
    SUPPRESS.launch(len(ids), *formula_inputs, (ids, thresholds, result), (*sizes, int(request.is_class_agnostic)))
    return result


def _suppress(
    evaluate_formula: tl.constexpr,
    formula_arguments: tl.tuple,
    block_size: tl.constexpr,
    candidate_ids: tl.tensor,
    thresholds: tl.tensor,
    kept_ids: tl.tensor,
    candidate_count: tl.int64,
    max_detections: tl.int64,
    anchor_count: tl.int64,
    class_count: tl.int64,
    shapes_per_anchor: tl.int64,
    threshold_count: tl.int64,
    is_class_agnostic: tl.int32,
) -> None:
    """Compare each block of candidates with those kept so far, and then keep its first survivor until none is left."""
    image, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, block_size)
    candidate_ids += image * candidate_count
    kept_ids += image * max_detections
    start, kept_count = tl.full([], 0, tl.int64), tl.full([], 0, tl.int64)
    while (start < candidate_count) & (kept_count < max_detections):
        ids = tl.load(candidate_ids + start + lanes, start + lanes < candidate_count, -1)
        is_alive, is_last_block = ids >= 0, tl.min(ids, 0) < 0
        ids = tl.maximum(ids, 0)
        classes = ids % class_count
        items = (image * anchor_count + ids // class_count) * shapes_per_anchor + classes % shapes_per_anchor
        limits = tl.load(thresholds + classes % threshold_count)
        rank, first_alive = tl.full([], 0, tl.int64), tl.min(tl.where(is_alive, lanes, block_size), 0)
        while (first_alive < block_size) & (rank < max_detections):
            if rank < kept_count:
                kept_id = tl.load(kept_ids + rank, volatile=True)
            else:
                kept_id = tl.load(candidate_ids + start + first_alive)
                tl.store(kept_ids + rank, kept_id)
                is_alive &= lanes != first_alive
                kept_count += 1
            kept_class = kept_id % class_count
            is_compared = is_alive & ((classes == kept_class) | (is_class_agnostic != 0))
            if tl.max(is_compared.to(tl.int32), 0) != 0:
                kept_row = image * anchor_count + kept_id // class_count
                kept_items = items * 0 + kept_row * shapes_per_anchor + kept_class % shapes_per_anchor
                similarities = evaluate_formula(formula_arguments, (items, kept_items)).to(tl.float64)
                is_alive &= (is_compared & (similarities > limits)) == 0
            rank, first_alive = rank + 1, tl.min(tl.where(is_alive, lanes, block_size), 0)
        tl.debug_barrier()  # one thread has stored the ids that all load for the next block
        start = tl.where(is_last_block, candidate_count, start + block_size)


SUPPRESS = FormulaKernel(_suppress, warp_count=8)
