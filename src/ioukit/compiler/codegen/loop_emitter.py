"""Traverses a schedule, emitting straight-line code and loops along vertex axes through a backend's methods."""

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..ir import REDUCTIONS, Node, Op
from ..scheduler import Schedule

Value = Any  # the backend's handle for a vector with one lane per element of a block
Vertex = Any  # the backend's handle for an index along one axis, or an int if loops are unrolled
Index = tuple[Vertex, ...]  # one vertex per axis of a node
NodeValues = Mapping[tuple[int, Index], Value]  # by node id and index

_REDUCTION_IDENTITIES = {Op.SUM: -0.0, Op.AMAX: -math.inf, Op.AMIN: math.inf, Op.ALL: True}


class LoopEmitter(ABC):
    """Emits the nodes for one block of elements, except those whose values are `precomputed`."""

    def __init__(self, schedule: Schedule, precomputed: NodeValues) -> None:
        self.schedule, self.nodes = schedule, schedule.nodes
        self._values: ChainMap[tuple[int, Index], Value] = ChainMap(dict(precomputed))  # one scope per open loop
        self._precomputed_nodes = {node_id for node_id, _ in precomputed}
        self._stored_nodes: set[int] = set()  # rank-1 nodes whose scratch slots are completely written

    @abstractmethod
    def emit_operation(self, node: Node, inputs: Sequence[Value]) -> Value:
        """Return the value of a constant or element-wise `node`, given the values of its `inputs`."""

    @abstractmethod
    def load_component(self, operand: int, component: int, index: Index) -> Value:
        """Return one `component` of `operand`. `index` is empty unless the operand has a vertex axis."""

    @abstractmethod
    def emit_loop(self, axis: int) -> AbstractContextManager[Vertex]:
        """Return a context whose body is that of a loop along `axis`. It yields the loop variable."""

    @abstractmethod
    def convert_to_value(self, vertex: Vertex, dtype: torch.dtype) -> Value:
        """Return a vector of `dtype` with `vertex` in every lane."""

    @abstractmethod
    def convert_to_vertex(self, value: Value) -> Vertex:
        """Return the vertex index in `value`, which must be the same in every lane."""

    @abstractmethod
    def shift_vertex(self, vertex: Vertex, shift: int, axis: int) -> Vertex:
        """Return `vertex + shift` modulo the length of `axis`, for a `shift` of 1 or -1."""

    @abstractmethod
    def create_variable(self, initial_value: Value) -> Any:
        """Return a handle for a mutable variable."""

    @abstractmethod
    def read_variable(self, variable: Any) -> Value: ...

    @abstractmethod
    def write_variable(self, variable: Any, value: Value) -> None: ...

    @abstractmethod
    def load_scratch(self, node_id: int, vertex: Vertex) -> Value:
        """Return the value at `vertex` from the node's scratch slot."""

    @abstractmethod
    def store_scratch(self, node_id: int, vertex: Vertex, value: Value) -> None: ...

    def emit_nodes(self, output_nodes: Iterable[int]) -> None:
        """Emit the stages that compute `output_nodes`, whose values `get_value` then returns."""
        for stage in self.schedule.build_stages(output_nodes, self._precomputed_nodes):
            for node_id in stage.straight_line:
                self.get_value(node_id)
            for axis, node_ids in stage.loops.items():
                self._emit_stage_loop(axis, node_ids)

    def get_value(self, node_id: int, index: Index = ()) -> Value:
        """Return the node's value at `index`. Unless it is in scope, emit a load from scratch or its computation."""
        node = self.nodes[node_id]
        key = node_id, index if node.axes else ()
        if key not in self._values:
            is_stored = node_id in self._stored_nodes
            self._values[key] = self.load_scratch(node_id, *index) if is_stored else self._emit_node(node, *key)
        return self._values[key]

    def iterate_axis(self, axis: int) -> Iterator[Index]:
        """Yield indices such that the caller's loop body is emitted for every vertex of `axis`.

        That is each constant index if loops are unrolled, and otherwise the variable of an emitted loop. The `axis` 0,
        which means no axis, has one empty index.
        """
        if not axis:
            yield ()
        elif self.schedule.is_unrolled:
            yield from zip(range(axis))
        else:
            self._values = self._values.new_child()
            with self.emit_loop(axis) as vertex:
                yield (vertex,)
            self._values = self._values.parents

    def _emit_node(self, node: Node, node_id: int, index: Index) -> Value:
        match node.op:
            case Op.COMPONENT:
                return self.load_component(node.operand, node.component, index)
            case Op.ARANGE:
                return self.convert_to_value(index[0], node.dtype)
            case Op.BROADCAST:
                return self.get_value(node.inputs[0], tuple(index[dim] for dim in node.input_dims))
            case Op.ROLL:
                (vertex,), (axis,) = index, node.axes
                if self.schedule.is_unrolled:
                    return self.get_value(node.inputs[0], ((vertex - node.shift) % axis,))
                return self.get_value(node.inputs[0], (self.shift_vertex(vertex, -node.shift, axis),))
            case Op.INDEX_SELECT:
                return self.get_value(node.inputs[0], (self.convert_to_vertex(self.get_value(node.inputs[1], index)),))
            case op if op in REDUCTIONS:
                self._emit_reductions(node.reduced_axis, [node_id], index)
                return self._values[node_id, index]
        return self.emit_operation(node, [self.get_value(i, index) for i in node.inputs])

    def _emit_stage_loop(self, axis: int, node_ids: Sequence[int]) -> None:
        """Emit one loop along `axis` for `node_ids`: rank-1 nodes, and reductions to rank 0."""
        nodes = self.nodes
        rank_1_ids = [i for i in node_ids if nodes[i].axes]
        stored_ids = set() if self.schedule.is_unrolled else self.schedule.slots.keys() & rank_1_ids
        for node_id in rank_1_ids:
            if nodes[node_id].op is Op.INDEX_ADD:  # it accumulates in its slot, which starts as its first input
                for index in self.iterate_axis(nodes[node_id].axes[0]):
                    self.store_scratch(node_id, index[0], self.get_value(nodes[node_id].inputs[0], index))
        for index in self._iterate_with_reductions(axis, [i for i in node_ids if not nodes[i].axes], ()):
            # Nodes above rank 1 read only the vertices of earlier stages, so their reductions can share inner loops.
            inner_ids = [i for i in rank_1_ids if nodes[i].op in REDUCTIONS]
            for inner_axis in dict.fromkeys(nodes[i].reduced_axis for i in inner_ids):
                self._emit_reductions(inner_axis, [i for i in inner_ids if nodes[i].reduced_axis == inner_axis], index)
            for node_id in rank_1_ids:
                node = nodes[node_id]
                if node.op is Op.INDEX_ADD:
                    destination = self.convert_to_vertex(self.get_value(node.inputs[1], index))
                    terms = [self.load_scratch(node_id, destination), self.get_value(node.inputs[2], index)]
                    self.store_scratch(node_id, destination, self.emit_operation(Node(Op.ADD, node.dtype), terms))
                    continue
                value = self.get_value(node_id, index)
                if node_id in stored_ids:
                    self.store_scratch(node_id, index[0], value)
        self._stored_nodes |= stored_ids

    def _emit_reductions(self, axis: int, reduction_ids: Sequence[int], outer_index: Index) -> None:
        for _ in self._iterate_with_reductions(axis, reduction_ids, outer_index):
            pass

    def _iterate_with_reductions(self, axis: int, reduction_ids: Sequence[int], outer_index: Index) -> Iterator[Index]:
        """Yield as `iterate_axis` does. After the loop, each of `reduction_ids` has its value at `outer_index`."""
        accumulators = {}
        for node_id in reduction_ids:
            node = self.nodes[node_id]
            identity = Node(Op.CONSTANT, node.dtype, value=_REDUCTION_IDENTITIES[node.op])
            accumulators[node_id] = self.create_variable(self.emit_operation(identity, []))
        for index in self.iterate_axis(axis):
            yield index
            for node_id, accumulator in accumulators.items():
                node = self.nodes[node_id]
                input_index = outer_index[: node.reduced_dim] + index + outer_index[node.reduced_dim :]
                term = self.get_value(node.inputs[0], input_index)
                fold = Node(REDUCTIONS[node.op], node.dtype)
                self.write_variable(accumulator, self.emit_operation(fold, [self.read_variable(accumulator), term]))
        for node_id, accumulator in accumulators.items():
            self._values[node_id, outer_index] = self.read_variable(accumulator)
