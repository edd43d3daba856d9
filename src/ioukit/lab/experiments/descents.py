"""Single runs of gradient descent that record every step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import collision_loss, convert, get_format_info, iou
from ..common.loss_spec import LossSpec
from ..common.optimize import create_adam_step
from ..common.random_shapes import (
    convert_boxes,
    create_polygons,
    get_box_format,
    get_dimension_count,
    get_format_options,
    has_vertices,
    is_elliptical,
)
from ..common.result import track_progress
from .updates import create_update, list_learning_rates

_ADAM_LEARNING_RATE = 0.05  # in radians for angles, and relative to the target's size for lengths


@dataclass
class Descent:
    """One optimization run. Each tensor but `target` has a leading dimension of steps, starting at step 0."""

    loss: LossSpec
    fmt: str
    target: Tensor | None  # None in the collision scene
    trajectory: Tensor  # the predicted shape, or all shapes of the collision scene
    loss_values: Tensor
    metric_name: str  # "iou"; "mgiou" for a format without an exact IoU; or "colliding", a number of shapes
    metric_values: Tensor
    collision_mask: Tensor | None = None  # which shapes of the collision scene overlap another


def run_paper_descent(loss: LossSpec, update: str, start: Tensor, target: Tensor, step_count: int) -> Descent:
    """Return the descent of the `cxcywh` box `start` to `target` by the N-IoU paper's rule named `update`.

    The paper's learning rates assume a target of area 1, and are scaled to the area of `target`.
    """
    apply_update, target_size = create_update(update, loss, "cxcywh"), compute_mean_size(target, "cxcywh")
    # The published update is not scale-invariant, so its boxes are normalized to that area. The true gradient keeps
    # the caller's units, because the options of a loss may be in those units.
    scale = target_size if update == "published" else 1
    pred, trajectory = start[None] / scale, [start]
    for learning_rate in track_progress(list_learning_rates(step_count), "steps"):
        apply_update(pred, target[None] / scale, learning_rate * (target_size / scale) ** 2)
        trajectory.append(pred[0] * scale)
    return _evaluate_trajectory(loss, "cxcywh", torch.stack(trajectory), target)


def run_shape_descent(loss: LossSpec, fmt: str, start: Tensor, target: Tensor, step_count: int) -> Descent:
    """Return the descent of `start` to `target` by Adam on the coordinates of `fmt`."""
    criterion, scales = loss.create_module(fmt, "sum"), _compute_parameter_scales(start, target, fmt)
    trajectory = _minimize(lambda shape: criterion(shape, target), start, scales, step_count)
    return _evaluate_trajectory(loss, fmt, trajectory, target)


def run_box_descent(loss: LossSpec, fmt: str, start: Tensor, target: Tensor, step_count: int) -> Descent:
    """Return the descent of a shape in the vertex format `fmt` by Adam on the box that generates its vertices.

    `start` and `target` are in the box format of `fmt`. Plain MGIoU assumes that a shape keeps its structure, which
    independent vertices would not.
    """

    def create_shapes(boxes: Tensor) -> Tensor:
        return create_polygons(boxes, boxes.new_zeros(5)) if fmt == "polygon" else convert_boxes(boxes, fmt)

    criterion, target_shape = loss.create_module(fmt, "sum"), create_shapes(target)
    scales = _compute_parameter_scales(start, target, get_box_format(fmt))
    trajectory = _minimize(lambda box: criterion(create_shapes(box), target_shape), start, scales, step_count)
    return _evaluate_trajectory(loss, fmt, create_shapes(trajectory), target_shape)


def run_collision_descent(loss: LossSpec, fmt: str, start: Tensor, step_count: int) -> Descent:
    """Return the descent of the boxes `start` on a collision loss, as shapes in `fmt`.

    Only the centers are optimized. Otherwise the shapes would avoid collisions by shrinking.
    """

    def compute_agent_losses(boxes: Tensor) -> Tensor:
        shapes = convert_boxes(boxes, fmt)
        return collision_loss(shapes, loss.kind, fmt=fmt, dim=-1, reduction="none", **get_format_options(fmt))

    ndim = get_dimension_count(fmt)
    scales = pad(torch.ones(ndim), (0, start.shape[1] - ndim))
    trajectory = _minimize(lambda boxes: compute_agent_losses(boxes).sum(), start, scales, step_count)
    agent_losses = compute_agent_losses(trajectory)
    shapes, collision_mask = convert_boxes(trajectory, fmt), agent_losses > 0
    return Descent(loss, fmt, None, shapes, agent_losses.sum(1), "colliding", collision_mask.sum(1), collision_mask)


def compute_mean_size(shape: Tensor, fmt: str) -> float:
    """Return the geometric mean of the side lengths of the box of `shape`, which is in `fmt`."""
    if has_vertices(fmt):
        sizes = shape.amax(0) - shape.amin(0)
    else:
        box = shape if is_elliptical(fmt) else convert(shape, fmt, get_box_format(fmt))
        ndim = get_dimension_count(fmt)
        sizes = box[ndim : 2 * ndim]
    return sizes.log().mean().exp().item()


def _compute_parameter_scales(start: Tensor, target: Tensor, fmt: str) -> Tensor:
    """Return the scale of each coordinate of `fmt`: the size of `target` for a length, one radian for a rotation."""
    scales = torch.full_like(start, compute_mean_size(target, fmt))
    if fmt in ("cuboid", "ellipsoid"):
        scales[6:] = start[6:].norm() / 2  # a quaternion encodes half the angle
    elif not has_vertices(fmt):
        scales[2 * get_dimension_count(fmt) :] = math.degrees(1) if "deg" in fmt else 1
    return scales


@torch.enable_grad()
def _minimize(objective: Callable[[Tensor], Tensor], start: Tensor, scales: Tensor, step_count: int) -> Tensor:
    """Return `start` and the iterates of Adam on `objective`. `scales` multiplies each coordinate's step size."""
    offsets, trajectory = torch.zeros_like(start, requires_grad=True), [start]
    apply_step = create_adam_step([offsets], _ADAM_LEARNING_RATE, step_count)
    for _ in track_progress(range(step_count), "steps"):
        apply_step(objective(start + offsets * scales))
        trajectory.append(start + offsets.detach() * scales)
    return torch.stack(trajectory)


def _evaluate_trajectory(loss: LossSpec, fmt: str, trajectory: Tensor, target: Tensor) -> Descent:
    loss_values = loss.create_module(fmt, "none").eval()(trajectory, target)
    metric_name = "iou" if get_format_info(fmt).has_exact_iou else "mgiou"
    metric_values = iou(trajectory, target, metric_name, fmt=fmt, **get_format_options(fmt))
    return Descent(loss, fmt, target, trajectory, loss_values, metric_name, metric_values)
