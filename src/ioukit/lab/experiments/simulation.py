"""The N-IoU paper's regression simulation: from each of K points, 49 boxes are regressed to each of 7 targets."""

import math
import time
from dataclasses import dataclass
from functools import cache
from itertools import permutations, product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import convert, get_format_info
from ..common.loss_spec import N_IOU_PAPER_ALPHA_CIOU, KindsArgument, LossSpec, parse_losses
from ..common.random_shapes import get_box_format, get_dimension_count, is_axis_aligned, sample_rotations
from ..common.result import Summary, Table, check_range, make_generator, track_progress
from .updates import UPDATES, create_update, list_learning_rates

STEP_COUNT = 200
TARGET_CENTER = 3.0
CONVERGENCE_THRESHOLD = 0.05  # the largest final error of a converged case
SWEEP_N_VALUES = -0.5, 0, 0.5, 1, 2, 3, 5, 7, 9, 12, 15
MAX_POINT_COUNT = 100_000

_ASPECT_RATIOS = torch.tensor([1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4])
_AREAS = torch.tensor([0.5, 0.67, 0.75, 1, 1.33, 1.5, 2])
CASES_PER_POINT = len(_ASPECT_RATIOS) ** 2 * len(_AREAS)
_POINTS_PER_BATCH = 200  # enough to amortize the call overhead, and few enough to fit in the CPU cache


@dataclass
class Run:
    """The simulation of one loss."""

    loss: LossSpec
    errors: Tensor  # summed over the cases, at each step from step 0
    point_errors: Tensor  # the mean final error of each point's cases
    median_error: float
    unconverged_fraction: float
    seconds: float

    @property
    def metrics(self) -> dict[str, float]:
        return {
            "final_error": self.errors[-1].item(),
            "median_error": self.median_error,
            "unconverged": self.unconverged_fraction,
        }


@dataclass
class Simulation:
    """The result of `simulate`."""

    fmt: str
    update: str
    points: Tensor
    runs: list[Run]
    sweep: list[Run]  # one kind at each of `SWEEP_N_VALUES`, from the first `sweep_points` points

    def describe(self) -> str:
        cases = f"{len(self.points) * CASES_PER_POINT:,} cases of {self.fmt} (K = {len(self.points):,})"
        return f"{cases}; {STEP_COUNT} steps. Update: {UPDATES[self.update]}"

    def summary(self) -> Summary:
        summary: Summary = {
            run.loss.name: run.metrics | {"seconds": run.seconds, "update": self.update, "options": run.loss.options}
            for run in self.runs
        }
        if self.sweep:
            summary[self.sweep[0].loss.name]["sweep"] = self._list_sweep_rows()
        return summary

    def tables(self) -> dict[str, Table]:
        coordinates = dict(zip("xyz", self.points.T, strict=False))
        tables: dict[str, Table] = {
            "error": {"step": range(STEP_COUNT + 1), **{run.loss.name: run.errors for run in self.runs}},
            "positions": coordinates | {run.loss.name: run.point_errors for run in self.runs},
        }
        if rows := self._list_sweep_rows():
            tables["sweep"] = {name: [row[name] for row in rows] for name in rows[0]}
        return tables

    def _list_sweep_rows(self) -> list[dict[str, float]]:
        return [{"n": run.loss.options["n"], "points": len(run.point_errors)} | run.metrics for run in self.sweep]


def simulate(
    kinds: KindsArgument | None = None,
    *,
    points: int = 10,
    fmt: str = "cxcywh",
    update: str = "gradient",
    sweep_points: int = 10,
    seed: int = 0,
) -> Simulation:
    """Return each kind's regression errors on 343 cases per point, and a sweep of `n` for the last kind that takes it.

    Args:
        kinds: Such as `"ciou,n-ciou:n=5"`. The default is the paper's six kinds, or kinds that support `fmt`.
        points: The number of starting points, which the paper calls K.
        fmt: The format of the shapes. Rotated shapes start at a random rotation, and their targets are axis-aligned.
        update: `"gradient"` for the true gradient, or `"published"` for the DIoU authors' hand-derived update.
        sweep_points: How many of the starting points the sweep uses. 0 skips the sweep.
        seed: The seed of the starting points and rotations.
    """
    check_range("points", points, 1, MAX_POINT_COUNT)
    check_range("sweep_points", sweep_points, 0, MAX_POINT_COUNT)
    fmt = get_format_info(fmt).name
    losses = _list_default_losses(fmt) if kinds is None else parse_losses(kinds)
    for loss in losses:
        create_update(update, loss, fmt)  # validates every loss before the first one runs
    starts = TARGET_CENTER - 2 + 4 * torch.rand(points, get_dimension_count(fmt), generator=make_generator(seed))
    sweep_losses, sweep_starts = _list_sweep_losses(losses, fmt) if sweep_points else [], starts[:sweep_points]
    runs = [_simulate_loss(loss, starts, fmt, update, seed) for loss in track_progress(losses, "kinds")]
    sweep = [_simulate_loss(loss, sweep_starts, fmt, update, seed) for loss in track_progress(sweep_losses, "sweep")]
    return Simulation(fmt, update, starts, runs, sweep)


