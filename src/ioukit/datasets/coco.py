"""COCO JSON, as a dataset or a list of results, with the variants of CVAT, Roboflow, LVIS, Omni3D and Ultralytics."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import convert
from . import omni3d
from .annotations import Annotations, Id, IdTable, uncross_quadrilaterals
from .coco_entries import AnnotationList, CocoEntries, EntryList, read_entries
from .text import MAX_COORDINATE, is_in_range, parse_image_size, parse_number

_LVIS_IMAGE_KEYS = "neg_category_ids", "not_exhaustive_category_ids"


def read_coco(path: Path, fmt: str | None = None, required_keys: Sequence[str] = ()) -> Annotations:
    """Return the annotations in `path`, each of which must have a box and all of `required_keys`.

    `fmt` is the format of a `bbox`: by default `ltwh` for four numbers and `cxcywh_rad` for five.
    Raises `ValueError` with the file, the entry and the cause.
    """
    return collect_entries(read_entries(path), fmt, required_keys)


def collect_entries(content: CocoEntries, fmt: str | None, required_keys: Sequence[str]) -> Annotations:
    """Return the annotations in `content`, as `read_coco` does."""
    entries, image_entries, category_entries, _ = content
    is_omni3d = entries.has_key("bbox3D_cam")
    shapes, fmt = (omni3d.read_2d_boxes(entries), "xyxy") if is_omni3d else _read_shapes(entries, fmt)
    images = _read_id_table(image_entries, ["file_name", "filename"], entries, "image_id", "image_id" in required_keys)
    classes = _read_id_table(category_entries, ["name"], entries, "category_id", "category_id" in required_keys)
    image_sizes: dict[Id, tuple[float, float]] = {}
    image_class_ids: dict[Id, dict[str, list[Id]]] = {}
    for id_, image in zip(image_entries.read_ids("id"), image_entries.entries, strict=True):
        if images.names[id_] is None and isinstance(url := image.coco_url or image.file_path, str):
            images.names[id_] = "/".join(url.split("/")[-2:])  # val2017/000000000139.jpg
        if size := parse_image_size(image.width, image.height):
            image_sizes[id_] = size
        if image.neg_category_ids is not None or image.not_exhaustive_category_ids is not None:
            image_class_ids[id_] = {key: getattr(image, key) or [] for key in _LVIS_IMAGE_KEYS}
    frequencies = zip(category_entries.read_ids("id"), category_entries.read_values("frequency"), strict=True)
    attributes = {
        "scores": entries.read_numbers("score", "score" in required_keys),
        "area": entries.read_numbers("area"),
        "iscrowd": entries.read_flags("iscrowd"),
        "ignore": entries.read_flags("ignore") | entries.read_flags("difficult"),
    }
    annotations = Annotations(entries.path, "coco", fmt, shapes, images, classes, attributes)._replace(
        image_sizes=image_sizes,
        image_class_ids=image_class_ids,
        class_frequencies={id_: frequency for id_, frequency in frequencies if frequency in ("r", "c", "f")},
    )
    if is_omni3d:
        return omni3d.add_label_attributes(annotations, content)
    if entries.has_key("bbox3D"):
        return omni3d.add_result_attributes(annotations, entries)
    return uncross_quadrilaterals(annotations) if fmt == "polygon" else _apply_cvat_rotations(annotations, entries)


def _read_shapes(entries: AnnotationList, fmt: str | None) -> tuple[NDArray[np.float64], str]:
    """Return the shapes of `entries` and their format. `fmt` applies only to a `bbox`."""
    has_bbox = entries.has_key("bbox")
    if entries.has_key("rbox") and not has_bbox:
        boxes = entries.read_boxes("rbox")
        if boxes.shape[1] != 5:
            raise entries.make_error(0, 'needs 5 numbers as "rbox"')
        return boxes, "cxcywh_rad"
    if entries.has_key("poly") and not has_bbox:
        return _read_quadrilaterals(entries), "polygon"
    boxes = entries.read_boxes("bbox")
    if fmt is None and (np.abs(boxes[:, 4:]) > 2 * math.pi + 1e-3).any():
        raise ValueError(
            f"{entries.path}: angles reach {np.abs(boxes[:, 4]).max():g}, which is too large for radians. "
            "Pass --fmt cxcywh_deg (OpenCV), cxcywh_deg_ccw (Detectron2) or cxcywh_rad"
        )
    fmt = (fmt or ("ltwh" if boxes.shape[1] == 4 else "cxcywh_rad")).lower()
    if not len(boxes):
        return boxes, "ltwh"
    try:
        convert(boxes[0], fmt, "cxcywh_rad")
    except ValueError as error:
        cause = f"a bbox of {boxes.shape[1]} numbers cannot be read as {fmt!r}: {error}"
        raise ValueError(f"{entries.path}: {cause}") from None
    return boxes, fmt


def _read_quadrilaterals(entries: EntryList) -> NDArray[np.float64]:
    polygons = entries.read_values("poly")
    for index, polygon in enumerate(polygons):
        is_list = isinstance(polygon, list) and len(polygon) == 8
        if not (is_list and all(type(value) in (int, float) and is_in_range(value) for value in polygon)):
            raise entries.make_error(index, f'needs 8 finite numbers as "poly"; got {json.dumps(polygon):.80}')
    return np.array(polygons, np.float64).reshape(-1, 4, 2)


def _apply_cvat_rotations(annotations: Annotations, entries: EntryList) -> Annotations:
    """Return `annotations` with each box rotated about its center by `attributes.rotation`, in degrees."""
    attributes = entries.read_values("attributes")
    if not annotations.is_axis_aligned or not any(attributes):
        return annotations
    rotations = [values.get("rotation", 0) if isinstance(values, dict) else 0 for values in attributes]
    angles = np.array([parse_number(str(rotation)) for rotation in rotations])
    for index in np.flatnonzero(~(np.abs(angles) <= MAX_COORDINATE)).tolist():
        raise entries.make_error(index, f'needs degrees as "rotation"; got {json.dumps(rotations[index]):.80}')
    if any(isinstance(values, dict) and "rotation" in values for values in attributes):
        annotations = annotations._replace(file_format="cvat")
    if not angles.any():
        return annotations
    shapes = np.column_stack([convert(annotations.shapes, annotations.fmt, "cxcywh"), angles])
    counts = {"Boxes rotated by CVAT's attribute": int(np.count_nonzero(angles))}
    return annotations._replace(fmt="cxcywh_deg", shapes=shapes).add_counts(counts)


def _read_id_table(
    declarations: EntryList, name_keys: Sequence[str], annotations: EntryList, id_key: str, is_required: bool
) -> IdTable:
    """Return the `id_key` of each of `annotations`, with the names in `declarations` if there are any."""
    has_inline_names = id_key == "image_id" and not declarations.entries
    table = annotations.read_names(id_key, ["file_name"] if has_inline_names else [], is_required)
    if not declarations.entries:
        return table
    names = declarations.read_names("id", name_keys, is_required=True).names
    for id_ in table.names:
        if id_ not in names and id_ is not None:
            cause = f'has the "{id_key}" {id_!r:.80}, which is not in "{declarations.section}"'
            raise annotations.make_error(table.find_first_shape(id_), cause)
    return table._replace(names=names | dict.fromkeys(table.names.keys() & {None}), is_complete=True)
