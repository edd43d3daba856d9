"""IoU and its variants as similarities: element-wise, as a pairwise matrix, and as that matrix's maxima."""

from typing import Any, NamedTuple, overload

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from .frontend.arguments import (
    ArrayLike,
    check_matrix_operands,
    convert_to_input_type,
    prepare_operands,
    prepare_pairs,
    resolve_pair_format,
    validate_count,
)
from .frontend.config import CallConfig, get_call_config
from .frontend.formulas import Task
from .kinds.kind import DisjointSimilarity
from .kinds.shadowing import reject_shadowed_options
from .runtime.dispatch import evaluate
from .search.best_match import find_best_matches, find_top_k_matches
from .search.matrix import MatrixFormula
from .search.pairwise import PairwiseFormula
from .utils.torch_compat import is_tracing_or_transforming


@overload
def iou(a: Tensor, b: Tensor | ArrayLike, kind: str = ..., *, fmt: str | None = ..., **options: Any) -> Tensor: ...
@overload
def iou(a: ArrayLike, b: Tensor, kind: str = ..., *, fmt: str | None = ..., **options: Any) -> Tensor: ...
@overload
def iou(a: ArrayLike, b: ArrayLike, kind: str = ..., *, fmt: str | None = ..., **options: Any) -> NDArray[Any]: ...
def iou(a: Any, b: Any, kind: str = "iou", *, fmt: str | None = None, **options: Any) -> Any:
    """Return the element-wise intersection over union (IoU, or Jaccard index) of `a` and `b`, or a variant of it.

    It supports axis-aligned boxes, rotated boxes (oriented bounding boxes, OBB), polygons and 3-D boxes. For the
    N x M matrix of all pairs, use `pairwise_iou`.

    Args:
        a: Shapes as a tensor, a NumPy array or a list, such as boxes `(..., 4)` or polygons `(..., V, 2)`. An
            asymmetric kind treats them as the predictions.
        b: Shapes whose leading dimensions broadcast with those of `a`. An asymmetric kind treats them as the ground
            truth.
        kind: The IoU variant, such as `"giou"`, `"diou"` or `"ciou"`: one of `list_kinds(fmt)`, case-insensitive.
        fmt: The coordinate format, such as `"cxcywh_rad"`: one of `list_formats()`. The default is the format of
            torchvision `BoundingBoxes`, and `"xyxy"` for any other input.
        **options: The kind's options, such as `n=9`; and `faces` for the format `"polyhedron"`.

    Returns:
        One differentiable similarity per pair, in the broadcast leading shape. It is NaN where a coordinate is not
            finite, or where `"corners3d"` in `b` do not form a parallelepiped. The result is NumPy if no argument is
            a tensor.

    Examples:
        >>> predictions = torch.tensor([[0.0, 0, 2, 2], [3, 0, 4, 4]])
        >>> ground_truth = torch.tensor([0.0, 0, 2, 4])
        >>> ioukit.iou(predictions, ground_truth)
        tensor([0.5000, 0.0000])
        >>> ioukit.iou(predictions, ground_truth, "giou")
        tensor([ 0.5000, -0.2500])
    """
    fmt, first, second = resolve_pair_format(fmt, a, b)
    config = get_call_config(kind, fmt, options, False, b)
    (first, second), _ = prepare_pairs(first, second, config.fmt, ("a", "b"))
    return convert_to_input_type(_evaluate_task(config, "similarity", first, second), a, b)


