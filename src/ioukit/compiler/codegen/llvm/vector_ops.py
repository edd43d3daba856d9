"""Lowers the IR's element-wise operations to LLVM vector instructions."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from llvmlite import ir

from ....utils.numba_compat import cgutils
from ...ir import COMPARISONS, Node, Op

Value = Any  # llvmlite has no annotations

I32, I64, F64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()
LLVM_TYPES = {
    torch.float32: ir.FloatType(),
    torch.float64: F64,
    torch.int32: I32,
    torch.int64: I64,
    torch.bool: ir.IntType(1),
}
_COMPARISON_SYMBOLS = {Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<=", Op.GT: ">", Op.GE: ">="}
_FLOAT_INSTRUCTIONS = {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv", Op.NEG: "fneg"}
_FLOAT_INTRINSICS = {Op.ABS: "fabs", Op.SQRT: "sqrt", Op.FLOOR: "floor", Op.ROUND: "rint"}
_INTEGER_INSTRUCTIONS = {
    Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.NEG: "neg",
    Op.BITWISE_AND: "and_", Op.BITWISE_OR: "or_", Op.BITWISE_XOR: "xor", Op.BITWISE_NOT: "not_",
    Op.BITWISE_LEFT_SHIFT: "shl", Op.BITWISE_RIGHT_SHIFT: "ashr",
}  # fmt: skip


class VectorBuilder:
    """Emits operations on vectors of `lane_count` elements. Shuffles are cheap within `segment_bytes` of a register.

    No node has fast-math flags, so arithmetic rounds as in eager PyTorch and both break ties in the same way.
    """

    def __init__(self, builder: Value, lane_count: int, segment_bytes: int) -> None:
        self.builder, self.lane_count, self.segment_bytes = builder, lane_count, segment_bytes

    def emit_operation(self, node: Node, inputs: Sequence[Value]) -> Value:
        """Return the value of a constant or element-wise `node`, given the values of its `inputs`."""
        builder, op, element_type = self.builder, node.op, LLVM_TYPES[node.dtype]
        if op is Op.CONSTANT:
            return self.make_constant(element_type, node.value)
        if op is Op.CAST:
            return self.cast(inputs[0], element_type)
        if op is Op.BITCAST:
            return builder.bitcast(inputs[0], ir.VectorType(element_type, self.lane_count))
        if op is Op.WHERE:
            return builder.select(*inputs)
        if op in COMPARISONS:
            return self.compare(_COMPARISON_SYMBOLS[op], *inputs)
        if op in (Op.MAXIMUM, Op.MINIMUM):
            x, y = inputs  # this becomes one instruction, which propagates a NaN in x but not one in y
            if isinstance(y, ir.Constant) and node.dtype.is_floating_point:  # unfenced, a bound of 0 would take two
                y = self.call_intrinsic("arithmetic.fence", y.type, y.type, y)
            return builder.select(self.compare("<" if op is Op.MAXIMUM else ">", x, y), y, x)
        if not node.dtype.is_floating_point:
            return getattr(builder, _INTEGER_INSTRUCTIONS[op])(*inputs)
        if op is Op.ADDCMUL:
            return self.call_intrinsic("fmuladd", inputs[0].type, inputs[0].type, *inputs[1:], inputs[0])
        if op in _FLOAT_INTRINSICS:
            return self.call_intrinsic(_FLOAT_INTRINSICS[op], inputs[0].type, inputs[0].type, *inputs)
        return getattr(builder, _FLOAT_INSTRUCTIONS[op])(*inputs)

    def compare(self, symbol: str, x: Value, y: Value) -> Value:
        """Return the mask `x <symbol> y`. If either is NaN, only `!=` is true."""
        if isinstance(x.type.element, ir.IntType):
            return (self.builder.icmp_signed if x.type.element.width > 1 else self.builder.icmp_unsigned)(symbol, x, y)
        return (self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered)(symbol, x, y)

    def cast(self, x: Value, target_type: Value) -> Value:
        """Return `x` with its elements converted to `target_type`."""
        builder, source_type, bool_type = self.builder, x.type.element, LLVM_TYPES[torch.bool]
        convert: Callable[..., Value]
        if source_type == target_type:
            return x
        if target_type == bool_type:
            return self.compare("!=", x, self.make_constant(source_type, 0))
        if source_type == bool_type:
            return builder.select(x, self.make_constant(target_type, 1), self.make_constant(target_type, 0))
        if isinstance(source_type, ir.IntType) and isinstance(target_type, ir.IntType):
            convert = builder.sext if target_type == I64 else builder.trunc
        elif isinstance(source_type, ir.IntType) or isinstance(target_type, ir.IntType):
            convert = builder.fptosi if isinstance(target_type, ir.IntType) else builder.sitofp
        else:
            convert = builder.fpext if target_type == F64 else builder.fptrunc
        return convert(x, ir.VectorType(target_type, self.lane_count))

    def shuffle(self, x: Value, y: Value, indices: Sequence[int]) -> Value:
        """Return the elements at `indices` of the concatenation of `x` and `y`."""
        return self.builder.shuffle_vector(x, y, ir.VectorType(I32, len(indices))(list(indices)))

    def splat(self, scalar: Value) -> Value:
        """Return a vector with `scalar` in every lane."""
        vector = self.builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
        return self.shuffle(vector, vector, [0] * self.lane_count)

    def make_constant(self, element_type: Value, value: float) -> Value:
        return ir.VectorType(element_type, self.lane_count)([element_type(value)] * self.lane_count)

    def load_slot(self, pointer: Value, dtype: torch.dtype) -> Value:
        """Return the vector of `dtype` that `store_slot` wrote to `pointer`."""
        value = self.builder.load(pointer, align=4)
        return self.compare("<", value, value.type(None)) if dtype == torch.bool else value

    def store_slot(self, value: Value, pointer: Value) -> None:
        """Store `value` to `pointer`. A boolean is sign-extended to a full lane, because packing bits is slow."""
        self.builder.store(self.builder.sext(value, pointer.type.pointee), pointer, align=4)

    def min_index(self, x: Value, y: Value) -> Value:
        """Return the smaller of two scalar integers."""
        return self.builder.select(self.builder.icmp_signed("<", x, y), x, y)

    def offset_pointer(self, pointer: Value, offset: Value) -> Value:
        """Return `pointer` advanced by `offset` elements, which may be an int."""
        return self.builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])

    def scale_index(self, index: Value, factor: int) -> Value:
        """Return `index * factor` as an int64, where `index` may be an int."""
        return I64(index * factor) if isinstance(index, int) else self.builder.mul(index, I64(factor))

    def is_full_block(self, valid_count: Value) -> Value:
        return self.builder.icmp_signed(">=", valid_count, I64(self.lane_count))

    def mask_lanes(self, x: Value, valid_count: Value) -> Value:
        """Return `x` with zeros after the first `valid_count` lanes."""
        builder, lanes = self.builder, ir.VectorType(I32, self.lane_count)(list(range(self.lane_count)))
        limit = builder.trunc(builder.select(self.is_full_block(valid_count), I64(self.lane_count), valid_count), I32)
        return builder.select(self.compare("<", lanes, self.splat(limit)), x, x.type(None))

    def reduce_all(self, masks: Sequence[Value]) -> Value:
        """Return whether all `masks` are true in every lane."""
        mask = reduce(self.builder.and_, masks, self.make_constant(LLVM_TYPES[torch.bool], 1))
        return self.call_intrinsic("vector.reduce.and", mask.type, mask.type.element, mask)

    def reduce_sum(self, initial_value: Value, x: Value) -> Value:
        """Return the scalar `initial_value` plus the lanes of `x`, added in any order."""
        total = self.call_intrinsic("vector.reduce.fadd", x.type, initial_value.type, initial_value, x)
        total.fastmath.add("reassoc")
        return total

    def call_intrinsic(self, name: str, vector_type: Value, return_type: Value, *arguments: Value) -> Value:
        """Return the result of the overload of `llvm.<name>` for `vector_type`."""
        name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)
