"""Merges duplicate detections: weighted boxes fusion for ensembles, and enclosing shapes for the tiles of an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .compiler.formula import Components, Formula, ItemShape, get_compute_dtype
from .frontend.arguments import ArrayLike, convert_to_input_type, prepare_scored_shapes
from .frontend.config import CallConfig, get_call_config
from .frontend.culling import select_bounds
from .frontend.declared_formats import get_declared_format, resolve_format
from .frontend.labels import encode_labels
from .frontend.numpy_arguments import as_array, as_real_array
from .geometry.combination import COMBINABLE_FAMILIES, enclose_shapes, interpolate_shapes
from .geometry.formats import Format, find_format, join_format_names
from .kinds.options import Constraint, Option
from .kinds.shadowing import reject_shadowed_options
from .search.merging.dispatch import run_merge
from .search.merging.request import MergeRequest, MergeState
from .search.pairwise import PairwiseFormula
from .utils.graph_breaks import run_uncompiled
from .utils.sorting import Indices, argsort_by

_THRESHOLD = Option("threshold", 0.0, Annotated[Any, Constraint("a number from -1 to 1", lambda x: abs(x) <= 1)])
_METHOD = Option("method", "weighted", Literal["weighted", "enclosing"])
_SCORE_REDUCTION = Option("score_reduction", None, Literal["mean", "max"])


class MergedDetections(NamedTuple):
    """The K detections that `merge_detections` makes of N, by descending score.

    Attributes:
        shapes: The merged shapes, in the format of the input.
        scores: Their scores, `(K,)`.
        labels: Their labels, `(K,)`, or None if none were given. They are NumPy unless they were given as a tensor.
        indices: The input index of each group's highest-scoring member, `(K,)`.
        groups: For each input, the index of the merged detection that it belongs to, `(N,)`. It is -1 for padding.
    """

    shapes: Any
    scores: Any
    labels: Any
    indices: Any
    groups: Any


@run_uncompiled
@reject_shadowed_options
def merge_detections(
    shapes: Tensor | ArrayLike,
    scores: Tensor | ArrayLike,
    threshold: float,
    *,
    method: str = "weighted",
    labels: Tensor | ArrayLike | None = None,
    fmt: str | None = None,
    kind: str = "iou",
    model_indices: Tensor | ArrayLike | None = None,
    model_weights: Tensor | ArrayLike | None = None,
    score_reduction: str | None = None,
    **options: Any,
) -> MergedDetections:
    """Group overlapping detections, and replace each group by its weighted mean or its enclosing shape.

    By descending score, each shape joins a group or starts one. Of equal scores, the lower index ranks first. The work
    is done on the CPU in float64, and the results have no gradient.

    Args:
        shapes: One list of N axis-aligned boxes, rotated boxes or `"box3d"` boxes.
        scores: The confidence scores, `(N,)`. -inf marks padding. Scores that act as weights must be non-negative.
        threshold: The similarity that a shape needs to join a group.
        method: `"weighted"` is weighted boxes fusion (Solovyev et al., 2021): a shape joins the group whose current
            mean is most similar to it, above `threshold`. `"enclosing"` is SAHI's greedy merging: a shape joins the
            first group whose highest-scoring member reaches `threshold` (or exceeds it, if it is not positive).
        labels: The classes as numbers or strings, `(N,)`. Shapes with different labels are never merged.
        fmt: The coordinate format, as for `nms`.
        kind: The IoU variant, as for `nms`. Use `"ios"` for the tiles of an image, whose borders cut objects.
        model_indices: For an ensemble, each shape's index into `model_weights`, `(N,)`.
        model_weights: A positive factor for the scores of each model, including any model that has detected nothing.
        score_reduction: `"mean"`, the default of `"weighted"`, or `"max"`, the default of `"enclosing"`. In an
            ensemble, the mean is multiplied by `min(members, models) / sum(model_weights)`, and the maximum is divided
            by `max(model_weights)`.
        **options: The kind's options, as for `iou`.

    Returns:
        The merged detections and each input's group: on the device of `shapes`, or NumPy if no argument is a tensor.

    Examples:
        >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [8, 8, 9, 9]])
        >>> merged = ioukit.merge_detections(boxes, torch.tensor([0.2, 0.6, 0.7]), 0.55)
        >>> merged.shapes.tolist(), merged.scores, merged.groups
        ([[8.0, 8.0, 9.0, 9.0], [0.0, 0.0, 4.0, 3.25]], tensor([0.7000, 0.4000]), tensor([1, 1, 0]))
    """
    is_fusion = _METHOD.validate_value(method) == "weighted"
    reduction = _SCORE_REDUCTION.validate_value(score_reduction) or ("mean" if is_fusion else "max")
    _THRESHOLD.validate_value(threshold)
    config, plain_shapes = _resolve_config(shapes, fmt, kind, options)
    shape_tensor, score_tensor = prepare_scored_shapes(plain_shapes, scores, config.fmt)
    weights = score_tensor.numpy(force=True).astype(np.float64)
    _check_scores(weights, allows_negative=not is_fusion and model_weights is None)
    if is_ensemble := model_indices is not None or model_weights is not None:
        shape_models, factors = _prepare_models(model_indices, model_weights, len(weights))
        weights *= factors[shape_models]

    order = argsort_by(-weights)[: np.count_nonzero(weights > -math.inf)]
    codes = np.zeros_like(order) if labels is None else encode_labels(labels, score_tensor).numpy(force=True)[order]
    ranked_shapes = shape_tensor.cpu().double().numpy(force=True).take(order, 0)
    state = _merge_ranked(config, ranked_shapes, weights[order], codes, float(threshold), is_fusion)

    (leaders,) = (state.leaders == np.arange(len(order))).nonzero()
    member_counts, indices = state.member_counts[leaders], order[leaders]
    group_scores = state.weight_sums[leaders] / member_counts if reduction == "mean" else weights[indices]
    if is_ensemble and reduction == "mean":
        group_scores *= member_counts.clip(max=len(factors)) / factors.sum()
    elif is_ensemble:
        group_scores /= factors.max()

    group_order = argsort_by(-group_scores, indices)
    leaders, indices = leaders[group_order], indices[group_order]
    groups = np.full(len(weights), -1)
    groups[indices] = np.arange(len(indices))
    groups[order] = groups[order[state.leaders]]

    def convert_result(array: NDArray[Any], dtype: torch.dtype = torch.int64) -> Any:
        return convert_to_input_type(torch.from_numpy(array).to(dtype).to(shape_tensor.device), shapes, scores, labels)

    return MergedDetections(
        convert_result(state.merged_shapes.take(leaders, 0), get_compute_dtype(shape_tensor)),
        convert_result(group_scores[group_order], score_tensor.dtype),
        _select_labels(labels, indices),
        convert_result(indices),
        convert_result(groups),
    )


@dataclass(frozen=True)
class _CombineFormula(Formula):
    """The `combine` of a `MergeRequest`."""

    fmt: Format
    is_fusion: bool

    @property
    def name(self) -> str:
        return f"the {'mean' if self.is_fusion else 'enclosure'} of {self.fmt.name!r}"

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return self.fmt.item_shape, self.fmt.item_shape, ()

    @property
    def result_count(self) -> int:
        return self.fmt.item_shape[0]

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        a, b, (fraction,) = operands
        return interpolate_shapes(self.fmt, a, b, fraction) if self.is_fusion else enclose_shapes(self.fmt, a, b)


def _merge_ranked(
    config: CallConfig, shapes: NDArray[Any], weights: NDArray[Any], labels: Indices, threshold: float, is_fusion: bool
) -> MergeState:
    if not is_fusion and threshold > 0:  # disjoint shapes would reach a threshold of 0
        threshold = math.nextafter(threshold, 0)
    bounds, cutoff_scalars = select_bounds(config, threshold)
    pairwise = PairwiseFormula(config.similarity_without_target_check, bounds)
    scalars, combine = (*config.scalars, *cutoff_scalars), _CombineFormula(config.fmt, is_fusion)
    return run_merge(MergeRequest(pairwise, scalars, combine, shapes, weights, labels, threshold, is_fusion))


def _resolve_config(shapes: Any, fmt: str | None, kind: str, options: dict[str, Any]) -> tuple[CallConfig, Any]:
    """Return the configuration, and `shapes` without a declared format."""
    if get_declared_format(shapes) == "XYWHR":
        raise ValueError("merge_detections cannot return the format XYWHR; convert the BoundingBoxes to CXCYWHR")
    fmt, (shapes,) = resolve_format(fmt, shapes)
    if find_format(fmt).family not in COMBINABLE_FAMILIES:
        raise ValueError(
            f"merge_detections supports {join_format_names(*COMBINABLE_FAMILIES)}; got {fmt!r}. Convert the shapes "
            "with ioukit.convert, or use ioukit.nms, which supports every format"
        )
    return get_call_config(kind, fmt, options), shapes


def _check_scores(scores: NDArray[np.float64], allows_negative: bool) -> None:
    is_valid = (scores < math.inf) & (allows_negative | (scores >= 0) | (scores == -math.inf))
    if not is_valid.all():
        index, expected = is_valid.argmin(), "finite" if allows_negative else "finite and non-negative"
        raise ValueError(
            f"scores[{index}] is {scores[index]:g}, but scores must be {expected}. Pass probabilities, such as "
            "scores.sigmoid(), and -inf for padding"
        )


def _prepare_models(model_indices: Any, model_weights: Any, shape_count: int) -> tuple[Indices, NDArray[np.float64]]:
    if model_indices is None or model_weights is None:
        raise TypeError(
            "pass both model_indices and model_weights, or neither. For M equal models, model_weights is [1] * M"
        )
    indices, weights = as_real_array(model_indices, "model_indices"), as_real_array(model_weights, "model_weights")
    if weights.ndim != 1 or not weights.size or not ((weights > 0) & (weights < math.inf)).all():
        raise ValueError(f"model_weights must list one positive, finite number per model; got {weights}")
    if indices.shape != (shape_count,):
        raise ValueError(f"model_indices has shape {indices.shape}, but needs one for each of {shape_count} shapes")
    is_valid = (indices >= 0) & (indices < len(weights)) & (indices == indices.round())
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"model_indices[{index}] is {indices[index]}, but must be an integer from 0 to {len(weights) - 1}: "
            "an index into model_weights"
        )
    return indices.astype(np.int64), weights.astype(np.float64)


def _select_labels(labels: Any, indices: Indices) -> Any:
    if isinstance(labels, Tensor):
        return labels.detach()[torch.from_numpy(indices)]
    return None if labels is None else as_array(labels, "labels")[indices]