def create_cases(points: Tensor, fmt: str, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the initial boxes and the targets in the box format of `fmt`, `CASES_PER_POINT` for each of `points`.

    The height of a 3-D box is the cube root of its volume. `generator` samples the initial rotations.
    """
    ndim = points.shape[1]
    combinations = torch.cartesian_prod(_ASPECT_RATIOS, _AREAS, _ASPECT_RATIOS).repeat(len(points), 1)
    target_aspect, area, aspect = combinations.T[..., None]
    exponents = torch.tensor([0.5, -0.5, 0][:ndim])
    rotations = sample_rotations(fmt, len(area), generator)
    identity_rotations = torch.zeros_like(rotations)
    if get_box_format(fmt) == "cuboid":
        identity_rotations[:, 0] = 1
    centers = points.repeat_interleave(CASES_PER_POINT, 0)
    return (
        torch.cat([centers, area ** (1 / ndim) * aspect**exponents, rotations], 1),
        torch.cat([torch.full_like(centers, TARGET_CENTER), target_aspect**exponents, identity_rotations], 1),
    )


def compute_errors(boxes: Tensor, targets: Tensor, fmt: str) -> Tensor:
    """Return the absolute errors of `boxes` against axis-aligned `targets`, in center, sizes and angle in radians.

    Both are in the box format of `fmt`. Of a box's equivalent parameterizations, the least rotated one is used.
    """
    if is_axis_aligned(fmt):
        return (boxes - targets).abs_()
    ndim = get_dimension_count(fmt)
    if get_box_format(fmt) == "cuboid":
        (symmetries, axis_orders), quaternions = _compute_cube_symmetries(), boxes[:, 6:]
        nearest_indices = (quaternions @ symmetries.T).abs_().argmax(1)
        nearest = symmetries[nearest_indices]
        nearest = nearest * (quaternions * nearest).sum(1, keepdim=True).sign()  # q and -q are the same rotation
        chord = torch.linalg.vector_norm(quaternions - nearest, dim=1, keepdim=True)
        sizes, angle = boxes[:, 3:6].gather(1, axis_orders[nearest_indices]), 4 * (chord / 2).asin()
    else:
        right_angle_count, sizes = (boxes[:, -1:] / (math.pi / 2)).round(), boxes[:, ndim : 2 * ndim]
        sizes = torch.where(right_angle_count % 2 == 0, sizes, sizes[:, [1, 0, 2][:ndim]])
        angle = boxes[:, -1:] - right_angle_count * (math.pi / 2)
    return (torch.cat([boxes[:, :ndim], sizes, angle], 1) - pad(targets[:, : 2 * ndim], (0, 1))).abs_()


@cache
def _compute_cube_symmetries() -> tuple[Tensor, Tensor]:
    """Return a cube's 24 rotational symmetries as quaternions, and the local axes that each maps to x, y and z."""
    corners = convert(torch.tensor([0.0, 0, 0, 1, 1, 1, 0]), "box3d", "corners3d")
    signs = torch.tensor(list(product((1, -1), repeat=3)))
    frames = (torch.eye(3)[torch.tensor(list(permutations(range(3))))] * signs[:, None, None]).flatten(0, 1)
    frames = frames[frames.det() > 0]
    return convert(corners @ frames, "corners3d", "cuboid")[:, 6:], frames.abs().argmax(1)


def _list_default_losses(fmt: str) -> list[LossSpec]:
    if is_axis_aligned(fmt):
        return [*parse_losses("iou,giou,diou,ciou"), N_IOU_PAPER_ALPHA_CIOU, LossSpec.from_string("n-ciou")]
    return [loss for loss in parse_losses("mgiou,iou,diou,gwd,kld,kfiou,probiou") if loss.supports_format(fmt)]


def _list_sweep_losses(losses: list[LossSpec], fmt: str) -> list[LossSpec]:
    """Return the last of `losses` that accepts the option `n`, at each of `SWEEP_N_VALUES`."""
    for loss in reversed(losses):
        variants = [loss._replace(options=loss.options | {"n": n}) for n in SWEEP_N_VALUES]
        if variants[0].supports_format(fmt):
            return variants
    return []


def _simulate_loss(loss: LossSpec, points: Tensor, fmt: str, update: str, seed: int) -> Run:
    rotation_generator = make_generator((seed + 1) % 2**32)  # every kind starts from the same rotations
    errors, final_errors = torch.zeros(STEP_COUNT + 1, dtype=torch.float64), torch.empty(len(points), CASES_PER_POINT)
    start_time = time.perf_counter()
    for batch_start in track_progress(range(0, len(points), _POINTS_PER_BATCH), loss.name):
        batch = slice(batch_start, batch_start + _POINTS_PER_BATCH)
        pred, target = create_cases(points[batch], fmt, rotation_generator)
        apply_update = create_update(update, loss, fmt)
        for step, learning_rate in enumerate(list_learning_rates(STEP_COUNT)):
            errors[step] += compute_errors(pred, target, fmt).sum()
            apply_update(pred, target, learning_rate)
        final_errors[batch] = compute_errors(pred, target, fmt).sum(1).view(-1, CASES_PER_POINT)
    final_errors.masked_fill_(final_errors.isnan(), math.inf)  # a diverged case counts as unconverged
    errors[-1] = final_errors.sum(1).double().sum()
    unconverged_fraction = (final_errors > CONVERGENCE_THRESHOLD).sum().item() / final_errors.numel()
    point_errors, median_error = final_errors.mean(1), float(np.median(final_errors))
    return Run(loss, errors, point_errors, median_error, unconverged_fraction, time.perf_counter() - start_time)
