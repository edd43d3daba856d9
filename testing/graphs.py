"""Traces a Python function to the compiler's IR, and interprets the IR in PyTorch without any code generator."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ioukit.compiler.formula import VARIABLE_LENGTH, Formula
from ioukit.compiler.ir import KernelSpec, Op
from ioukit.compiler.tracer import trace_kernel


@dataclass(frozen=True)
class FunctionFormula(Formula):
    """Calls `function` with the components of all operands, and then the scalars, as positional arguments."""

    function: Callable | None
    item_shapes: tuple[tuple[int, ...], ...] = ()
    scalar_count: int = 0
    result_count: int = 1
    name: str = "the test formula"

    def __call__(self, operands, scalars):
        results = self.function(*(component for operand in operands for component in operand), *scalars)
        return [results] if torch.is_tensor(results) else results


def trace_function(function, *axes, dtype=torch.float64, grad_indices=(), reduce_sum=False, **formula_fields):
    """Return the graph of `function`, which has a one-component operand for each of `axes`: an axis id, or 0."""
    formula = FunctionFormula(function, tuple((VARIABLE_LENGTH, 1) if axis else () for axis in axes), **formula_fields)
    grad_output_axes = (0,) if grad_indices and not reduce_sum else ()
    return trace_kernel(KernelSpec(formula, dtype, grad_indices, reduce_sum, axes + grad_output_axes))


def list_ops(graph, node_ids=None):
    """Return the operations of `node_ids`, by default of all nodes, without inputs and constants."""
    ops = [graph.nodes[i].op for i in (graph.nodes if node_ids is None else node_ids)]
    return [op for op in ops if op not in (Op.COMPONENT, Op.SCALAR, Op.CONSTANT)]


def evaluate_nodes(graph, operands, scalars=()):
    """Return the value of each node by id, with the shape `(*node.axes, element_count)`.

    Each of `operands` is a sequence of components of such a shape, or a tensor if it has only one.
    """
    operands = [[operand] if torch.is_tensor(operand) else operand for operand in operands]
    element_count, values = operands[0][0].shape[-1], {}
    for node_id, node in graph.nodes.items():
        value = _evaluate_node(node, [values[i] for i in node.inputs], operands, scalars)
        assert value.dtype == node.dtype, f"node {node_id} is declared as {node.dtype} but computes {value.dtype}"
        values[node_id] = value.expand(*node.axes, element_count)
    return values


def evaluate_outputs(graph, *operands, scalars=()):
    """Return the components of all outputs of the general path, as one list."""
    values = evaluate_nodes(graph, operands, scalars)
    return [values[node_id] for output in graph.outputs for node_id in output]


def _evaluate_node(node, inputs, operands, scalars):
    match node.op:
        case Op.COMPONENT:
            return operands[node.operand][node.component]
        case Op.SCALAR:
            return torch.tensor(scalars[node.scalar_index], dtype=torch.float64)
        case Op.CONSTANT:
            return torch.tensor(node.value, dtype=node.dtype)
        case Op.ARANGE:
            return torch.arange(node.axes[0], dtype=node.dtype)[:, None]
        case Op.CAST:
            return inputs[0].to(node.dtype)
        case Op.BITCAST:
            return inputs[0].view(node.dtype)
        case Op.BROADCAST:
            return inputs[0].reshape(*(size if dim in node.input_dims else 1 for dim, size in enumerate(node.axes)), -1)
        case Op.ROLL:
            return inputs[0].roll(node.shift, 0)
        case Op.INDEX_SELECT:
            return inputs[0].gather(0, inputs[1].long())
        case Op.INDEX_ADD:
            initial_value, indices, source = inputs
            return initial_value.expand(*node.axes, -1).scatter_add(0, indices.long(), source.expand_as(indices))
        case Op.SUM | Op.AMAX | Op.AMIN | Op.ALL:
            x = inputs[0] if inputs[0].ndim > 1 else inputs[0].expand(node.reduced_axis, -1)
            assert x.shape[node.reduced_dim] == node.reduced_axis
            return getattr(torch, node.op)(x, node.reduced_dim)
    return getattr(torch, node.op)(*inputs)
