"""Greedy NMS: sorts the candidates into groups, and selects `NonMaxSuppression` or a `Loop`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from onnx_ir import Value

from ..compiler.formula import Formula
from ..search.pairwise import PairwiseFormula
from .box_nms import emit_box_nms, emit_corners, find_box_format
from .builder import GraphBuilder, get_compute_dtype
from .formulas import FormulaCall
from .loop_nms import emit_loop_nms
from .runs import Runs, emit_runs


class Suppressor(NamedTuple):
    """The arguments of NMS that are the same for all candidates."""

    call: FormulaCall
    bounds: Formula | None
    tables: Sequence[Value]  # the formula's operands after the two shapes
    thresholds: Sequence[float]  # a candidate's threshold is at its label, modulo their number
    max_kept: int  # a group may stop after so many

    @classmethod
    def from_operands(
        cls,
        pairwise: PairwiseFormula,
        operands: Sequence[Value],
        scalars: Sequence[float],
        thresholds: Sequence[float],
        max_kept: int,
    ) -> "Suppressor":
        call = FormulaCall.from_operands(pairwise.formula, operands, scalars)
        if call.dtype is torch.float32:
            thresholds = [*map(_round_down_to_float32, thresholds)]
        return cls(call, pairwise.bounds, operands[2:], thresholds, max_kept)

    def emit_kept_indices(self, graph: GraphBuilder, shapes: Value, labels: Value, may_be_skewed: bool) -> Value:
        """Return the ascending indices of the kept `shapes`, which are sorted by descending score within each label.

        `may_be_skewed` is whether the number of labels times the size of the largest group may be quadratic.
        """
        order = graph.argsort(labels)
        shapes, labels = graph.cast(graph.Gather(shapes, order), self.call.dtype), graph.Gather(labels, order)
        groups = emit_runs(graph, labels)
        thresholds = graph.add_constant(self.thresholds, self.call.dtype)
        thresholds = graph.Gather(thresholds, graph.Mod(labels, len(self.thresholds)))
        if fmt := find_box_format(self.call, self.thresholds):
            kept = self._suppress_boxes(graph, emit_corners(graph, fmt, shapes), groups, thresholds, may_be_skewed)
        else:
            operands = [shapes, shapes, *(graph.Unsqueeze(graph.cast(x, self.call.dtype), [0]) for x in self.tables)]
            kept = emit_loop_nms(graph, self.call, self.bounds, operands, groups, thresholds, self.max_kept)
        kept = graph.Gather(order, kept)
        return graph.Gather(kept, graph.argsort(kept))

    def _suppress_boxes(
        self, graph: GraphBuilder, corners: Value, groups: Runs, thresholds: Value, may_be_skewed: bool
    ) -> Value:
        """Emit one operator per distinct threshold. Small groups get their own if they could be padded too far."""
        kept = []
        for threshold in dict.fromkeys(self.thresholds):
            masks = [graph.Equal(graph.Gather(thresholds, groups.starts), graph.add_constant(threshold, torch.float32))]
            if may_be_skewed:  # padding then gives either operator at most N**1.5 boxes
                sizes = graph.Sub(groups.ends, groups.starts)
                is_large = graph.Greater(graph.Mul(sizes, sizes), graph.count_rows(corners))
                masks = [graph.And(masks[0], x) for x in (is_large, graph.Not(is_large))]
            for mask in masks:
                starts, ends = graph.select(groups.starts, mask), graph.select(groups.ends, mask)
                kept.append(emit_box_nms(graph, corners, starts, ends, threshold, self.max_kept))
        return graph.Concat(*kept, axis=0)


def emit_nms(graph: GraphBuilder, suppressor: Suppressor, shapes: Value, scores: Value, labels: Value | None) -> Value:
    """Return the result of `nms`."""
    dtype = get_compute_dtype(scores)
    infinity, largest = (graph.add_constant([x], dtype) for x in (math.inf, torch.finfo(dtype).max))
    # NaN ranks above infinity, and `TopK` does not order it.
    keys = graph.Where(graph.Equal(scores, scores), graph.Min(scores, largest), infinity)
    order = graph.argsort(keys, is_descending=True)
    order = graph.select(order, graph.Greater(graph.Gather(keys, order), graph.Neg(infinity)))  # -inf is padding
    sorted_labels = graph.fill(graph.Shape(order), 0, torch.int64) if labels is None else graph.Gather(labels, order)
    kept = suppressor.emit_kept_indices(graph, graph.Gather(shapes, order), sorted_labels, labels is not None)
    return graph.Gather(order, graph.Slice(kept, [0], [suppressor.max_kept]))


def _round_down_to_float32(threshold: float) -> float:
    """A float32 exceeds the result exactly if it exceeds `threshold`."""
    rounded = np.float32(threshold)
    return float(np.nextafter(rounded, -np.inf) if float(rounded) > threshold else rounded)
