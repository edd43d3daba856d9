"""Traces a formula for ONNX, which has `Exp`, `Log`, `Sin` and `Cos` but cannot reinterpret a float's bits."""

from collections.abc import Sequence
from typing import Any

import torch

from ..compiler.ir import Graph, KernelSpec, Op
from ..compiler.tracer import Tracer, trace_kernel
from ..runtime.thread_pool import submit

# `atan` stays a polynomial, because ONNX Runtime has no float64 `Atan`.
_NATIVE_FUNCTIONS = {op.value: op for op in (Op.EXP, Op.LOG, Op.SIN, Op.COS)}


def trace_for_onnx(spec: KernelSpec) -> Graph:
    return submit(lambda: trace_kernel(spec, _OnnxTracer())).result()


class _OnnxTracer(Tracer):
    def add_elementwise(self, op: Op, dtype: torch.dtype, inputs: Sequence[int]) -> int:
        """Replace the two uses of a float's bits: `compute_unit`'s masked exponent, and `atan2`'s sign."""
        if op is Op.BITCAST and (source := self._match_inputs(inputs[0], Op.BITWISE_AND, Op.BITWISE_NOT, Op.BITCAST)):
            return super().add_elementwise(Op.INVERT_EXPONENT, dtype, source)
        if op is Op.LT and (source := self._match_inputs(inputs[0], Op.BITCAST)):
            return super().add_elementwise(Op.SIGNBIT, dtype, source)
        return super().add_elementwise(op, dtype, inputs)

    def _match_inputs(self, node_id: int, *ops: Op) -> Sequence[int]:
        """Follow first inputs from `node_id`. If the nodes have `ops`, return the last one's inputs, or else none."""
        inputs: Sequence[int] = (node_id,)
        for op in ops:
            if self.nodes[inputs[0]].op is not op:
                return ()
            inputs = self.nodes[inputs[0]].inputs
        return inputs

    def _lower_operator(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
        if name in _NATIVE_FUNCTIONS:
            return self.add_elementwise(
                _NATIVE_FUNCTIONS[name], result.dtype, [self.get_node_id(args[0], result.dtype)]
            )
        return super()._lower_operator(name, args, kwargs, result)
