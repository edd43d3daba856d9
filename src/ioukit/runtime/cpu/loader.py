"""Compiles a kernel specification to a function pointer."""

import ctypes
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ...compiler.codegen.llvm.abi import ArgumentLayout
from ...compiler.ir import Graph, KernelSpec, Node, Op, find_live_nodes
from ...compiler.layout import AccessPattern
from ...compiler.scheduler import Schedule
from ...compiler.tracer import trace_kernel
from ..debug import is_ir_debugging, print_listing
from .jit import get_or_compile, link_function
from .target import get_target

_DRIVER_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # ctypes releases the GIL around the call
_MAX_NODES_FOR_TWO_REGISTERS = 900


class Kernel(NamedTuple):
    address: int  # of the function that runs one row
    run_driver: Callable[[bytes], None]
    argument_layout: ArgumentLayout
    lane_count: int
    scratch_bytes_per_vertex: int
    node_counts: Counter[tuple[int, ...]]  # by their axes


def load_kernel(spec: KernelSpec, access_patterns: tuple[AccessPattern, ...]) -> Kernel:
    return get_or_compile((spec, access_patterns), spec.formula.name, lambda: _compile_kernel(spec, access_patterns))


def _compile_kernel(spec: KernelSpec, access_patterns: tuple[AccessPattern, ...]) -> Kernel:
    graph, register_bytes = trace_kernel(spec), get_target().register_bytes
    lane_count = _choose_lane_count(graph, register_bytes)
    argument_layout = ArgumentLayout(len(access_patterns), spec.scalar_count, len(spec.dynamic_axes))

    def emit_kernel() -> tuple[str, str]:
        from ...compiler.codegen.llvm.kernel import emit_module

        return emit_module(spec, graph, access_patterns, lane_count, 64 if register_bytes == 64 else 16)

    if is_ir_debugging():
        print_listing("IR", spec, str(graph))
        print_listing("LLVM module", spec, emit_kernel()[0])
    address = link_function((graph, access_patterns, spec.scalar_count, spec.axes, lane_count), emit_kernel)
    scratch_bytes = Schedule(graph).scratch_bytes_per_vertex * lane_count
    node_counts = Counter(node.axes for node in graph.nodes.values())
    return Kernel(address, _load_driver(), argument_layout, lane_count, scratch_bytes, node_counts)


@cache
def _load_driver() -> Callable[[bytes], None]:
    def emit_module() -> tuple[str, str]:
        from .driver import emit_driver

        return emit_driver()

    return _DRIVER_PROTOTYPE(link_function("driver", emit_module))


def _choose_lane_count(graph: Graph, register_bytes: int) -> int:
    """Return the elements per vector. Two registers per value hide latency in a short formula, and spill in others."""
    varying: dict[int, Node] = {}  # nodes that depend on the float64 scalars alone are hoisted out of the loop
    for node_id, node in find_live_nodes(graph.nodes, graph.fast_variant.output_nodes).items():
        if node.op is Op.COMPONENT or varying.keys() & node.inputs:
            varying[node_id] = node
    is_short = len(varying) <= _MAX_NODES_FOR_TWO_REGISTERS and not any(node.axes for node in varying.values())
    return (2 if is_short else 1) * register_bytes // max((node.dtype.itemsize for node in varying.values()), default=8)
