"""Propagates NaN and infinity from a shape's coordinates to a formula's value and gradients."""

import math

from torch import Tensor

from ..compiler.formula import Components
from ..compiler.hints import where_likely
from ..geometry.formats import Format
from ..geometry.numerics.vectors import all_of, sum_components


def sum_coordinates(fmt: Format, shape: Components, target_epsilon: float | None = None) -> Tensor:
    """Return the sum of `shape`'s coordinates, which depends on each of them and is finite only if all are.

    Unless `target_epsilon` is None, the sum is also NaN where `shape` fails `fmt.is_valid_target` with that epsilon.
    """
    total = sum_components(shape).sum(0) if fmt.has_variable_length else sum_components(shape)
    if target_epsilon is not None and fmt.is_valid_target:
        is_valid = fmt.is_valid_target([x.detach() for x in shape], target_epsilon)
        return where_likely(is_valid, total, total + math.nan)
    return total


def are_finite(tensors: Components) -> Tensor:
    """Return a mask that is True where all `tensors` are finite."""
    return all_of([x * 0 == 0 for x in tensors])


def propagate_nonfinite(value: Tensor, input_sums: Components) -> Tensor:
    """Return `value` in the dtype of `input_sums`. Where a sum is not finite, the value and its gradients are NaN.

    `input_sums` are results of `sum_coordinates`, or scalar inputs. The NaN gradient reaches the inputs through them.
    """
    value = value.to(input_sums[0].dtype)
    zero_or_nan = sum_components([x.detach() * 0 for x in input_sums])
    return where_likely(are_finite(input_sums), value, value + sum_components([x * zero_or_nan for x in input_sums]))
