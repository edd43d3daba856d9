"""A kernel's specification, and its intermediate representation: a graph of nodes in SSA form."""

import math
from collections.abc import Container, Iterable, Mapping
from enum import StrEnum, auto
from itertools import chain
from typing import Literal, NamedTuple

import torch

from .formula import Formula, ItemShape, get_result_shape

# An axis's id is its length during tracing. A larger id than this is a placeholder for a length given at run time.
MAX_STATIC_AXIS_LENGTH = 8

Outputs = tuple[tuple[int, ...], ...]  # for each output array, the node id of each component


class KernelSpec(NamedTuple):
    """What one kernel computes. Its output arrays are, in order:

    - With `reduce_sum`: the gradient of each operand in `grad_operand_indices`, and then the sum of each result. All
      are divided by an extra scalar.
    - With `grad_operand_indices` alone: those gradients. `grad_output` is an extra operand, divided by an extra scalar.
    - With neither: one array, whose components are the results.
    """

    formula: Formula
    dtype: torch.dtype
    grad_operand_indices: tuple[int, ...]
    reduce_sum: bool
    axes: tuple[int, ...]  # the id of each operand's vertex axis, or 0

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        """The trailing shape of each operand, including `grad_output` if there is one."""
        has_grad_output = bool(self.grad_operand_indices) and not self.reduce_sum
        return self.formula.item_shapes + (get_result_shape(self.formula),) * has_grad_output

    @property
    def scalar_count(self) -> int:
        return self.formula.scalar_count + bool(self.reduce_sum or self.grad_operand_indices)

    @property
    def sum_count(self) -> int:
        return self.formula.result_count * self.reduce_sum

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis in self.axes if axis > MAX_STATIC_AXIS_LENGTH]

    def count_components(self, operand: int) -> int:
        """Return the number of components per item of `operand`, or per vertex if it has a vertex axis."""
        return abs(math.prod(self.item_shapes[operand]))  # VARIABLE_LENGTH is -1


class Op(StrEnum):
    """A node's operation. Where ATen has the same operator, the value is its name."""

    # No inputs
    COMPONENT = auto()  # one component of an operand
    SCALAR = auto()  # a float64 run-time argument
    CONSTANT = auto()
    ARANGE = auto()

    # Element-wise
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    ADDCMUL = auto()
    ABS = auto()
    SQRT = auto()
    FLOOR = auto()
    ROUND = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    WHERE = auto()
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    GT = auto()
    GE = auto()
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    BITWISE_NOT = auto()
    BITWISE_LEFT_SHIFT = auto()
    BITWISE_RIGHT_SHIFT = auto()
    CAST = auto()
    BITCAST = auto()

    # Element-wise, and only in a trace for ONNX, which has no BITCAST
    EXP = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    SIGNBIT = auto()
    INVERT_EXPONENT = auto()  # the power of two that scales a positive input to [2, 4)

    # Along vertex axes
    BROADCAST = auto()
    ROLL = auto()
    INDEX_SELECT = auto()  # inputs: source, indices
    INDEX_ADD = auto()  # inputs: initial value, indices, source
    SUM = auto()
    AMAX = auto()
    AMIN = auto()
    ALL = auto()


COMPARISONS = frozenset({Op.EQ, Op.NE, Op.LT, Op.LE, Op.GT, Op.GE})
# Each reduction, and the binary operation that it folds.
REDUCTIONS = {Op.SUM: Op.ADD, Op.AMAX: Op.MAXIMUM, Op.AMIN: Op.MINIMUM, Op.ALL: Op.BITWISE_AND}

_ATTRIBUTE_NAMES: dict[Op, tuple[str, ...]] = {
    Op.COMPONENT: ("operand", "component"),
    Op.SCALAR: ("scalar_index",),
    Op.CONSTANT: ("value",),
    Op.BROADCAST: ("input_dims",),
    Op.ROLL: ("shift",),
    **dict.fromkeys(REDUCTIONS, ("reduced_dim", "reduced_axis")),
}


class Node(NamedTuple):
    """One operation on earlier nodes. Its rank is its number of vertex axes: at rank 0 it has one value per element.

    The fields after `axes` are static attributes, each meaningful only for the operations that its comment names.
    """

    op: Op
    dtype: torch.dtype
    inputs: tuple[int, ...] = ()  # node ids
    axes: tuple[int, ...] = ()  # axis ids. A "dim" is an index into this tuple

    operand: int = 0  # COMPONENT: the operand's index
    component: int = 0  # COMPONENT: the index within that operand's item or vertex
    scalar_index: int = 0  # SCALAR
    value: float = 0  # CONSTANT
    input_dims: tuple[int, ...] = ()  # BROADCAST: the dims that the input's axes become
    shift: int = 0  # ROLL: 1 or -1
    reduced_dim: int = 0  # reductions: the dim of the input that is removed
    reduced_axis: int = 0  # reductions: that dim's axis id

    @property
    def rank(self) -> int:
        return len(self.axes)


