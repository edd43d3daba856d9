"""The traced graph is minimal, and computes the values and gradients that eager PyTorch does."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from ioukit.compiler.ir import KernelSpec, Op
from ioukit.compiler.tracer import trace_kernel
from ioukit.utils.errors import LoweringError
from testing.graphs import FunctionFormula, evaluate_outputs, list_ops, trace_function

CAPTURED_TENSOR = torch.ones(())

BINARY_FUNCTIONS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": lambda x, y: x / (1 + y * y),
    "maximum": torch.maximum,
    "where": lambda x, y: torch.where(x < y, -x, y * 0.5),
    "abs": lambda x, y: (x - y).abs(),
    "sqrt": lambda x, y: (x * x + 1).sqrt(),
    "detach": lambda x, y: x.detach() * y,
    "cast": lambda x, y: (x > 0) * y,
}
# Each instruction is a function's name and the indices of two earlier values, modulo their count.
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(BINARY_FUNCTIONS)), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=8
)


def make_operand(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def select_vertices(x, count):
    """Return the vertices 0, 0, 2, 2, ... of `x`. The repeats make its gradient, an `index_add`, accumulate."""
    return x.index_select(0, (torch.arange(count)[:, None] & 2).view(-1))


def test_common_subexpressions_are_recorded_once():
    graph = trace_function(lambda x, y: (x + y) * (x + y), 0, 0)
    assert list_ops(graph) == [Op.ADD, Op.MUL]


def test_operations_with_swapped_inputs_stay_distinct():
    graph = trace_function(lambda x, y: (x - y) * (y - x), 0, 0)
    assert list_ops(graph) == [Op.SUB, Op.SUB, Op.MUL]


def test_signed_zeros_stay_distinct_and_nans_are_merged():
    graph = trace_function(lambda x: [x * 0.0, x * -0.0, x * math.nan, x * float("nan")], 0, result_count=4)
    assert [str(node.value) for node in graph.find_nodes(Op.CONSTANT).values()] == ["0.0", "-0.0", "nan"]


def test_equal_constants_of_different_dtypes_stay_distinct():
    graph = trace_function(lambda x: (x.float() * 2).double() * 2, 0)
    assert [node.dtype for node in graph.find_nodes(Op.CONSTANT).values()] == [torch.float32, torch.float64]


def test_dead_code_and_unused_operands_are_eliminated():
    def function(x, y):
        (x * y).sqrt()
        return -x

    assert [node.op for node in trace_function(function, 0, 0).nodes.values()] == [Op.COMPONENT, Op.NEG]


def test_views_and_copies_add_no_nodes():
    assert list_ops(trace_function(lambda x: x.clone().detach()[None].squeeze(0), 0)) == []


def test_in_place_operation_updates_aliases_and_not_earlier_results():
    def function(x):
        y = x + 1
        alias, before = y[None], y * 3
        y.mul_(2)
        return alias - before

    x = make_operand(5)
    assert_close(evaluate_outputs(trace_function(function, 0), x), [-(x + 1)])


def test_float64_scalar_does_not_promote_float32_operand():
    graph = trace_function(lambda x, scale: x * scale, 0, dtype=torch.float32, scalar_count=1)
    assert list_ops(graph) == [Op.CAST, Op.MUL]
    assert_close(evaluate_outputs(graph, torch.tensor([2.0]), scalars=[0.25]), [torch.tensor([0.5])])


def test_sum_reduction_outputs_gradients_and_then_value():
    graph = trace_function(lambda x, y: x * x * y, 0, 0, grad_indices=(0, 1), reduce_sum=True)
    x, y = make_operand(2, 5)
    # The code generator divides the value by the last scalar, after the sum.
    assert_close(evaluate_outputs(graph, x, y, scalars=[4]), [2 * x * y / 4, x * x / 4, x * x * y])


def test_backward_kernel_outputs_only_requested_vector_jacobian_product():
    graph = trace_function(lambda x, y: [x * y, y * y], 0, 0, grad_indices=(1,), result_count=2)
    x, y, *grad_output = make_operand(4, 5)
    expected = (grad_output[0] * x + grad_output[1] * 2 * y) / 4
    assert_close(evaluate_outputs(graph, x, y, grad_output, scalars=[4]), [expected])


def test_each_component_has_its_gradient_which_is_zero_if_unused():
    formula = FunctionFormula(lambda x, y, z: x * z, item_shapes=((3,),))
    graph = trace_kernel(KernelSpec(formula, torch.float64, (0,), reduce_sum=True, axes=(0,)))
    x, y, z = make_operand(3, 5)
    assert list(map(len, graph.outputs)) == [3, 1]
    assert_close(evaluate_outputs(graph, [x, y, z], scalars=[1]), [z, torch.zeros_like(y), x, x * z])


def test_constant_result_has_zero_gradient():
    graph, x = trace_function(torch.ones_like, 0, grad_indices=(0,), reduce_sum=True), make_operand(5)
    assert_close(evaluate_outputs(graph, x, scalars=[1]), [torch.zeros_like(x), torch.ones_like(x)])


@given(PROGRAMS)
def test_random_program_matches_autograd(program):
    def function(*values):
        for name, i, j in program:
            values += (BINARY_FUNCTIONS[name](values[i % len(values)], values[j % len(values)]),)
        return sum(values[2:], values[0])

    graph = trace_function(function, 0, 0, grad_indices=(0, 1), reduce_sum=True)
    x, y = make_operand(16), make_operand(16)
    value = function(x, y)
    gradients = torch.autograd.grad(value.sum(), (x, y), materialize_grads=True)
    assert_close(evaluate_outputs(graph, x, y, scalars=[1]), [*gradients, value])
    assert len(set(map(repr, graph.nodes.values()))) == len(graph.nodes)
    used = {i for node in graph.nodes.values() for i in node.inputs}.union(*graph.outputs)
    assert used == set(graph.nodes)


@pytest.mark.parametrize("lengths", [(3, 5), (4, 4)], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, y: (x * x.roll(1, 0) * x.roll(-1, 0).abs()).sum(0) * y.amin(0), id="roll"),
        pytest.param(lambda x, y: (x[:, None] * y).amax(1).sum(0), id="inner axis first"),
        pytest.param(lambda x, y: (x[:, None] * y).amax(0).sum(0), id="outer axis first"),
        pytest.param(lambda x, y: (x[:, None] - y).abs().sum((0, 1)), id="both axes"),
        pytest.param(lambda x, y: (x * torch.arange(len(x))[:, None]).sum(0) + y.sum(0), id="arange"),
        pytest.param(lambda x, y: (select_vertices(y, len(x)) * x).sum(0), id="index_select"),
    ],
)
def test_vertex_axis_operations_match_autograd(function, lengths):
    graph = trace_function(function, *lengths, grad_indices=(0, 1), reduce_sum=True)
    x, y = (make_operand(length, 7) for length in lengths)
    value = function(x, y)
    expected = [*torch.autograd.grad(value.sum(), (x, y)), value]
    for actual, reference in zip(evaluate_outputs(graph, x, y, scalars=[1]), expected, strict=True):
        assert_close(actual.expand_as(reference), reference)  # a gradient that all vertices share has rank 0


@pytest.mark.parametrize(
    ("function", "axis", "message"),
    [
        pytest.param(torch.erfinv, 0, "'erfinv' is not supported", id="unknown operator"),
        pytest.param(lambda x: x.div(2, rounding_mode="floor"), 0, "'div' with .*rounding_mode", id="keyword"),
        pytest.param(lambda x: x.sum(-1), 0, "'sum' is not supported", id="reduction across elements"),
        pytest.param(lambda x: x.roll(2, 0).sum(0), 5, "'roll' is not supported", id="roll by 2"),
        pytest.param(lambda x: torch.cat([x, x]), 0, "'cat' is not element-wise", id="concatenation"),
        pytest.param(lambda x: x if x > 0 else -x, 0, "reads a value", id="data-dependent branch"),
        pytest.param(lambda x: x * CAPTURED_TENSOR, 0, "captured tensor", id="captured tensor"),
        pytest.param(lambda x: x.half(), 0, "dtype torch.float16", id="float16"),
        pytest.param(lambda x: x, 5, "5 values per element", id="unreduced axis"),
    ],
)
def test_lowering_error_names_formula_cause_and_workaround(function, axis, message):
    with pytest.raises(LoweringError, match=f"the test formula cannot be compiled.*{message}.*eager"):
        trace_function(function, axis)
