"""The validated kind, format and options of a call, cached so that a repeated call validates nothing."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from ..compiler.formula import Formula
from ..geometry.formats import Format, find_format
from ..geometry.numerics.precision import get_half_epsilon
from ..kinds.kind import DisjointSimilarity, Kind, OptionValues
from ..kinds.registry import KINDS, check_format_supported, find_kind
from ..utils.static_arguments import bypass_cache_if_compiling, make_hashable
from .faces import Faces, check_face_count, parse_faces
from .formulas import OptionSlot, OptionSlots, Task, get_formulas


class CallConfig:
    """Everything that a call needs besides its tensors. The constructor validates its arguments.

    Attributes:
        kind: The IoU variant.
        fmt: The format of the shapes.
        faces: The face tables if `fmt.has_faces`, and otherwise None.
        options: The value of each of the kind's options, with defaults applied.
        scalars: The numeric options, as the formulas' run-time scalars.
        formulas: By `(task, is_weighted)`.
        similarity_without_target_check: The similarity formula that skips `fmt.is_valid_target` on the second shape.
        disjoint_similarity: What is known about the similarity of disjoint shapes, which decides about culling.
        pairwise_task: The task of `pairwise_iou`.
    """

    def __init__(self, kind: Kind, fmt: Format, raw_options: Mapping[str, Any], target_epsilon: float = 0.0) -> None:
        check_format_supported(kind, fmt)
        self.kind, self.fmt = kind, fmt
        self.faces: Faces | None = None
        if fmt.has_faces:
            raw_options = dict(raw_options)
            self.faces = parse_faces(fmt, raw_options.pop("faces", None))
        self.options: OptionValues = kind.resolve_options(raw_options)
        option_slots, self.scalars = assign_option_slots(self.options)
        get_variant, key = bypass_cache_if_compiling(get_formulas), (kind, fmt, option_slots, len(self.scalars))
        self.formulas = get_variant(*key, target_epsilon if fmt.is_valid_target else None)
        self.similarity_without_target_check: Formula = get_variant(*key, None)["similarity", False]
        self.disjoint_similarity = kind.get_disjoint_similarity(self.options)
        # The IoU of axis-aligned boxes costs no more than the test of their bounds.
        is_culled = self.disjoint_similarity is DisjointSimilarity.ZERO and not fmt.is_axis_aligned
        self.pairwise_task: Task = "culled matrix" if is_culled else "matrix"

    def make_operands(self, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        """Return the shapes `a` and `b`, followed by their face tables if the format has faces."""
        return (a, b, *self.faces.get_tables(a, b)) if self.faces else (a, b)


def get_call_config(
    kind: str, fmt: str, options: Mapping[str, Any], is_stateful: bool = False, target: Any = None
) -> CallConfig:
    """Return the configuration for the caller's `kind`, `fmt` and `options`, or raise if one is invalid.

    `is_stateful` is whether the caller can store a running mean. `target` is the second shape argument before any
    dtype conversion: its dtype sets the tolerance of `Format.is_valid_target`.
    """
    if options:
        if "faces" in options:
            check_face_count(options["faces"])
        options = {name: make_hashable(value) for name, value in options.items()}
    try:
        config: CallConfig = bypass_cache_if_compiling(_make_config)(KINDS.get(kind) or find_kind(kind), fmt, **options)
    except TypeError:  # an argument may be unhashable. Without the cache, its validation raises a specific error
        config = CallConfig(find_kind(kind), find_format(fmt), options)
    if config.fmt.is_valid_target and (epsilon := get_half_epsilon(target)):
        config = CallConfig(config.kind, config.fmt, options, epsilon)
    if config.kind.has_running_mean and not is_stateful:
        raise ValueError(f"{kind!r} keeps a running mean, which a function cannot store; use ioukit.IoULoss({kind!r})")
    return config


@lru_cache(1024, typed=True)
def _make_config(kind: Kind, fmt: str, /, **options: Any) -> CallConfig:
    return CallConfig(kind, find_format(fmt), options)


def assign_option_slots(options: OptionValues) -> tuple[OptionSlots, tuple[float, ...]]:
    """Return each option's slot, and the run-time scalars that the slots of numeric options index."""
    slots: dict[str, OptionSlot] = {}
    scalars: list[float] = []
    for name, value in options.items():
        if isinstance(value, float):
            slots[name] = len(scalars)
            scalars.append(value)
        elif isinstance(value, tuple):
            slots[name] = tuple(range(len(scalars), len(scalars) + len(value)))
            scalars += value
        else:
            slots[name] = value
    return tuple(slots.items()), tuple(scalars)
