"""Loads the kernels that a native search routine calls, packs its argument struct, and calls it."""

import ctypes
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compiler.formula import Formula
from ...compiler.layout import Shape
from ...runtime.cpu.jit import get_or_compile, link_function
from ...runtime.cpu.launcher import LaunchPlan
from ...runtime.thread_pool import CancelFlag, run_parallel
from ..nms_request import NmsRequest
from ..pairwise import PairwiseFormula
from .structs import NmsArgs, PairKernel, RowKernel, ShapeArray

_ROUTINE_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)
KERNEL_ROW = (2,)  # a kernel that is planned for this batch shape runs a row of any length
_NULL_KERNEL = RowKernel(*[0] * len(RowKernel._fields))
_INDEX_TEMPLATE = torch.empty((), dtype=torch.int64, device="cpu")  # `new_empty` is faster than `torch.empty`


class SearchKernels:
    """The parts of an argument struct that do not depend on the number of shapes. It must outlive the call.

    `query_index` is the operand, 0 or 1, that is the query. `tables` are the shape and address of any further operands.
    """

    def __init__(
        self,
        pairwise: PairwiseFormula,
        dtype: torch.dtype,
        item_shapes: Sequence[Shape],
        scalars: Sequence[float],
        query_index: int,
        needs_grad: tuple[bool, ...],
        *tables: tuple[Shape, int],
    ) -> None:
        self._dtype, self._argument_blocks = dtype, list[Any]()
        formula, bounds = pairwise
        split = len(scalars) - (bounds.scalar_count if bounds else 0)
        inputs = [((() if i == query_index else KERNEL_ROW) + shape, 0) for i, shape in enumerate(item_shapes)]
        inputs += [*tables, *[(KERNEL_ROW, 0)] * bool(needs_grad)]
        kernel, self.operations_per_pair = self._load_kernel(formula, needs_grad, scalars[:split], *inputs)
        self.pair_kernel = PairKernel(kernel, query_index, 1 - query_index, 2 + len(tables))
        self._shape_fields = [
            (
                self._load_kernel(bounds, (), scalars[split:], (KERNEL_ROW + shape, 0))[0] if bounds else _NULL_KERNEL,
                bounds.result_count if bounds else 4,
                math.prod(shape),
            )
            for shape in item_shapes
        ]

    def describe_shapes(self, operand_index: int, contiguous_shapes: Tensor, size: int) -> ShapeArray:
        return ShapeArray(*self._shape_fields[operand_index], contiguous_shapes.data_ptr(), size)

    def call_routine(self, arguments: tuple[Any, ...]) -> int:
        return call_routine(arguments, self._dtype)

    def _load_kernel(
        self, formula: Formula, needs_grad: tuple[bool, ...], scalars: Sequence[float], *inputs: tuple[Shape, int]
    ) -> tuple[RowKernel, int]:
        kernel, operation_count, block = load_row_kernel(formula, self._dtype, needs_grad, scalars, *inputs)
        self._argument_blocks.append(block)
        return kernel, operation_count


def load_row_kernel(
    formula: Formula,
    dtype: torch.dtype,
    needs_grad: tuple[bool, ...],
    scalars: Sequence[float],
    *inputs: tuple[Shape, int],
) -> tuple[RowKernel, int, object]:
    """Return the kernel for `inputs`, each a shape and a fixed address or 0; and its operations per element.

    The third result owns the kernel's argument block, and must outlive its calls.
    """
    shapes, addresses = zip(*inputs, strict=True)
    plan = LaunchPlan(formula, dtype, needs_grad, False, None, *shapes)
    layout, lengths = plan.kernel.argument_layout, plan.dynamic_lengths
    words = *addresses, *[0] * (layout.array_count - len(inputs)), *scalars, *([0, *lengths] if lengths else [])
    block = array("q", struct.pack(layout.struct_format, *words))
    offsets = layout.scalars_offset, layout.scratch_offset if lengths else 0
    kernel = RowKernel(plan.kernel.address, *block.buffer_info(), *offsets, plan.scratch_bytes, plan.kernel.lane_count)
    return kernel, plan.operations_per_element, block


_get_cached_kernels = lru_cache(1024)(SearchKernels)


def get_search_kernels(
    pairwise: PairwiseFormula,
    operands: Sequence[Tensor],
    scalars: Sequence[float],
    query_index: int,
    needs_grad: tuple[bool, ...] = (),
) -> SearchKernels:
    (a, b, *tables), item_start = operands, pairwise.shape_dim + 1
    item_shapes, table_fields = (a.shape[item_start:], b.shape[item_start:]), [(x.shape, x.data_ptr()) for x in tables]
    return _get_cached_kernels(pairwise, a.dtype, item_shapes, tuple(scalars), query_index, needs_grad, *table_fields)


def call_routine(arguments: tuple[Any, ...], dtype: torch.dtype) -> int:
    """Call the routine that takes this type of struct and shapes of `dtype`, and return its result."""
    routine, packed = _load_routine(type(arguments), dtype), _pack_struct(arguments)
    scratch = np.empty(routine(packed, 0) + 64, np.uint8)  # 64 more for alignment. NumPy requests huge pages
    return routine(packed, ctypes.addressof(ctypes.c_char.from_buffer(scratch.data)))


def run_native_nms(request: NmsRequest) -> list[Tensor]:
    """Return the outputs of `run_nms`, for at least one shape."""
    pairwise, operands, scalars, scores, labels, is_soft, threshold, max_kept = request
    kernels, count = get_search_kernels(pairwise, operands, scalars, 1), scores.shape[0]
    shapes, scores, kept = operands[0].contiguous(), scores.contiguous(), _INDEX_TEMPLATE.new_empty(count)
    decayed_scores = torch.empty_like(scores, dtype=torch.float64) if is_soft else None
    kept_counts = []

    def run_thread(_: int, cancelled: CancelFlag) -> None:
        score_addresses = (0, scores.data_ptr()) if scores.dtype is torch.float32 else (scores.data_ptr(), 0)
        inputs = kernels.pair_kernel, kernels.describe_shapes(0, shapes, count), *score_addresses, get_address(labels)
        outputs = kept.data_ptr(), get_address(decayed_scores), cancelled.buffer_info()[0]
        kept_counts.append(kernels.call_routine(NmsArgs(*inputs, threshold, max_kept, *outputs)))

    run_parallel(run_thread, 1, count * min(count // 2, max_kept) * kernels.operations_per_pair)
    kept.resize_(kept_counts[0])  # on the calling thread, which may be in inference mode
    return [kept] if decayed_scores is None else [kept, decayed_scores[kept].to(scores.dtype)]


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _pack_struct(fields: tuple[Any, ...]) -> bytes:
    return b"".join([(_PACKERS.get(type(field)) or _pack_struct)(field) for field in fields])


_PACKERS: dict[type, Callable[[Any], bytes]] = {int: struct.Struct("q").pack, float: struct.Struct("d").pack}
_PACKERS[RowKernel] = _PACKERS[PairKernel] = lru_cache(1024)(_pack_struct)  # these are the same in every call


@cache
def _load_routine(struct_type: type, dtype: torch.dtype) -> Callable[[bytes, int], int]:
    def emit_module() -> tuple[str, str]:
        from .routines import emit_routine

        return emit_routine(struct_type, f"float{8 * dtype.itemsize}")

    key = struct_type.__name__, dtype
    return _ROUTINE_PROTOTYPE(get_or_compile(key, "the spatial search", lambda: link_function(key, emit_module)))
