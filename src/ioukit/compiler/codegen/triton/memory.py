"""A kernel's loads and stores, each in a single-iteration loop, which LLVM later removes.

Unless a pointer is a loop-carried variable, Triton's coalescing pass searches all that is connected to it, in time
quadratic in the kernel's size. With plain loads, that pass takes 14 s for a quadrilateral's gradient.
"""

import triton.language as tl


def load(pointer: tl.tensor) -> tl.tensor:
    value = tl.full(pointer.shape, 0, pointer.dtype.element_ty)
    iteration = 0
    while iteration < 1:
        value = tl.load(pointer)
        pointer += 1
        iteration += 1
    return value


def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    iteration = 0
    while iteration < 1:
        tl.store(pointer, value, mask)
        pointer += 1
        iteration += 1
