"""The graph's variants, analyses, listing and cache key."""

import math
from textwrap import dedent

import pytest
import torch

from ioukit.compiler.ir import Graph, Node, Op, Variant, find_live_nodes, find_operand_dependencies
from testing.graphs import trace_function

NODES = {
    0: Node(Op.COMPONENT, torch.float32, axes=(4,), operand=0, component=1),
    1: Node(Op.COMPONENT, torch.float32, axes=(10,), operand=1, component=0),
    2: Node(Op.ROLL, torch.float32, (0,), (4,), shift=-1),
    3: Node(Op.BROADCAST, torch.float32, (1,), (4, 10), input_dims=(1,)),
    5: Node(Op.AMAX, torch.float32, (3,), (4,), reduced_dim=1, reduced_axis=10),
    6: Node(Op.LT, torch.bool, (2, 5), (4,)),
    7: Node(Op.ALL, torch.bool, (6,), reduced_dim=0, reduced_axis=4),
    8: Node(Op.SCALAR, torch.float64, scalar_index=2),
    9: Node(Op.CONSTANT, torch.float64, value=-0.0),
    10: Node(Op.GT, torch.bool, (8, 9)),
    11: Node(Op.BITWISE_NOT, torch.bool, (10,)),
}
GRAPH = Graph(NODES, ((2, 5), (8,)), fast_path_guards=(7, 10), fast_path_outputs=((2, 0), (9,)), skip_condition=11)


def test_variants_are_ordered_from_skip_to_general():
    assert GRAPH.variants == [
        Variant("skip", (11,), None),
        Variant("fast", (7, 10), ((2, 0), (9,))),
        Variant("general", (), ((2, 5), (8,))),
    ]
    assert [variant.output_nodes for variant in GRAPH.variants] == [[11], [7, 10, 2, 0, 9], [2, 5, 8]]


@pytest.mark.parametrize(("skip_condition", "expected"), [(None, "fast"), (0, "skip")])
def test_skip_variant_exists_only_with_skip_condition(skip_condition, expected):
    assert GRAPH._replace(skip_condition=skip_condition).variants[0].path == expected


def test_live_nodes_are_in_topological_order_and_stop_at_precomputed_nodes():
    assert list(find_live_nodes(NODES, [10, 5])) == [1, 3, 5, 8, 9, 10]
    assert list(find_live_nodes(NODES, [7], precomputed={5, 9})) == [0, 2, 5, 6, 7]


def test_operand_dependencies_are_transitive_and_exclude_scalars():
    dependencies = find_operand_dependencies(NODES)
    assert [dependencies[i] for i in (2, 5, 7, 11)] == [{0}, {1}, {0, 1}, set()]


def test_listing_shows_nodes_and_variants():
    assert str(GRAPH) == dedent("""\
        %0: float32[4] = component(operand=0, component=1)
        %1: float32[n10] = component(operand=1, component=0)
        %2: float32[4] = roll(%0, shift=-1)
        %3: float32[4, n10] = broadcast(%1, input_dims=(1,))
        %5: float32[4] = amax(%3, reduced_dim=1, reduced_axis=n10)
        %6: bool[4] = lt(%2, %5)
        %7: bool = all(%6, reduced_dim=0, reduced_axis=4)
        %8: float64 = scalar(scalar_index=2)
        %9: float64 = constant(value=-0.0)
        %10: bool = gt(%8, %9)
        %11: bool = bitwise_not(%10)
        skip path if all(%11): return zeros
        fast path if all(%7 & %10): return [%2, %0], [%9]
        general path: return [%2, %5], [%8]""")


@pytest.mark.parametrize("field", Node._fields)
def test_cache_key_covers_every_node_field(field):
    assert repr(GRAPH._replace(nodes=NODES | {0: NODES[0]._replace(**{field: 99})})) != repr(GRAPH)


@pytest.mark.parametrize("field", Graph._fields)
def test_cache_key_covers_every_graph_field(field):
    assert repr(GRAPH._replace(**{field: None})) != repr(GRAPH)


def test_cache_key_distinguishes_adjacent_constants():
    constants = [0.0, -0.0, 0.1, math.nextafter(0.1, 1)]
    assert len({repr(trace_function(lambda x, c=c: x * c, 0)) for c in constants}) == len(constants)


def test_cache_key_is_deterministic():
    def function(x, y):
        return (x.log() * y.exp()).sum(0)

    first, second = (trace_function(function, 5, 0, grad_indices=(0, 1)) for _ in range(2))
    assert repr(first) == repr(second)
    assert "0x" not in repr(first)  # an object's address would differ between processes
