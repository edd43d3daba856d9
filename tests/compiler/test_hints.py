"""Hints select a kernel's skip, fast and general paths, and change no result."""

import math

import pytest
import torch
from torch.testing import assert_close

from ioukit.compiler.hints import detach_where, mark_masked, select_fast_path, where_likely, zero_where
from ioukit.compiler.ir import Op, find_live_nodes, find_operand_dependencies
from ioukit.utils.errors import LoweringError
from testing.graphs import evaluate_nodes, evaluate_outputs, list_ops, trace_function

X = torch.tensor([-2.0, -1.0, 1.0, 4.0], dtype=torch.float64)
Y = torch.tensor([0.0, 3.0, 0.0, 2.0], dtype=torch.float64)


def evaluate_guards(graph, *operands):
    values = evaluate_nodes(graph, operands, scalars=[1])
    return [values[guard].tolist() for guard in graph.fast_path_guards]


def test_formula_without_hints_has_one_unconditional_body():
    graph = trace_function(torch.mul, 0, 0)
    assert (graph.fast_path_guards, graph.skip_condition) == ((), None)
    assert graph.fast_path_outputs == graph.outputs


def test_where_likely_omits_unlikely_branch_from_fast_path():
    graph = trace_function(lambda x: where_likely(x > 0, x * x, -x), 0)
    assert list_ops(graph, find_live_nodes(graph.nodes, graph.fast_variant.output_nodes)) == [Op.GT, Op.MUL]
    assert evaluate_guards(graph, X) == [[False, False, True, True]]
    assert evaluate_outputs(graph, X)[0].tolist() == [2, 1, 1, 16]


def test_guards_are_split_and_regrouped_by_operands():
    def function(x, y):
        return where_likely((x > 0) & (y > 0), x, 0) + where_likely((x < 3) & (x < y), y, 0)

    graph = trace_function(function, 0, 0)
    dependencies = find_operand_dependencies(graph.nodes)
    assert [dependencies[guard] for guard in graph.fast_path_guards] == [{0}, {1}, {0, 1}]
    assert evaluate_guards(graph, X, Y) == [((X > 0) & (X < 3)).tolist(), (Y > 0).tolist(), (X < Y).tolist()]


def test_guard_along_vertex_axis_requires_every_vertex():
    graph = trace_function(lambda x: where_likely(x > 0, x, 0).sum(0), 2)
    assert evaluate_guards(graph, torch.stack([X, Y])) == [[False, False, False, True]]


def test_zero_where_sets_skip_condition():
    graph = trace_function(lambda x, y: zero_where(x < 0, x + y), 0, 0)
    assert evaluate_nodes(graph, [X, Y])[graph.skip_condition].tolist() == [True, True, False, False]
    assert evaluate_outputs(graph, X, Y)[0].tolist() == [0, 0, 1, 6]


def test_masked_elements_are_skipped_and_satisfy_guards():
    def function(x, weight):
        mark_masked(weight == 0)
        return where_likely(x > 0, x, 0) * weight

    graph = trace_function(function, 0, 0)
    assert evaluate_nodes(graph, [X, Y])[graph.skip_condition].tolist() == [True, False, True, False]
    assert evaluate_guards(graph, X, Y) == [[True, False, True, True]]


def select_root_or_cube(x):
    """The fast function has a NaN value and gradient where it is not accurate."""
    return select_fast_path(lambda operands: (operands[0][0].sqrt(), operands[0][0] > 0), lambda o: o[0][0] ** 3, [[x]])


def test_select_fast_path_falls_back_per_element_without_nan_gradients():
    graph = trace_function(select_root_or_cube, 0, grad_indices=(0,), reduce_sum=True)
    gradient, value = evaluate_outputs(graph, X, scalars=[1])
    assert (gradient.tolist(), value.tolist()) == ([12, 3, 0.5, 0.25], [-8, -1, 1, 2])
    assert evaluate_guards(graph, X) == [[False, False, True, True]]
    assert graph.nodes[graph.fast_path_outputs[-1][0]].op is Op.SQRT


def test_hints_assume_nothing_outside_trace_even_after_lowering_error():
    with pytest.raises(LoweringError):
        trace_function(torch.erfinv, 0)
    assert_close(where_likely(X > 0, X, 0), X.relu())
    assert_close(select_root_or_cube(X), X**3)


def test_detach_where_blocks_nan_upstream_gradient():
    x = torch.ones(2, requires_grad=True)
    (result,) = detach_where([x], torch.tensor([True, False]))
    result.backward(torch.tensor([math.nan, 3]))
    assert (result.tolist(), x.grad.tolist()) == ([1, 1], [0, 3])
