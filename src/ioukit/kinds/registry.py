"""The registry of kinds by name."""

from collections.abc import Sequence

from ..geometry.formats import EXACT_IOU_FAMILIES, FAMILIES, Format, find_format, join_format_names
from ..utils.lookup import look_up
from . import alpha, distance, gaussian, mgiou, overlap, weighted
from .collision import COLLISION_KINDS
from .kind import Kind, KindFunction
from .name_hints import RIOU_HINT, find_name_hint

_BUILT_IN_KINDS: dict[str, Kind] = {
    kind.name: kind for module in (overlap, distance, alpha, weighted, mgiou, gaussian) for kind in module.KINDS
}
KINDS = dict(_BUILT_IN_KINDS)
_RESERVED_OPTION_NAMES = {"a", "b", "pred", "target", "kind", "fmt", "weight", "reduction"}


def register_kind(
    name: str,
    *,
    overlap: KindFunction | None = None,
    curve: KindFunction | None = None,
    penalty: KindFunction | None = None,
    weight: KindFunction | None = None,
    similarity: KindFunction | None = None,
    shapes: str | Sequence[str] = EXACT_IOU_FAMILIES,
) -> None:
    """Register a kind whose similarity is `curve(overlap) - penalty` and whose loss is `weight * (1 - similarity)`.

    Each function is element-wise, branch-free PyTorch, and its keyword-only parameters become the kind's options.
    Registering a name again replaces that kind, unless it is built in.

    Args:
        name: Its value of `kind`, in any letter case.
        overlap: Takes a pair and returns a score from 0 to 1. The default returns `pair.iou`.
        curve: Takes that score, after the options `inner`, `focaler` and `n`, and returns a transform of it.
        penalty: Takes a pair and returns the term to subtract.
        weight: Takes a pair and returns a factor of the loss. It does not affect the similarity.
        similarity: Takes a pair and returns the similarity, in place of `overlap`, `curve` and `penalty`.
        shapes: The families of formats that it supports, such as `"upright"` for axis-aligned boxes. The default is
            all that have an exact IoU.
    """
    arguments = {"overlap": overlap, "curve": curve, "penalty": penalty, "weight": weight, "similarity": similarity}
    functions = {role: function for role, function in arguments.items() if function is not None}
    if not isinstance(name, str) or not all(map(callable, functions.values())):
        raise TypeError(f"register_kind takes a name and, by keyword, functions for any of: {', '.join(arguments)}")
    if not name.isprintable():  # it appears in tables and plots
        raise ValueError(f"a kind's name must be printable text; got {name!r}")
    if name.lower() in _BUILT_IN_KINDS:
        raise ValueError(f"the kind {name!r} is built in; choose another name")
    if not functions or (similarity and (overlap or curve or penalty)):
        raise ValueError("pass either similarity, or any of overlap, curve and penalty; weight is valid with both")
    family_table = {family: family for family in FAMILIES}
    families = tuple(look_up(family_table, x, "shape") for x in ([shapes] if isinstance(shapes, str) else shapes))
    kind = Kind(
        name.lower(),
        families,
        is_nonpositive_when_disjoint=False,
        is_custom=True,
        **functions,  # type: ignore[arg-type]
    )
    if conflicts := _RESERVED_OPTION_NAMES & kind.options.keys():
        raise ValueError(
            f"an option cannot share a name with a parameter of iou or iou_loss; rename {sorted(conflicts)}"
        )
    KINDS[kind.name] = kind


def list_kinds(fmt: str | None = None) -> list[str]:
    """Return the names of the kinds that support the format `fmt`, or of all kinds if it is None."""
    family = None if fmt is None else find_format(fmt).family
    return [name for name, kind in KINDS.items() if family in (None, *kind.families)]


def find_kind(name: str) -> Kind:
    """Return the kind called `name`, in any letter case. Raises `ValueError` if there is none."""
    if isinstance(name, str) and name.lower() not in KINDS:
        if name.lower() in COLLISION_KINDS:
            raise ValueError(f"{name!r} is a loss of a set of shapes, not of pairs; use ioukit.collision_loss")
        if hint := find_name_hint(name, KINDS):
            raise ValueError(f"unknown kind {name!r}. {hint}")
    return look_up(KINDS, name, "kind")


def check_format_supported(kind: Kind, fmt: Format) -> None:
    """Raise `ValueError` unless `kind` supports `fmt`."""
    if fmt.family not in kind.families:
        hint = f". Note that {RIOU_HINT}" if kind.name == "riou" else ""
        raise ValueError(
            f"{kind.name!r} is not defined for {fmt.name!r}, only for {join_format_names(*kind.families)}. "
            f"Kinds for {fmt.name!r}: {', '.join(list_kinds(fmt.name))}{hint}"
        )
