"""IoU NMS of axis-aligned float32 boxes, by the operator `NonMaxSuppression`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from onnx_ir import Value

from ..compiler.formula import Components, Formula, ItemShape
from ..frontend.formulas import PairFormula
from ..frontend.nonfinite import are_finite, sum_coordinates
from ..geometry.formats import Format
from ..geometry.numerics.vectors import all_of
from .builder import GraphBuilder
from .formulas import FormulaCall, emit_formula

_MIN_EXPONENT, _MAX_EXPONENT = -8, 60  # of the largest coordinate, so that the operator's areas fit in float32


def find_box_format(call: FormulaCall, thresholds: Sequence[float]) -> Format | None:
    """Return the format of `call` if the operator can compute its NMS, and otherwise None."""
    formula = call.formula
    if not (isinstance(formula, PairFormula) and formula.kind.name == "iou" and formula.fmt.is_axis_aligned):
        return None
    is_plain_iou = dict(formula.option_slots) == formula.kind.resolve_options({})
    fits_operator = formula.fmt.dimensions == 2 and call.dtype is torch.float32 and min(thresholds) >= 0
    return formula.fmt if is_plain_iou and fits_operator else None


def emit_corners(graph: GraphBuilder, fmt: Format, boxes: Value) -> Value:
    """Return `boxes` as the operator's `(N, 4)` corners. Very small or large ones are all scaled by a power of two."""
    columns = emit_formula(graph, FormulaCall(_CornersFormula(fmt), (), torch.float32, ((4,),)), [boxes], 1)
    corners = graph.Concat(*(graph.Unsqueeze(column, [1]) for column in columns), axis=1)
    floor, factor, low, high, two = (
        graph.add_constant([x], torch.float32) for x in (1e-30, 1 / math.log(2), _MIN_EXPONENT, _MAX_EXPONENT, 2)
    )
    largest = graph.ReduceMax(graph.Concat(graph.flatten(graph.Abs(corners)), floor, axis=0))
    exponent = graph.Round(graph.Mul(graph.Log(largest), factor))
    return graph.Mul(corners, graph.Pow(two, graph.Sub(graph.Min(graph.Max(exponent, low), high), exponent)))


def emit_box_nms(
    graph: GraphBuilder, corners: Value, starts: Value, ends: Value, threshold: float, max_kept: int
) -> Value:
    """Return the kept indices of each group `corners[start:end]`, which is sorted by descending score.

    The groups are padded to one length and become the operator's batch. Its scores are the reversed ranks, so that
    its order of ties does not matter.
    """
    sizes = graph.Sub(ends, starts)
    ranks = graph.make_range(graph.ReduceMax(graph.Concat(sizes, [1], axis=0)))
    starts_column, sizes_column = (graph.Unsqueeze(x, [1]) for x in (starts, sizes))
    boxes = graph.Gather(corners, graph.Add(starts_column, graph.Min(ranks, graph.Sub(sizes_column, 1))))
    scores = graph.Unsqueeze(graph.cast(graph.Sub(sizes_column, ranks), torch.float32), [1])
    thresholds = [graph.add_constant([x], torch.float32) for x in (threshold, 0.5)]  # padding has scores up to 0
    selected = graph.NonMaxSuppression(boxes, scores, [min(max_kept, 2**31 - 1)], *thresholds)
    groups, _, kept_ranks = (graph.Gather(selected, column, axis=1) for column in range(3))
    return graph.Add(graph.Gather(starts, groups), kept_ranks)


@dataclass(frozen=True)
class _CornersFormula(Formula):
    """A box's two corners, or zeros if it is empty or not finite. The operator would flip a negative size."""

    fmt: Format

    @property
    def name(self) -> str:
        return f"the corners of {self.fmt.name!r}"

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return (self.fmt.item_shape,)

    @property
    def result_count(self) -> int:
        return 4

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        x, y = self.fmt.compute_bounds(operands[0])
        is_valid = all_of([are_finite([sum_coordinates(self.fmt, operands[0])]), x.size > 0, y.size > 0])
        return [torch.where(is_valid, end, 0) for end in (x.low, y.low, x.high, y.high)]