class Variant(NamedTuple):
    """One version of a kernel's body, which is valid for a block if all its elements satisfy all `conditions`."""

    path: Literal["skip", "fast", "general"]
    conditions: tuple[int, ...]
    outputs: Outputs | None  # None if every output is zero

    @property
    def output_nodes(self) -> list[int]:
        """The ids of the nodes that it must compute: the conditions, and then the outputs."""
        return [*self.conditions, *chain.from_iterable(self.outputs or ())]


class Graph(NamedTuple):
    """The IR of one kernel. `str` gives a listing. `repr` is the disk cache's key: deterministic and complete."""

    nodes: dict[int, Node]  # by id, in topological order
    outputs: Outputs
    fast_path_guards: tuple[int, ...]  # the hints' assumptions: one conjunction per set of operands that they depend on
    fast_path_outputs: Outputs  # equivalent to `outputs` where all guards hold, and cheaper
    skip_condition: int | None  # the condition passed to `zero_where` or `mark_masked`

    @property
    def fast_variant(self) -> Variant:
        return Variant("fast", self.fast_path_guards, self.fast_path_outputs)

    @property
    def variants(self) -> list[Variant]:
        """The versions of the kernel's body, cheapest first. A block runs the first valid one. The last always is."""
        skip = [] if self.skip_condition is None else [Variant("skip", (self.skip_condition,), None)]
        return [*skip, self.fast_variant, Variant("general", (), self.outputs)]

    def find_nodes(self, op: Op) -> dict[int, Node]:
        """Return the nodes whose operation is `op`, by id."""
        return {node_id: node for node_id, node in self.nodes.items() if node.op is op}

    def __str__(self) -> str:
        nodes = [_format_node(node_id, node) for node_id, node in self.nodes.items()]
        return "\n".join([*nodes, *map(_format_variant, self.variants)])


def find_live_nodes(
    nodes: Mapping[int, Node], output_nodes: Iterable[int], precomputed: Container[int] = ()
) -> dict[int, Node]:
    """Return `output_nodes` and their transitive inputs, in order. Inputs of `precomputed` nodes are not followed."""
    live = set(output_nodes)
    for node_id in reversed(list(nodes)):
        if node_id in live and node_id not in precomputed:
            live.update(nodes[node_id].inputs)
    return {node_id: nodes[node_id] for node_id in sorted(live)}


def find_operand_dependencies(nodes: Mapping[int, Node]) -> dict[int, frozenset[int]]:
    """Return, by node id, the indices of the operands that each of `nodes` depends on."""
    dependencies: dict[int, frozenset[int]] = {}
    for node_id, node in nodes.items():
        direct = frozenset([node.operand] if node.op is Op.COMPONENT else ())
        dependencies[node_id] = direct.union(*(dependencies[i] for i in node.inputs))
    return dependencies


def _format_node(node_id: int, node: Node) -> str:
    """Return a line such as `%7: float32[4, n9] = broadcast(%2, input_dims=(1,))`, where `n9` is a dynamic axis."""
    axes = ", ".join(map(_format_axis, node.axes))
    node_type = str(node.dtype).removeprefix("torch.") + (axes and f"[{axes}]")
    arguments = [f"%{i}" for i in node.inputs]
    for name in _ATTRIBUTE_NAMES.get(node.op, ()):
        value = getattr(node, name)
        arguments.append(f"{name}={_format_axis(value) if name == 'reduced_axis' else value}")
    return f"%{node_id}: {node_type} = {node.op.name.lower()}({', '.join(arguments)})"


def _format_axis(axis: int) -> str:
    return f"n{axis}" if axis > MAX_STATIC_AXIS_LENGTH else str(axis)


def _format_variant(variant: Variant) -> str:
    condition = " & ".join(f"%{i}" for i in variant.conditions)
    arrays = [f"[{', '.join(f'%{i}' for i in output)}]" for output in variant.outputs or ()]
    return f"{variant.path} path{condition and f' if all({condition})'}: return {', '.join(arrays) or 'zeros'}"
