"""`Kind`: an IoU variant, composed of functions whose keyword-only parameters are its options."""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from ..geometry.formats import EXACT_IOU_FAMILIES, Format
from ..geometry.shapes.axis_aligned import UprightPair
from ..geometry.shapes.pair import Pair
from ..geometry.shapes.projection import ProjectionPair
from ..utils.lookup import describe_unknown_name
from ..utils.static_arguments import specialize_scalars
from .captured import CapturedValues
from .options import REQUIRED, Constraint, Option, OptionValue, Positive, UnitInterval, read_options

KindFunction = Callable[..., Any]
OptionValues = Mapping[str, Any]

_AboveMinusOne = Annotated[Any, Constraint("a number above -1", lambda n: n > -1)]
_FocalerRange = Annotated[
    Any,
    Constraint(
        "True or (low, high) with 0 <= low < high <= 1",
        lambda low, high: 0 <= low < high <= 1,
        length=2,
        value_if_true=(0.0, 0.95),
    ),
]


def _apply_modifiers(
    pair: Pair,
    compute_overlap: KindFunction,
    *,
    inner: Positive = None,
    focaler: _FocalerRange = None,
    n: _AboveMinusOne = None,
) -> Tensor:
    """Return the overlap term after Inner-IoU, Focaler-IoU and N-IoU, in that order. They change no other term."""
    u: Tensor = compute_overlap(pair if inner is None else pair.scale_shapes(inner))
    if focaler is not None:
        low, high = focaler
        u = torch.where(u < high, ((u - low) / (high - low)).relu(), 1)
    if n is not None:
        numerator = (1 + n) * u
        u = numerator / (numerator + (1 - u))  # (1 + n) u / (1 + n u), in a form that is exactly 1 at u = 1
    return u


def _declare_running_mean_options(*, momentum: UnitInterval = 1e-4, synchronize: bool = True) -> None:
    """Never called: its signature gives the options of a kind whose statistic has a running mean."""


def _declare_batch_mean_options(*, normalize: bool = True) -> None:
    """Never called: its signature gives the option of a kind that divides by its statistic's batch mean."""


class DisjointSimilarity(Enum):
    """What is known about the similarity of two disjoint shapes."""

    ZERO = auto()
    AT_MOST_ZERO = auto()
    UNKNOWN = auto()


class CutoffDistance(NamedTuple):
    """The largest distance between two shapes' centers at which their similarity can exceed a positive threshold.

    It is `radius_factor * (r1 + r2) + length`, where a shape's radius r is half the diagonal of its bounding box.
    """

    radius_factor: float
    length: float = 0.0


