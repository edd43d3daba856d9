"""The native routine that lists the class scores above their thresholds, in one vectorized read of the scores."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ...compiler.codegen.llvm.vector_ops import I64, VectorBuilder
from ...runtime.cpu.intrinsics import arena_allocate, define_intrinsic, jit, offset_pointer
from ...utils.numba_compat import trailing_zeros
from .score_selection import SelectScoresArgs
from .structs import RealPointer

_LANE_COUNT = 64  # one bit each of a uint64


def select_scores(args: SelectScoresArgs, scratch: int) -> int:
    anchor_count, class_count = args.anchor_count, args.class_count
    best_scores, next_free_address = arena_allocate(scratch, anchor_count, args.scores)
    best_classes, next_free_address = arena_allocate(next_free_address, anchor_count, np.int64)
    if not scratch:
        return int(next_free_address)

    count, row_length = 0, anchor_count if args.is_class_major else class_count
    row_count, limit = anchor_count * class_count // row_length, args.thresholds[class_count]
    run_count, run_length = (1, row_count * row_length) if args.row_stride == row_length else (row_count, row_length)
    for image in range(args.start_image, args.stop_image):
        if args.capacity - count < anchor_count * class_count:
            break
        for anchor in range(0 if args.is_multi_label else anchor_count):
            best_scores[anchor] = limit
        for run in range(run_count):
            scores = offset_pointer(args.scores, image * args.image_stride + run * args.row_stride)
            for start in range(0, run_length, _LANE_COUNT):
                hits = _compare_block(scores, start, run_length, limit)
                while hits:
                    position = start + np.int64(trailing_zeros(hits))
                    hits &= hits - np.uint64(1)
                    row: Any = np.int64(np.uint64(run * run_length + position) // np.uint64(row_length))
                    column: Any = run * run_length + position - row * row_length
                    score = scores[position]
                    anchor, label = (column, row) if args.is_class_major else (row, column)
                    if args.is_multi_label:
                        count = _append_candidate(args, count, image, anchor, label, score)
                    elif score > best_scores[anchor]:
                        best_scores[anchor], best_classes[anchor] = score, label
        for anchor in range(0 if args.is_multi_label else anchor_count):
            if best_scores[anchor] > limit:
                count = _append_candidate(args, count, image, anchor, best_classes[anchor], best_scores[anchor])
        args.image_ends[image - args.start_image] = count
    return count


@jit
def _append_candidate(args: SelectScoresArgs, count: int, image: int, anchor: int, label: int, score: float) -> int:
    """Write a candidate at position `count`, and return the new count: the same if it fails its class's threshold."""
    args.candidate_ids[count] = (image * args.anchor_count + anchor) * args.class_count + label
    args.candidate_scores[count] = score
    return count + int(score > args.thresholds[label])


@jit
def _compare_block(scores: RealPointer, start: int, length: int, limit: float) -> Any:
    """Return a bit for each of the scores from `start` on: whether it is above `limit` and before `length`."""
    if length >= _LANE_COUNT:
        overlap = max(start + _LANE_COUNT - length, 0)  # the last vector ends with the run
        return _compare_vector(offset_pointer(scores, start - overlap), limit) >> np.uint64(overlap)
    hits = np.uint64(0)
    for i in range(length):
        hits |= np.uint64(scores[i] > limit) << np.uint64(i)
    return hits


@define_intrinsic
def _compare_vector(typing_context: Any, scores: Any, limit: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors, vector_type = VectorBuilder(builder, _LANE_COUNT, 0), ir.VectorType(arguments[1].type, _LANE_COUNT)
        values = builder.load(builder.bitcast(arguments[0], vector_type.as_pointer()), align=4)
        return builder.bitcast(vectors.compare(">", values, vectors.splat(arguments[1])), I64)

    return types.uint64(scores, limit), emit
