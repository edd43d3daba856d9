"""The sparse form of the IoU matrix."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .compiler.formula import get_compute_dtype
from .frontend.arguments import ArrayLike, convert_to_input_type, prepare_operands, resolve_pair_format
from .frontend.config import get_call_config
from .frontend.culling import find_pairs_above
from .frontend.labels import encode_label_pair
from .kinds.options import Option
from .kinds.shadowing import reject_shadowed_options
from .runtime.dispatch import evaluate
from .search.sparse_pairs import Groups
from .utils.graph_breaks import run_uncompiled
from .utils.sorting import argsort_by

_THRESHOLD = Option("threshold", 0.0, float)


@run_uncompiled
@reject_shadowed_options
def find_overlapping_pairs(
    a: Tensor | ArrayLike,
    b: Tensor | ArrayLike,
    threshold: float = 0,
    *,
    fmt: str | None = None,
    kind: str = "iou",
    labels: tuple[Any, Any] | None = None,
    **options: Any,
) -> tuple[Any, Any, Any]:
    """Return the pairs whose similarity exceeds `threshold`: a spatial join, or `pairwise_iou` as a sparse matrix.

    Memory is linear in the shapes and the result. On the CPU, distant pairs are skipped as they are in `nms`.

    Args:
        a: One list of N shapes, such as boxes `(N, 4)`. An asymmetric kind treats them as the predictions.
        b: One list of M shapes.
        threshold: The similarity that a pair must exceed. That of a non-finite shape is NaN, and exceeds nothing.
        fmt: The coordinate format, as for `iou`.
        kind: The IoU variant, as for `iou`.
        labels: The labels of `a`, `(N,)`, and those of `b`, `(M,)`, as numbers or strings. Only shapes with equal
            labels are compared. For a batch, concatenate the images and use one label per image.
        **options: The kind's options, as for `iou`.

    Returns:
        The int64 indices into `a`, in ascending order. The results are NumPy if neither list of shapes is a tensor.
        The int64 indices into `b`, in ascending order for each shape of `a`.
        The differentiable similarities.

    Examples:
        >>> a, b = torch.tensor([[0.0, 0, 2, 2], [5, 5, 6, 6]]), torch.tensor([[8.0, 8, 9, 9], [0, 0, 2, 4]])
        >>> ioukit.find_overlapping_pairs(a, b)
        (tensor([0]), tensor([1]), tensor([0.5000]))
    """
    _THRESHOLD.validate_value(threshold)
    fmt, first, second = resolve_pair_format(fmt, a, b)
    config = get_call_config(kind, fmt, options, False, b)
    first, second = prepare_operands(first, second, config.fmt, ("a", "b"))
    if not first.ndim == second.ndim == 1 + len(config.fmt.item_shape):
        raise ValueError(
            f"a and b must each be one list of shapes; got {tuple(first.shape)} and {tuple(second.shape)}. For a "
            "batch, concatenate the images and pass each shape's image in labels"
        )
    if labels is not None and not (isinstance(labels, tuple | list) and len(labels) == 2):
        raise TypeError(f"labels must be a pair: the labels of a, and those of b; got {type(labels).__name__}")
    ids = [np.zeros(len(x), np.int64) for x in (first, second)] if labels is None else encode_label_pair(*labels)
    if (label_shapes := [x.shape for x in ids]) != [(len(first),), (len(second),)]:
        raise ValueError(f"labels has shapes {label_shapes}, but a and b list {len(first)} and {len(second)} shapes")
    pairs = find_pairs_above(config, first, second, float(threshold), *map(Groups.from_ids, ids))
    pairs = pairs.select(~np.isnan(pairs.values))
    rows, columns, values = (
        torch.from_numpy(field).to(first.device) for field in pairs.select(argsort_by(pairs.rows, pairs.columns))
    )
    values = values.to(get_compute_dtype(first))
    if torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):  # the search has no gradient
        operands = config.make_operands(first[rows], second[columns])
        values = evaluate(config.formulas["similarity", False], operands, config.scalars)
    rows, columns, values = (convert_to_input_type(result, a, b) for result in (rows, columns, values))
    return rows, columns, values
