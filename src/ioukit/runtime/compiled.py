"""The backends that compile kernels, and their fallback to eager where they cannot run."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ..compiler.formula import Components, Formula, ItemShape
from ..utils.errors import BackendError, raise_as_backend_error
from ..utils.torch_compat import MISSING_APIS
from .backend import LaunchRequest, SelfLaunchingFormula
from .cpu import launcher as cpu_launcher
from .eager_backend import EAGER
from .gpu import launcher as gpu_launcher
from .preference import get_requested_name
from .thread_pool import submit


@dataclass(eq=False)
class CompiledBackend:
    """A `Backend` that is probed once per device, and falls back to eager if that or a later compile fails."""

    name: str
    launch_kernel: Callable[[LaunchRequest], list[Tensor]]
    fuses_sum_gradient: bool = False
    supports_multiple_outputs: bool = False
    accepts_half_precision: bool = False
    has_native_kernels: bool = False
    runs_triton: bool = False
    is_differentiable: bool = False
    bypasses_dispatcher: bool = True
    failures: dict[int, str | None] = field(default_factory=dict)  # by device index: the cause, or None if it works
    has_warned: bool = False

    def launch(self, request: LaunchRequest) -> list[Tensor]:
        try:
            if self.has_native_kernels and isinstance(request.formula, SelfLaunchingFormula):
                return request.formula.launch(self, request)
            return self.launch_kernel(request)
        except BackendError as error:  # the probe's kernel may have come from a cache, and so proved no compiler
            self.report_failure(request.operands[0].get_device(), error)
        return EAGER.launch(request)

    def is_usable(self, device_index: int) -> bool:
        """Return whether it runs on that GPU, or on the CPU for -1. The first call probes it."""
        if device_index not in self.failures:
            if device_index >= 0 and not _can_synchronize():
                return True
            # A worker thread has none of the caller's dispatch modes, autocast or grad mode.
            self.failures[device_index] = submit(partial(self._probe, device_index)).result()
        if (cause := self.failures[device_index]) is not None:
            self.report_failure(device_index, cause)
        return cause is None

    def report_failure(self, device_index: int, cause: BackendError | str) -> None:
        """Disable it on that device. Raise `BackendError` if this thread requested it by name, or else warn once."""
        self.failures[device_index] = str(cause)
        if get_requested_name() == self.name:
            raise BackendError(f"the backend {self.name!r} cannot run: {cause}")
        if not self.has_warned:
            self.has_warned = True
            message = f"ioukit falls back to the slower backend 'eager', because {self.name!r} cannot run: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    @contextmanager
    def fall_back_on_failure(self, device_index: int) -> Iterator[None]:
        """Pass a `BackendError` to `report_failure`, so that the code after the context runs as the fallback."""
        try:
            yield
        except BackendError as error:
            self.report_failure(device_index, error)

    def _probe(self, device_index: int) -> str | None:
        """Return why one small kernel does not run or disagrees with eager, or None if it works."""
        if MISSING_APIS:
            return f"PyTorch {torch.__version__} lacks {', '.join(MISSING_APIS)}"
        operand = torch.arange(300, dtype=torch.float32, device="cpu").view(-1, 2)
        request = LaunchRequest(_ProbeFormula(), [operand], (99.0,))
        (expected,) = EAGER.launch(request)
        try:
            with raise_as_backend_error():
                request = request if device_index < 0 else request._replace(operands=[operand.cuda(device_index)])
                for _ in range(2):  # on a GPU, later launches bypass Triton's dispatch
                    if not torch.allclose(self.launch_kernel(request)[0].cpu(), expected):
                        return "its test kernel disagrees with eager"
        except BackendError as error:
            return str(error)
        return None


NUMBA = CompiledBackend(
    "numba", cpu_launcher.launch, fuses_sum_gradient=True, supports_multiple_outputs=True, has_native_kernels=True
)
TRITON = CompiledBackend("triton", gpu_launcher.launch, accepts_half_precision=True, runs_triton=True)


@dataclass(frozen=True)
class _ProbeFormula(Formula):
    @property
    def name(self) -> str:
        return "the backend's self-test"

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return ((2,),)

    @property
    def scalar_count(self) -> int:
        return 1

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        ((x, y),) = operands
        return (torch.where(x < scalars[0], x / y, y),)


def _can_synchronize() -> bool:
    return not (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode())
