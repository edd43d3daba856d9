"""Hungarian matching: the one-to-one assignment of predictions to ground truth with the lowest total cost."""

from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..frontend.arguments import ArrayLike
from ..frontend.numpy_arguments import as_array
from ..kinds.options import Option
from ..kinds.shadowing import reject_shadowed_options
from ..measure import pairwise_iou
from .arguments import NAN_CAUSES, UNMATCHED, broadcast_argument, convert_matches, prepare_target_mask
from .transfer import move_to_cpu

_GAIN, _THRESHOLD = Option("gain", 0.0, float), Option("threshold", None, float)


@overload
def optimal_match(
    pred: Tensor,
    target: Tensor | ArrayLike,
    kind: str = ...,
    *,
    threshold: float | None = ...,
    fmt: str | None = ...,
    mask: Tensor | ArrayLike | None = ...,
    cost: Tensor | ArrayLike | None = ...,
    gain: float = ...,
    **options: Any,
) -> Tensor: ...
@overload
def optimal_match(
    pred: ArrayLike,
    target: ArrayLike,
    kind: str = ...,
    *,
    threshold: float | None = ...,
    fmt: str | None = ...,
    mask: ArrayLike | None = ...,
    cost: ArrayLike | None = ...,
    gain: float = ...,
    **options: Any,
) -> NDArray[np.int64]: ...
@reject_shadowed_options
def optimal_match(
    pred: Any,
    target: Any,
    kind: str = "iou",
    *,
    threshold: float | None = None,
    fmt: str | None = None,
    mask: Any = None,
    cost: Any = None,
    gain: float = 1,
    **options: Any,
) -> Any:
    """Return the optimal one-to-one assignment of predictions to targets: Hungarian (bipartite) matching, as in DETR.

    It matches as many pairs as possible, and among such assignments minimizes the sum of `cost - gain * similarity`.

    Args:
        pred: N predicted shapes, such as boxes `(..., N, 4)`. Leading dimensions are batch dimensions, which
            broadcast: `(L, B, N, 4)` matches L decoder layers to the same `(B, M, 4)` targets.
        target: M ground truth shapes, such as boxes `(..., M, 4)`.
        kind: The IoU variant that gives the similarity, such as `"giou"`: one of `list_kinds(fmt)`.
        threshold: The minimum similarity of a match. By default there is none, so disjoint shapes can match.
        fmt: The coordinate format, such as `"cxcywh"`: one of `list_formats()`. The default is the format of
            torchvision `BoundingBoxes`, and `"xyxy"` for any other input.
        mask: False or 0 for a target that is padding, `(..., M)`. Its coordinates and costs may be anything.
        cost: An additional cost matrix `(..., N, M)`, such as the classification and L1 costs. Infinity forbids a pair.
        gain: The weight of the similarity.
        **options: The kind's options, as for `iou`.

    Returns:
        The int64 index of each prediction's target, or -1 if it is unmatched, with shape `(..., N)`. The result is
            NumPy if no argument is a tensor.

    Raises:
        ValueError: If the similarity to an unmasked target is NaN, or its cost is NaN or -inf.

    Examples:
        >>> pred = torch.tensor([[8.0, 8, 9, 9], [0, 0, 4, 4], [0, 0, 4, 3]])
        >>> ioukit.optimal_match(pred, torch.tensor([[0.0, 0, 4, 3], [0, 0, 4, 5]]), "giou")
        tensor([-1,  1,  0])
    """
    from scipy.optimize import linear_sum_assignment

    _GAIN.validate_value(gain)
    min_similarity = _THRESHOLD.validate_value(threshold)
    with torch.no_grad():
        matrix, cpu_cost, cpu_mask = move_to_cpu(pairwise_iou(pred, target, kind, fmt=fmt, **options), cost, mask)
    similarity = as_array(matrix, "the similarity")
    target_mask = prepare_target_mask(cpu_mask, similarity.shape)
    if cost is None:
        extra_cost = np.broadcast_to(0, similarity.shape)
    else:
        extra_cost = broadcast_argument(cpu_cost, "cost", similarity.shape, core_ndim=2)
    matches = np.full(similarity.shape[:-1], UNMATCHED, np.int64)
    for image in np.ndindex(similarity.shape[:-2]):
        (target_indices,) = target_mask[image].nonzero()
        # One row per target: the solver would otherwise transpose DETR's tall matrices itself.
        image_similarity = similarity[image].T[target_indices]
        total_cost = extra_cost[image].T[target_indices] - np.multiply(image_similarity, float(gain), dtype=np.float64)
        _check_pairs(~(-np.inf < total_cost.T), image, target_indices, f"{NAN_CAUSES}, or the cost is NaN or -inf")
        if min_similarity is not None:
            total_cost[image_similarity < min_similarity] = np.inf
        rows, columns = linear_sum_assignment(_replace_infinite_costs(total_cost))
        is_allowed = total_cost[rows, columns] < np.inf
        matches[image][columns[is_allowed]] = target_indices[rows[is_allowed]]
    return convert_matches(matches, pred, target, cost, mask)


def _replace_infinite_costs(cost: NDArray[Any]) -> NDArray[Any]:
    """Return `cost` with each infinity replaced by a value above the sum of any assignment of finite costs.

    SciPy's solver raises if a target has no finite cost.
    """
    is_finite = cost < np.inf
    if is_finite.all():
        return cost
    max_magnitude = np.abs(cost).max(where=is_finite, initial=0) or 1
    return np.where(is_finite, cost, 2 * max_magnitude * (min(cost.shape) + 1))


def _check_pairs(is_invalid: NDArray[Any], image: tuple[int, ...], target_indices: NDArray[Any], cause: str) -> None:
    """Raise `ValueError` for the first True in `is_invalid`, whose columns are the `target_indices` of `image`."""
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0].tolist()
        raise ValueError(
            f"pred{[*image, row]} and target{[*image, int(target_indices[column])]} cannot be compared: {cause}. "
            "If the target is padding, pass mask"
        )
