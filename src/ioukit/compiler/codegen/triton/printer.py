"""Prints operations and loops as Triton source. Every value is a block tensor with one element per thread."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import torch

from ...ir import MAX_STATIC_AXIS_LENGTH, Node, Op
from ...scheduler import Schedule
from ..loop_emitter import Index, LoopEmitter, NodeValues, Vertex

_TRITON_DTYPES = {
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.bool: "tl.int1",
}
_INFIX_OPERATORS = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/",
    Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<=", Op.GT: ">", Op.GE: ">=",
    Op.BITWISE_AND: "&", Op.BITWISE_OR: "|", Op.BITWISE_XOR: "^",
    Op.BITWISE_LEFT_SHIFT: "<<", Op.BITWISE_RIGHT_SHIFT: ">>",
}  # fmt: skip
_TEMPLATES = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX_OPERATORS.items()} | {
    Op.CAST: "{0}.to({dtype})",
    Op.BITCAST: "{0}.to({dtype}, bitcast=True)",
    Op.WHERE: "tl.where({0}, {1}, {2})",
    Op.MAXIMUM: "tl.where({0} < {1}, {1}, {0})",
    Op.MINIMUM: "tl.where({0} > {1}, {1}, {0})",
    Op.NEG: "{0} * -1",  # Triton's negation is 0 - x, which loses the sign of a zero
    Op.BITWISE_NOT: "~{0}",
    Op.ADDCMUL: "tl.fma({1}, {2}, {0})",
    Op.ABS: "tl.abs({0})",
    Op.SQRT: "tl.sqrt({0})",
    Op.FLOOR: "tl.floor({0})",
    # Adding `shift`, 2 ** mantissa bits, rounds half to even. libdevice would too, but the interpreter lacks it.
    Op.ROUND: "tl.where(tl.abs({0}) < {shift}, ((tl.abs({0}) + {shift}) - {shift}) * tl.where({0} < 0, -1, 1), {0})",
}
_TEMPLATES_BY_DTYPE = {
    (Op.DIV, torch.float32): "tl.div_rn({0}, {1})",  # `/` and `tl.sqrt` are approximate in float32
    (Op.SQRT, torch.float32): "tl.sqrt_rn({0})",
    (Op.CAST, torch.bool): "{0} != 0",
    (Op.BITWISE_NOT, torch.bool): "{0} == 0",
}


class ItemPointer(NamedTuple):
    """Points to each thread's item in one array."""

    variable: str
    width: int  # components per item, or per vertex

    def format_address(self, component: int, index: Index) -> str:
        """Return a pointer expression for `component`. `index` is empty unless the item has a vertex axis."""
        offset = f"({index[0]} * {self.width} + {component})" if index else component
        return f"{self.variable} + {offset}"


class SourceBuilder:
    """Accumulates the indented body of a function that works on blocks of `block_size` elements."""

    def __init__(self, block_size: int) -> None:
        self.block_size, self.lines = block_size, list[str]()
        self._indent_level, self._variable_ids = 1, count()

    def add_line(self, line: str) -> None:
        self.lines.append("    " * self._indent_level + line)

    def assign_variable(self, expression: str) -> str:
        """Return the name of a new variable that holds `expression`."""
        name = f"v{next(self._variable_ids)}"
        self.add_line(f"{name} = {expression}")
        return name

    @contextmanager
    def open_scope(self, header: str) -> Iterator[None]:
        """Indent the context's lines under `header`, such as `else`."""
        self.add_line(header + ":")
        self._indent_level += 1
        yield
        self._indent_level -= 1

    @contextmanager
    def emit_range_loop(self, start: str, stop: str, step: str = "1") -> Iterator[str]:
        """Yield the variable of a loop over `range(start, stop, step)`.

        It is a `while` loop, because Triton 3.6's interpreter rejects a `range` of run-time values under NumPy 2.4.
        """
        variable = self.assign_variable(start)
        with self.open_scope(f"while {variable} < {stop}"):
            yield variable
            self.add_line(f"{variable} += {step}")

    def emit_load(self, address: str, dtype: torch.dtype) -> str:
        return self.emit_operation(Node(Op.CAST, dtype), [f"load({address})"])

    def emit_store(self, address: str, value: str, mask: str | None = None) -> None:
        self.add_line(f"store({address}, {value}, {mask})")

    def format_constant(self, value: float, dtype: torch.dtype) -> str:
        """Return an expression for a block filled with `value`."""
        literal = f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else value
        return f"tl.full([{self.block_size}], {literal}, {_TRITON_DTYPES[dtype]})"

    def emit_operation(self, node: Node, inputs: Sequence[str]) -> str:
        """Return the variable that holds a constant or element-wise `node`, given expressions for its `inputs`."""
        if node.op is Op.CONSTANT:
            return self.assign_variable(self.format_constant(node.value, node.dtype))
        template = _TEMPLATES_BY_DTYPE.get((node.op, node.dtype), _TEMPLATES[node.op])
        shift = 2.0 ** (52 if node.dtype.itemsize == 8 else 23)
        return self.assign_variable(template.format(*inputs, dtype=_TRITON_DTYPES[node.dtype], shift=shift))


