"""The scheduler's stages, scratch slots, unrolling and hoisting, on graphs that are written out node by node."""

import pytest
import torch

from ioukit.compiler.ir import Graph, Node, Op
from ioukit.compiler.scheduler import Schedule, Stage


def make_node(op, *inputs, axes=(), dtype=torch.float32, **attributes):
    return Node(op, dtype, inputs, axes, **attributes)


def make_schedule(*nodes):
    """Return the schedule of a graph whose only output is its last node."""
    outputs = ((len(nodes) - 1,),)
    return Schedule(Graph(dict(enumerate(nodes)), outputs, (), outputs, None))


def make_variance_schedule(length, dtype=torch.float32):
    """Return the schedule of `((x - x.sum()) ** 2).sum()`."""
    return make_schedule(
        make_node(Op.COMPONENT, axes=(length,), dtype=dtype),
        make_node(Op.SUM, 0, dtype=dtype, reduced_axis=length),
        make_node(Op.SUB, 0, 1, axes=(length,), dtype=dtype),
        make_node(Op.MUL, 2, 2, axes=(length,), dtype=dtype),
        make_node(Op.SUM, 3, dtype=dtype, reduced_axis=length),
    )


def test_rank_0_graph_is_one_straight_line_stage():
    schedule = make_schedule(make_node(Op.COMPONENT), make_node(Op.NEG, 0), make_node(Op.MUL, 0, 1))
    assert schedule.build_stages([2], ()) == [Stage([0, 1, 2], {})]
    assert not schedule.needs_scratch


def test_consumer_of_reduction_starts_new_stage():
    assert make_variance_schedule(5).build_stages([4], ()) == [Stage([], {5: [0, 1]}), Stage([], {5: [2, 3, 4]})]


def test_stages_omit_unneeded_and_precomputed_nodes():
    schedule = make_variance_schedule(5)
    assert schedule.build_stages([1], ()) == [Stage([], {5: [0, 1]}), Stage([], {})]
    assert schedule.build_stages([4], {2}) == [Stage([], {}), Stage([], {5: [3, 4]})]


def test_independent_reductions_share_one_loop_per_axis():
    schedule = make_schedule(
        make_node(Op.COMPONENT, axes=(5,)),
        make_node(Op.COMPONENT, axes=(6,), operand=1),
        make_node(Op.AMAX, 0, reduced_axis=5),
        make_node(Op.SUM, 1, reduced_axis=6),
        make_node(Op.AMIN, 0, reduced_axis=5),
        make_node(Op.ADDCMUL, 2, 3, 4),
    )
    assert schedule.build_stages([5], ()) == [Stage([], {5: [0, 2, 4], 6: [1, 3]}), Stage([5], {})]
    assert schedule.slots == {}


def test_roll_runs_after_loop_of_its_input():
    schedule = make_schedule(
        make_node(Op.COMPONENT, axes=(5,)), make_node(Op.NEG, 0, axes=(5,)), make_node(Op.ROLL, 1, axes=(5,), shift=1)
    )
    assert schedule.build_stages([2], ()) == [Stage([], {5: [0, 1]}), Stage([], {5: [2]})]
    assert schedule.slots == {1: 0, 2: 1}  # the input of a later stage, and the output


def test_rank_2_nodes_are_neither_listed_nor_stored():
    schedule = make_schedule(
        make_node(Op.COMPONENT, axes=(5,)),
        make_node(Op.COMPONENT, axes=(6,), operand=1),
        make_node(Op.BROADCAST, 0, axes=(5, 6), input_dims=(0,)),
        make_node(Op.BROADCAST, 1, axes=(5, 6), input_dims=(1,)),
        make_node(Op.MUL, 2, 3, axes=(5, 6)),
        make_node(Op.AMAX, 4, axes=(5,), reduced_dim=1, reduced_axis=6),
        make_node(Op.SUM, 5, reduced_axis=5),
    )
    assert schedule.build_stages([6], ()) == [Stage([], {5: [0], 6: [1]}), Stage([], {5: [5, 6]})]
    assert schedule.slots == {0: 0, 1: 1}


