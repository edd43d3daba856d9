"""Restores the running mean of the original forward pass when activation checkpointing recomputes a loss.

A recomputed call is identified by its batch statistic, which works under any implementation of checkpointing. Calls
with equal statistics are distinguished by their order in the autograd graph.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.torch_compat import (
    get_current_node,
    get_current_sequence_number,
    get_graph_task_id,
    get_next_sequence_number,
    get_saved_tensors_hooks,
    is_transforming,
)

MAX_PENDING_CALLS = 1024


def is_recomputing() -> bool:
    """Return whether this thread is inside a backward pass."""
    return get_current_node() is not None


def may_be_recomputed() -> bool:
    """Return whether this could be a checkpoint's forward pass: a reentrant one disables grad, the other sets hooks."""
    if torch.is_inference_mode_enabled():
        return False
    return not torch.is_grad_enabled() or get_saved_tensors_hooks(True) is not None


class _Call(NamedTuple):
    sequence_number: int  # of its first autograd node
    region: weakref.ref[Any] | None  # the unpack hook of its non-reentrant checkpoint, freed with the graph
    statistic: Tensor
    mean: Tensor


class _MeanHistory:
    """The recent calls that may be recomputed, of all modules: a compiled graph does not know its module."""

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque(maxlen=MAX_PENDING_CALLS)
        self._recomputation: tuple[int, int] | None = None
        self._recomputed_count = 0

    def record(self, statistic: Tensor, mean: Tensor) -> None:
        """Record that the call with the batch `statistic` used `mean`."""
        if type(mean) is not Tensor or is_transforming():  # a fake or wrapped tensor would break later lookups
            return
        hooks = get_saved_tensors_hooks(True)
        # Inside a compiled graph, the call's autograd node exists already.
        has_node = hooks is not None and not torch.is_grad_enabled()
        region = None if hooks is None else weakref.ref(hooks[1])
        self._calls.append(_Call(get_next_sequence_number() - has_node, region, statistic, mean))

    def find_mean(self, statistic: Tensor, default: Tensor) -> Tensor:
        """Return the mean recorded with the nearest `statistic`, or else `default`. It does not synchronize a GPU."""
        calls = [x for x in tuple(self._calls) if x.mean.device == default.device and (x.region is None or x.region())]
        if not calls:
            return default.clone()
        expected_index = self._predict_index(calls)
        calls = [calls[i] for i in sorted(range(len(calls)), key=lambda i: abs(i - expected_index))]
        distances = (torch.stack([call.statistic for call in calls]) - statistic).abs().sum(1)
        return torch.stack([call.mean for call in calls]).take(distances.argmin()).to(default.dtype)

    def _predict_index(self, calls: list[_Call]) -> int:
        """Return the index in `calls` of the call that is being recomputed, judging by the current autograd node.

        A reentrant checkpoint's node precedes its calls. In a non-reentrant one, a node within the region starts the
        recomputation.
        """
        node_number = get_current_sequence_number()
        recomputation = get_graph_task_id(), node_number
        self._recomputed_count = self._recomputed_count + 1 if recomputation == self._recomputation else 0
        self._recomputation = recomputation
        first_index = sum(call.sequence_number <= node_number for call in calls)
        if first_index and get_saved_tensors_hooks(True) is not None:
            region = calls[first_index - 1].region
            while first_index and calls[first_index - 1].region is region is not None:
                first_index -= 1
        return first_index + self._recomputed_count


history = _MeanHistory()


# A CUDA graph would replay neither the lookup nor the recording.
@torch.library.custom_op("ioukit::select_mean", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def select_mean(statistic: Tensor, previous: Tensor, updated: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means to use and to store. A compiled graph learns only at run time whether it is recomputed."""
    if is_recomputing():
        return history.find_mean(statistic, previous), previous.clone()
    if may_be_recomputed():
        history.record(statistic.clone(), updated.clone())  # the graph reuses its buffers
    return updated.clone(), updated.clone()


@select_mean.register_fake
def _(statistic: Tensor, previous: Tensor, updated: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(updated), torch.empty_like(updated)
