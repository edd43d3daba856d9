"""Identifies a loss by its values and gradients on fixed pairs of boxes.

A hash of the source would miss imported helpers and data files, and would change with a comment or another kind in the
same module. Fingerprints are stored in `comparison.json`, so the pairs and the projection must not change.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ... import IoULoss, backend, convert, iou
from ..common.loss_spec import LossSpec
from .runs import STOCK_KIND

Fingerprint = list[float]

_PAIR_COUNT = 4096
_PROJECTION_COUNT = 2
_TOLERANCE = 1e-6  # above the rounding differences between machines


def compute_fingerprint(loss: LossSpec, data_format: str) -> Fingerprint:
    """Return the fingerprint of `loss` and of its matcher, on boxes of the family of `data_format`.

    `gain` is not covered: the name of the loss already identifies the values of its options.
    """
    if loss.kind == STOCK_KIND:
        return []
    fmt, options = "xyxy" if data_format == "xyxy" else "cxcywh_rad", dict(loss.options)
    _, matcher, matcher_options = (options.pop(name, None) for name in ("gain", "matcher", "matcher_options"))
    fingerprint = _project_outputs(IoULoss(loss.kind, fmt=fmt, reduction="none", **options), fmt)
    if matcher:
        fingerprint += _project_outputs(partial(iou, kind=matcher, fmt=fmt, **matcher_options or {}), fmt)
    return fingerprint


def is_same_loss(first: Fingerprint, second: Fingerprint) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=_TOLERANCE)


@backend("eager")
def _project_outputs(function: Callable[[Tensor, Tensor], Tensor], fmt: str) -> Fingerprint:
    """Return random projections of the values and gradients of `function` on the fixed pairs in the format `fmt`."""
    rng = np.random.RandomState(0)  # unlike the other generators, its stream is the same in every release
    pred, target = _sample_pairs(rng, fmt)
    with torch.random.fork_rng(devices=[]):  # a custom kind may draw random numbers
        torch.default_generator.manual_seed(0)
        values = function(pred.requires_grad_(), target)
    (gradients,) = torch.autograd.grad(values.sum() + 0 * pred.sum(), pred)  # a kind may not depend on pred
    # asinh keeps large outputs from hiding small ones in the sum.
    outputs = torch.cat([values.detach(), gradients.flatten()]).nan_to_num(nan=-1e300).asinh().numpy()
    return [float(rng.standard_normal(len(outputs)) @ outputs) for _ in range(_PROJECTION_COUNT)]


def _sample_pairs(rng: np.random.RandomState, fmt: str) -> list[Tensor]:
    """Return predictions and targets, from normalized to very large in size, and from almost identical to distant."""
    scales = 10 ** rng.uniform(-3, 4, (_PAIR_COUNT, 1))
    sizes = scales * 10 ** rng.uniform(-1, 1, (_PAIR_COUNT, 2))
    centers = scales * rng.uniform(0, 10, (_PAIR_COUNT, 2))
    angles = rng.uniform(-np.pi, np.pi, (_PAIR_COUNT, 1))
    noise = 10 ** rng.uniform(-3, 1, (_PAIR_COUNT, 1)) * rng.standard_normal((_PAIR_COUNT, 5))
    pred = [centers + sizes * noise[:, :2], sizes * np.exp(noise[:, 2:4].clip(-3, 3)), angles + noise[:, 4:]]
    operands = [torch.from_numpy(np.hstack(components)) for components in (pred, [centers, sizes, angles])]
    return [convert(boxes[:, :4], "cxcywh", "xyxy") for boxes in operands] if fmt == "xyxy" else operands
