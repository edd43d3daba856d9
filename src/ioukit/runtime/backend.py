"""The interface between a caller and the backend that runs its formula."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..compiler.formula import Formula
from ..compiler.layout import Shape


class LaunchRequest(NamedTuple):
    """One run of `formula` over the broadcast batch shape of `operands`.

    | `reduce_sum` | `needs_grad` | Outputs |
    |---|---|---|
    | False | Empty | The values, reduced by `sum_to_size(output_shape)` if that is not None |
    | False | Given | The flagged operands' gradients for `grad_output / divisor` |
    | True | Empty | The sum of each result, divided by `divisor` |
    | True | Given | The flagged operands' gradients, and then the sum. Requires `Backend.fuses_sum_gradient` |
    """

    formula: Formula
    operands: Sequence[Tensor]  # on one device, and of one dtype unless the backend `accepts_half_precision`
    scalars: Sequence[float]
    needs_grad: tuple[bool, ...] = ()  # one flag per operand
    reduce_sum: bool = False
    divisor: int = 1
    output_shape: Shape | None = None
    grad_output: Tensor | None = None

    def get_kernel_inputs(self) -> tuple[Sequence[Tensor], Sequence[float]]:
        """Return the operands and scalars as a kernel takes them.

        `grad_output`, if not None, follows the operands. `divisor` follows the scalars in that case or if `reduce_sum`.
        """
        if self.grad_output is not None:
            return (*self.operands, self.grad_output), (*self.scalars, self.divisor)
        return self.operands, (*self.scalars, self.divisor) if self.reduce_sum else self.scalars


class Backend(Protocol):
    """Runs launch requests. Callers test its capabilities, never its name."""

    name: str
    is_differentiable: bool  # whether autograd records `launch` by itself
    bypasses_dispatcher: bool  # whether `launch` reads tensor memory directly, and so takes only plain tensors
    fuses_sum_gradient: bool  # whether one launch on the CPU can return both a sum and its gradients
    supports_multiple_outputs: bool  # whether it returns several results per element
    accepts_half_precision: bool  # whether float16, bfloat16 and bool operands need no cast
    has_native_kernels: bool  # whether native search code can call its kernels through a function pointer
    runs_triton: bool  # whether hand-written Triton kernels can run on its tensors

    def launch(self, request: LaunchRequest) -> list[Tensor]: ...


class SelfLaunchingFormula(Formula):
    """A formula that can do better than one dense kernel, such as a matrix that skips distant pairs.

    It lets `search` specialize a launch without `runtime` importing it.
    """

    def launch(self, backend: Backend, request: LaunchRequest) -> list[Tensor]:
        """Return the outputs of `request` on a backend that `has_native_kernels`."""
        raise NotImplementedError
