"""Exact greedy NMS for any formula, as a `Loop` in linear memory.

Each iteration takes a window of the first remaining candidates. It keeps every one of them whose bounds intersect no
earlier remaining candidate's, since nothing can suppress it any more, and removes those that they suppress. So the
formula runs only on pairs that sequential NMS could need too, and the iterations are far fewer than the kept shapes.
"""

from collections.abc import Sequence

import torch
from onnx_ir import Value

from ..compiler.formula import Formula
from .builder import GraphBuilder
from .formulas import FormulaCall
from .pairs import emit_bounds, emit_overlap_mask, emit_pair_values
from .runs import Runs

_WINDOW_SIZE = 256


def emit_loop_nms(
    graph: GraphBuilder,
    call: FormulaCall,
    bounds: Formula | None,
    operands: Sequence[Value],
    groups: Runs,
    thresholds: Value,
    max_kept: int,
) -> Value:
    """Return the kept indices into `operands[0]`, whose `groups` are each sorted by descending score.

    `thresholds` has one value per shape. A group may stop once its first `max_kept` are known.
    """
    ends = [] if bounds is None else emit_bounds(graph, bounds, call, operands[0], 1)
    group_ends = graph.Gather(groups.ends, groups.ids)

    def find_close_pairs(body: GraphBuilder, rows: Value, columns: Value) -> list[Value]:
        """Return the indices into `rows` and `columns` at which the row's shape may suppress the column's."""
        rows = body.Unsqueeze(rows, [1])
        mask = body.And(body.Less(rows, columns), body.Less(columns, body.Gather(group_ends, rows)))
        if ends:
            row_ends, column_ends = ([body.Gather(end, x) for end in ends] for x in (rows, columns))
            mask = body.And(mask, emit_overlap_mask(body, row_ends, column_ends))
        pairs = body.NonZero(mask)
        return [body.Gather(pairs, dim) for dim in (0, 1)]

    def run_iteration(body: GraphBuilder, _: Value, remaining: Value, kept: Value) -> tuple[Value, list[Value]]:
        # `window` and `reachable` are prefixes of `remaining`, so an index into either is also one into that.
        window = body.Slice(remaining, [0], [_WINDOW_SIZE])
        _, undecided = find_close_pairs(body, window, window)
        kept_indices = _find_other_indices(body, window, undecided)
        newly_kept = body.Gather(window, kept_indices)
        reachable = body.select(remaining, body.Less(remaining, body.Gather(group_ends, body.Gather(window, -1))))

        rows, columns = find_close_pairs(body, newly_kept, reachable)
        candidates = body.Gather(reachable, columns)
        values = emit_pair_values(body, call, operands, [candidates, body.Gather(newly_kept, rows)])
        suppressed = body.select(columns, body.Greater(values, body.Gather(thresholds, candidates)))

        # The window's first shape is always kept, and every earlier shape is decided.
        first, kept = body.Gather(window, 0), body.Concat(kept, newly_kept, axis=0)
        group_start = body.Gather(groups.starts, body.Gather(groups.ids, first))
        final_indices = body.find_indices(body.And(body.LessOrEqual(group_start, kept), body.LessOrEqual(kept, first)))
        is_group_full = body.GreaterOrEqual(body.count_rows(final_indices), max_kept)
        surplus = body.find_indices(body.And(is_group_full, body.Less(reachable, body.Gather(group_ends, first))))

        removed = body.Concat(kept_indices, suppressed, surplus, axis=0)
        remaining = body.Gather(remaining, _find_other_indices(body, remaining, removed))
        return body.Greater(body.Size(remaining), 0), [remaining, kept]

    indices = graph.make_range(graph.count_rows(operands[0]))
    state = indices, graph.add_constant([], torch.int64)
    return graph.add_loop(run_iteration, None, graph.Greater(graph.Size(indices), 0), state, [torch.int64] * 2)[1]


def _find_other_indices(graph: GraphBuilder, x: Value, indices: Value) -> Value:
    """Return the ascending indices into `x` that are not among `indices`, which may repeat."""
    zeros, ones = (graph.fill(graph.count_rows(y), value, torch.int32) for y, value in ((x, 0), (indices, 1)))
    counts = graph.ScatterElements(zeros, indices, ones, reduction="add")
    return graph.find_indices(graph.Not(graph.cast(counts, torch.bool)))
