"""The collision loss, which penalizes overlap between the agents of a scene."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, overload

import torch
from numpy.typing import NDArray
from torch import Tensor

from .compiler.formula import Components, Formula, ItemShape, get_compute_dtype
from .compiler.hints import detach_where, mark_masked, zero_where
from .frontend.arguments import (
    ArrayLike,
    check_reduction,
    convert_to_input_type,
    copy_for_backward,
    prepare_agent_values,
    prepare_shapes,
)
from .frontend.declared_formats import resolve_format
from .frontend.faces import get_table_item_shapes, parse_faces
from .frontend.nonfinite import are_finite, propagate_nonfinite, sum_coordinates
from .geometry.formats import Format, find_format
from .kinds.collision import COLLISION_KINDS
from .runtime.dispatch import evaluate, evaluate_sum
from .utils.lookup import look_up

_MAX_AGENTS = 2**24  # float32 represents every agent id up to this exactly


@overload
def collision_loss(
    shapes: Tensor,
    kind: str = ...,
    *,
    fmt: str | None = ...,
    dim: int | None = ...,
    mask: Tensor | ArrayLike | None = ...,
    scores: Tensor | ArrayLike | None = ...,
    reduction: str = ...,
    faces: Any = ...,
) -> Tensor: ...
@overload
def collision_loss(
    shapes: ArrayLike,
    kind: str = ...,
    *,
    fmt: str | None = ...,
    dim: int | None = ...,
    mask: ArrayLike | None = ...,
    scores: ArrayLike | None = ...,
    reduction: str = ...,
    faces: Any = ...,
) -> NDArray[Any]: ...
def collision_loss(
    shapes: Any,
    kind: str = "mgiou-",
    *,
    fmt: str | None = None,
    dim: int | None = None,
    mask: Any = None,
    scores: Any = None,
    reduction: str = "sum",
    faces: Any = None,
) -> Any:
    """Return a differentiable collision loss, which penalizes overlap between every two agents of a scene.

    Use it for collision avoidance in trajectory prediction, motion planning or layout optimization. A colliding pair
    adds its penalty to the loss of both agents. For convex shapes with flat sides, the loss is 0 exactly if nothing
    overlaps. Concave polygons, ellipses and ellipsoids may also be penalized when they are close but disjoint.

    Args:
        shapes: The agents' shapes, such as rotated boxes `(agents, time, 5)`.
        kind: `"mgiou-"` for a penalty from 0 to 1 per pair. Or `"depth"` for the penetration depth: the length of
            the shortest translation that separates the pair, in the units of `shapes`. Only `"depth"` pushes out a
            shape that lies entirely inside another.
        fmt: The coordinate format, such as `"cxcywh_rad"`: one of `list_formats()`. The default is the format of
            torchvision `BoundingBoxes`, and `"xyxy"` for any other input.
        dim: The leading dimension that indexes the agents, required if there are several. The others, such as batch
            and time, index independent scenes. -1 is the last leading dimension; other negative values raise
            `ValueError`.
        mask: False or 0 for an agent to ignore, such as padding. It has one dimension per leading dimension of
            `shapes`, of the same size or of size 1.
        scores: A weight for each agent's loss, such as a mode's probability, shaped like `mask`. Gradients flow to it.
        reduction: `"none"` for each agent's loss, `"sum"`, or `"mean"` over the unmasked agents.
        faces: For the format `"polyhedron"`, the vertex indices of each face, which all agents share.

    Returns:
        A scalar, or the leading shape of `shapes` if `reduction` is `"none"`. The result is NumPy if no argument is a
            tensor.

    Examples:
        >>> cars = torch.tensor([[0.0, 0, 4, 2, 0], [3.5, 0, 4, 2, 0], [20, 0, 4, 2, 0]])
        >>> ioukit.collision_loss(cars, "depth", fmt="cxcywh_rad", reduction="none")
        tensor([0.5000, 0.5000, 0.0000])
    """
    look_up(COLLISION_KINDS, kind, "collision kind")
    fmt, (shapes,) = resolve_format(fmt, copy_for_backward(shapes, scores))
    kind, shape_format = kind.lower(), find_format(fmt)
    check_reduction(reduction)
    if shape_format.matches_shape(getattr(shapes, "shape", ())):  # checks the agent count before `shapes` is copied
        _resolve_agent_dim(dim, shape_format.get_batch_shape(shapes))
    tensor = prepare_shapes(shapes, shape_format, "shapes")
    batch_shape = shape_format.get_batch_shape(tensor)
    dim = _resolve_agent_dim(dim, batch_shape)
    last_dim = len(batch_shape) - 1
    # A kernel vectorizes along the last dimension, so the agents go last only if they outnumber the scenes.
    pair_dim = last_dim if batch_shape[dim] ** 2 > math.prod(batch_shape) else 0

    def expand_pairs(per_agent: Tensor) -> list[Tensor]:
        """Return two views that broadcast to all pairs of agents, along `pair_dim` and `pair_dim + 1`."""
        per_agent = per_agent.movedim(dim, pair_dim).contiguous()
        return [per_agent.unsqueeze(pair_dim + 1), per_agent.unsqueeze(pair_dim)]

    # `agent_ids` start at 1; 0 marks a masked agent. The kernel counts pair (i, j) only if 0 < i < j.
    agent_ids = torch.arange(1, batch_shape[dim] + 1, dtype=get_compute_dtype(tensor), device=tensor.device)
    agent_ids = agent_ids.view(-1, *[1] * (last_dim - dim)).expand(batch_shape)
    if mask is not None:
        agent_ids = torch.where(prepare_agent_values(mask, "mask", batch_shape, tensor) != 0, agent_ids, 0)
    operands = [*expand_pairs(tensor), *_get_face_tables(shape_format, faces, tensor), *expand_pairs(agent_ids)]
    weights = None
    if scores is not None:
        weights = prepare_agent_values(copy_for_backward(scores, tensor), "scores", batch_shape, tensor)

    if reduction == "none":
        formula = _CollisionFormula(kind, shape_format, is_weighted=False)
        row_sums, column_sums = (evaluate(formula, operands, (), ids.shape) for ids in operands[-2:])
        loss = (row_sums.squeeze(pair_dim + 1) + column_sums.squeeze(pair_dim)).movedim(pair_dim, dim)
        if weights is not None:
            loss = loss * torch.where(agent_ids > 0, weights, 0)
    else:
        operands += expand_pairs(tensor.new_ones(()).expand([1] * len(batch_shape)) if weights is None else weights)
        divisor = (math.prod(batch_shape) or 1) if reduction == "mean" and mask is None else 1
        (loss,) = evaluate_sum(_CollisionFormula(kind, shape_format, is_weighted=True), operands, (), divisor)
        if reduction == "mean" and mask is not None:
            loss = loss / agent_ids.count_nonzero().clamp(min=1)
    return convert_to_input_type(loss, shapes, mask, scores)


@dataclass(frozen=True)
class _CollisionFormula(Formula, tag="collision"):
    """The penalty of one pair of agents, times the sum of their weights if `is_weighted`.

    The operands are the two shapes, the face tables if `fmt.has_faces`, the two agent ids, and the two weights.
    """

    kind: str
    fmt: Format
    is_weighted: bool

    @property
    def name(self) -> str:
        return f"collisions of {self.fmt.name!r}"

    def get_key_arguments(self) -> tuple[Any, ...]:
        return self.kind, self.fmt.name, self.is_weighted

    @classmethod
    def from_key_arguments(cls, *arguments: Any) -> Formula:
        kind, fmt, is_weighted = arguments
        return cls(kind, find_format(fmt), is_weighted)

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return (self.fmt.item_shape,) * 2 + get_table_item_shapes(self.fmt) + ((),) * (4 if self.is_weighted else 2)

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        tables_end = 2 + len(get_table_item_shapes(self.fmt))
        first_id, second_id, *raw_weights = (component for (component,) in operands[tables_end:])
        is_counted = (first_id > 0) & (first_id < second_id)
        # A pair that is not counted gets a zero gradient, even if it holds NaN.
        *shapes, weights = (detach_where(components, ~is_counted) for components in (*operands[:2], raw_weights))
        mark_masked(~is_counted)
        pair = self.fmt.make_pair(*shapes, *operands[2:tables_end])
        input_sums = [sum_coordinates(self.fmt, shape) for shape in shapes]
        penalty = COLLISION_KINDS[self.kind](pair)
        if self.is_weighted:
            penalty, input_sums = penalty * (weights[0] + weights[1]), [*input_sums, *weights]
        is_zero = ~is_counted | (pair.is_disjoint & are_finite(input_sums))
        return (zero_where(is_zero, propagate_nonfinite(penalty, input_sums)),)


def _resolve_agent_dim(dim: Any, batch_shape: tuple[int, ...]) -> int:
    """Return the caller's `dim` as a non-negative index into `batch_shape`, after validating it and the agent count."""
    if not batch_shape:
        raise ValueError("shapes must have a leading dimension of agents; got a single shape")
    if dim is None and len(batch_shape) > 1:
        raise ValueError(f"shapes has the leading dimensions {tuple(batch_shape)}; pass dim= to select the agents' one")
    if not isinstance(dim, Integral | None) or isinstance(dim, bool):
        raise TypeError(f"dim must be an integer; got {dim!r}")
    # PyTorch counts a negative dim from the tensor's last dimension, not the last leading one, so -2 is ambiguous.
    if not -1 <= (dim := int(dim or 0)) < len(batch_shape):
        raise ValueError(
            f"dim must index the leading dimensions {tuple(batch_shape)}: 0 to {len(batch_shape) - 1}, or -1 for the "
            f"last of those; got {dim}"
        )
    if batch_shape[dim] > _MAX_AGENTS:
        raise ValueError(f"shapes has {batch_shape[dim]:,} agents, but the limit is {_MAX_AGENTS:,}")
    return int(dim % len(batch_shape))


def _get_face_tables(fmt: Format, raw_faces: Any, shapes: Tensor) -> list[Tensor]:
    if not fmt.has_faces:
        if raw_faces is not None:
            raise TypeError(f"only 'polyhedron' takes faces; the format is {fmt.name!r}")
        return []
    faces = parse_faces(fmt, raw_faces)
    if not faces.is_shared:
        raise ValueError("faces must be one list that all agents share; got two different lists")
    return faces.get_tables(shapes, shapes)
