"""The container that every annotation reader returns."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .. import convert
from .messages import format_counts

Id = int | str | None

TARGET_ATTRIBUTES = "area", "iscrowd", "difficult"  # those that `average_precision` reads from the ground truth
FORMATS_3D = "box3d", "corners3d"  # of KITTI's and of Omni3D's `boxes_3d`


class IdTable(NamedTuple):
    """The ids and names of the images, or of the classes, in one file or directory.

    Attributes:
        used_ids: The distinct ids of the shapes. In formats without ids, they are the names.
        shape_indices: The index into `used_ids` of each shape.
        names: The name, or None, of every known id, including those without shapes.
        is_complete: Whether the source declares that there are no other ids.
    """

    used_ids: list[Id]
    shape_indices: NDArray[np.intp]
    names: dict[Id, str | None]
    is_complete: bool = False

    @classmethod
    def from_ids(cls, shape_ids: Sequence[Id] | NDArray[np.int64]) -> Self:
        """Return the table of one id per shape, without names."""
        if isinstance(shape_ids, np.ndarray):
            used_ids, indices = _index_integers(shape_ids)
        else:
            used_ids = list(dict.fromkeys(shape_ids))
            index_by_id = {id_: index for index, id_ in enumerate(used_ids)}
            indices = np.fromiter(map(index_by_id.__getitem__, shape_ids), np.intp, len(shape_ids))
        return cls(used_ids, indices, dict.fromkeys(used_ids))

    @classmethod
    def from_labels(cls, labels: Sequence[Id]) -> Self:
        """Return the table of one label per shape. A string is its own name."""
        return cls.from_ids(labels).add_labels([])

    @property
    def shape_ids(self) -> list[Id]:
        """The id of each shape."""
        return list(map(self.used_ids.__getitem__, self.shape_indices.tolist()))

    @property
    def has_names(self) -> bool:
        return any(name is not None for name in self.names.values())

    def get_name(self, id_: Id) -> str:
        """Return the name of `id_`, or else `id_` as a string."""
        return self.names[id_] or str(id_)

    def list_shape_names(self) -> list[str]:
        """Return the name of each shape's image or class."""
        return list(map(self.get_name, self.shape_ids))

    def add_labels(self, labels: Iterable[Id]) -> Self:
        """Return the table with `labels` as further ids, which need no shapes. Each string id becomes its own name."""
        ids = dict.fromkeys(labels) | self.names
        return self._replace(names={id_: id_ if isinstance(id_, str) else None for id_ in ids})

    def find_first_shape(self, id_: Id) -> int:
        """Return the index of the first shape with `id_`, which must be among `used_ids`."""
        return int((self.shape_indices == self.used_ids.index(id_)).argmax())

    def select_shapes(self, indices: NDArray[np.intp]) -> Self:
        """Return the table of the shapes at `indices`. All ids stay in `names`."""
        used_indices, shape_indices = np.unique(self.shape_indices[indices], return_inverse=True)
        return self._replace(used_ids=[self.used_ids[x] for x in used_indices.tolist()], shape_indices=shape_indices)


def _index_integers(ids: NDArray[np.int64]) -> tuple[list[Any], NDArray[np.intp]]:
    """Return the distinct `ids` in ascending order, and the index of each id among them."""
    if len(ids) and ids.min() >= 0 and (max_id := ids.max()) < 4 * len(ids):  # a lookup table is ten times as fast
        is_used = np.zeros(max_id + 1, np.bool_)
        is_used[ids] = True
        return np.flatnonzero(is_used).tolist(), (is_used.cumsum() - 1).take(ids)
    unique_ids, indices = np.unique(ids, return_inverse=True)
    return unique_ids.tolist(), indices