@overload
def pairwise_iou(
    a: Tensor, b: Tensor | ArrayLike, kind: str = ..., *, fmt: str | None = ..., **options: Any
) -> Tensor: ...
@overload
def pairwise_iou(a: ArrayLike, b: Tensor, kind: str = ..., *, fmt: str | None = ..., **options: Any) -> Tensor: ...
@overload
def pairwise_iou(
    a: ArrayLike, b: ArrayLike, kind: str = ..., *, fmt: str | None = ..., **options: Any
) -> NDArray[Any]: ...
def pairwise_iou(a: Any, b: Any, kind: str = "iou", *, fmt: str | None = None, **options: Any) -> Any:
    """Return the IoU matrix: the similarity of every shape in `a` to every shape in `b`.

    This is torchvision's `box_iou` for any kind and format, with batch dimensions.

    Args:
        a: N shapes, such as boxes `(..., N, 4)`. An asymmetric kind treats them as the predictions.
        b: M shapes, such as boxes `(..., M, 4)`. The batch dimensions before N and M broadcast.
        kind: The IoU variant, as for `iou`.
        fmt: The coordinate format, as for `iou`.
        **options: The kind's options, as for `iou`.

    Returns:
        A differentiable `(..., N, M)` matrix, which is NaN where `iou` is. The result is NumPy if no argument is a
            tensor.

    Examples:
        >>> rotated_boxes = torch.tensor([[0.0, 0, 4, 2, 0], [0, 0, 4, 2, 90]])
        >>> ioukit.pairwise_iou(rotated_boxes, rotated_boxes, fmt="cxcywh_deg")
        tensor([[1.0000, 0.3333],
                [0.3333, 1.0000]])
    """
    config, rows, columns = _prepare_matrix(a, b, kind, fmt, options)
    dim = -1 - len(config.fmt.item_shape)
    matrix = _evaluate_task(config, config.pairwise_task, rows.unsqueeze(dim), columns.unsqueeze(dim - 1))
    return convert_to_input_type(matrix, a, b)


class BestMatch(NamedTuple):
    """The result of `best_match` for one argument, or of `find_top_matches`: as of `torch.max` or `torch.topk`.

    Attributes:
        values: Each shape's highest similarity to a shape of the other argument.
        indices: The index of that shape, or -1 if the other argument is empty.
    """

    values: Any
    indices: Any


Best = BestMatch  # the name in results that version 0.1.0 pickled


def best_match(
    a: Tensor | ArrayLike, b: Tensor | ArrayLike, kind: str = "iou", *, fmt: str | None = None, **options: Any
) -> tuple[BestMatch, BestMatch]:
    """Return the max and argmax of each row and each column of `pairwise_iou(a, b)`, without storing that matrix.

    Use it to assign anchors or proposals to ground truth boxes by maximum IoU. Ties go to the lower index, and NaN
    counts as the maximum. If the other argument is empty, the value is 0 and the index is -1.

    Args:
        a: N shapes, such as boxes `(..., N, 4)`. An asymmetric kind treats them as the predictions.
        b: M shapes, such as boxes `(..., M, 4)`. The batch dimensions before N and M broadcast.
        kind: The IoU variant, as for `iou`.
        fmt: The coordinate format, as for `iou`.
        **options: The kind's options, as for `iou`.

    Returns:
        The best match of each shape in `a`, with fields of shape `(..., N)`. Its values are differentiable.
        The best match of each shape in `b`, with fields of shape `(..., M)`. Its values are differentiable.

    Examples:
        >>> anchors, ground_truth = torch.tensor([[0.0, 0, 2, 1], [0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 4]])
        >>> per_anchor, per_object = ioukit.best_match(anchors, ground_truth)
        >>> per_object
        BestMatch(values=tensor([0.5000]), indices=tensor([1]))
    """
    config, rows, columns = _prepare_matrix(a, b, kind, fmt, options)
    pairwise = _get_pairwise_formula(config, config.disjoint_similarity is DisjointSimilarity.ZERO)
    operands = config.make_operands(rows.detach(), columns.detach())
    row_max, row_argmax, column_max, column_argmax = find_best_matches(pairwise, operands, config.scalars)
    if _needs_gradient(rows, columns):
        if rows.numel() and columns.numel():  # the search has no gradient, so the selected pairs are recomputed
            row_max = _evaluate_task(config, "similarity", rows, _gather_shapes(config, columns, row_argmax))
            column_max = _evaluate_task(config, "similarity", _gather_shapes(config, rows, column_argmax), columns)
        else:  # connects the zeros to the autograd graph
            zero = rows[..., :0].sum() + columns[..., :0].sum()
            row_max, column_max = row_max + zero, column_max + zero
    return (
        BestMatch(convert_to_input_type(row_max, a, b), convert_to_input_type(row_argmax, a, b)),
        BestMatch(convert_to_input_type(column_max, a, b), convert_to_input_type(column_argmax, a, b)),
    )