@dataclass(eq=False)
class Kind:
    """An IoU variant, with `similarity = curve(overlap) - penalty` and `loss = weight * (1 - similarity)`.

    Attributes:
        name: Its value of `kind`, in lowercase.
        families: The families of formats that it supports.
        overlap: Takes the pair, as `penalty`, `weight`, `similarity` and `statistic` do.
        curve: Takes the overlap term.
        similarity: Replaces `overlap`, `curve` and `penalty`.
        unweighted_loss: Takes the pair and its similarity, and replaces `1 - similarity`.
        statistic: If set, `weight` also takes the mean of this per-pair value.
        has_running_mean: Whether that mean is a running mean over batches, instead of the current batch's.
        float32_formats: The formats in which a kernel may compute a well-conditioned pair in float32.
        defaults: Overrides the default values of options.
        is_nonpositive_when_disjoint: Whether `curve(0) <= 0` and `penalty >= 0`, so that searches can cull disjoint
            pairs. It is ignored with a `similarity`.
        get_cutoff: For a `similarity`: takes a threshold, the format and the options, and returns the distance beyond
            which NMS can cull a pair, or None.
        is_custom: Whether it comes from `register_kind`.
    """

    name: str
    families: tuple[str, ...] = EXACT_IOU_FAMILIES
    overlap: KindFunction = lambda pair: pair.iou
    curve: KindFunction | None = None
    penalty: KindFunction | None = None
    weight: KindFunction | None = None
    similarity: KindFunction | None = None
    unweighted_loss: KindFunction | None = None
    statistic: KindFunction | None = None
    has_running_mean: bool = False
    float32_formats: Collection[str] = ()
    defaults: OptionValues = field(default_factory=dict)
    is_nonpositive_when_disjoint: bool = True
    get_cutoff: Callable[[float, Format, OptionValues], CutoffDistance | None] | None = None
    is_custom: bool = False

    def __post_init__(self) -> None:
        functions = [self.similarity] if self.similarity else [self.overlap, self.curve, self.penalty, _apply_modifiers]
        functions += [self.unweighted_loss, self.weight, self.statistic]
        if self.statistic:
            functions.append(_declare_running_mean_options if self.has_running_mean else _declare_batch_mean_options)
        self._options_by_function = {function: read_options(function) for function in functions if function}
        self._captured_values: CapturedValues | None = None
        self._has_changed = False
        self.options: dict[str, Option] = {}
        for options in self._options_by_function.values():
            for name, option in options.items():
                if self.options.setdefault(name, option).default != option.default:
                    raise ValueError(
                        f"the option {name!r} of {self.name!r} is declared twice with different defaults; rename one"
                    )

    def has_changed(self) -> bool:
        """Return whether a value that its functions read has changed since the first call of this method; warn once."""
        if not self._has_changed:
            self._captured_values = self._captured_values or CapturedValues(self._options_by_function)
            if name := self._captured_values.find_change():
                self._has_changed = True
                warnings.warn(
                    f"the kind {self.name!r} now runs on the slower backend 'eager': it reads {name}, which has "
                    "changed, and a kernel would hold the old value. Make that an option, or call register_kind again",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return self._has_changed

    def resolve_options(self, raw_options: OptionValues) -> dict[str, OptionValue]:
        """Return the validated value of every option: the one in `raw_options`, or else its default."""
        for name in raw_options.keys() - self.options.keys():
            raise TypeError(f"{self.name!r} got an {describe_unknown_name(self.options, name, 'option')}")
        values = {name: option.default for name, option in self.options.items()} | {**self.defaults, **raw_options}
        for name, option in self.options.items():
            if values[name] is REQUIRED:
                raise TypeError(f"{self.name!r} needs the option {name}: {option.get_constraint().expected}")
        return {name: option.validate_value(specialize_scalars(values[name])) for name, option in self.options.items()}

    def get_disjoint_similarity(self, options: OptionValues) -> DisjointSimilarity:
        # `inner` can scale a shape beyond its bounding box.
        if self.similarity or not self.is_nonpositive_when_disjoint or options["inner"] is not None:
            return DisjointSimilarity.UNKNOWN
        if self.penalty or options.get("mode") == "log":
            return DisjointSimilarity.AT_MOST_ZERO
        return DisjointSimilarity.ZERO

    def compute_similarity(self, pair: ProjectionPair, options: OptionValues) -> Tensor:
        """Return the similarity of `pair`."""
        if self.similarity:
            return self.call_function(self.similarity, options, pair)
        score = self.call_function(
            _apply_modifiers, options, pair, lambda scaled: self.call_function(self.overlap, options, scaled)
        )
        if self.curve:
            score = self.call_function(self.curve, options, score)
        return score - self.call_function(self.penalty, options, pair) if self.penalty else score

    def compute_loss(self, pair: ProjectionPair, options: OptionValues, *mean: Tensor) -> Tensor:
        """Return the loss of `pair`, with its negative-size penalty. `mean` is that of `statistic`, if there is one."""
        similarity = self.compute_similarity(pair, options)
        loss = (
            self.call_function(self.unweighted_loss, options, pair, similarity)
            if self.unweighted_loss
            else 1 - similarity
        )
        if self.weight:
            loss = loss * self.call_function(self.weight, options, pair, *mean)
        return loss + pair.negative_size_penalty

    def call_function(self, function: KindFunction, options: OptionValues, *arguments: Any) -> Tensor:
        """Return `function(*arguments)`, called with those of `options` that it declares."""
        try:
            keywords = {name: options[name] for name in self._options_by_function[function]}
            result: Tensor = function(*arguments, **keywords)
        except AttributeError as error:
            if isinstance(error.obj, ProjectionPair) and hasattr(UprightPair, str(error.name)):
                raise ValueError(
                    f"{self.name!r} reads {error.name!r}, which this format does not have; "
                    "register it for the shapes that do, as in shapes='upright'"
                ) from error
            raise
        return result
