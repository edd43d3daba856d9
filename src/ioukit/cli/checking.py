"""The cases of `ioukit check`, which compare each type of compiled kernel with the eager backend."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import (
    IoULoss,
    backend,
    best_match,
    collision_loss,
    contains_points,
    convert,
    current_backend,
    find_top_matches,
    iou,
    nms,
    pairwise_iou,
    postprocess_detections,
    soft_nms,
)
from ..lab.common.random_shapes import (
    convert_boxes,
    create_polygons,
    get_dimension_count,
    get_format_options,
    sample_box_pairs,
)
from ..lab.common.result import make_generator
from .assigning import ASSIGNERS

# Relative to the largest magnitude in a result. A half-precision gradient may round up or down.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]  # called as `function(a, b, fmt=fmt)`
    fmt: str = "xyxy"
    shape_count: int = 1001  # not a multiple of any block size
    dtype: torch.dtype = torch.float32
    vertex_count: int = 4


class CaseResult(NamedTuple):
    error: float
    first_call_seconds: float
    second_call_seconds: float
    eager_seconds: float


def run_case(case: Case, device: torch.device) -> CaseResult:
    """Return the largest relative error of the values and gradients of `case` on `device`, and its run times."""
    with backend("eager"):
        inputs = [shapes.to(device, case.dtype) for shapes in _make_shapes(case)]
        expected, eager_seconds = _time_call(case, inputs)
    with backend(current_backend(device)):  # explicit, so that a failure raises and does not fall back
        first, first_call_seconds = _time_call(case, inputs)
        second, second_call_seconds = _time_call(case, inputs)
    errors = [_compute_error(*pair) for pair in zip([*first, *second], expected * 2, strict=True)]
    return CaseResult(max(errors), first_call_seconds, second_call_seconds, eager_seconds)


def list_cases() -> Iterator[Case]:
    """Yield a representative case for each type of kernel."""
    yield Case("ciou, mean", partial(_compute_loss, "ciou"))
    yield Case("ciou, weighted, per pair", partial(_compute_loss, "ciou", reduction="none", is_weighted=True))
    yield Case("ciou, 300,001 pairs", partial(_compute_loss, "ciou"), shape_count=300_001)
    for dtype in torch.float64, torch.float16, torch.bfloat16:
        yield Case(f"n-ciou, {dtype}", partial(_compute_loss, "n-ciou", reduction="sum"), "cxcywh", dtype=dtype)
    yield Case("wiou-v3, running mean", partial(_compute_loss, "wiou-v3", momentum=0.5), "ltwh")
    for kind, fmt in ("giou", "cxcywh_deg"), ("probiou", "ellipse"), ("iou", "box3d"), ("iou", "cuboid"):
        yield Case(f"{kind}, mean", partial(_compute_loss, kind), fmt)
    for fmt in "cxcywh_rad", "polygon", "corners3d", "ellipsoid", "polyhedron":
        yield Case("mgiou, mean", partial(_compute_loss, "mgiou", **get_format_options(fmt)), fmt)
    yield Case("iou, 12 vertices", iou, "polygon", vertex_count=12)
    for fmt in "xyxy", "cxcywh_rad":
        yield Case("pairwise_iou", pairwise_iou, fmt, 301)
    # In float64, no similarity is within rounding error of another, or of the threshold.
    yield Case("best_match", _find_best_matches, "cxcywh_rad", 301, torch.float64)
    yield Case("find_top_matches", partial(find_top_matches, k=5, kind="diou"), shape_count=301, dtype=torch.float64)
    yield Case("contains_points", _find_contained_points, "polygon", 301, torch.float64, 12)
    for name, assigner in ASSIGNERS.items():
        yield Case(name, partial(_run_assigner, assigner), "cxcywh", dtype=torch.float64)
    assigner = partial(ASSIGNERS["assign_task_aligned"], conflicts="containing", max_positives=2, kind="probiou")
    yield Case("assign_task_aligned, probiou", partial(_run_assigner, assigner), "cxcywh_rad", dtype=torch.float64)
    yield Case("nms, several tiles", _run_nms, shape_count=5001, dtype=torch.float64)
    yield Case("nms", _run_nms, "cxcywh_rad", dtype=torch.float64)
    yield Case("postprocess_detections", _run_postprocessing, "cxcywh_rad", 1000, torch.float64)
    yield Case("soft_nms", _run_soft_nms, shape_count=301, dtype=torch.float64)
    for reduction in "sum", "none":
        yield Case(f"collision_loss, {reduction}", partial(_compute_collisions, reduction), "cxcywh_rad", 301)
    yield Case("convert", lambda shapes, _, fmt: convert(shapes, fmt, "cxcywh_rad"), "polygon")


def _compute_loss(kind: str, pred: Tensor, target: Tensor, is_weighted: bool = False, **options: Any) -> Any:
    weight = (torch.arange(len(pred), device=pred.device) % 3).to(pred.dtype) if is_weighted else None
    return IoULoss(kind, **options).to(pred.device)(pred, target, weight)


def _find_best_matches(a: Tensor, b: Tensor, fmt: str) -> list[Tensor]:
    return [tensor for matches in best_match(a.detach(), b.detach(), fmt=fmt) for tensor in matches]


def _find_contained_points(a: Tensor, b: Tensor, fmt: str) -> Any:
    return contains_points(a[:, None], b[:, 0], fmt=fmt)


def _run_assigner(assigner: Callable[..., Sequence[Tensor]], a: Tensor, b: Tensor, fmt: str) -> Sequence[Tensor]:
    return assigner(a, b[:100].unflatten(0, (2, 50)), a[:, :2], fmt=fmt)


def _run_nms(a: Tensor, b: Tensor, fmt: str) -> Tensor:
    scores, labels = b[:, 0], torch.arange(len(a), device=a.device) % 2
    return nms(a, scores, 0.3, fmt=fmt, labels=labels)


def _run_postprocessing(a: Tensor, b: Tensor, fmt: str) -> Sequence[Tensor]:
    shapes, scores = a.detach().unflatten(0, (2, -1)), b[:, :2].unflatten(0, (2, -1))
    result = postprocess_detections(shapes, scores, iou_threshold=0.3, score_threshold=1, max_detections=600, fmt=fmt)
    return result.indices, result.labels


def _run_soft_nms(a: Tensor, b: Tensor, fmt: str) -> Sequence[Tensor]:
    scores = b[:, 0].abs()
    return soft_nms(a, scores, fmt=fmt)


def _compute_collisions(reduction: str, a: Tensor, b: Tensor, fmt: str) -> Tensor:
    return collision_loss(torch.stack([a, b]), fmt=fmt, dim=1, reduction=reduction)


def _make_shapes(case: Case) -> list[Tensor]:
    """Return two sets of shapes that overlap at equal indices, and are mostly disjoint at different indices."""
    generator, ndim = make_generator(0), get_dimension_count(case.fmt)
    boxes = torch.stack(sample_box_pairs(case.fmt, torch.full((case.shape_count,), 0.3), generator))
    boxes[..., :ndim] += 16 * torch.rand(case.shape_count, ndim, generator=generator)
    if case.fmt == "polygon":
        return [*create_polygons(boxes, torch.rand(2, case.shape_count, case.vertex_count, generator=generator))]
    return [*convert_boxes(boxes, case.fmt)]


def _time_call(case: Case, inputs: list[Tensor]) -> tuple[list[Tensor], float]:
    """Return the results, with the first input's gradient if they are differentiable, and the seconds taken."""
    shapes, start_time = inputs[0].clone().requires_grad_(), time.perf_counter()
    result = case.function(shapes, inputs[1], fmt=case.fmt)
    results = [result] if isinstance(result, Tensor) else list(result)
    if results[0].requires_grad:
        results += torch.autograd.grad(results[0].square().sum(), shapes)
    return [tensor.detach().cpu() for tensor in results], time.perf_counter() - start_time


def _compute_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not actual.is_floating_point():
        return 0.0 if actual.equal(expected) else math.inf
    error = (actual.double() - expected.double()).abs().max() / expected.abs().max()
    return error.nan_to_num(math.inf, math.inf).item()
