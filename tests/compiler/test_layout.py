"""Broadcasting, dimension coalescing and strides agree with NumPy's."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

from ioukit.compiler.formula import VARIABLE_LENGTH
from ioukit.compiler.layout import (
    AccessPattern,
    ArraySpec,
    OperandShapes,
    broadcast_shapes,
    can_broadcast_to,
    coalesce_dimensions,
    plan_layout,
)
from testing.graphs import FunctionFormula

SHAPES = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=2)
POLYGON_FORMULA = FunctionFormula(None, item_shapes=((VARIABLE_LENGTH, 2), (VARIABLE_LENGTH, 2), ()))


def unpack_stride_table(layout):
    """Return the sizes, and one row of strides per array, with the innermost dimension first."""
    dimension_count, *entries = np.frombuffer(layout.stride_table, np.int64)
    sizes, *strides = np.reshape(entries, (dimension_count, -1)).T.tolist()
    return sizes, strides


@given(SHAPES, SHAPES)
def test_broadcasting_matches_numpy(first, second):
    try:
        expected = np.broadcast_shapes(first, second)
    except ValueError:
        expected = None
        with pytest.raises(ValueError, match="do not broadcast"):
            broadcast_shapes([first, second])
    else:
        assert broadcast_shapes([first, second]) == expected
    assert can_broadcast_to(first, second) == (expected == second)


@pytest.mark.parametrize(
    ("shape", "batch_shapes", "expected"),
    [
        pytest.param((2, 3, 4), [(2, 3, 4), ()], [(24, (True, False))], id="all merged"),
        pytest.param((5, 7), [(5, 1), (7,)], [(7, (False, True)), (5, (True, False))], id="matrix"),
        pytest.param((2, 1, 3, 4), [(2, 1, 3, 1), (4,)], [(4, (False, True)), (6, (True, False))], id="across size 1"),
        pytest.param((2, 3, 4), [(2, 1, 4)], [(4, (True,)), (3, (False,)), (2, (True,))], id="not adjacent"),
        pytest.param((1, 1), [(1,), ()], [], id="one element"),
    ],
)
def test_adjacent_dimensions_with_same_flags_are_coalesced(shape, batch_shapes, expected):
    assert coalesce_dimensions(shape, batch_shapes) == expected


@given(mutually_broadcastable_shapes(num_shapes=3, max_dims=4, max_side=3))
def test_stride_table_visits_same_offsets_as_numpy_broadcast(shapes):
    item_shapes, item_bytes = [(4,), (5, 2), ()], [16, 40, 4]
    layout = plan_layout(shapes.result_shape, list(map(ArraySpec, shapes.input_shapes, item_shapes)), itemsize=4)
    sizes, strides = unpack_stride_table(layout)
    for batch_shape, byte_count, array_strides in zip(shapes.input_shapes, item_bytes, strides, strict=True):
        offsets = np.arange(math.prod(batch_shape)).reshape(batch_shape) * byte_count
        actual = [np.dot(index[::-1], array_strides) for index in np.ndindex(*sizes[::-1])]
        assert actual == np.broadcast_to(offsets, shapes.result_shape).ravel().tolist()


def test_matrix_layout_has_row_invariant_columns_and_float64_accumulator():
    rows, columns = ArraySpec((5, 1), (4,)), ArraySpec((7,), (6, 2), axis=6)
    layout = plan_layout((5, 7), [rows, columns, ArraySpec((5, 7)), rows._replace(is_accumulated=True)], itemsize=4)
    assert layout.access_patterns == (
        AccessPattern(width=4, axis=0, is_strided=False, is_accumulated=False, is_row_invariant=False),
        AccessPattern(width=2, axis=6, is_strided=True, is_accumulated=False, is_row_invariant=True),
        AccessPattern(width=1, axis=0, is_strided=True, is_accumulated=False, is_row_invariant=False),
        AccessPattern(width=4, axis=0, is_strided=False, is_accumulated=True, is_row_invariant=False),
    )
    assert unpack_stride_table(layout) == ([7, 5], [[0, 16], [48, 0], [4, 28], [0, 32]])


def test_single_element_reuses_kernel_of_batch():
    def get_access_patterns(shape):
        return plan_layout(shape, [ArraySpec(shape, (4,)), ArraySpec((), is_accumulated=True)], 4).access_patterns

    assert get_access_patterns(()) == get_access_patterns((1,)) == get_access_patterns((3, 100))


def test_operand_shapes_split_into_batch_and_item_dimensions():
    shapes = OperandShapes.from_shapes(POLYGON_FORMULA, [(3, 1, 5, 2), (7, 8, 2), (7,), (3, 7)])
    assert shapes.batch_shapes == ((3, 1), (7,), (7,), (3, 7))
    assert shapes.item_shapes == ((5, 2), (8, 2), (), ())
    assert (shapes.broadcast_shape, shapes.axes, shapes.dynamic_lengths) == ((3, 7), (5, 8, 0, 0), [])


@pytest.mark.parametrize("lengths", [[9, 3], [50, 50]], ids=str)
def test_one_long_axis_makes_all_axes_dynamic_and_distinct(lengths):
    shapes = OperandShapes.from_shapes(POLYGON_FORMULA, [(lengths[0], 2), (lengths[1], 2), ()])
    assert (shapes.axes, shapes.dynamic_lengths) == ((9, 10, 0), lengths)
