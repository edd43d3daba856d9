"""A formula on broadcast operands, or on selected pairs of shapes in chunks that bound the memory."""

from collections.abc import Sequence
from functools import reduce

import torch
from onnx_ir import Value

from ..compiler.formula import Formula
from ..frontend.formulas import PairFormula
from ..search.matrix import MatrixFormula
from .builder import GraphBuilder, get_rank
from .formulas import FormulaCall, emit_formula, emit_with_fast_path

_CHUNK_SIZE = 4096  # pairs of boxes, whose intermediate tensors then fit in a CPU's cache


def emit_launch(graph: GraphBuilder, formula: Formula, operands: Sequence[Value], scalars: Sequence[float]) -> Value:
    """Return what `runtime.eager.evaluate` does."""
    call = FormulaCall.from_operands(formula, operands, scalars)
    ranks = [get_rank(x) - len(item_shape) for x, item_shape in zip(operands, call.item_shapes, strict=True)]
    rank = max(*ranks, 1)
    operands = [graph.cast(x, call.dtype) for x in operands]
    operands = [graph.Unsqueeze(x, [*range(rank - r)]) if r < rank else x for x, r in zip(operands, ranks, strict=True)]
    if isinstance(formula, MatrixFormula):
        if isinstance(formula.dense, PairFormula) and formula.dense.fmt.is_axis_aligned:  # too cheap to gather pairs
            return emit_with_fast_path(graph, call, operands, rank)
        return _emit_matrix(graph, formula, call, operands, rank)
    values, *other_values = results = emit_formula(graph, call, operands, rank)
    if other_values:  # some may be constants
        batch_shape = graph.Shape(operands[0], end=rank)
        values = graph.Concat(*(graph.Unsqueeze(graph.Expand(x, batch_shape), [-1]) for x in results), axis=-1)
    return values if max(ranks) else graph.Squeeze(values, [0])


def emit_pair_values(
    graph: GraphBuilder, call: FormulaCall, operands: Sequence[Value], indices: Sequence[Value]
) -> Value:
    """Return the formula of `operands[0][indices[0]]` and `operands[1][indices[1]]`. Other operands have one row."""
    max_size = max(_CHUNK_SIZE // call.shapes.element_cost, 1)
    pair_count = graph.count_rows(indices[0])
    chunk_count = graph.Add(graph.Div(pair_count, max_size), 1)
    chunk_size = graph.Div(graph.Add(pair_count, graph.Sub(chunk_count, 1)), chunk_count)
    padding = graph.fill(graph.Sub(graph.Mul(chunk_count, chunk_size), pair_count), 0, torch.int64)
    chunks = [graph.reshape(graph.Concat(x, padding, axis=0), chunk_count, chunk_size) for x in indices]

    def evaluate_chunk(body: GraphBuilder, iteration: Value) -> tuple[None, list[Value]]:
        shapes = [body.Gather(x, body.Gather(chunk, iteration)) for x, chunk in zip(operands, chunks, strict=False)]
        return None, emit_formula(body, call, [*shapes, *operands[2:]], 1)

    (values,) = graph.add_loop(evaluate_chunk, graph.Squeeze(chunk_count), None, [], [call.dtype])
    return graph.Slice(graph.flatten(values), [0], pair_count)


def emit_bounds(graph: GraphBuilder, bounds: Formula, call: FormulaCall, shapes: Value, rank: int) -> list[Value]:
    """Return the lower and then the upper ends of the `bounds` of `shapes`, which are operands of `call`."""
    bounds_call = FormulaCall(bounds, call.scalars[call.formula.scalar_count :], call.dtype, call.item_shapes[:1])
    ends = emit_formula(graph, bounds_call, [shapes], rank)
    return [*ends[: len(ends) // 2], *map(graph.Neg, ends[len(ends) // 2 :])]


def emit_overlap_mask(graph: GraphBuilder, a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Return where the results `a` and `b` of `emit_bounds` intersect."""
    middle = len(a) // 2
    lows, highs = (*a[:middle], *b[:middle]), (*b[middle:], *a[middle:])
    return reduce(graph.And, map(graph.LessOrEqual, lows, highs))


def _emit_matrix(
    graph: GraphBuilder, matrix: MatrixFormula, call: FormulaCall, operands: Sequence[Value], rank: int
) -> Value:
    """Evaluate only the pairs whose bounds intersect, if the formula has bounds."""
    formula, bounds = matrix.pairwise
    batch_shapes = [graph.Shape(x, end=rank) for x in operands]
    row_counts = [graph.ReduceProd(batch_shape) for batch_shape in batch_shapes]
    lists = [graph.reshape(x, n, [*item]) for x, n, item in zip(operands, row_counts, call.item_shapes, strict=True)]
    ids = [graph.reshape(graph.make_range(row_counts[i]), batch_shapes[i]) for i in (0, 1)]
    stride = graph.Max(row_counts[1], 1)  # ONNX Runtime rejects a divisor of 0 even for an empty dividend
    pair_ids = graph.Add(graph.Mul(ids[0], stride), ids[1])
    shape, pair_ids = graph.Shape(pair_ids), graph.flatten(pair_ids)

    def evaluate_pairs(pair_ids: Value) -> Value:
        indices = graph.Div(pair_ids, stride), graph.Mod(pair_ids, stride)
        return emit_pair_values(graph, call._replace(formula=formula), lists, indices)

    if bounds is None:
        return graph.reshape(evaluate_pairs(pair_ids), shape)
    mask = emit_overlap_mask(graph, *(emit_bounds(graph, bounds, call, x, rank) for x in operands[:2]))
    indices, zeros = graph.find_indices(mask), graph.fill(graph.count_rows(pair_ids), 0, call.dtype)
    return graph.reshape(graph.ScatterElements(zeros, indices, evaluate_pairs(graph.Gather(pair_ids, indices))), shape)
