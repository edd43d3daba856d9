"""Regression tests for bugs that fuzzing the readers found."""

import json

import pytest

import ioukit
from ioukit.datasets import read_annotations
from ioukit.datasets.annotations import IdTable
from ioukit.datasets.coco import read_coco
from ioukit.datasets.id_mapping import map_class_ids, map_image_ids
from ioukit.lab.experiments import read_pairs

LONG_FIELD = "9" * 10**6 + "x"  # a regular expression that backtracks would take hours on it


def get_error_message(function, *arguments):
    """Return the message of the `ValueError` that `function` raises, which must be short and printable."""
    with pytest.raises(ValueError) as error_info:  # noqa: PT011
        function(*arguments)
    message = str(error_info.value)
    assert len(message) < 500
    assert message.isprintable()
    return message


@pytest.mark.parametrize("field", ["0.1_5", LONG_FIELD], ids=["underscore", "long"])
def test_invalid_number_in_text_file_raises(field, tmp_path):
    (tmp_path / "a.txt").write_text(f"0 .5 .5 .2 {field}")
    assert f"line 1: '{field[:5]}" in get_error_message(read_annotations, tmp_path)


@pytest.mark.parametrize("content", [b"0 1", b"\xff"])
def test_control_characters_in_file_name_are_escaped(content, tmp_path):
    (tmp_path / "a\x1b[2J.txt").write_bytes(content)
    assert r"a\x1b[2J.txt" in get_error_message(read_annotations, tmp_path)


def test_long_id_is_truncated_in_error(tmp_path):
    dataset = {"images": [{"id": 0}], "annotations": [{"image_id": LONG_FIELD, "bbox": [0, 0, 1, 1]}]}
    (tmp_path / "a.json").write_text(json.dumps(dataset))
    assert 'which is not in "images"' in get_error_message(read_coco, tmp_path / "a.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 " * 11 + "1_0", "line 1: '1_0' is not"),
        ("0 " * 11 + "1e300", "line 1: '1e300' is not"),
        ("0 " * 11 + LONG_FIELD, "line 1 is not CSV"),
        ("0 " * 4 * 1025, "to 1,024"),
    ],
    ids=["underscore", "out of range", "long", "too many vertices"],
)
def test_invalid_line_of_pairs_raises(line, message, tmp_path):
    (tmp_path / "pairs.csv").write_text(line)
    assert message in get_error_message(read_pairs, tmp_path / "pairs.csv", "polygon")


@pytest.mark.parametrize("map_ids", [map_image_ids, map_class_ids])
def test_composed_and_decomposed_names_match(map_ids):
    ground_truth = IdTable.from_ids([0, 1])._replace(names={0: "tea", 1: "caf\N{LATIN SMALL LETTER E WITH ACUTE}"})
    detections = IdTable.from_ids([7])._replace(names={7: "cafe\N{COMBINING ACUTE ACCENT}"})
    assert map_ids(ground_truth, detections, allow_unknown=False).detection_indices.tolist() == [1]


def test_unprintable_kind_name_raises():
    assert "printable" in get_error_message(lambda: ioukit.register_kind("a\x1b[2J", curve=abs))
