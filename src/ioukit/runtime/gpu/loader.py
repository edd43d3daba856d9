"""Turns a kernel specification into a Triton function."""

import hashlib
import linecache
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler.codegen.triton.kernel import IterationSpace, emit_source
from ...compiler.ir import Graph, KernelSpec
from ...compiler.layout import OperandShapes
from ...compiler.scheduler import Schedule
from ...compiler.tracer import trace_kernel
from ..debug import is_ir_debugging, print_listing
from ..thread_pool import submit
from .triton_function import TritonFunction

_MAX_SCRATCH_BYTES = 2**28


class Kernel(NamedTuple):
    function: TritonFunction
    block_size: int  # elements per program: one per thread
    schedule: Schedule

    def get_scratch_size(self, shapes: OperandShapes) -> int:
        """Return the number of scratch elements per program."""
        return len(self.schedule.slots) * max(*shapes.lengths, 8) * self.block_size * self.schedule.needs_scratch

    def limit_program_count(self, block_count: int, scratch_size: int) -> int:
        """Return how many programs run `block_count` blocks, if each program needs `scratch_size` elements."""
        if not scratch_size:
            return block_count
        return min(block_count, _MAX_SCRATCH_BYTES // (scratch_size * self.schedule.slot_bytes) or 1)

    def allocate_scratch(self, template: Tensor, size: int) -> Tensor:
        """A kernel that needs no scratch accepts any pointer."""
        dtype = torch.float64 if self.schedule.slot_bytes == 8 else torch.float32
        return template.new_empty(size, dtype=dtype) if size else template


@cache
def load_kernel(spec: KernelSpec, space: IterationSpace, warp_size: int) -> Kernel:
    graph = submit(lambda: trace_kernel(spec)).result()
    # A block skips work only if all its threads can, and a single warp needs no barrier to agree on that.
    warp_count = 1 if graph.skip_condition is not None else 4
    block_size = warp_count * warp_size  # with fewer elements than threads, two threads would race on one's sums
    function = define_function(spec, graph, emit_source(spec, graph, space, block_size))
    return Kernel(TritonFunction(function, warp_count), block_size, Schedule(graph))


def define_function(spec: KernelSpec, graph: Graph, source: str, **helpers: Any) -> Callable[..., None]:
    """Return `ioukit_kernel` from `source`. It may call the other functions there, `helpers`, `load` and `store`."""
    import triton

    from ...compiler.codegen.triton import memory

    if is_ir_debugging():
        print_listing("IR", spec, str(graph))
        print_listing("Triton source", spec, source)
    # Triton reads a function's source through `inspect`, which finds it in `linecache`.
    filename = f"<ioukit {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {"tl": triton.language, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    namespace |= helpers | {"load": memory.load, "store": memory.store}
    kernel: Callable[..., None] = namespace.pop("ioukit_kernel")
    if not triton.knobs.runtime.interpret:  # the interpreter takes milliseconds to call a `jit` function
        namespace |= {name: triton.jit(value) for name, value in namespace.items() if isinstance(value, FunctionType)}
    return kernel
