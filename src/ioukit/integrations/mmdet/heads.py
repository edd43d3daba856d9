"""Requirements of MMDetection's heads that a loss or an assigner cannot infer from its call arguments."""

from typing import Any

from torch import nn

_FORMATS = "xyxy", "cxcywh_rad"
# Keyed by class name, and applied to subclasses too. These heads divide by their number of positives themselves.
_REQUIRED_REDUCTIONS = {"YOLOXHead": "sum", "FSAFHead": "none"}
# These divide the boxes of each level by a multiple of its stride.
_STRIDE_UNIT_HEADS = {"GFLHead", "TOODHead", "RepPointsHead"}


def resolve_reduction(head: nn.Module, reduction: str | None) -> str | None:
    """Return the reduction that `head` requires, or else `reduction`. Raise if the two conflict."""
    required = next(
        (_REQUIRED_REDUCTIONS[name] for name in _get_class_names(head) if name in _REQUIRED_REDUCTIONS), None
    )
    if required and reduction not in (None, required):
        raise ValueError(
            f"{type(head).__name__} normalizes the loss itself, so reduction must be {required!r} or omitted; "
            f"got {reduction!r}"
        )
    return required or reduction


def check_units(head: nn.Module, kind: str, options: dict[str, Any]) -> None:
    """Raise `ValueError` if `options` leaves an option of `kind` in pixels while `head` works in stride units."""
    if kind.lower() == "nwd" and "constant" not in options and _STRIDE_UNIT_HEADS.intersection(_get_class_names(head)):
        raise ValueError(
            f"nwd's default constant is in pixels, but {type(head).__name__} divides its boxes by each level's "
            "stride; pass constant in that unit"
        )


def validate_format(fmt: str) -> str:
    if fmt not in _FORMATS:
        raise ValueError(f"fmt must be 'xyxy', or 'cxcywh_rad' for MMRotate's rotated boxes; got {fmt!r}")
    return fmt


def _get_class_names(head: nn.Module) -> list[str]:
    return [base.__name__ for base in type(head).__mro__]
