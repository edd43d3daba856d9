"""Text tables of the command line."""

import pytest

from ioukit.cli.output import format_table

ROWS = [["kind", "fmt", "AP"], ["n-ciou", "xyxy", "7.5"], ["iou", "polygon", "100.0"]]


def test_format_table_left_aligns_first_column_by_default():
    assert format_table(ROWS).split("\n") == [
        "kind        fmt     AP",
        "n-ciou     xyxy    7.5",
        "iou     polygon  100.0",
    ]


def test_format_table_strips_trailing_spaces():
    assert format_table(ROWS, left_aligned_count=3).split("\n") == [
        "kind    fmt      AP",
        "n-ciou  xyxy     7.5",
        "iou     polygon  100.0",
    ]


def test_format_table_rejects_ragged_rows():
    with pytest.raises(ValueError, match="shorter"):
        format_table([["kind", "AP"], ["iou"]])
