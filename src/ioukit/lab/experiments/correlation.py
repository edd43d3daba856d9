"""The correlation of each kind's similarity with the exact IoU."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ... import backend, get_format_info, iou, list_formats, list_kinds
from ..common.loss_spec import KindsArgument, LossSpec, parse_losses
from ..common.random_shapes import sample_shape_pairs
from ..common.result import Summary, Table, check_range, make_generator, track_progress

MAX_PAIR_COUNT = 100_000

_MAX_NOISE_STD = 0.6
_STATELESS_EQUIVALENTS = {"wiou-v2": "wiou-v1", "wiou-v3": "wiou-v1"}  # the versions differ only in their weights


@dataclass
class Scatter:
    """The exact IoU and one kind's similarity for each pair in one format."""

    loss: LossSpec
    fmt: str
    exact_iou: NDArray[Any]
    similarity: NDArray[Any]

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The correlation coefficients, which are NaN if either variable is constant, and the mean absolute error."""
        from scipy import stats  # slow to import

        samples = self.exact_iou, self.similarity
        overlapping_samples = [values[self.exact_iou > 0] for values in samples]  # disjoint pairs all tie at IoU 0
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return {
                "spearman": float(stats.spearmanr(*samples).statistic),
                "kendall": float(stats.kendalltau(*samples).statistic),
                "pearson": float(stats.pearsonr(*samples).statistic),
                "spearman_overlapping": float(stats.spearmanr(*overlapping_samples).statistic),
                "mean_gap": float(np.abs(self.similarity - self.exact_iou).mean()),
            }


@dataclass
class Correlation:
    """The result of `correlate`."""

    scatters: list[Scatter]
    is_random: bool  # False if the caller supplied the pairs

    def describe(self) -> str:
        source = "random pairs of each format" if self.is_random else "supplied pairs"
        return f"Each kind's similarity against the exact IoU, on {len(self.scatters[0].exact_iou):,} {source}"

    def summary(self) -> Summary:
        summary: Summary = {}
        for scatter in self.scatters:
            summary.setdefault(scatter.loss.name, {})[scatter.fmt] = scatter.metrics
        return summary

    def tables(self) -> dict[str, Table]:
        tables: dict[str, dict[str, NDArray[Any]]] = {}
        for scatter in self.scatters:
            tables.setdefault(scatter.fmt, {"exact IoU": scatter.exact_iou})[scatter.loss.name] = scatter.similarity
        return {**tables}


@backend("eager")  # too few pairs to amortize compiling a kernel per kind and format
def correlate(
    kinds: KindsArgument | None = None,
    *,
    fmt: str | None = None,
    pairs: tuple[ArrayLike, ArrayLike] | None = None,
    count: int = 2000,
    seed: int = 0,
) -> Correlation:
    """Return each kind's similarities and their correlation with the exact IoU.

    Args:
        kinds: Such as `"mgiou,probiou"`. The default is every kind without a required option, on the formats that it
            supports.
        fmt: The format of the pairs. The default is every format that has an exact IoU.
        pairs: Predictions and their targets, in `fmt`. The default is random pairs, from identical to disjoint.
        count: The number of random pairs per format.
        seed: The seed of the random pairs.
    """
    check_range("count", count, 2, MAX_PAIR_COUNT)
    if pairs is not None and fmt is None:
        raise ValueError("pairs requires fmt, such as fmt='xyxy'")
    formats = _select_formats(fmt)
    losses = _list_default_losses(formats) if kinds is None else parse_losses(kinds)
    supported_formats = {loss.name: loss.filter_formats(formats) for loss in losses}
    scatters = []
    for fmt in track_progress(formats, "formats"):
        if pairs is None:
            generator = make_generator(seed)  # per format, so that its pairs do not depend on the other formats
            pred, target = sample_shape_pairs(fmt, torch.rand(count, generator=generator) * _MAX_NOISE_STD, generator)
        else:
            pred, target = _validate_pairs(pairs, fmt)
        exact_iou = iou(pred, target, fmt=fmt).flatten().numpy()
        for loss in losses:
            if fmt in supported_formats[loss.name]:
                scatters.append(Scatter(loss, fmt, exact_iou, _compute_similarity(loss, pred, target, fmt)))
    return Correlation(scatters, is_random=pairs is None)


def _select_formats(fmt: str | None) -> list[str]:
    exact_formats = [name for name in list_formats() if get_format_info(name).has_exact_iou]
    if not fmt:
        return exact_formats
    if (name := get_format_info(fmt).name) not in exact_formats:
        raise ValueError(f"fmt {fmt!r} has no exact IoU to compare with; choose from {', '.join(exact_formats)}")
    return [name]


def _list_default_losses(formats: list[str]) -> list[LossSpec]:
    losses = (LossSpec(kind, {}, kind) for kind in list_kinds() if kind not in ("iou", *_STATELESS_EQUIVALENTS))
    return [loss for loss in losses if any(map(loss.supports_format, formats))]


def _validate_pairs(pairs: tuple[ArrayLike, ArrayLike], fmt: str) -> tuple[Tensor, Tensor]:
    pred, target = (torch.as_tensor(shapes, dtype=torch.float64).detach().cpu() for shapes in pairs)
    exact_iou = iou(pred, target, fmt=fmt)
    if exact_iou.numel() < 2 or exact_iou.isnan().any():
        raise ValueError("a correlation requires at least 2 pairs, and all their coordinates must be finite")
    if (iou(target, target, fmt=fmt) == 0).double().mean() > 0.5:
        raise ValueError(f"read as {fmt}, most targets are empty; check the format and the order of the columns")
    return pred, target


def _compute_similarity(loss: LossSpec, pred: Tensor, target: Tensor, fmt: str) -> NDArray[Any]:
    kind, options = loss.kind, loss.options
    if kind in _STATELESS_EQUIVALENTS:
        kind = _STATELESS_EQUIVALENTS[kind]
        options = {name: value for name, value in options.items() if name in ("inner", "focaler", "n")}
    return iou(pred, target, kind, fmt=fmt, **options).flatten().numpy()
