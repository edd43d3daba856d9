"""The scenes of `ioukit fit`: the N-IoU paper's single-pair regression and the MGIoU paper's visualizations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ... import backend, get_format_info, list_formats
from ..common.loss_spec import N_IOU_PAPER_ALPHA_CIOU, KindsArgument, LossSpec, parse_losses
from ..common.random_shapes import (
    convert_boxes,
    get_dimension_count,
    get_item_shape,
    has_vertices,
    sample_box_pairs,
    sample_boxes,
    sample_shape_pairs,
)
from ..common.result import Summary, Table, check_range, make_generator, track_progress
from .descents import (
    Descent,
    compute_mean_size,
    run_box_descent,
    run_collision_descent,
    run_paper_descent,
    run_shape_descent,
)
from .updates import UPDATES, create_update

MAX_STEP_COUNT = 10_000

_DescentRunner = Callable[[int], Descent]  # takes the step count
_ShapePair = tuple[ArrayLike, ArrayLike]  # the start and the target


class _Scene(NamedTuple):
    title: str
    default_losses: list[LossSpec]
    default_formats: list[str]


SCENES = {
    "pair": _Scene(
        "One pair of boxes",
        [
            *parse_losses("iou,giou,diou,ciou,siou,wiou-v1,diag-iou,miou,dice"),
            N_IOU_PAPER_ALPHA_CIOU,
            *parse_losses("n-ciou:n=1,n-ciou:n=5,n-ciou:n=9"),
        ],
        ["cxcywh"],
    ),
    "shapes": _Scene("One pair of shapes", parse_losses("mgiou"), list_formats()),
    "tangle": _Scene("A self-intersecting polygon", parse_losses("mgiou+,mgiou+:published=True,mgiou"), ["polygon"]),
    "crowd": _Scene("Colliding shapes", parse_losses("mgiou-,depth"), ["cxcywh_rad"]),
}
# The DIoU authors' example. The N-IoU paper does not state its pair.
_DEFAULT_PAIR = (10.5, 11.6, 2.2, 3), (10, 10, 1, 1)
_NOISE_STD = torch.tensor([0.6])
_START_OFFSET = 0.7  # along every axis, so that the start is not already near the target
_AGENT_COUNT = 24


@dataclass
class Fit:
    """The result of `fit`."""

    scene: str
    update: str
    step_count: int
    descents: dict[str, Descent]  # by loss name, followed by the format if there are several

    def describe(self) -> str:
        update = UPDATES[self.update] if self.scene == "pair" else "Adam on the true gradient"
        return f"{SCENES[self.scene].title}; {self.step_count:,} steps. Update: {update}"

    def summary(self) -> Summary:
        return {
            name: {
                "score": descent.metric_name,
                "start": descent.metric_values[0].item(),
                "end": descent.metric_values[-1].item(),
                "final_loss": descent.loss_values[-1].item(),
                "update": self.update if self.scene == "pair" else "adam",
                "options": descent.loss.options,
            }
            for name, descent in self.descents.items()
        }

    def tables(self) -> dict[str, Table]:
        steps = {"step": range(self.step_count + 1)}
        return {
            "loss": steps | {name: descent.loss_values for name, descent in self.descents.items()},
            "convergence": steps | {name: descent.metric_values for name, descent in self.descents.items()},
            "shapes": steps | self._collect_coordinate_columns(),
        }

    def _collect_coordinate_columns(self) -> dict[str, Any]:
        columns = {}
        for name, descent in self.descents.items():
            shapes_by_role = {"pred": descent.trajectory}
            if descent.target is not None:
                shapes_by_role["target"] = descent.target.expand(self.step_count + 1, *descent.target.shape)
            for role, shapes in shapes_by_role.items():
                for index, column in enumerate(shapes.flatten(1).T):
                    columns[f"{name} {role} {'xywh'[index] if self.scene == 'pair' else index}"] = column
        return columns


@backend("eager")  # one pair cannot amortize compiling a kernel
def fit(
    kinds: KindsArgument | None = None,
    *,
    scene: str | None = None,
    fmt: str | None = None,
    pair: tuple[ArrayLike, ArrayLike] | None = None,
    steps: int = 200,
    update: str = "gradient",
    seed: int = 0,
) -> Fit:
    """Return, for each kind, every step of regressing one shape to a target or of separating colliding shapes.

    Args:
        kinds: Such as `"ciou,n-ciou:n=5"`. The default depends on `scene`.
        scene: `"pair"` is the N-IoU paper's box regression, with its update rule. The others run Adam: `"shapes"` on
            a pair of each format, `"tangle"` on a self-intersecting polygon, and `"crowd"` on colliding shapes. The
            default is the first that supports `kinds` and `fmt`.
        fmt: A single format to run. The default depends on `scene`.
        pair: A custom start and target, in `fmt` or the scene's format.
        steps: The number of steps. The learning rate schedule scales with it.
        update: For the scene `"pair"`: `"gradient"`, or `"published"` for the DIoU authors' hand-derived update.
        seed: The seed of the random shapes, in every scene but `"pair"`.
    """
    check_range("steps", steps, 1, MAX_STEP_COUNT)
    make_generator(seed)  # validates `seed`, even if the scene does not use it
    requested_losses, fmt = [] if kinds is None else parse_losses(kinds), fmt and get_format_info(fmt).name
    scene = scene or _select_scene(requested_losses, fmt)
    if scene not in SCENES:
        raise ValueError(f"scene must be one of {', '.join(SCENES)}; got {scene!r}")
    default_formats = SCENES[scene].default_formats
    losses, formats = requested_losses or SCENES[scene].default_losses, [fmt] if fmt else default_formats
    if scene in ("pair", "tangle") and formats != default_formats:
        raise ValueError(f"the scene {scene!r} supports only {default_formats[0]}; for {fmt!r} use the scene 'shapes'")
    if update != "gradient" and (scene != "pair" or update not in UPDATES):
        raise ValueError(f"update must be 'gradient' or, for the scene 'pair', 'published'; got {update!r}")
    if pair is not None and (scene == "crowd" or len(formats) > 1):
        raise ValueError("a custom start and target require a single fmt, and a scene other than 'crowd'")

    # All runners are created first, so that invalid arguments raise before any descent runs.
    runners: list[_DescentRunner]
    if scene == "pair":
        start, target = _validate_pair(_DEFAULT_PAIR if pair is None else pair, "cxcywh")
        losses = _filter_by_update(losses, update, is_strict=bool(requested_losses))
        runners = [partial(run_paper_descent, loss, update, start, target) for loss in losses]
    elif scene == "crowd":
        runners = [_create_collision_runner(loss, formats[0], seed) for loss in losses]
    else:
        runners = [
            _create_regression_runner(loss, fmt, pair, scene, seed)
            for loss in losses
            for fmt in loss.filter_formats(formats)
        ]
    descents = [run_descent(steps) for run_descent in track_progress(runners, "descents")]
    names = [descent.loss.name + (f" {descent.fmt}" if len(formats) > 1 else "") for descent in descents]
    return Fit(scene, update, steps, dict(zip(names, descents, strict=True)))


def _select_scene(losses: list[LossSpec], fmt: str | None) -> str:
    kinds = {loss.kind for loss in losses}
    if kinds & {loss.kind for loss in SCENES["crowd"].default_losses}:
        return "crowd"
    if "mgiou+" in kinds:
        return "tangle"
    return "pair" if fmt in (None, "cxcywh") and all(loss.supports_format("cxcywh") for loss in losses) else "shapes"


def _filter_by_update(losses: list[LossSpec], update: str, is_strict: bool) -> list[LossSpec]:
    """Return the `losses` that `update` supports. If `is_strict`, any other loss raises `ValueError`."""
    supported = []
    for loss in losses:
        try:
            create_update(update, loss, "cxcywh")
        except ValueError:
            if is_strict:
                raise
        else:
            supported.append(loss)
    return supported


def _validate_pair(pair: _ShapePair, fmt: str) -> tuple[Tensor, Tensor]:
    shapes = []
    for role, shape in zip(("start", "target"), pair, strict=True):
        values = torch.as_tensor(shape, dtype=torch.float64).detach().flatten()
        item_shape = get_item_shape(fmt, len(values))
        if item_shape.numel() != len(values) or not values.isfinite().all():
            raise ValueError(f"{role} must be {item_shape.numel()} finite numbers in {fmt}; got {values.tolist()}")
        shapes.append(values.view(item_shape))
    start, target = shapes
    if not compute_mean_size(target, fmt) > 0:
        raise ValueError(f"read as {fmt}, the target is empty: {target.tolist()}")
    return start, target


def _create_regression_runner(
    loss: LossSpec, fmt: str, pair: _ShapePair | None, scene: str, seed: int
) -> _DescentRunner:
    if pair is not None:
        return partial(run_shape_descent, loss, fmt, *_validate_pair(pair, fmt))
    if scene == "tangle":
        (start,), (target,) = sample_shape_pairs(fmt, _NOISE_STD, make_generator(seed))
        return partial(run_shape_descent, loss, fmt, start[[0, 2, 1, 3]], target)
    (start,), (target,) = sample_box_pairs(fmt, _NOISE_STD, make_generator(seed))
    start[: get_dimension_count(fmt)] += _START_OFFSET
    if has_vertices(fmt):
        return partial(run_box_descent, loss, fmt, start, target)
    return partial(run_shape_descent, loss, fmt, convert_boxes(start, fmt), convert_boxes(target, fmt))


def _create_collision_runner(loss: LossSpec, fmt: str, seed: int) -> _DescentRunner:
    if loss not in SCENES["crowd"].default_losses:
        raise ValueError(f"the scene 'crowd' supports only mgiou- and depth, without options; got {loss.name!r}")
    generator, ndim = make_generator(seed), get_dimension_count(fmt)
    boxes = sample_boxes(fmt, _AGENT_COUNT, generator)
    region_size = _AGENT_COUNT ** (1 / ndim)  # one shape per unit of area or volume
    boxes[:, :ndim] = torch.rand(_AGENT_COUNT, ndim, generator=generator) * region_size
    return partial(run_collision_descent, loss, fmt, boxes)
