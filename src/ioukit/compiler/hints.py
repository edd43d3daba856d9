"""Annotations by which a formula tells the compiler what a kernel can often skip.

A formula is an element-wise PyTorch function (a `Formula`) that is compiled to a kernel. The kernel processes elements
in blocks: one SIMD vector on the CPU, or one Triton program's elements on the GPU.

The tracer runs a formula twice: for the fast path, which assumes the hinted conditions, and for the general path. The
guard is the kernel's run-time check of those conditions. A block in which it fails takes the general path.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .formula import Components


class Hints:
    """The annotations collected from one run of a formula."""

    def __init__(self, is_fast_path: bool) -> None:
        self.is_fast_path = is_fast_path
        self.assumptions: list[Tensor] = []  # the conditions that the fast path relies on
        self.skip_condition: Tensor | None = None  # where all results and gradients are zero
        self.masked: Tensor | None = None  # where they are zero even if an assumption fails


class _ThreadState(threading.local):
    hints: Hints | None = None  # None outside a trace


_state = _ThreadState()


def where_likely(condition: Tensor, value: Tensor, otherwise: Tensor | float) -> Tensor:
    """Return `torch.where(condition, value, otherwise)`, for a `condition` that fails only on degenerate input.

    The fast path assumes `condition`, and checks it per block. So `value` must have the result's shape and dtype, and
    `condition` its shape.
    """
    if _state.hints is None or not _state.hints.is_fast_path:
        return torch.where(condition, value, otherwise)
    _state.hints.assumptions.append(condition)
    return value


def select_fast_path(
    fast: Callable[[Sequence[Components]], tuple[Tensor, Tensor]],
    fallback: Callable[[Sequence[Components]], Tensor],
    operands: Sequence[Components],
) -> Tensor:
    """Return `fallback(operands)`, or in a kernel the value from `fast(operands)` wherever that is accurate enough.

    `fast` returns a value and a mask of where it is accurate.
    """
    if _state.hints is None:
        return fallback(operands)
    value, is_accurate = fast(operands)
    if _state.hints.is_fast_path:
        _state.hints.assumptions.append(is_accurate)
        return value
    value, _ = fast([detach_where(operand, ~is_accurate) for operand in operands])
    return torch.where(is_accurate, value, fallback([detach_where(operand, is_accurate) for operand in operands]))


def detach_where(components: Components, mask: Tensor) -> Components:
    """Return `components` with a zero gradient where `mask` is True, even if the upstream gradient is NaN."""
    return [torch.where(mask, x.detach(), x) for x in components]


def zero_where(condition: Tensor, result: Tensor) -> Tensor:
    """Return `result` with zeros where `condition` is True. A kernel skips blocks where it is all True.

    This must be the formula's last operation, so that the gradients are zero there too. `condition` should be cheap
    and often True.
    """
    if _state.hints is not None:
        _state.hints.skip_condition = condition
    return torch.where(condition, 0, result)


def mark_masked(mask: Tensor) -> None:
    """Declare that the formula itself makes its results and gradients zero where `mask` is True.

    As with `zero_where`, a kernel skips blocks where `mask` is all True. Unlike `zero_where`, this changes no value,
    and it exempts masked elements from the guard, so they must be zero even where an assumption fails.
    """
    if _state.hints is not None:
        _state.hints.skip_condition = _state.hints.masked = mask


@contextmanager
def collect_hints(is_fast_path: bool) -> Iterator[Hints]:
    """Yield the `Hints` that receive this thread's annotations."""
    _state.hints = Hints(is_fast_path)
    try:
        yield _state.hints
    finally:
        _state.hints = None
