"""Selects the implementation of hard or soft non-maximum suppression. To `torch.compile` it is one operator."""

from typing import Any

import torch
from torch import Tensor

from ..compiler.formula import get_compute_dtype
from ..runtime import preference
from ..runtime.compiled import NUMBA
from ..runtime.custom_ops import OPERATOR
from ..runtime.dispatch import select_backend
from ..utils.errors import BackendError
from .cpu.launcher import run_native_nms
from .nms_request import NmsRequest
from .pairwise import PairwiseFormula
from .tiled_nms import run_tiled_nms, run_tiled_soft_nms


def run_nms(request: NmsRequest) -> list[Tensor]:
    """Return the kept indices by descending score, and for Soft-NMS also their decayed scores."""
    pairwise, operands, scalars, scores, labels, is_soft, _, _ = request
    tensors = (operands[0], scores) if labels is None else (operands[0], scores, labels)
    backend = select_backend(pairwise.formula, tensors)
    if backend is OPERATOR:
        outputs: list[Tensor] = _nms_operator(*pairwise.keys, list(operands), list(scalars), *request[3:])
        return outputs
    if is_soft and backend.runs_triton and scores.is_cuda:  # each kept shape would synchronize with the device
        return [output.to(scores.device) for output in _run_on_cpu(request)]
    if is_soft:
        _check_nonnegative(scores)
    if backend.has_native_kernels and scores.shape[0]:
        try:
            return run_native_nms(request)
        except BackendError as error:
            NUMBA.report_failure(-1, error)
    return run_tiled_soft_nms(request) if is_soft else [run_tiled_nms(request)]


def _run_on_cpu(request: NmsRequest) -> list[Tensor]:
    operands = [operand.to("cpu", get_compute_dtype(request.operands[0])) for operand in request.operands]
    labels = None if request.labels is None else request.labels.cpu()
    with preference.backend("auto"):
        return run_nms(request._replace(operands=operands, scores=request.scores.cpu(), labels=labels))


def _check_nonnegative(scores: Tensor) -> None:
    if scores.shape[0] and (finite_scores := scores.nan_to_num(0, 0, 0)).min().item() < 0:
        index = int(finite_scores.argmin())
        raise ValueError(
            f"scores[{index}] is {float(scores[index]):g}, but Soft-NMS multiplies scores by factors below 1, which "
            "would raise a negative one. Pass probabilities, such as scores.sigmoid(), and -inf for padding"
        )


# Exported programs store these parameters' names. `level` is `threshold`, and `most` is `max_kept`.
@torch.library.custom_op("ioukit::suppress", mutates_args=())
def _nms_operator(
    key: str,
    bounds: str | None,
    operands: list[Tensor],
    scalars: list[float],
    scores: Tensor,
    labels: Tensor | None,
    soft: bool,
    level: float,
    most: int,
) -> list[Tensor]:
    pairwise = PairwiseFormula.from_keys(key, bounds)
    return run_nms(NmsRequest(pairwise, operands, scalars, scores, labels, soft, level, most))


@_nms_operator.register_fake
def _(key: str, bounds: str | None, *arguments: Any) -> list[Tensor]:
    request = NmsRequest(PairwiseFormula.from_keys(key, bounds), *arguments)
    kept_count = torch.library.get_ctx().new_dynamic_size()
    indices, scores = request.scores.new_empty(kept_count, dtype=torch.int64), request.scores.new_empty(kept_count)
    return [indices, scores] if request.is_soft else [indices]
