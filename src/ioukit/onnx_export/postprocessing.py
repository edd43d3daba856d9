"""Batched post-processing. The candidates of all images form one list, so no `Loop` runs over the batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from onnx_ir import Value

from .builder import GraphBuilder, get_compute_dtype
from .nms import Suppressor
from .runs import emit_run_ranks


class CandidateRule(NamedTuple):
    """The fields of a `PostprocessingRequest` that select the candidates."""

    score_thresholds: Sequence[float]
    max_candidates: int
    is_multi_label: bool


def emit_postprocessing(
    graph: GraphBuilder,
    suppressor: Suppressor,
    rule: CandidateRule,
    shapes: Value,
    scores: Value,
    is_class_agnostic: bool,
) -> Value:
    """Return the result of `run_postprocessing`, with `suppressor.max_kept` detections per image."""
    class_count = graph.Shape(scores, start=2)
    image_size = graph.Max(graph.ReduceProd(graph.Shape(scores, start=1)), 1)  # a divisor, even without anchors
    ids = _emit_candidates(graph, rule, scores, class_count)
    ids = graph.Gather(ids, graph.argsort(graph.Div(ids, image_size)))
    ids = graph.select(ids, graph.Less(emit_run_ranks(graph, graph.Div(ids, image_size)), rule.max_candidates))

    images, classes = graph.Div(ids, image_size), graph.Mod(ids, class_count)
    labels = images if is_class_agnostic else graph.Add(graph.Mul(images, class_count), classes)
    shapes_per_anchor = graph.Shape(shapes, start=2, end=3)  # 1 or `class_count`
    rows = graph.Add(graph.Mul(graph.Div(ids, class_count), shapes_per_anchor), graph.Mod(classes, shapes_per_anchor))
    shapes = graph.Gather(graph.Reshape(shapes, [-1, *suppressor.call.item_shapes[0]]), rows)
    ids = graph.Gather(ids, suppressor.emit_kept_indices(graph, shapes, labels, may_be_skewed=False))

    ranks = emit_run_ranks(graph, graph.Div(ids, image_size))
    ids, ranks = (graph.select(x, graph.Less(ranks, suppressor.max_kept)) for x in (ids, ranks))
    slots = graph.Add(graph.Mul(graph.Div(ids, image_size), suppressor.max_kept), ranks)
    padding = graph.fill(graph.Mul(graph.count_rows(scores), suppressor.max_kept), -1, torch.int64)
    result = graph.ScatterElements(padding, slots, graph.Mod(ids, image_size))
    return graph.reshape(result, graph.count_rows(scores), [suppressor.max_kept])


def _emit_candidates(graph: GraphBuilder, rule: CandidateRule, scores: Value, class_count: Value) -> Value:
    """Return the flat indices of the `scores` that exceed their thresholds, by descending score."""
    dtype = get_compute_dtype(scores)
    thresholds = graph.cast(graph.CastLike(graph.add_constant(rule.score_thresholds, torch.float64), scores), dtype)
    scores = graph.cast(scores, dtype)
    if rule.is_multi_label:
        ids = graph.find_indices(graph.Greater(scores, thresholds))
    else:  # `ArgMax` does not order NaN
        scores = graph.Where(graph.Equal(scores, scores), scores, graph.add_constant(-math.inf, dtype))
        classes = graph.flatten(graph.ArgMax(scores, axis=2))
        ids = graph.Add(graph.Mul(graph.make_range(graph.count_rows(classes)), class_count), classes)
        thresholds = graph.Gather(thresholds, graph.Mod(classes, len(rule.score_thresholds)))
        ids = graph.select(ids, graph.Greater(graph.Gather(graph.flatten(scores), ids), thresholds))
    return graph.Gather(ids, graph.argsort(graph.Gather(graph.flatten(scores), ids), is_descending=True))
