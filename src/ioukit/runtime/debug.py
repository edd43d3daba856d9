"""Prints each kernel's IR and generated code to standard error under `IOUKIT_DEBUG=ir`."""

import os
import sys

from ..compiler.ir import KernelSpec
from ..utils.lookup import look_up


def is_ir_debugging() -> bool:
    return look_up({"ir": True}, value, "IOUKIT_DEBUG") if (value := os.environ.get("IOUKIT_DEBUG")) else False


def print_listing(title: str, spec: KernelSpec, text: str) -> None:
    options = f"{spec.dtype}, reduce_sum={spec.reduce_sum}, grad_operand_indices={spec.grad_operand_indices}"
    print(f"=== {title} of {spec.formula.name} ({options})\n{text}", file=sys.stderr)
