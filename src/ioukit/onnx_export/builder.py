"""Builds ONNX graphs from standard operators of opset 18, the lowest that `torch.onnx.export` writes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import DataType, Value
from onnx_ir.tensor_adapters import from_torch_dtype

_value_ids = count()  # names must be unique in a model, across all its subgraphs


class GraphBuilder:
    """Collects the nodes of one graph. `graph.Add(x, y)` adds a node and returns its output, and so for any operator.

    Keyword arguments are attributes, and an int or a list of ints as an input is an int64 constant.
    """

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        self._constants: dict[Any, Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return partial(self._add_single_output_node, op_type)

    def add_node(self, op_type: str, inputs: Sequence[Any], output_count: int, **attributes: Any) -> Sequence[Value]:
        values = [self.add_constant(x, torch.int64) if isinstance(x, int | list) else x for x in inputs]
        outputs = [_make_value() for _ in range(output_count)]
        self.nodes.append(ir.node(op_type, values, attributes, outputs=outputs))
        return outputs

    def add_constant(self, values: Any, dtype: torch.dtype) -> Value:
        """Return a number or a list of numbers as a tensor."""
        array = torch.tensor(values, dtype=dtype, device="cpu").numpy()
        if (key := (dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = self.Constant(value=ir.tensor(array))
        return self._constants[key]

    def add_loop(
        self,
        build_body: Callable[..., tuple[Value | None, Sequence[Value]]],
        trip_count: Value | None,
        condition: Value | None,
        initial_state: Sequence[Value],
        dtypes: Sequence[torch.dtype],
    ) -> Sequence[Value]:
        """Return the final state of a `Loop`, followed by its per-iteration outputs, stacked.

        `build_body(body, iteration, *state)` returns whether to continue, or None, and then the next state and the
        per-iteration outputs. These are 1-D tensors of `dtypes`.
        """
        body, iteration, is_running = GraphBuilder(), _make_value(torch.int64, []), _make_value(torch.bool, [])
        state = [_make_value(dtype, [None]) for dtype in dtypes[: len(initial_state)]]
        should_continue, values = build_body(body, iteration, *state)
        outputs = body._declare_outputs([should_continue or is_running, *values], [torch.bool, *dtypes])
        subgraph = ir.Graph([iteration, is_running, *state], outputs, nodes=body.nodes, name="body")
        condition = condition or self.add_constant(True, torch.bool)
        return self.add_node("Loop", [trip_count, condition, *initial_state], len(dtypes), body=subgraph)

    def add_branch(
        self, condition: Value, *build_branches: Callable[["GraphBuilder"], list[Value]], dtypes: list[torch.dtype]
    ) -> Sequence[Value]:
        """Return the values from the first of `build_branches` if `condition` holds, and otherwise from the second."""
        subgraphs = {}
        for name, build_branch in zip(("then_branch", "else_branch"), build_branches, strict=True):
            branch = GraphBuilder()
            outputs = branch._declare_outputs(build_branch(branch), dtypes)
            subgraphs[name] = ir.Graph([], outputs, nodes=branch.nodes, name=name)
        return self.add_node("If", [condition], len(dtypes), **subgraphs)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return self.Cast(x, to=from_torch_dtype(dtype))

    def reshape(self, x: Value, *sizes: Value | list[int]) -> Value:
        """Return `x` in the shape that concatenates `sizes`. A size of 0 is taken literally."""
        return self.Reshape(x, self.Concat(*sizes, axis=0), allowzero=1)

    def flatten(self, x: Value) -> Value:
        return self.Reshape(x, [-1])

    def fill(self, shape: Value, value: float, dtype: torch.dtype) -> Value:
        return self.Expand(self.add_constant(value, dtype), shape)

    def count_rows(self, x: Value) -> Value:
        """Return the size of the first dimension of `x`, as a tensor of shape `(1,)`."""
        return self.Shape(x, end=1)

    def make_range(self, length: Value) -> Value:
        return self.Range(0, self.Squeeze(length), 1)

    def find_indices(self, mask: Value) -> Value:
        """Return the ascending flat indices at which `mask` is True."""
        return self.flatten(self.NonZero(self.flatten(mask)))

    def select(self, x: Value, mask: Value) -> Value:
        """Return the rows of `x` at which the 1-D `mask` is True."""
        return self.Gather(x, self.find_indices(mask))

    def argsort(self, keys: Value, is_descending: bool = False) -> Value:
        """Return the order of the 1-D `keys`. `TopK` is specified to be stable."""
        return self.add_node("TopK", [keys, self.count_rows(keys)], 2, largest=int(is_descending))[1]

    def _add_single_output_node(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.add_node(op_type, inputs, 1, **attributes)[0]

    def _declare_outputs(self, values: Sequence[Value], dtypes: Sequence[torch.dtype]) -> list[Value]:
        outputs = [self.Identity(value) for value in values]  # a subgraph must produce each of its outputs
        for output, dtype in zip(outputs, dtypes, strict=True):
            output.dtype = from_torch_dtype(dtype)
        return outputs


def get_rank(x: Value) -> int:
    """Return the number of dimensions of an operator's input."""
    assert x.shape is not None
    return len(x.shape)


def get_compute_dtype(x: Value) -> torch.dtype:
    """Return float64 if an operator's input `x` has it, and otherwise float32."""
    return torch.float64 if x.dtype == DataType.DOUBLE else torch.float32


def _make_value(dtype: torch.dtype | None = None, shape: list[None] | None = None) -> Value:
    return ir.val(f"ioukit_{next(_value_ids)}", None if dtype is None else from_torch_dtype(dtype), shape)
