"""Fills the kernel cache, by calling each function with the common argument patterns that compile distinct kernels."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor

from .. import (
    IoULoss,
    backend,
    best_match,
    contains_points,
    convert,
    find_top_matches,
    get_format_info,
    iou,
    nms,
    pairwise_iou,
    postprocess_detections,
    soft_nms,
)
from ..lab.common.loss_spec import LossSpec, parse_losses
from ..lab.common.random_shapes import convert_boxes, create_polygons, get_format_options, sample_boxes
from ..lab.common.result import check_range, make_generator
from .assigning import ASSIGNERS

_SHAPE_COUNT = 300  # large enough for a pairwise matrix to use the culled kernels
_MATRIX_SHAPES = list(product((1, 2, _SHAPE_COUNT), repeat=2))


def fill_cache(kinds: str, fmt: str, calls: Sequence[str], dtype: str, vertex_count: int) -> bool:
    """Cache the kernels of the functions named in `calls`, and return whether any had to be compiled.

    The kernels are those of the comma-separated `kinds`, for `fmt`, `dtype` and polygons of `vertex_count` vertices.
    Cache writes fail silently, so a second process verifies them. Raises `OSError` if it has to compile again.
    """
    check_range("vertices", vertex_count, 3, 1024)
    fmt, losses = get_format_info(fmt).name, parse_losses(kinds)
    for loss in losses:
        loss.create_module(fmt, "mean")  # validates the kind and its options
    run_calls = partial(_run_calls, losses, fmt, calls, getattr(torch, dtype), vertex_count)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        has_compiled = executor.submit(run_calls).result()
        if has_compiled and executor.submit(run_calls).result():
            raise OSError("the kernels were not cached: set IOUKIT_CACHE_DIR to a directory that only you can write to")
    return has_compiled


@backend("numba")
def _run_calls(losses: list[LossSpec], fmt: str, calls: Sequence[str], dtype: torch.dtype, vertex_count: int) -> bool:
    """Return whether the calls compiled a kernel. Must run in a new process."""
    boxes = sample_boxes(fmt, _SHAPE_COUNT, make_generator(0))
    shapes = create_polygons(boxes, boxes.new_zeros(vertex_count)) if fmt == "polygon" else convert_boxes(boxes, fmt)
    for loss, call in product(losses, calls):
        CALLS[call](shapes.to(dtype), kind=loss.kind, fmt=fmt, **get_format_options(fmt) | loss.options)
    return "numba" in sys.modules  # imported only on a cache miss


def _call_iou_loss(shapes: Tensor, **options: Any) -> None:
    for reduction, weight in product(("mean", "none"), (None, torch.ones(len(shapes)))):  # "sum" shares with "mean"
        criterion = IoULoss(reduction=reduction, **options)
        _call_with_and_without_grad(partial(criterion, target=shapes, weight=weight), shapes)


def _call_iou(shapes: Tensor, **options: Any) -> None:
    _call_with_and_without_grad(partial(iou, b=shapes, **options), shapes)


def _call_with_and_without_grad(function: Callable[[Tensor], Tensor], pred: Tensor) -> None:
    function(pred)
    for reduce in torch.sum, torch.norm:  # the upstream gradient is a broadcast scalar, then one value per pair
        reduce(function(pred.clone().requires_grad_())).backward()


def _call_pairwise(function: Callable[..., Any], shapes: Tensor, **options: Any) -> None:
    for row_count, column_count in _MATRIX_SHAPES:
        function(shapes[:row_count], shapes[:column_count], **options)


def _call_contains_points(shapes: Tensor, fmt: str, faces: Any = None, **_: Any) -> None:
    points, test = _get_centers(shapes, fmt), partial(contains_points, fmt=fmt, faces=faces)
    test(shapes, points)
    for shape_count, point_count in _MATRIX_SHAPES:
        test(shapes[:shape_count, None], points[:point_count])
        test(shapes[:shape_count], points[:point_count, None])


def _call_assigner(assigner: Callable[..., Any], shapes: Tensor, kind: str, fmt: str, **options: Any) -> None:
    assigner(shapes, shapes, _get_centers(shapes, fmt), kind=kind, fmt=fmt, kind_options=options)


def _get_centers(shapes: Tensor, fmt: str) -> Tensor:
    """Return a point inside each shape. An empty result would skip a kernel."""
    if fmt in ("xyxy", "ltwh"):
        return convert(shapes, fmt, "cxcywh")[:, :2]
    return shapes.mean(1) if shapes.ndim == 3 else shapes[:, : get_format_info(fmt).dimensions]


def _call_nms(shapes: Tensor, **options: Any) -> None:
    nms(shapes, torch.ones(len(shapes)), 0.5, **options)


def _call_soft_nms(shapes: Tensor, **options: Any) -> None:
    soft_nms(shapes, torch.ones(len(shapes)), "gaussian", **options)
    soft_nms(shapes, torch.ones(len(shapes)), "linear", threshold=0.5, **options)


def _call_postprocessing(shapes: Tensor, **options: Any) -> None:
    scores = shapes.new_ones(1, len(shapes), 1)
    postprocess_detections(shapes[None], scores, iou_threshold=0.5, score_threshold=0, max_detections=1, **options)


CALLS: dict[str, Callable[..., None]] = {
    "iou_loss": _call_iou_loss,
    "iou": _call_iou,
    "pairwise_iou": partial(_call_pairwise, pairwise_iou),
    "best_match": partial(_call_pairwise, best_match),
    "find_top_matches": partial(_call_pairwise, partial(find_top_matches, k=2)),
    "contains_points": _call_contains_points,
    **{name: partial(_call_assigner, assigner) for name, assigner in ASSIGNERS.items()},
    "nms": _call_nms,
    "soft_nms": _call_soft_nms,
    "postprocess_detections": _call_postprocessing,
}
