"""An assigner's validated arguments, from which it builds the scores that it searches."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.formula import ItemShape, get_compute_dtype
from ..frontend.arguments import (
    as_auxiliary_tensor,
    cast_for_kernel,
    convert_to_input_type,
    prepare_operands,
    prepare_shapes,
)
from ..frontend.config import assign_option_slots, get_call_config
from ..frontend.culling import select_bounds
from ..frontend.declared_formats import resolve_format
from ..frontend.formulas import BoundsFormula, PairFormula
from ..runtime.dispatch import evaluate_stacked
from ..search.pair_scores import Axis, Culling, Lookup, PairScores
from ..search.ranking import evaluate_selected
from .formulas import Candidate, CandidateFormula, CenterFormula

BACKGROUND, IGNORED = -1, -2
PER_TARGET, PER_ANCHOR = Axis.ROW, Axis.COLUMN
_SAMPLE_SIZE = 16  # anchors per image. Reading all class scores would take as long as the assignment


class Assignment(NamedTuple):
    """The result of an assigner. Each field is `(B, A)`, or `(A,)` if no argument has a batch dimension.

    Attributes:
        indices: The int64 index of each anchor's target. It is -1 for background, and -2 for an ignored anchor.
        similarities: The similarity of each positive anchor to its target, and otherwise 0. From `assign_max_iou`, it
            is each anchor's highest similarity, also for background.
        weights: The classification target of each positive anchor: a soft label, or 1. It is otherwise 0.
    """

    indices: Any
    similarities: Any
    weights: Any


class _Operand(NamedTuple):
    tensor: Tensor  # (B or 1, G or A, *item)
    axis: Axis
    item_shape: ItemShape  # as a formula declares it


class Scene:
    """A batch of images, whose G targets are the rows and whose A anchors are the columns of each `PairScores`.

    `shapes` are the caller's arguments by name: the anchors, the targets, and any further shapes per target.
    """

    def __init__(
        self,
        shapes: Mapping[str, Any],
        mask: Any,
        fmt: str | None,
        kind: str,
        options: Mapping[str, Any],
        kind_options: Mapping[str, Any] | None,
    ) -> None:
        for name in options.keys() & (kind_options or {}).keys():
            raise TypeError(f"the option {name} is both a keyword argument and in kind_options")
        self._arguments = [*shapes.values()]
        anchors_name, targets_name, *other_names = shapes
        fmt, (anchors, targets, *others) = resolve_format(fmt, *self._arguments)
        self.config = get_call_config(kind, fmt, {**options, **(kind_options or {})}, False, targets)
        self.fmt = self.config.fmt
        anchors, targets = prepare_operands(anchors, targets, self.fmt, (anchors_name, targets_name))
        self.template, self.dtype = targets, get_compute_dtype(targets)
        self._sizes: dict[str, tuple[int, str]] = {}  # by "B", "G" and "A": the size, and the argument that has it
        self._operands: dict[str, _Operand] = {}
        self._bounds: dict[str, Tensor] = {}
        self._lookup: Lookup | None = None
        self._add_shapes("anchors", anchors, PER_ANCHOR, anchors_name)
        self._add_shapes("targets", targets, PER_TARGET, targets_name)
        self._tables = self.config.make_operands(anchors, targets)[2:]
        for name, value in zip(other_names, others, strict=True):
            self._add_shapes(name, prepare_shapes(value, self.fmt, name), PER_TARGET, name)
            self.config.make_operands(anchors, self[name])  # checks the faces' vertex indices
        self.mask = self.prepare_mask(mask, "mask", PER_TARGET)
        self.anchor_mask: Tensor | None = None

    def __getitem__(self, name: str) -> Tensor:
        return self._operands[name].tensor

    @property
    def shape(self) -> tuple[int, int, int]:
        """B, G and A."""
        return self._sizes.get("B", (1,))[0], self._sizes["G"][0], self._sizes["A"][0]

    def add_operand(self, name: str, value: Any, axis: Axis, item_shape: ItemShape = ()) -> None:
        """Validate the caller's argument `value`, and make it the attribute `name` of a `Candidate`."""
        self._arguments.append(value)
        tensor = cast_for_kernel(self._prepare_list(value, name, axis, item_shape), self.dtype)
        self.add_intermediate(name, tensor, axis)

    def add_intermediate(self, name: str, tensor: Tensor, axis: Axis) -> None:
        """Do the same for a computed `tensor`, which has a batch dimension."""
        self._operands[name] = _Operand(tensor.contiguous(), axis, tuple(tensor.shape[2:]))

    def add_centers(self, name: str, shapes_name: str) -> None:
        """Add the centers of the bounding boxes of the operand `shapes_name`."""
        shapes, axis, _ = self._operands[shapes_name]
        self.add_intermediate(name, evaluate_stacked(CenterFormula(self.fmt), [shapes], ()), axis)

    def add_class_scores(self, class_scores: Any, target_labels: Any) -> Tensor:
        """Make each anchor's score for each target's class available to `score_pairs`, and return all scores."""
        self._arguments += class_scores, target_labels
        table = self._convert_array(class_scores, "class_scores")
        if table.ndim < 2 or not table.shape[-1]:
            raise ValueError(f"class_scores must be (B, A, C) or (A, C), with C >= 1; got {tuple(table.shape)}")
        table = cast_for_kernel(self._prepare_list(table, "class_scores", PER_ANCHOR, table.shape[-1:]), self.dtype)
        labels = self._prepare_list(target_labels, "target_labels", PER_TARGET, ())
        if labels.is_cpu:  # elsewhere, reading values would synchronize
            _check_class_values(table, labels, self.mask)
        self._lookup = Lookup(table, labels, PER_TARGET)
        return table

    def prepare_mask(self, value: Any, name: str, axis: Axis) -> Tensor | None:
        if value is None:
            return None
        self._arguments.append(value)
        mask = self._prepare_list(value, name, axis, ())
        if mask.dtype is not torch.bool and mask.numel():
            raise TypeError(f"{name} must be boolean; got {mask.dtype}")
        return mask.bool()

    def score_pairs(
        self,
        function: Callable[[Candidate], Tensor],
        *names: str,
        minimum: float = 0.0,
        compute_culling: Callable[[], Culling] | None = None,
        **options: Any,
    ) -> PairScores:
        """Return the values of `function`, which reads `options` and the operands `names`, such as "class_score"."""
        has_class_score, similarity = "class_score" in names, self.config.formulas["similarity", False]
        assert isinstance(similarity, PairFormula)
        operands = {name: self._operands[name] for name in names if name != "class_score"}
        option_slots, scalars = assign_option_slots(options)
        named_items = tuple((name, operand.item_shape) for name, operand in operands.items())
        return PairScores(
            CandidateFormula(function, similarity, named_items, has_class_score, option_slots),
            [*(operand.tensor for operand in operands.values()), *self._tables],
            [*(operand.axis for operand in operands.values()), *[Axis.SHARED] * len(self._tables)],
            (*self.config.scalars, *scalars),
            self.shape,
            minimum,
            self.mask,
            self.anchor_mask,
            self._lookup if has_class_score else None,
            compute_culling,
        )

    def compute_bounds(self, name: str) -> Tensor:
        """Return the bounds of the shapes `name`, for a `Culling`."""
        if name not in self._bounds:
            self._bounds[name] = evaluate_stacked(
                BoundsFormula(self.fmt, nonfinite_overlaps_all=True), [self[name]], ()
            )
        return self._bounds[name]

    def get_similarity_culling(self) -> Callable[[], Culling] | None:
        """Return the `compute_culling` of a score that is 0 where the similarity is, or None if the kind has none."""
        if select_bounds(self.config, 0)[0] is None:
            return None
        return lambda: Culling(self.compute_bounds("targets"), self.compute_bounds("anchors"), 0)

    def make_result(self, indices: Tensor, similarities: Tensor, weights: Tensor | None = None) -> Assignment:
        """`weights` defaults to 1 for each positive anchor."""
        fields = indices, similarities, (indices >= 0).to(self.dtype) if weights is None else weights
        return Assignment(*(convert_to_input_type(x if "B" in self._sizes else x[0], *self._arguments) for x in fields))

    def _add_shapes(self, name: str, shapes: Tensor, axis: Axis, argument_name: str) -> None:
        shapes = self._prepare_list(shapes, argument_name, axis, shapes.shape[-len(self.fmt.item_shape) :])
        self._operands[name] = _Operand(cast_for_kernel(shapes, self.dtype).contiguous(), axis, self.fmt.item_shape)

    def _convert_array(self, value: Any, name: str) -> Tensor:
        tensor = as_auxiliary_tensor(value, name, self.template)
        if isinstance(value, Tensor):
            return tensor.detach()
        return tensor.to(self.template.device, self.dtype if tensor.is_floating_point() else None)

    def _prepare_list(self, value: Any, name: str, axis: Axis, item_shape: ItemShape) -> Tensor:
        """Return `value` detached and with a batch dimension, or raise if its sizes contradict an earlier argument."""
        tensor, length_name = self._convert_array(value, name), "GA"[axis]
        list_ndim = tensor.ndim - len(item_shape)
        if list_ndim not in (1, 2) or tensor.shape[list_ndim:] != item_shape:
            dimensions = ", ".join(map(str, (length_name, *item_shape)))
            raise ValueError(f"{name} must be (B, {dimensions}) or ({dimensions}); got {tuple(tensor.shape)}")
        for size_name, size in zip((length_name, "B"), tensor.shape[list_ndim - 1 :: -1], strict=False):
            expected, other_name = self._sizes.setdefault(size_name, (size, name))
            if size_name == "B" and expected == 1:
                self._sizes["B"] = size, name
            elif size != expected and (size_name, size) != ("B", 1):
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, so {size_name} is {size}; but it is {expected} in "
                    f"{other_name}"
                )
        return tensor if list_ndim == 2 else tensor[None]


