"""Pascal VOC: XML annotations, and results with one text file per class. Its 1-based pixels become 0-based."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from lxml import etree

from .. import convert
from .annotations import Annotations, Id, Record, collect_records
from .files import read_bytes
from .messages import escape_unprintable
from .text import Line, is_normalized, is_number, parse_image_size, parse_numbers

FIRST_PIXEL = 1
_MAX_FILE_MEBIBYTES = 64
_RESULTS_PREFIX_PATTERN = re.compile(r"(comp\d(_[^_]+)?_)?det_[^_]+_(?=.)", re.IGNORECASE)  # comp4_det_test_


def read_voc(path: Path, files: Sequence[Path]) -> Annotations:
    """Return the objects in the XML `files` of the source `path`. A file's stem is its image's id.

    Tags may have any letter case and namespace. Raises `ValueError` with the file and the cause.
    """
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    records: list[Record] = []
    image_sizes: dict[Id, tuple[float, float]] = {}
    for file in files:
        content = read_bytes(file, _MAX_FILE_MEBIBYTES)
        try:
            root = _normalize_tags(etree.fromstring(content.lstrip(), parser))
            records += [_parse_object(element, file.stem) for element in root.iterfind("object")]
        except (etree.XMLSyntaxError, ValueError) as error:
            raise ValueError(f"{escape_unprintable(file)}: {escape_unprintable(error):.200}") from None
        if size := parse_image_size(root.findtext("size/width"), root.findtext("size/height")):
            image_sizes[file.stem] = size
    boxes = np.array([record.coordinates for record in records]).reshape(-1, 5)
    if boxes[:, 4].any():
        boxes[:, :4] = convert(boxes[:, :4], "xyxy", "cxcywh")
    fmt, shapes = ("cxcywh_rad", boxes) if boxes[:, 4].any() else ("xyxy", boxes[:, :4])
    annotations = collect_records(path, "voc", records, fmt, shapes)
    images = annotations.images.add_labels(file.stem for file in files)
    counts = {"Boxes rotated by their XML's angle": int(np.count_nonzero(boxes[:, 4]))}
    return annotations._replace(images=images, image_sizes=image_sizes).add_counts(counts)


def is_results_file(file_stem: str) -> bool:
    """Return whether `file_stem` is named as the devkit names one class's detections, `comp4_det_test_NAME`."""
    match = _RESULTS_PREFIX_PATTERN.match(file_stem)
    return match is not None and match[1] is not None


def is_result_line(line: Line) -> bool:
    """Return whether `line` is in a results file, or has a score and a box in pixels as in Detectron2's `NAME.txt`."""
    if is_results_file(line.file_stem):
        return True
    is_image_stem = re.search(r"\d{3}", line.file_stem) is not None
    if is_image_stem or len(line.fields) != 6 or not all(map(is_number, line.fields[1:])):
        return False
    score, *box = map(float, line.fields[1:])
    is_yolo = is_number(line.fields[0]) and is_normalized(box[:3])  # whose last field is a score on any scale
    return 0 <= score <= 1 and not (is_yolo or is_normalized(box))


def parse_result_line(line: Line) -> Record:
    """Parse `image score xmin ymin xmax ymax`."""
    if len(line.fields) != 6:
        raise ValueError("expected 'image score xmin ymin xmax ymax'")
    score, *box = parse_numbers(line.fields[1:])
    prefix = _RESULTS_PREFIX_PATTERN.match(line.file_stem)
    class_name = line.file_stem[prefix.end() if prefix else 0 :]
    return Record(line.fields[0], class_name, [value - FIRST_PIXEL for value in box], {"scores": score})


def _normalize_tags(root: etree._Element) -> etree._Element:
    for element in root.iter():
        if not isinstance(element.tag, str):
            raise ValueError(f"line {element.sourceline} has the entity {element.text}, and entities are not expanded")
        element.tag = element.tag.lower().rpartition("}")[2]
    if root.tag != "annotation":
        raise ValueError(f"expected Pascal VOC's <annotation>; got <{root.tag}>")
    return root


def _parse_object(element: etree._Element, image: str) -> Record:
    """Return the record of an `<object>`. Its coordinates are `xyxy` and a rotation about the center in radians."""
    if element.find("robndbox") is not None:  # roLabelImg
        x, y, width, height, angle = _read_numbers(element, "robndbox", "cx cy w h angle")
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    else:
        box, angle = _read_numbers(element, "bndbox", "xmin ymin xmax ymax"), 0
        for attribute in element.iterfind("attributes/attribute"):  # CVAT
            if attribute.findtext("name", "").strip() == "rotation":
                angle = math.radians(*_read_numbers(attribute, ".", "value"))
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    coordinates = [*(value - FIRST_PIXEL for value in box), angle]
    return Record(image, _read_text(element, "name"), coordinates, {"difficult": is_difficult})


def _read_numbers(element: etree._Element, parent_tag: str, tags: str) -> list[float]:
    texts = [_read_text(element, f"{parent_tag}/{tag}") for tag in tags.split()]
    try:
        return parse_numbers(texts)
    except ValueError as error:
        raise ValueError(f"in the <{element.tag}> of line {element.sourceline}, {error}") from None


def _read_text(element: etree._Element, tag: str) -> str:
    if text := str(element.findtext(tag, "")).strip():
        return text
    raise ValueError(f"an <{element.tag}> has no <{tag}>, in line {element.sourceline}")
