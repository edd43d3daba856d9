"""The detections or the ground truth of any number of images, as one table.

Polygons that differ in their number of vertices are an array of objects, each of shape `(V, 2)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..frontend.labels import check_labels_comparable
from ..geometry.formats import Format

_CHUNK_SIZE = 2**14  # shapes, whose intermediate results stay in the CPU cache


class Objects(NamedTuple):
    """One row per shape. Each field is named after its key in an image's dict.

    Pickled accumulators store this class's module, name and field order.
    """

    boxes: NDArray[Any]
    labels: NDArray[Any]
    scores: NDArray[np.float64]
    area: NDArray[np.float64]  # NaN where it is to be computed from the shape
    iscrowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]  # or `ignore`
    attributes: Mapping[str, NDArray[np.float64]] = {}  # the further keys that a protocol reads

    def select_rows(self, rows: Any) -> "Objects":
        """Return the objects at `rows`: indices, a mask or a slice."""
        attributes = {key: values[rows] for key, values in self.attributes.items()}
        return Objects._make([*(field[rows] for field in self[:-1]), attributes])


def concatenate_objects(tables: Sequence[Objects]) -> Objects:
    """Return the rows of all `tables`, of which there is at least one."""
    # Empty tables are dropped, because their label dtype and format are arbitrary.
    first, *others = tables = [table for table in tables if len(table.boxes)] or tables[:1]
    if not others:
        return first
    check_labels_comparable(*(table.labels for table in tables))
    boxes, *fields, attributes = zip(*tables, strict=True)
    joined_attributes = {key: np.concatenate([x[key] for x in attributes]) for key in first.attributes}
    return Objects._make([concatenate_shapes(boxes), *map(np.concatenate, fields), joined_attributes])


def concatenate_shapes(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    return np.fromiter((shape for array in arrays for shape in array), object)


def split_by_vertex_count(shapes: NDArray[Any]) -> list[tuple[NDArray[np.bool_], NDArray[np.float64]]]:
    """Return rectangular arrays that together hold `shapes`, each after the mask of its rows.

    A polygon repeats its last vertex up to a power of two, so that one long outline does not enlarge all others.
    """
    if shapes.dtype != object:
        return [(np.ones(len(shapes), bool), shapes)]
    padded_counts, parts = np.array([1 << (len(shape) - 1).bit_length() for shape in shapes]), []
    for vertex_count in np.unique(padded_counts):
        mask, vertex_indices = padded_counts == vertex_count, np.arange(vertex_count)
        parts.append((mask, np.stack([shape.take(vertex_indices, 0, mode="clip") for shape in shapes[mask]])))
    return parts


def compute_areas(objects: Objects, fmt: Format) -> NDArray[np.float64]:
    """Return `objects.area`, with each missing one computed from the shape."""
    is_missing = np.isnan(objects.area)
    if not is_missing.any():
        return objects.area
    if fmt.compute_volume is None:
        raise ValueError(f"{fmt.name!r} has no area or volume; pass each shape's 'area', or sizes=()")
    areas = np.empty(len(is_missing))
    for start in range(0, len(areas), _CHUNK_SIZE):
        for mask, shapes in split_by_vertex_count(objects.boxes[start : start + _CHUNK_SIZE]):
            tensor = torch.from_numpy(shapes)
            components = (tensor.permute(2, 1, 0) if fmt.has_variable_length else tensor.flatten(1).T).unbind()
            areas[start : start + _CHUNK_SIZE][mask] = fmt.compute_volume(components).numpy()
    np.copyto(areas, objects.area, where=~is_missing)
    return areas