def _check_class_values(class_scores: Tensor, labels: Tensor, mask: Tensor | None) -> None:
    """Raise `ValueError` for a label that is no class, or for logits, which a sample of the anchors reveals."""
    class_count, sample = class_scores.shape[2], class_scores[:, :: class_scores.shape[1] // _SAMPLE_SIZE + 1]
    if (is_invalid := (sample < 0) | (sample > 1)).any():
        raise ValueError(
            f"class_scores must be probabilities from 0 to 1; got {sample[is_invalid][0].item():g}. For logits, pass "
            "logits.sigmoid()"
        )
    is_invalid = labels != labels.long().clamp(0, class_count - 1)
    if (is_invalid := is_invalid if mask is None else is_invalid & mask).any():
        raise ValueError(
            f"target_labels has the label {labels.expand_as(is_invalid)[is_invalid][0].item():g}, but class_scores "
            f"has the classes 0 to {class_count - 1}. Mark padding with mask"
        )


def compute_point_bounds(points: Tensor, radii: Tensor | float = 0) -> Tensor:
    """Return the bounds of a square or cube around each point, for a `Culling`. `radii` are half their sides."""
    return torch.stack([x - radii for x in (*points.unbind(-1), *(-points).unbind(-1))], -1)


def evaluate_assigned(scores: PairScores, indices: Tensor) -> Tensor:
    """Return each anchor's score for its target in `indices`, `(B, A)`, and 0 where that is negative."""
    return evaluate_selected(scores.transpose(), indices[..., None])[..., 0]
