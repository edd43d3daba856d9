"""Partitions a graph's nodes into loops along vertex axes, and assigns scratch memory."""

from collections.abc import Container, Iterable, Set
from typing import NamedTuple

from .ir import REDUCTIONS, Graph, Node, Op, find_live_nodes, find_operand_dependencies

_MAX_UNROLLED_LENGTH = 4  # quadrilaterals fit in registers
_INDEXED_OPS = {Op.INDEX_SELECT, Op.INDEX_ADD}
_CROSS_VERTEX_OPS = {Op.BROADCAST, Op.ROLL, Op.INDEX_SELECT}  # they read their input at other vertices


class Stage(NamedTuple):
    """Straight-line code, followed by at most one loop per axis."""

    straight_line: list[int]  # node ids
    loops: dict[int, list[int]]  # node ids, by the loop's axis


class Schedule:
    """Assigns each node to the earliest stage that follows all loops whose complete results it reads.

    A rank-1 node is computed once, and has a scratch slot if it is an output or a later stage reads it. A node of
    higher rank is never stored, so scratch memory is linear in the vertex count: each reduction recomputes it.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes = nodes = graph.nodes
        self.stage_indices: dict[int, int] = {}  # by node id
        for node_id, node in nodes.items():
            earliest = (self.stage_indices[i] + self._needs_finished_loop(node, i) for i in node.inputs)
            self.stage_indices[node_id] = max(earliest, default=0)

        live_out = {i for output in graph.outputs + graph.fast_path_outputs for i in output}
        for node_id, node in nodes.items():
            live_out.update(i for i in node.inputs if self.stage_indices[i] < self.stage_indices[node_id])
        stored = [i for i in sorted(live_out) if nodes[i].rank == 1]
        self.slots = {node_id: slot for slot, node_id in enumerate(stored)}
        self.slot_bytes = max([4, *(nodes[i].dtype.itemsize for i in stored)])
        # Scratch per vertex and element. An odd slot count distributes the vertices over the cache's sets.
        self.scratch_bytes_per_vertex = (len(self.slots) | 1) * self.slot_bytes

        self.is_unrolled = all(
            max(node.axes, default=0) <= _MAX_UNROLLED_LENGTH and node.op not in _INDEXED_OPS for node in nodes.values()
        )
        self.needs_scratch = bool(self.slots) and not self.is_unrolled

    def build_stages(self, output_nodes: Iterable[int], precomputed: Container[int]) -> list[Stage]:
        """Return the stages that compute `output_nodes` from the `precomputed` nodes. They list no rank above 1."""
        stages = [Stage([], {}) for _ in range(max(self.stage_indices.values()) + 1)]
        for node_id, node in find_live_nodes(self.nodes, output_nodes, precomputed).items():
            if node_id in precomputed:
                continue
            stage = stages[self.stage_indices[node_id]]
            if node.op is Op.INDEX_ADD:  # it loops over its indices
                stage.loops.setdefault(self.nodes[node.inputs[1]].axes[0], []).append(node_id)
            elif node.rank == 1 or _is_loop_carried(node):
                stage.loops.setdefault(node.axes[0] if node.axes else node.reduced_axis, []).append(node_id)
            elif not node.axes:
                stage.straight_line.append(node_id)
        return stages

    def find_hoistable_nodes(self, output_nodes: Iterable[int], invariant_operands: Set[int]) -> list[int]:
        """Return the last nodes before `output_nodes` that depend only on `invariant_operands` and fit in registers."""
        max_rank = 1 if self.is_unrolled else 0
        invariant = {
            node_id
            for node_id, operands in find_operand_dependencies(self.nodes).items()
            if operands and operands <= invariant_operands and self.nodes[node_id].rank <= max_rank
        }
        return [node_id for node_id in find_live_nodes(self.nodes, output_nodes, invariant) if node_id in invariant]

    def _needs_finished_loop(self, node: Node, input_id: int) -> bool:
        """Return whether `node` can start only after the loop that computes its input `input_id` has ended."""
        producer = self.nodes[input_id]
        reads_other_vertices = node.op in _CROSS_VERTEX_OPS or (node.op is Op.INDEX_ADD and input_id == node.inputs[0])
        return _is_loop_carried(producer) or (reads_other_vertices and producer.rank == 1)


def _is_loop_carried(node: Node) -> bool:
    """Return whether `node` accumulates across the iterations of its stage's loop."""
    return node.op is Op.INDEX_ADD or (node.op in REDUCTIONS and not node.axes)
