"""The outer loop over broadcast dimensions, which calls a kernel for each row. One driver serves all kernels."""

from typing import Any

import numba
import numpy as np

from ...compiler.codegen.llvm.abi import DriverHeader
from ...utils.numba_compat import COMPILE_OPTIONS
from .intrinsics import allocate_on_stack, call_function, get_address, make_pointer, offset_pointer

_MAX_ARRAY_COUNT = 64


def emit_driver() -> tuple[str, str]:
    """Return the driver's LLVM module, and the name of its C function."""
    header_type = numba.types.NamedUniTuple(numba.int64, len(DriverHeader._fields), DriverHeader)
    compiled = numba.cfunc(numba.void(numba.types.CPointer(header_type)), **COMPILE_OPTIONS)(_run_elements)
    return compiled.inspect_llvm(), compiled.native_name


def _run_elements(buffer: Any) -> None:
    """`buffer` holds a `DriverHeader`, the kernel's argument block, and `Layout.stride_table`."""
    header, arguments = buffer[0], make_pointer(get_address(offset_pointer(buffer, 1)), np.int64)
    start, array_count, first_sum = header.start, header.array_count, header.array_count - header.sum_count
    scalars = make_pointer(get_address(offset_pointer(arguments, header.scalars_offset)), np.float64)
    dimension_count = arguments[header.stride_table_offset]
    table, entry_size = offset_pointer(arguments, header.stride_table_offset + 1), 1 + array_count
    addresses, sums = allocate_on_stack(_MAX_ARRAY_COUNT, np.int64), allocate_on_stack(_MAX_ARRAY_COUNT, np.float64)
    row_length = table[0]
    for i in range(header.sum_count):
        sums[i] = 0
    while start < header.stop:
        for i in range(array_count):
            addresses[i] = arguments[i] if i < first_sum else get_address(offset_pointer(sums, i - first_sum))
        quotient = start
        for dim in range(dimension_count):
            quotient, index = divmod(quotient, table[dim * entry_size])
            for i in range(array_count):
                addresses[i] += index * table[dim * entry_size + 1 + i]
        element_count, row_count = min(row_length - start % row_length, header.stop - start), 1
        if header.is_tiled and element_count == row_length:
            height = table[entry_size]
            row_count = min(height - start // row_length % height, (header.stop - start) // row_length)
        row_strides = offset_pointer(table, entry_size + 1)
        call_function(header.kernel_address, (addresses, scalars, element_count, row_count, row_strides))
        start += element_count * row_count
    for i in range(header.sum_count):
        address, value = arguments[first_sum + i], sums[i] / scalars[header.scalar_count - 1]
        if header.itemsize == 4:
            make_pointer(address, np.float32)[0] = value
        else:
            make_pointer(address, np.float64)[0] = value
