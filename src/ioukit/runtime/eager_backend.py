"""The backend that runs a formula as plain PyTorch operations, on any device."""

from contextlib import nullcontext
from itertools import compress

import torch
from torch import Tensor

from . import chunked
from .backend import LaunchRequest
from .thread_pool import submit


class EagerBackend:
    """The reference `Backend`, and the fallback of the others."""

    name = "eager"
    is_differentiable = supports_multiple_outputs = True
    bypasses_dispatcher = fuses_sum_gradient = accepts_half_precision = has_native_kernels = runs_triton = False

    def launch(self, request: LaunchRequest) -> list[Tensor]:
        if not request.needs_grad:
            return _evaluate(request)
        # Only a fallback asks for gradients, from inside an operator, where the calling thread has autograd disabled.
        first = request.operands[0]
        stream = torch.cuda.current_stream(first.device) if first.is_cuda else None
        return submit(lambda: _compute_gradients(request, stream)).result()


EAGER = EagerBackend()


def _evaluate(request: LaunchRequest) -> list[Tensor]:
    if request.reduce_sum:
        return chunked.evaluate_sum(request.formula, request.operands, request.scalars, request.divisor)
    return [chunked.evaluate(request.formula, request.operands, request.scalars, request.output_shape)]


def _compute_gradients(request: LaunchRequest, stream: torch.cuda.Stream | None) -> list[Tensor]:
    # The caller may be autograd's thread for this GPU, which a multithreaded backward pass would deadlock on.
    with torch.cuda.stream(stream) if stream else nullcontext(), torch.autograd.set_multithreading_enabled(False):
        operands = [operand.detach() for operand in request.operands]
        leaves = [operand.requires_grad_() for operand in compress(operands, request.needs_grad)]
        (output,) = _evaluate(request._replace(operands=operands))
        grad_output = None if request.grad_output is None else (request.grad_output / request.divisor).expand_as(output)
        gradients = [x.contiguous() for x in torch.autograd.grad(output, leaves, grad_output, materialize_grads=True)]
        return [*gradients, output.detach()] if request.reduce_sum else gradients
