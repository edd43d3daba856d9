"""Compiles the native routine that takes a type of argument struct. Only a cache miss imports it."""

from typing import Any, get_args, get_type_hints

import numba
from numba import types

from ...runtime.cpu.intrinsics import jit
from ...utils.numba_compat import COMPILE_OPTIONS
from .. import greedy_matching
from . import merge_kernels, nms_kernels, pairwise_kernels, ranking_kernels, score_kernels, sparse_kernels
from .score_selection import SelectScoresArgs
from .structs import (
    BackwardArgs,
    BestMatchArgs,
    ForwardArgs,
    MatchArgs,
    MergeArgs,
    NmsArgs,
    RankingArgs,
    SparsePairsArgs,
)

# Each takes its struct and the address of a scratch buffer. Called with the address 0, it returns that buffer's size.
_ROUTINES: dict[type, Any] = {
    ForwardArgs: pairwise_kernels.compute_values,
    BackwardArgs: pairwise_kernels.compute_gradients,
    BestMatchArgs: pairwise_kernels.find_best_matches,
    RankingArgs: ranking_kernels.rank_pairs,
    NmsArgs: nms_kernels.run_nms,
    SparsePairsArgs: sparse_kernels.find_sparse_pairs,
    MatchArgs: greedy_matching.match_pairs,
    MergeArgs: merge_kernels.merge_shapes,
    SelectScoresArgs: score_kernels.select_scores,
}


def emit_routine(struct_type: type, dtype_name: str) -> tuple[str, str]:
    """Return the LLVM module of the routine for shapes of `dtype_name`, and the name of its C function."""

    def convert_annotation(annotation: Any) -> Any:
        if metadata := get_args(annotation):
            return types.CPointer(getattr(types, metadata[1].replace("real", dtype_name)))
        if annotation in (int, float):
            return types.int64 if annotation is int else types.float64
        field_types = get_type_hints(annotation, include_extras=True).values()
        return types.NamedTuple(list(map(convert_annotation, field_types)), annotation)

    signature = types.int64(types.CPointer(convert_annotation(struct_type)), types.int64)
    routine = jit(_ROUTINES[struct_type])
    compiled = numba.cfunc(signature, **COMPILE_OPTIONS)(lambda pointer, scratch: routine(pointer[0], scratch))
    return compiled.inspect_llvm(), compiled.native_name