class TritonLoopEmitter(LoopEmitter):
    """Loads each operand through its entry of `item_pointers`, and casts it to `dtype`."""

    def __init__(
        self,
        source: SourceBuilder,
        schedule: Schedule,
        item_pointers: Sequence[ItemPointer],
        dtype: torch.dtype,
        precomputed: NodeValues,
    ) -> None:
        super().__init__(schedule, precomputed)
        self.source, self.item_pointers, self.dtype = source, item_pointers, dtype

    def emit_operation(self, node: Node, inputs: Sequence[str]) -> str:
        return self.source.emit_operation(node, inputs)

    def load_component(self, operand: int, component: int, index: Index) -> str:
        return self.source.emit_load(self.item_pointers[operand].format_address(component, index), self.dtype)

    @contextmanager
    def emit_loop(self, axis: int) -> Iterator[Vertex]:
        with self.source.emit_range_loop("tl.full([], 0, tl.int32)", format_length(axis)) as vertex:
            yield vertex

    def convert_to_value(self, vertex: Vertex, dtype: torch.dtype) -> str:
        zeros = self.source.format_constant(0, torch.int32)
        return self.source.assign_variable(f"({zeros} + {vertex}).to({_TRITON_DTYPES[dtype]})")

    def convert_to_vertex(self, value: str) -> Vertex:
        return self.source.assign_variable(f"{value}.to(tl.int32)")

    def shift_vertex(self, vertex: Vertex, shift: int, axis: int) -> Vertex:
        last = f"{format_length(axis)} - 1"
        boundary, wrapped = (last, 0) if shift > 0 else (0, last)
        return self.source.assign_variable(f"tl.where({vertex} == {boundary}, {wrapped}, {vertex} + {shift})")

    def create_variable(self, initial_value: str) -> str:
        return initial_value

    def read_variable(self, variable: str) -> str:
        return variable

    def write_variable(self, variable: str, value: str) -> None:
        self.source.add_line(f"{variable} = {value}")

    def load_scratch(self, node_id: int, vertex: Vertex) -> str:
        return self.source.emit_load(self._format_slot_address(node_id, vertex), self.nodes[node_id].dtype)

    def store_scratch(self, node_id: int, vertex: Vertex, value: str) -> None:
        # Scratch holds floats as wide as the widest stored dtype, which represent booleans and vertex indices exactly.
        self.source.emit_store(self._format_slot_address(node_id, vertex), f"{value}.to(scratch.dtype.element_ty)")

    def _format_slot_address(self, node_id: int, vertex: Vertex) -> str:
        slots = self.schedule.slots
        return f"thread_scratch + ({vertex} * {len(slots)} + {slots[node_id]}) * {self.source.block_size}"


def format_length(axis: int) -> str:
    """Return an expression for the length of `axis`: a kernel parameter if it is dynamic, and 1 if `axis` is 0."""
    return f"length{axis}" if axis > MAX_STATIC_AXIS_LENGTH else str(axis or 1)
