"""The code generator for ONNX: each node of a formula's IR becomes an operator on the tensors of all elements."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from onnx_ir import Value

from ..compiler.formula import VARIABLE_LENGTH, Formula
from ..compiler.ir import Graph, KernelSpec, Node, Op, find_live_nodes
from ..compiler.layout import OperandShapes, Shape
from .builder import GraphBuilder, get_compute_dtype, get_rank
from .tracer import trace_for_onnx

_OPERATORS = {
    Op.ADD: "Add", Op.SUB: "Sub", Op.MUL: "Mul", Op.DIV: "Div", Op.NEG: "Neg", Op.ABS: "Abs", Op.SQRT: "Sqrt",
    Op.FLOOR: "Floor", Op.ROUND: "Round", Op.MAXIMUM: "Max", Op.MINIMUM: "Min", Op.WHERE: "Where",
    Op.EQ: "Equal", Op.LT: "Less", Op.LE: "LessOrEqual", Op.GT: "Greater", Op.GE: "GreaterOrEqual",
    Op.BITWISE_AND: "BitwiseAnd", Op.BITWISE_OR: "BitwiseOr", Op.BITWISE_XOR: "BitwiseXor",
    Op.BITWISE_NOT: "BitwiseNot", Op.EXP: "Exp", Op.LOG: "Log", Op.SIN: "Sin", Op.COS: "Cos",
}  # fmt: skip
_BOOLEAN_OPERATORS = {
    Op.BITWISE_AND: "And", Op.MUL: "And", Op.MINIMUM: "And", Op.BITWISE_OR: "Or", Op.MAXIMUM: "Or",
    Op.BITWISE_XOR: "Xor", Op.BITWISE_NOT: "Not",
}  # fmt: skip
_REDUCTIONS = {Op.SUM: "ReduceSum", Op.AMAX: "ReduceMax", Op.AMIN: "ReduceMin", Op.ALL: "ReduceMin"}


class FormulaCall(NamedTuple):
    """A formula, and what is constant in an exported call of it."""

    formula: Formula
    scalars: Sequence[float]
    dtype: torch.dtype
    item_shapes: tuple[Shape, ...]  # with the actual vertex counts

    @classmethod
    def from_operands(cls, formula: Formula, operands: Sequence[Value], scalars: Sequence[float]) -> "FormulaCall":
        item_shapes = []
        for operand, declared in zip(operands, formula.item_shapes, strict=True):
            sizes = tuple(operand.shape or ())[get_rank(operand) - len(declared) :]
            item_shapes.append(tuple(size for size in sizes if isinstance(size, int)))
            if len(item_shapes[-1]) < len(declared):
                raise NotImplementedError(f"ONNX export of {formula.name} needs static vertex counts; got {sizes}")
        return cls(formula, scalars, get_compute_dtype(operands[0]), tuple(item_shapes))

    @property
    def shapes(self) -> OperandShapes:
        return OperandShapes.from_shapes(self.formula, self.item_shapes)

    def trace_formula(self) -> Graph:
        return trace_for_onnx(KernelSpec(self.formula, self.dtype, (), False, self.shapes.axes))


def emit_formula(graph: GraphBuilder, call: FormulaCall, operands: Sequence[Value], batch_rank: int) -> list[Value]:
    """Return each result for `operands` of `call.dtype`, whose `batch_rank` >= 1 leading dimensions broadcast.

    A result that does not depend on an operand lacks that operand's sizes.
    """
    traced = call.trace_formula()
    return _NodeEmitter(graph, call, operands, batch_rank).emit_nodes(traced, traced.outputs[0])


def emit_with_fast_path(graph: GraphBuilder, call: FormulaCall, operands: Sequence[Value], batch_rank: int) -> Value:
    """Return the one result of `emit_formula`, from an `If` that takes the fast path unless a shape is degenerate."""
    traced = call.trace_formula()

    def emit_nodes(node_ids: Sequence[int], target: GraphBuilder) -> list[Value]:
        return _NodeEmitter(target, call, operands, batch_rank).emit_nodes(traced, node_ids)

    failures = [graph.find_indices(graph.Not(guard)) for guard in emit_nodes(traced.fast_path_guards, graph)]
    is_fast = graph.Equal(graph.Size(graph.Concat([], *failures, axis=0)), 0)
    branches = (partial(emit_nodes, outputs) for (outputs,) in (traced.fast_path_outputs, traced.outputs))
    return graph.add_branch(is_fast, *branches, dtypes=[call.dtype])[0]


class _NodeEmitter(NamedTuple):
    """A node's tensor has its vertex axes and then the batch dimensions, as in eager evaluation."""

    graph: GraphBuilder
    call: FormulaCall
    operands: Sequence[Value]
    batch_rank: int

    def emit_nodes(self, traced: Graph, node_ids: Sequence[int]) -> list[Value]:
        shapes, values = self.call.shapes, dict[int, Value]()
        axis_lengths = dict(zip(shapes.axes, shapes.lengths, strict=True))  # any other axis's id is its length
        for node_id, node in find_live_nodes(traced.nodes, node_ids).items():
            lengths = [axis_lengths.get(axis, axis) for axis in node.axes]
            values[node_id] = self._emit_node(node, [values[i] for i in node.inputs], lengths)
        return [values[node_id] for node_id in node_ids]

    def _emit_node(self, node: Node, inputs: Sequence[Value], lengths: list[int]) -> Value:
        graph, is_boolean = self.graph, node.dtype is torch.bool
        match node.op:
            case Op.COMPONENT:
                return self._emit_component(node)
            case Op.SCALAR:
                return self._emit_constant(self.call.scalars[node.scalar_index], node.dtype)
            case Op.CONSTANT:
                return self._emit_constant(node.value, node.dtype)
            case Op.ARANGE:
                indices = graph.add_constant([*range(lengths[0])], node.dtype)
                return graph.Reshape(indices, lengths + [1] * self.batch_rank)
            case Op.CAST:
                return graph.cast(inputs[0], node.dtype)
            case Op.ADDCMUL:
                return graph.Add(inputs[0], graph.Mul(*inputs[1:]))
            case Op.NE:
                return graph.Not(graph.Equal(*inputs))
            case Op.WHERE if is_boolean:  # ONNX Runtime has no boolean `Where`
                return graph.Or(graph.And(*inputs[:2]), graph.And(graph.Not(inputs[0]), inputs[2]))
            case Op.INVERT_EXPONENT:
                return self._emit_inverted_exponent(inputs[0], node.dtype)
            case Op.SIGNBIT:  # the reciprocal of -0.0 is -inf
                zero = graph.CastLike(self._emit_constant(0, torch.float32), inputs[0])
                return graph.Less(graph.Add(inputs[0], graph.Reciprocal(inputs[0])), zero)
            case Op.BROADCAST:
                new_dims = [dim for dim in range(node.rank) if dim not in node.input_dims]
                return graph.Expand(graph.Unsqueeze(inputs[0], new_dims), lengths + [1] * self.batch_rank)
            case Op.ROLL:
                return graph.Gather(inputs[0], [(i - node.shift) % lengths[0] for i in range(lengths[0])])
            case Op.INDEX_SELECT:
                return graph.Gather(inputs[0], graph.flatten(inputs[1]))
            case Op.INDEX_ADD:
                initial, indices, source = inputs
                zeros = graph.fill(graph.Concat(lengths, graph.Shape(source, start=1), axis=0), 0, node.dtype)
                sums = graph.ScatterND(zeros, graph.Reshape(indices, [-1, 1]), source, reduction="add")
                return graph.Add(initial, sums)
            case op if op in _REDUCTIONS:
                x = graph.cast(inputs[0], torch.int32) if is_boolean else inputs[0]
                reduced = getattr(graph, _REDUCTIONS[op])(x, [node.reduced_dim], keepdims=0)
                return graph.cast(reduced, torch.bool) if is_boolean else reduced
            case op if op_type := (is_boolean and _BOOLEAN_OPERATORS.get(op)) or _OPERATORS.get(op):
                return graph.add_node(op_type, inputs, 1)[0]
        raise NotImplementedError(f"{self.call.formula.name} uses {node.op.value!r}, for which ONNX has no operator")

    def _emit_constant(self, value: float, dtype: torch.dtype) -> Value:
        # It is not 0-d, since the exporter's optimizer drops a 0-d factor near 1 or addend near 0, within a tolerance.
        return self.graph.add_constant([value], dtype)

    def _emit_component(self, node: Node) -> Value:
        x, item_shape = self.operands[node.operand], self.call.item_shapes[node.operand]
        if VARIABLE_LENGTH in self.call.formula.item_shapes[node.operand]:
            x = self.graph.Gather(x, node.component, axis=-1)
            return self.graph.Transpose(x, perm=[self.batch_rank, *range(self.batch_rank)])
        indices = [node.component // math.prod(item_shape[dim + 1 :]) % size for dim, size in enumerate(item_shape)]
        return reduce(lambda x, index: self.graph.Gather(x, index, axis=self.batch_rank), indices, x)

    def _emit_inverted_exponent(self, x: Value, dtype: torch.dtype) -> Value:
        """Return the power of two that scales a normal `x` to [2, 4). Rounding errors of `Log` do not affect it."""
        graph = self.graph
        one, two, factor = (self._emit_constant(value, dtype) for value in (1, 2, 1 / math.log(2)))
        power = graph.Pow(two, graph.Sub(one, graph.Round(graph.Mul(graph.Log(x), factor))))
        return graph.Where(graph.Less(graph.Mul(x, power), two), graph.Add(power, power), power)
