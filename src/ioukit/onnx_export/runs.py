"""Runs of equal keys in a sorted list, such as the candidates of each image or label."""

from typing import NamedTuple

import torch
from onnx_ir import Value

from .builder import GraphBuilder


class Runs(NamedTuple):
    starts: Value  # the index of each run's first element
    ends: Value  # the index after its last
    ids: Value  # the run of each element


def emit_runs(graph: GraphBuilder, keys: Value) -> Runs:
    """Return the runs of the sorted int64 `keys`, which may be empty."""
    previous_keys = graph.Slice(graph.Concat(graph.BitwiseNot(graph.Slice(keys, [0], [1])), keys, axis=0), [0], [-1])
    is_start = graph.Not(graph.Equal(keys, previous_keys))
    starts = graph.find_indices(is_start)
    ends = graph.Slice(graph.Concat(starts, graph.count_rows(keys), axis=0), [1], [torch.iinfo(torch.int64).max])
    return Runs(starts, ends, graph.Sub(graph.CumSum(graph.cast(is_start, torch.int64), 0), 1))


def emit_run_ranks(graph: GraphBuilder, keys: Value) -> Value:
    """Return each element's index within its run."""
    runs = emit_runs(graph, keys)
    return graph.Sub(graph.make_range(graph.count_rows(keys)), graph.Gather(runs.starts, runs.ids))
