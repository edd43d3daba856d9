"""The one definition of a CPU kernel's argument block. It imports neither llvmlite nor Numba."""

from typing import NamedTuple


class ArgumentLayout(NamedTuple):
    """A block of 8-byte words: each array's address, the float64 scalars, and for dynamic axes the scratch buffer's
    address and then each axis's length. A dynamic axis is a vertex axis whose length is a run-time argument.

    A kernel takes a pointer to the addresses and one to the scalars, so that its caller can advance a copy of the
    addresses from row to row. Offsets count words from the start of the block.
    """

    array_count: int
    scalar_count: int
    dynamic_axis_count: int

    @property
    def scalars_offset(self) -> int:
        return self.array_count

    @property
    def scratch_offset(self) -> int:
        """Meaningful only if there are dynamic axes."""
        return self.scalars_offset + self.scalar_count

    @property
    def word_count(self) -> int:
        return self.scratch_offset + (self.dynamic_axis_count and 1 + self.dynamic_axis_count)

    @property
    def struct_format(self) -> str:
        """The block's format for the module `struct`."""
        return f"{self.array_count}q{self.scalar_count}d{self.word_count - self.scratch_offset}q"


class DriverHeader(NamedTuple):
    """The int64 words that precede the argument block in a call of the driver.

    The driver is the native loop that calls a kernel for each row. Its input is this header, the argument block and
    `Layout.stride_table`, in that order.
    """

    start: int  # the range of elements, in row-major order
    stop: int
    kernel_address: int
    array_count: int
    sum_count: int  # the last arrays each receive one sum, divided by the last scalar
    scalars_offset: int
    scalar_count: int
    stride_table_offset: int
    itemsize: int
    is_tiled: int  # whether one call of the kernel may run several rows