@reject_shadowed_options
def find_top_matches(
    a: Tensor | ArrayLike, b: Tensor | ArrayLike, k: int, kind: str = "iou", *, fmt: str | None = None, **options: Any
) -> BestMatch:
    """Return the top k of each row of `pairwise_iou(a, b)`, without storing that matrix.

    The matches are sorted by descending similarity. Ties go to the lower index, and NaN counts as the maximum. If `b`
    has fewer than `k` shapes, the remaining values are 0 and their indices are -1.

    Args:
        a: N shapes, such as boxes `(..., N, 4)`. An asymmetric kind treats them as the predictions.
        b: M shapes, such as boxes `(..., M, 4)`. The batch dimensions before N and M broadcast.
        k: The number of matches for each shape of `a`.
        kind: The IoU variant, as for `iou`.
        fmt: The coordinate format, as for `iou`.
        **options: The kind's options, as for `iou`.

    Returns:
        The matches in `b`, with fields of shape `(..., N, k)`. Its values are differentiable.

    Examples:
        >>> anchors = torch.tensor([[0.0, 0, 2, 1], [5, 5, 6, 6], [0, 0, 2, 2]])
        >>> ioukit.find_top_matches(torch.tensor([[0.0, 0, 2, 4]]), anchors, 2)
        BestMatch(values=tensor([[0.5000, 0.2500]]), indices=tensor([[2, 0]]))
    """
    k = validate_count("k", k)
    config, rows, columns = _prepare_matrix(a, b, kind, fmt, options)
    pairwise = _get_pairwise_formula(config, config.disjoint_similarity is not DisjointSimilarity.UNKNOWN)
    dim, operands = pairwise.shape_dim, config.make_operands(rows.detach(), columns.detach())
    values, indices = find_top_k_matches(pairwise, operands, config.scalars, min(k, columns.shape[dim]))
    if _needs_gradient(rows, columns):  # the search has no gradient, so the selected pairs are recomputed
        matches = _gather_shapes(config, columns, indices.flatten(-2)).unflatten(dim, indices.shape[-2:])
        values = _evaluate_task(config, "similarity", rows.unsqueeze(dim), matches)
    if padding := k - indices.shape[-1]:
        values, indices = pad(values, (0, padding)), pad(indices, (0, padding), value=-1)
    return BestMatch(convert_to_input_type(values, a, b), convert_to_input_type(indices, a, b))


def _get_pairwise_formula(config: CallConfig, is_culled: bool) -> PairwiseFormula:
    matrix = config.formulas["culled matrix" if is_culled else "matrix", False]
    assert isinstance(matrix, MatrixFormula)
    return matrix.pairwise


def _needs_gradient(a: Tensor, b: Tensor) -> bool:
    return is_tracing_or_transforming() or (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))


def _prepare_matrix(
    a: Any, b: Any, kind: str, fmt: str | None, options: dict[str, Any]
) -> tuple[CallConfig, Tensor, Tensor]:
    fmt, a, b = resolve_pair_format(fmt, a, b)
    config = get_call_config(kind, fmt, options, False, b)
    rows, columns = prepare_operands(a, b, config.fmt, ("a", "b"))
    check_matrix_operands(rows, columns, config.fmt)
    return config, rows, columns


def _gather_shapes(config: CallConfig, shapes: Tensor, indices: Tensor) -> Tensor:
    """Return the `shapes` at `indices` in each list, with the batch dimensions of `indices`."""
    item_ndim = len(config.fmt.item_shape)
    element_indices = indices.view(*indices.shape, *[1] * item_ndim).expand(*indices.shape, *shapes.shape[-item_ndim:])
    return shapes.expand(*indices.shape[:-1], *shapes.shape[-item_ndim - 1 :]).gather(-item_ndim - 1, element_indices)


def _evaluate_task(config: CallConfig, task: Task, a: Tensor, b: Tensor) -> Tensor:
    return evaluate(config.formulas[task, False], config.make_operands(a, b), config.scalars)
