"""Text whose columns are named, by a header or by the user."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from .annotations import Record
from .text import Line, parse_numbers

_SYNONYMS = {
    "class": "cls label category categoryid classid classname name",
    "score": "conf confidence prob probability",
    "image": "imageid file filename",
    "x1": "xmin minx left",
    "y1": "ymin miny top",
    "x2": "xmax maxx right",
    "y2": "ymax maxy bottom",
    "cx": "xc xcenter centerx xcentre centrex",
    "cy": "yc ycenter centery ycentre centrey",
    "cz": "zc zcenter centerz",
    "w": "width",
    "h": "height",
    "l": "length",
    "angle": "theta rotation yaw heading",
}
_CANONICAL_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
COORDINATE_NAMES = {
    "polygon": ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"),
    "xyxy": ("x1", "y1", "x2", "y2"),
    "ltwh": ("x1", "y1", "w", "h"),
    "cxcywh": ("cx", "cy", "w", "h"),
}


def normalize_column_name(name: str) -> str:
    """Return the canonical spelling of a column's `name`, such as `x1` for `X_min`."""
    name = re.sub(r"[\W_]+", "", name.lower())
    return _CANONICAL_NAMES.get(name, name)


class Columns(NamedTuple):
    """The canonical `names` of a line's fields, whose coordinates are in the format `fmt`."""

    names: tuple[str, ...]
    fmt: str

    @classmethod
    def from_names(cls, names: Sequence[str], has_scores: bool) -> Self:
        """Return the columns called `names`, where `_` skips a field. Raises `ValueError` if they are incomplete."""
        columns = tuple(map(normalize_column_name, names))
        required_names = ["class", "score"] if has_scores else ["class"]
        other_names = sorted(name for name in columns if name not in ("", "image", "score", "class"))
        is_unique = all(columns.count(name) == 1 for name in required_names) and columns.count("image") < 2
        for fmt, coordinate_names in COORDINATE_NAMES.items():
            if is_unique and other_names == sorted(coordinate_names):
                return cls(columns, fmt)
        raise ValueError(
            f"the columns must name {' and '.join(required_names)} once, optionally image, _ for each other field, and "
            f"cx cy w h, x1 y1 w h, x1 y1 x2 y2 or x1 y1 ... x4 y4; got {' '.join(names)!r:.200}"
        )

    def parse_line(self, line: Line) -> Record:
        if len(line.fields) != len(self.names):
            raise ValueError(f"expected the {len(self.names)} columns {' '.join(self.names)!r}")
        fields = dict(zip(self.names, line.fields, strict=True))
        coordinates = parse_numbers([fields[name] for name in COORDINATE_NAMES[self.fmt]])
        attributes = {"scores": parse_numbers([fields["score"]])[0]} if "score" in fields else {"difficult": 0.0}
        index = re.fullmatch(r"(\d{1,18})(\.0*)?", fields["class"], re.ASCII)
        label = int(index[1]) if index else fields["class"]
        return Record(fields.get("image", line.file_stem), label, coordinates, attributes)
