"""Non-maximum suppression (NMS) and Soft-NMS."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Annotated, Any, Literal, overload

import torch
from numpy.typing import NDArray
from torch import Tensor

from .compiler.formula import Components, Formula, ItemShape
from .frontend.arguments import ArrayLike, convert_to_input_type, prepare_scored_shapes
from .frontend.config import CallConfig, get_call_config
from .frontend.culling import select_bounds
from .frontend.declared_formats import resolve_format
from .frontend.labels import encode_labels
from .kinds.options import Constraint, NonNegative, Option, Positive
from .kinds.shadowing import reject_shadowed_options
from .search.nms import run_nms
from .search.nms_request import NmsRequest
from .search.pairwise import PairwiseFormula
from .utils.static_arguments import bypass_cache_if_compiling, make_hashable, specialize_scalars

_THRESHOLD = Option("threshold", 0.0, Annotated[Any, Constraint("a number from -1 to 1", lambda x: abs(x) <= 1)])
_METHOD = Option("method", "gaussian", Literal["gaussian", "linear"])
_SIGMA, _MIN_SCORE = Option("sigma", 0.0, Positive), Option("min_score", 0.0, NonNegative)
_NO_LIMIT = 2**62  # as `max_kept`


@overload
def nms(
    shapes: Tensor,
    scores: Tensor | ArrayLike,
    threshold: float,
    *,
    fmt: str | None = ...,
    labels: Tensor | ArrayLike | None = ...,
    kind: str = ...,
    max_kept: int | None = ...,
    **options: Any,
) -> Tensor: ...
@overload
def nms(
    shapes: ArrayLike,
    scores: ArrayLike,
    threshold: float,
    *,
    fmt: str | None = ...,
    labels: ArrayLike | None = ...,
    kind: str = ...,
    max_kept: int | None = ...,
    **options: Any,
) -> NDArray[Any]: ...
@reject_shadowed_options
def nms(
    shapes: Any,
    scores: Any,
    threshold: float,
    *,
    fmt: str | None = None,
    labels: Any = None,
    kind: str = "iou",
    max_kept: int | None = None,
    **options: Any,
) -> Any:
    """Return the indices of the shapes that greedy non-maximum suppression (NMS) keeps, by descending score.

    This is torchvision's `nms` and, with `labels`, its `batched_nms`, for any kind and format: rotated NMS, polygon
    NMS, 3-D NMS or DIoU-NMS. Of equal scores, the lower index ranks first.

    Args:
        shapes: One list of N shapes, such as boxes `(N, 4)` or polygons `(N, V, 2)`.
        scores: The confidence scores, `(N,)`. NaN ranks highest, and -inf marks padding, which is never kept.
        threshold: The IoU threshold. A shape is suppressed if its similarity to a kept shape exceeds it.
        fmt: The coordinate format, such as `"cxcywh_rad"`: one of `list_formats()`. The default is the format of
            torchvision `BoundingBoxes`, and `"xyxy"` for any other input.
        labels: The classes as numbers or strings, `(N,)`. Shapes with different labels never suppress each other.
            The default is class-agnostic NMS.
        kind: The IoU variant, such as `"diou"` for DIoU-NMS. An asymmetric kind gets the candidate first and the
            kept shape second.
        max_kept: The maximum number of indices to return, over all labels.
        **options: The kind's options, as for `iou`.

    Returns:
        A 1-D int64 tensor of indices into `shapes`, or a NumPy array if no argument is a tensor.

    Examples:
        >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [8, 8, 9, 9]])
        >>> ioukit.nms(boxes, torch.tensor([0.8, 0.9, 0.7]), 0.5)
        tensor([1, 2])
    """
    fmt, (shapes,) = resolve_format(fmt, shapes)
    config = get_call_config(kind, fmt, options)
    pairwise, scalars, threshold = bypass_cache_if_compiling(_configure_hard_nms)(config, make_hashable(threshold))
    (kept_indices,) = _suppress_shapes(config, pairwise, scalars, shapes, scores, labels, False, threshold, max_kept)
    return convert_to_input_type(kept_indices, shapes, scores, labels)


@reject_shadowed_options
def soft_nms(
    shapes: Tensor | ArrayLike,
    scores: Tensor | ArrayLike,
    method: str = "gaussian",
    *,
    sigma: float | None = None,
    threshold: float | None = None,
    min_score: float = 0.001,
    fmt: str | None = None,
    labels: Tensor | ArrayLike | None = None,
    kind: str = "iou",
    max_kept: int | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Return the indices that Soft-NMS (Bodla et al., 2017) keeps and their decayed scores, by descending score.

    Each kept shape decays the score of every remaining candidate according to their similarity `s`, where `nms`
    would remove the candidate.

    Args:
        shapes: One list of N shapes, such as boxes `(N, 4)` or polygons `(N, V, 2)`.
        scores: The confidence scores, `(N,)`. They must be non-negative, except for -inf, which marks padding.
        method: `"gaussian"` multiplies a score by `exp(-s² / sigma)`, and `"linear"` by `1 - s` if `s` exceeds
            `threshold`. A negative `s` counts as 0.
        sigma: For `"gaussian"` only. A lower value decays scores more strongly. The default is 0.5.
        threshold: For `"linear"` only. A similarity up to this leaves the score unchanged. The default is 0.3.
        min_score: A candidate is removed once its score no longer exceeds this.
        fmt: The coordinate format, as for `nms`.
        labels: The classes, as for `nms`.
        kind: The IoU variant, as for `nms`.
        max_kept: The maximum number of indices to return, over all labels.
        **options: The kind's options, as for `iou`.

    Returns:
        The int64 indices into `shapes`.
        The decayed scores of those shapes. Both results are NumPy arrays if no argument is a tensor.

    Examples:
        >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [8, 8, 9, 9]])
        >>> ioukit.soft_nms(boxes, torch.tensor([0.8, 0.9, 0.7]), "linear")
        (tensor([1, 2, 0]), tensor([0.9000, 0.7000, 0.2000]))
    """
    fmt, (shapes,) = resolve_format(fmt, shapes)
    config, is_linear = get_call_config(kind, fmt, options), _METHOD.validate_value(method) == "linear"
    if (sigma if is_linear else threshold) is not None:
        unused, other_method = ("sigma", "gaussian") if is_linear else ("threshold", "linear")
        raise ValueError(f"{unused} has no effect under method={method!r}; omit it, or pass method={other_method!r}")
    sigma = _validate_number(_SIGMA, 0.5 if sigma is None else sigma)
    threshold = _validate_number(_THRESHOLD, 0.3 if threshold is None else threshold)
    bounds, cutoff_scalars = select_bounds(config, max(threshold, 0) if is_linear else 0)
    pairwise = PairwiseFormula(_DecayFormula(config.similarity_without_target_check, is_linear), bounds)
    scalars = *config.scalars, threshold if is_linear else sigma, *cutoff_scalars
    min_score = _validate_number(_MIN_SCORE, min_score)
    outputs = _suppress_shapes(config, pairwise, scalars, shapes, scores, labels, True, min_score, max_kept)
    kept_indices, decayed_scores = (convert_to_input_type(output, shapes, scores, labels) for output in outputs)
    return kept_indices, decayed_scores