class Annotations(NamedTuple):
    """The ground truth or the detections in one file or directory.

    Attributes:
        path: That file or directory.
        file_format: `coco`, `cvat` (COCO with rotations), `omni3d`, `yolo`, `dota`, `dota-task1`, `dota-task2`,
            `voc`, `voc-results`, `kitti`, `icdar`, or `columns` for text with named columns.
        fmt: The coordinate format of `shapes`.
        shapes: One float64 row per object or detection.
        images: The image of each shape.
        classes: The class of each shape.
        attributes: One value per shape under each key that the file format has, such as `scores`, `iscrowd`,
            `difficult` and `area`. A missing score or area is NaN. KITTI and Omni3D also have the boxes that are not
            in `shapes`: `boxes_3d`, or `boxes_2d` in `xyxy`.
        is_normalized: Whether coordinates are fractions of the image's width and height.
        image_sizes: The width and height by image id, where the source declares them.
        counts: How often each conversion or omission occurred, by its description.
        image_class_ids: By image id, LVIS's `neg_category_ids` and `not_exhaustive_category_ids`.
        class_frequencies: By class id, LVIS's `frequency`: `r`, `c` or `f`.
        is_exhaustive: False for Omni3D's Objectron and SUN RGB-D, whose images have unlabeled objects.
    """

    path: Path
    file_format: str
    fmt: str
    shapes: NDArray[np.float64]
    images: IdTable
    classes: IdTable
    attributes: dict[str, NDArray[Any]]
    is_normalized: bool = False
    image_sizes: Mapping[Id, tuple[float, float]] = {}
    counts: Mapping[str, int] = {}
    image_class_ids: Mapping[Id, Mapping[str, Sequence[Id]]] = {}
    class_frequencies: Mapping[Id, str] = {}
    is_exhaustive: bool = True

    @property
    def notes(self) -> list[str]:
        """A sentence for each nonzero entry of `counts`."""
        return format_counts(self.counts)

    @property
    def is_axis_aligned(self) -> bool:
        return self.shapes.shape[1:] == (4,)

    @property
    def has_scores(self) -> bool:
        """Whether every shape has a score."""
        return not (len(self.shapes) and np.isnan(self.attributes.get("scores", np.nan)).any())

    def select_shapes(self, indices: NDArray[np.intp]) -> Self:
        """Return the annotations of the shapes at `indices`. All images and classes stay known."""
        images, classes = self.images.select_shapes(indices), self.classes.select_shapes(indices)
        attributes = {key: values[indices] for key, values in self.attributes.items()}
        return self._replace(shapes=self.shapes[indices], images=images, classes=classes, attributes=attributes)

    def select_3d_boxes(self) -> Self:
        """Return the annotations with `boxes_3d` as `shapes`. Raises `ValueError` if they have none."""
        attributes = dict(self.attributes)
        if (boxes := attributes.pop("boxes_3d", None)) is None:
            if not len(self.shapes):
                return self
            raise ValueError(f"{self.path} has no 3-D boxes, which require KITTI's or Omni3D's file format")
        attributes["boxes_2d"] = convert(self.shapes, self.fmt, "xyxy")
        return self._replace(fmt="box3d" if boxes.ndim == 2 else "corners3d", shapes=boxes, attributes=attributes)

    def convert_shapes(self, fmt: str) -> Self:
        """Return the annotations in `fmt`. An axis-aligned `fmt` gives the bounding boxes of other shapes."""
        return self._replace(fmt=fmt, shapes=convert(self.shapes, self.fmt, fmt))

    def remove_attribute(self, key: str) -> Self:
        return self._replace(attributes={name: values for name, values in self.attributes.items() if name != key})

    def add_counts(self, counts: Mapping[str, int]) -> Self:
        return self._replace(counts={**self.counts, **counts})


class Record(NamedTuple):
    """One object or detection, as parsed from a text line or an XML element."""

    image: str
    label: int | str  # a class index or name
    coordinates: list[float]
    attributes: dict[str, float]


def collect_records(
    path: Path, file_format: str, records: Sequence[Record], fmt: str, shapes: NDArray[np.float64] | None = None
) -> Annotations:
    """Return `records` as annotations. Their `shapes` in the format `fmt` default to their coordinates."""
    if shapes is None:
        shapes = np.array([record.coordinates for record in records] or np.empty((0, 4)), np.float64)
    keys = dict.fromkeys(key for record in records for key in record.attributes)
    attributes = {key: np.array([x.attributes.get(key, np.nan) for x in records], np.float64) for key in keys}
    images = IdTable.from_labels([record.image for record in records])
    classes = IdTable.from_labels([record.label for record in records])
    return collect_arrays(path, file_format, fmt, shapes, images, classes, attributes)


def collect_arrays(
    path: Path,
    file_format: str,
    fmt: str,
    shapes: NDArray[np.float64],
    images: IdTable,
    classes: IdTable,
    attributes: dict[str, NDArray[Any]],
) -> Annotations:
    """Return the annotations with these fields. For the `fmt` `polygon`, `shapes` has eight coordinates per row."""
    if fmt != "polygon":
        return Annotations(path, file_format, fmt, shapes, images, classes, attributes)
    return uncross_quadrilaterals(
        Annotations(path, file_format, fmt, shapes.reshape(-1, 4, 2), images, classes, attributes)
    )


def compute_polygon_bounds(polygons: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the axis-aligned bounding box, in `xyxy`, of each of `polygons`, `(N, V, 2)`."""
    return np.hstack([polygons.min(1), polygons.max(1)])


def uncross_quadrilaterals(annotations: Annotations) -> Annotations:
    """Return `annotations` with the corners of each self-intersecting quadrilateral in order around its outline.

    Corners that are listed row by row would otherwise give a shape whose two halves cancel.
    """
    quads = annotations.shapes.copy()
    edges = np.roll(quads, -1, 1) - quads
    previous_edges = np.roll(edges, 1, 1)
    turns = np.sign(previous_edges[..., 0] * edges[..., 1] - previous_edges[..., 1] * edges[..., 0])
    # A convex quadrilateral turns one way four times, a concave one three times, and a crossed one twice each way.
    is_crossed = (turns.sum(1) == 0) & turns.all(1)
    swaps_last_corners = (turns[:, 0] == turns[:, 1])[is_crossed, None, None]
    crossed = quads[is_crossed]
    quads[is_crossed] = np.where(swaps_last_corners, crossed[:, [0, 1, 3, 2]], crossed[:, [0, 2, 1, 3]])
    counts = {"Self-intersecting quadrilaterals whose corners were reordered": int(is_crossed.sum())}
    return annotations._replace(shapes=quads).add_counts(counts)
