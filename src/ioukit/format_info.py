"""Read-only metadata of the formats."""

from typing import NamedTuple

from .compiler.formula import VARIABLE_LENGTH
from .geometry.formats import FORMATS, find_format


class FormatInfo(NamedTuple):
    """The metadata of a coordinate format, from `get_format_info`.

    Attributes:
        name: Its value of `fmt`, in lowercase.
        family: The value of `register_kind`'s `shapes` that includes it.
        dimensions: The number of spatial dimensions, 2 or 3.
        item_shape: The trailing shape of one shape, with None for a variable number of vertices.
        has_exact_iou: Whether it supports `"iou"` and the kinds built on it.
        has_faces: Whether it requires the option `faces`.
    """

    name: str
    family: str
    dimensions: int
    item_shape: tuple[int | None, ...]
    has_exact_iou: bool
    has_faces: bool


def get_format_info(fmt: str) -> FormatInfo:
    """Return the metadata of the format `fmt`. Raises `ValueError` for an unknown or ambiguous name."""
    entry = find_format(fmt)
    item_shape = tuple(None if size == VARIABLE_LENGTH else size for size in entry.item_shape)
    return FormatInfo(entry.name, entry.family, entry.dimensions, item_shape, entry.has_exact_iou, entry.has_faces)


def list_formats() -> list[str]:
    """Return the names of all coordinate formats, which are the valid values of `fmt`."""
    return list(FORMATS)
