"""Plain text files, which are read as tables, give the same annotations as parsing each line."""

from unittest import mock

import numpy as np
import pytest

from ioukit.datasets import read_annotations, text_files

LAYOUTS = {  # the file's stem, the columns, and the reading options
    "YOLO labels": ("img00{}", "class n n n n", {"has_scores": False}),
    "YOLO detections": ("{}", "class n n n n score", {"has_scores": True}),
    "YOLO OBB": ("img00{}", "class n n n n n n n n score", {"has_scores": True}),
    "DOTA Task 1": ("Task1_class_{}", "image score p p p p p p p p", {"has_scores": True}),
    "columns": (
        "{}",
        "score n image class p p p p",
        {"columns": ["score", "_", "image", "class", "x1", "y1", "w", "h"]},
    ),
}
IRREGULAR_FIELDS = [
    "nan",
    "1e30",
    "1_0",
    "-1",
    "2.5",
    "7",
    "",
    "1 1",
    "cat",
    "#",
    "0,5",
    "0x1",
    "\N{FULLWIDTH DIGIT ONE}",
]


def make_rows(rng, layout):
    def make_field(kind):
        fields = {"class": rng.integers(3), "image": f"P{rng.integers(4)}", "p": rng.integers(99)}
        return str(fields.get(kind, round(rng.random(), 3)))

    return [[[make_field(kind) for kind in layout.split()] for _ in range(count)] for count in (0, 3, 1, 2)]


def describe_result(options):
    try:
        x = read_annotations("d", **options)
    except ValueError as error:
        return str(error)
    tables = [(table.shape_ids, table.names, table.is_complete) for table in (x.images, x.classes)]
    attributes = {key: values.tolist() for key, values in x.attributes.items()}
    return x.file_format, x.fmt, x.shapes.tolist(), tables, attributes, x.is_normalized, x.notes


@pytest.mark.parametrize(("stem", "layout", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_tables_match_line_parser(stem, layout, options, write_files):
    rng = np.random.default_rng(0)
    for irregular_field in [None, *IRREGULAR_FIELDS * 2]:
        files = make_rows(rng, layout)
        if irregular_field is not None:
            row = files[rng.integers(1, 4)][-1]
            row[rng.choice([0, 1, 3, -1])] = irregular_field
        write_files({f"d/{stem.format(i)}.txt": "\n".join(map(" ".join, rows)) for i, rows in enumerate(files)})
        with mock.patch.object(text_files, "_parse_files", wraps=text_files._parse_files) as parse_files:
            actual = describe_result(options)
        assert irregular_field is not None or not parse_files.called
        with mock.patch.object(text_files, "_read_plain_files", return_value=None):
            assert actual == describe_result(options)