@dataclass(frozen=True)
class _DecayFormula(Formula, tag="decay"):
    """Soft-NMS's factor for a candidate's score. The last scalar is the threshold if `is_linear`, or else sigma."""

    similarity: Formula
    is_linear: bool

    @property
    def name(self) -> str:
        return f"Soft-NMS by {self.similarity.name}"

    def get_key_arguments(self) -> tuple[Any, ...]:
        return self.similarity.key, self.is_linear

    @classmethod
    def from_key_arguments(cls, *arguments: Any) -> Formula:
        key, is_linear = arguments
        return cls(Formula.from_key(key), is_linear)

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return self.similarity.item_shapes

    @property
    def scalar_count(self) -> int:
        return self.similarity.scalar_count + 1

    @property
    def is_compilable(self) -> bool:
        return self.similarity.is_compilable

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        (similarity,) = self.similarity(operands, scalars[:-1])
        if self.is_linear:
            return (torch.where((similarity > scalars[-1]) & (similarity > 0), (1 - similarity).relu(), 1),)
        return (torch.where(similarity > 0, (-similarity * similarity / scalars[-1]).exp(), 1),)


@lru_cache(1024, typed=True)
def _configure_hard_nms(config: CallConfig, threshold: Any) -> tuple[PairwiseFormula, Sequence[float], float]:
    """Return the formula, its scalars and the validated `threshold`."""
    threshold = _validate_number(_THRESHOLD, threshold)
    bounds, cutoff_scalars = select_bounds(config, threshold)
    pairwise = PairwiseFormula(config.similarity_without_target_check, bounds)
    return pairwise, (*config.scalars, *cutoff_scalars), threshold


def _suppress_shapes(
    config: CallConfig,
    pairwise: PairwiseFormula,
    scalars: Sequence[float],
    shapes: Any,
    scores: Any,
    labels: Any,
    is_soft: bool,
    threshold: float,
    max_kept: Any,
) -> list[Tensor]:
    """Validate `shapes`, `scores`, `labels` and `max_kept`, and return the outputs of `run_nms`."""
    if max_kept is not None and (not isinstance(max_kept, Integral) or isinstance(max_kept, bool) or max_kept < 0):
        raise ValueError(f"max_kept must be None or a non-negative integer; got {max_kept!r}")
    shapes, scores = prepare_scored_shapes(shapes, scores, config.fmt)
    labels = None if labels is None else encode_labels(labels, scores)
    max_kept = _NO_LIMIT if max_kept is None else min(int(max_kept), _NO_LIMIT)
    operands = config.make_operands(shapes, shapes)
    return run_nms(NmsRequest(pairwise, operands, scalars, scores, labels, is_soft, threshold, max_kept))


def _validate_number(option: Option, value: Any) -> Any:
    return option.validate_value(specialize_scalars(value))