def test_index_add_loops_over_its_indices_and_is_never_unrolled():
    schedule = make_schedule(
        make_node(Op.COMPONENT, axes=(3,)),
        make_node(Op.ARANGE, axes=(2,), dtype=torch.int64),
        make_node(Op.CONSTANT, value=1.0),
        make_node(Op.INDEX_ADD, 0, 1, 2, axes=(3,)),
        make_node(Op.SUM, 3, reduced_axis=3),
    )
    assert schedule.build_stages([4], ()) == [Stage([2], {3: [0], 2: [1]}), Stage([], {2: [3]}), Stage([], {3: [4]})]
    assert not schedule.is_unrolled


def test_index_select_is_never_unrolled():
    schedule = make_schedule(
        make_node(Op.COMPONENT, axes=(3,)),
        make_node(Op.ARANGE, axes=(2,), dtype=torch.int64),
        make_node(Op.INDEX_SELECT, 0, 1, axes=(2,)),
    )
    assert schedule.build_stages([2], ()) == [Stage([], {3: [0], 2: [1]}), Stage([], {2: [2]})]
    assert not schedule.is_unrolled


@pytest.mark.parametrize(("length", "is_unrolled"), [(3, True), (4, True), (5, False), (9, False)])
def test_axes_of_up_to_four_vertices_are_unrolled_without_scratch(length, is_unrolled):
    schedule = make_variance_schedule(length)
    assert (schedule.is_unrolled, schedule.needs_scratch) == (is_unrolled, not is_unrolled)


@pytest.mark.parametrize(("dtype", "slot_bytes"), [(torch.bool, 4), (torch.float32, 4), (torch.float64, 8)], ids=str)
def test_slot_fits_stored_dtype_and_has_at_least_four_bytes(dtype, slot_bytes):
    schedule = make_variance_schedule(5, dtype)
    assert (schedule.slots, schedule.slot_bytes) == ({0: 0}, slot_bytes)


@pytest.mark.parametrize(("slot_count", "expected_bytes"), [(1, 4), (2, 12), (3, 12), (4, 20)])
def test_scratch_per_vertex_is_odd_number_of_slots(slot_count, expected_bytes):
    rolls = [make_node(Op.ROLL, i, axes=(5,), shift=1) for i in range(slot_count - 1)]
    schedule = make_schedule(make_node(Op.COMPONENT, axes=(5,)), *rolls)
    assert (len(schedule.slots), schedule.scratch_bytes_per_vertex) == (slot_count, expected_bytes)


@pytest.mark.parametrize(("operands", "expected"), [(set(), []), ({0}, [0]), ({1}, [4]), ({0, 1}, [6])])
def test_only_last_invariant_nodes_are_hoisted(operands, expected):
    schedule = make_schedule(
        make_node(Op.COMPONENT),
        make_node(Op.COMPONENT, operand=1),
        make_node(Op.CONSTANT, value=2.0),  # it depends on no operand, so storing it would gain nothing
        make_node(Op.MUL, 1, 2),
        make_node(Op.SQRT, 3),
        make_node(Op.ADD, 0, 4),
        make_node(Op.DIV, 5, 2),
    )
    assert schedule.find_hoistable_nodes([6], operands) == expected


@pytest.mark.parametrize(("length", "expected"), [(4, [2, 3]), (5, [3])])
def test_rank_1_nodes_are_hoisted_only_if_unrolled(length, expected):
    schedule = make_schedule(
        make_node(Op.COMPONENT),
        make_node(Op.COMPONENT, axes=(length,), operand=1),
        make_node(Op.ABS, 1, axes=(length,)),
        make_node(Op.SUM, 2, reduced_axis=length),
        make_node(Op.ADDCMUL, 0, 2, 3, axes=(length,)),
    )
    assert schedule.find_hoistable_nodes([4], {1}) == expected
