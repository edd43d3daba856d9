"""Numba intrinsics on raw pointers. Code that uses only these needs no Numba runtime."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...utils.numba_compat import COMPILE_OPTIONS, cgutils

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` to be inlined into other native code. Python cannot call it."""
    compiled: F = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **COMPILE_OPTIONS)(function)
    return compiled


def define_intrinsic(definition: Callable[..., Any]) -> Any:
    """`definition` takes a typing context and the arguments' types, and returns a signature and a code generator."""
    return intrinsic(prefer_literal=True)(definition)


@define_intrinsic
def arena_allocate(typing_context: Any, next_free_address: Any, count: Any, element_type: Any) -> Any:
    """Return a 64-byte aligned pointer to `count` elements from `next_free_address` on, and the address after them.

    `element_type` is a NumPy scalar type, or a pointer to one.
    """
    pointer_type = types.CPointer(element_type.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        aligned = builder.and_(builder.add(arguments[0], _I64(63)), _I64(-64))
        start = builder.inttoptr(aligned, context.get_value_type(pointer_type))
        end = builder.ptrtoint(builder.gep(start, [arguments[1]]), _I64)
        return context.make_tuple(builder, signature.return_type, [start, end])

    return types.Tuple([pointer_type, types.int64])(types.int64, types.int64, element_type), emit


@define_intrinsic
def allocate_on_stack(typing_context: Any, count: Any, element_type: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(element_type.dtype), count.literal_value)

    return types.CPointer(element_type.dtype)(count, element_type), emit


@define_intrinsic
def make_pointer(typing_context: Any, address: Any, element_type: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(element_type.dtype)(types.int64, element_type), emit


@define_intrinsic
def offset_pointer(typing_context: Any, pointer: Any, offset: Any) -> Any:
    """Return `pointer + offset`, in elements."""
    return pointer(pointer, types.int64), lambda context, builder, _, values: builder.gep(values[0], values[1:])


@define_intrinsic
def get_address(typing_context: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, values: builder.ptrtoint(values[0], _I64)


@define_intrinsic
def get_itemsize(typing_context: Any, pointer: Any) -> Any:
    """Return the size in bytes of the type that `pointer` points to."""
    return types.int64(pointer), lambda *_: _I64(pointer.dtype.bitwidth // 8)


@define_intrinsic
def call_function(typing_context: Any, address: Any, argument_tuple: Any) -> Any:
    """Call the void C function at `address`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = cgutils.unpack_tuple(builder, arguments[1])
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), values)

    return types.void(types.int64, argument_tuple), emit


@define_intrinsic
def copy_16_bytes(typing_context: Any, source: Any, destination: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.raw_memcpy(builder, arguments[1], arguments[0], _I64(16), 1)

    return types.void(source, destination), emit


@define_intrinsic
def prefetch(typing_context: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = (
            builder.bitcast(arguments[0], cgutils.voidptr_t),
            _I32(0),
            _I32(3),
            _I32(1),
        )  # read, high locality, data
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), values)

    return types.void(pointer), emit
