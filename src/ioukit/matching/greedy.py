"""Greedy matching by descending score, which separates true from false positives."""

import math
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..compiler.formula import get_compute_dtype
from ..compiler.layout import broadcast_shapes
from ..frontend.arguments import ArrayLike, check_matrix_operands, prepare_operands, resolve_pair_format
from ..frontend.config import CallConfig, get_call_config
from ..frontend.culling import find_pairs_above, select_bounds
from ..frontend.labels import encode_label_pair
from ..frontend.numpy_arguments import as_array
from ..geometry.numerics.precision import get_half_epsilon
from ..kinds.options import Option
from ..kinds.shadowing import reject_shadowed_options
from ..search.greedy_matching import match_greedily
from ..search.sparse_pairs import Groups
from ..utils.graph_breaks import run_uncompiled
from ..utils.sorting import Indices, argsort_by
from .arguments import (
    NAN_CAUSES,
    UNMATCHED,
    broadcast_argument,
    convert_matches,
    get_per_target_shape,
    prepare_target_mask,
)

type _Masks = tuple[NDArray[np.bool_], NDArray[np.bool_]]  # of the predictions and the targets that are not padding

_MAX_DENSE_PAIRS = 2**18
_THRESHOLD = Option("threshold", 0.0, float)


@overload
def greedy_match(
    pred: Tensor,
    target: Tensor | ArrayLike,
    scores: Tensor | ArrayLike,
    threshold: float,
    *,
    fmt: str | None = ...,
    labels: Tensor | ArrayLike | None = ...,
    target_labels: Tensor | ArrayLike | None = ...,
    mask: Tensor | ArrayLike | None = ...,
    kind: str = ...,
    **options: Any,
) -> Tensor: ...
@overload
def greedy_match(
    pred: ArrayLike,
    target: ArrayLike,
    scores: ArrayLike,
    threshold: float,
    *,
    fmt: str | None = ...,
    labels: ArrayLike | None = ...,
    target_labels: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    kind: str = ...,
    **options: Any,
) -> NDArray[np.int64]: ...
@run_uncompiled
@reject_shadowed_options
def greedy_match(
    pred: Any,
    target: Any,
    scores: Any,
    threshold: float,
    *,
    fmt: str | None = None,
    labels: Any = None,
    target_labels: Any = None,
    mask: Any = None,
    kind: str = "iou",
    **options: Any,
) -> Any:
    """Return a greedy one-to-one assignment of predictions to targets, such as separates true from false positives.

    In order of descending score, each prediction takes the most similar target that is still unmatched. Ties go to
    the lower index.

    Args:
        pred: N predicted shapes, such as boxes `(..., N, 4)`. Leading dimensions are batch dimensions.
        target: M ground truth shapes, such as boxes `(..., M, 4)`.
        scores: The confidence scores, `(..., N)`. -inf marks a prediction that is padding.
        threshold: The IoU threshold: the minimum similarity of a match.
        fmt: The coordinate format, as for `optimal_match`.
        labels: The predictions' classes as numbers or strings, `(..., N)`. A match needs equal classes.
        target_labels: The targets' classes, `(..., M)`. Pass both `labels` and `target_labels`, or neither.
        mask: False or 0 for a target that is padding, `(..., M)`. Its coordinates may be anything.
        kind: The IoU variant that gives the similarity: one of `list_kinds(fmt)`.
        **options: The kind's options, as for `iou`.

    Returns:
        The int64 index of each prediction's target, or -1 if it is unmatched, with shape `(..., N)`. The result is
            NumPy if no argument is a tensor.

    Raises:
        ValueError: If a score is NaN, or the similarity of a pair without padding is.

    Examples:
        >>> pred, target = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3]]), torch.tensor([[0.0, 0, 4, 4]])
        >>> ioukit.greedy_match(pred, target, torch.tensor([0.8, 0.9]), 0.5)
        tensor([-1,  0])
    """
    _THRESHOLD.validate_value(threshold)
    fmt, shapes, target_shapes = resolve_pair_format(fmt, pred, target)
    config = get_call_config(kind, fmt, options, False, target)
    shapes, target_shapes = prepare_operands(shapes, target_shapes, config.fmt, ("pred", "target"))
    check_matrix_operands(shapes, target_shapes, config.fmt)
    (*pred_batch, pred_count), (*target_batch, target_count) = map(config.fmt.get_batch_shape, (shapes, target_shapes))
    matrix_shape = *broadcast_shapes([tuple(pred_batch), tuple(target_batch)]), pred_count, target_count
    confidence = broadcast_argument(scores, "scores", matrix_shape[:-1]).astype(np.float64)
    if np.isnan(confidence).any():
        raise ValueError(f"scores{np.argwhere(np.isnan(confidence))[0].tolist()} is NaN; for padding, use -inf")
    masks = confidence > -np.inf, prepare_target_mask(mask, matrix_shape) != 0
    group_ids = _compute_group_ids(labels, target_labels, matrix_shape)
    item_ndim = len(config.fmt.item_shape)
    operands = [
        x.detach().expand(*valid.shape, *x.shape[-item_ndim:]).flatten(0, valid.ndim - 1)
        for x, valid in zip((shapes, target_shapes), masks, strict=True)
    ]
    _check_shapes(config, operands, masks, get_half_epsilon(target))

    order = argsort_by(-confidence.ravel())
    order, is_free = order[masks[0].ravel()[order]], masks[1].flatten()
    matches, target_groups = np.full(confidence.size, UNMATCHED), Groups.from_ids(group_ids[1])
    # At a threshold that distant pairs reach, nearly every pair is a candidate. Chunks bound their memory.
    is_sparse = threshold > 0 and select_bounds(config, threshold)[0]
    chunk_size = max(len(order) if is_sparse else _MAX_DENSE_PAIRS // max(target_count, 1), 1)
    for start in range(0, len(order), chunk_size):
        chunk = order[start : start + chunk_size]
        chunk_shapes = operands[0][torch.from_numpy(chunk).to(shapes.device)]
        groups = Groups.from_ids(group_ids[0][chunk]), target_groups.select(is_free)
        pairs = find_pairs_above(config, chunk_shapes, operands[1], threshold, *groups, is_inclusive=True)
        for index in np.flatnonzero(np.isnan(pairs.values))[:1]:
            raise _make_pair_error(masks, chunk[pairs.rows[index]], pairs.columns[index])
        _, matched = match_greedily(pairs, argsort_by(pairs.rows, -pairs.values, pairs.columns))
        rows, columns, _ = pairs.select(matched)
        matches[chunk[rows]], is_free[columns] = columns % max(target_count, 1), False
    return convert_matches(matches.reshape(confidence.shape), pred, target, scores, labels, target_labels, mask)


def _compute_group_ids(labels: Any, target_labels: Any, matrix_shape: tuple[int, ...]) -> list[Indices]:
    """Return flat ids of the predictions and of the targets, which are equal for the same image and class."""
    if (labels is None) != (target_labels is None):
        raise TypeError("pass both labels and target_labels, or neither")
    shapes, image_count = (matrix_shape[:-1], get_per_target_shape(matrix_shape)), math.prod(matrix_shape[:-2])
    image_indices = [np.arange(image_count).repeat(shape[-1]) for shape in shapes]
    if labels is None:
        return image_indices
    codes = encode_label_pair(
        broadcast_argument(labels, "labels", shapes[0], to_array=as_array).ravel(),
        broadcast_argument(target_labels, "target_labels", shapes[1], to_array=as_array).ravel(),
    )
    if image_count > 1:  # dense codes, so that the product cannot overflow
        codes = np.split(np.unique(np.concatenate(codes), return_inverse=True)[1], [len(codes[0])])
    return [code * image_count + images for code, images in zip(codes, image_indices, strict=True)]


def _check_shapes(config: CallConfig, operands: list[Tensor], masks: _Masks, target_epsilon: float) -> None:
    """Raise for a shape that is not padding and whose similarities are NaN, which the search would skip."""
    is_valid = [np.isfinite(as_array(x, "shapes")).all(tuple(range(1, x.ndim))) for x in operands]
    if config.fmt.is_valid_target:
        components = operands[1].cpu().to(get_compute_dtype(operands[1])).flatten(1).unbind(1)
        is_valid[1] &= config.fmt.is_valid_target(components, target_epsilon).numpy()
    for side in 0, 1:
        if is_valid[side].all():
            continue
        is_compared = masks[side] & masks[1 - side].any(-1, keepdims=True)
        for index in np.flatnonzero(is_compared.ravel() & ~is_valid[side])[:1]:
            image, other_count = index // masks[side].shape[-1], masks[1 - side].shape[-1]
            other_index = image * other_count + masks[1 - side].reshape(-1, other_count)[image].argmax()
            raise _make_pair_error(masks, *((other_index, index) if side else (index, other_index)))


def _make_pair_error(masks: _Masks, *flat_indices: int) -> ValueError:
    pred_index, target_index = (
        [*map(int, np.unravel_index(index, mask.shape))] for index, mask in zip(flat_indices, masks, strict=True)
    )
    return ValueError(
        f"pred{pred_index} and target{target_index} cannot be compared: {NAN_CAUSES}. "
        "If the target is padding, pass mask"
    )
