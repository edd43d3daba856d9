"""Each decomposition agrees with the ATen operator that it replaces."""

import math

import pytest
import torch
from torch.testing import assert_close

from ioukit.compiler.decompositions import DECOMPOSITIONS
from testing.graphs import evaluate_outputs, trace_function
from testing.operations import ELEMENTWISE_OPERATIONS

MAGNITUDES = [0, 1e-200, 1e-17, 1e-8, 0.3, 0.5, 1, 1.5, 2, 3, 25, 1e200]
VALUES = torch.tensor(MAGNITUDES + [-x for x in MAGNITUDES], dtype=torch.float64)
X, Y = torch.cartesian_prod(VALUES, VALUES).T
GRAD = torch.linspace(-2, 3, len(X), dtype=torch.float64)

UNARY_OPERATORS = ["reciprocal", "rsqrt", "ceil", "trunc", "abs", "sign", "sgn", "relu", "logical_not", "log2", "log1p"]
UNARY_OPERATORS += ["tan", "asin", "acos", "tanh", "sigmoid", "softplus"]
BINARY_OPERATORS = ["rsub", "pow", "hypot", "clamp_min", "clamp_max", "logical_and", "logical_or", "logical_xor"]
# Each is an operator's name, its positional arguments and its keyword arguments.
CASES = [
    *((name, (VALUES,), {}) for name in UNARY_OPERATORS),
    *((name, (X, Y), {}) for name in BINARY_OPERATORS),
    *((name, (X, Y), {"alpha": 3}) for name in ("add", "sub", "rsub")),
    *(("pow", (VALUES, exponent), {}) for exponent in (-8, -1, 0, 3, 8, 9, 0.7)),
    ("pow", (2, VALUES), {}),
    ("isnan", (VALUES / VALUES,), {}),
    ("lerp", (X, Y, 0.3), {}),
    ("clamp", (VALUES, -0.5, 2), {}),
    ("clamp", (VALUES, None, 2), {}),
    ("clamp", (VALUES, 2, -0.5), {}),
    ("masked_fill", (X, Y > 0, 7), {}),
    ("softplus", (VALUES, 2, 5), {}),
    ("softplus_backward", (GRAD, X, 2, 5), {}),
    ("threshold_backward", (GRAD, X, 0.5), {}),
    ("tanh_backward", (GRAD, X.tanh()), {}),
    ("sigmoid_backward", (GRAD, X.sigmoid()), {}),
]


def test_every_decomposition_has_test_case():
    assert {name for name, _, _ in CASES} == set(DECOMPOSITIONS)


@pytest.mark.parametrize(("name", "args", "kwargs"), CASES, ids=[name for name, _, _ in CASES])
def test_decomposition_matches_aten(name, args, kwargs):
    expected = getattr(torch.ops.aten, name)(*args, **kwargs)
    assert_close(DECOMPOSITIONS[name](*args, **kwargs), expected, rtol=1e-12, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["log1p", "tanh", "sigmoid", "softplus"])
def test_decomposition_matches_aten_at_nonfinite_values(name):
    x = torch.tensor([math.inf, -math.inf, math.nan])
    assert_close(DECOMPOSITIONS[name](x), getattr(torch.ops.aten, name)(x), equal_nan=True)


@pytest.mark.parametrize("name", ELEMENTWISE_OPERATIONS)
def test_decomposed_graph_matches_autograd(name):
    function = ELEMENTWISE_OPERATIONS[name]
    x, y = (torch.empty(64, dtype=torch.float64).uniform_(-3, 3).requires_grad_() for _ in range(2))
    value = function(x, y)
    gradients = torch.autograd.grad(value.sum().requires_grad_(), (x, y), materialize_grads=True)
    graph = trace_function(function, 0, 0, grad_indices=(0, 1), reduce_sum=True)
    assert_close(evaluate_outputs(graph, x, y, scalars=[1]), [*gradients, value], rtol=1e-11, atol=1e-11)
