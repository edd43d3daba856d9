"""`ioukit demo` and its label reader."""

import json
import re
import sys

import pytest
from matplotlib.image import imread

from ioukit.cli.main import main
from ioukit.lab.demo import read_ground_truth

ROW_PATTERN = re.compile(r"^(.+?) +cxcywh\w* +([\d.]+) +([\d.]+) +([\d.]+) +[\d.]+ s +(\w+)$", re.MULTILINE)


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def label_path(tmp_path):
    return tmp_path / "labels.json"


def create_coco_json(*boxes):
    annotations = [{"image_id": index % 2, "bbox": box} for index, box in enumerate(boxes)]
    return json.dumps({"annotations": annotations}, indent=1)


def assert_all_losses_converged(output):
    rows = ROW_PATTERN.findall(output)
    assert [row[0] for row in rows] == ["CIoU", "N-CIoU", "MGIoU", "Exact rotated IoU"]
    for _, start_iou, final_iou, min_iou, backend in rows:
        assert float(start_iou) < 0.8
        assert 0.99 < float(min_iou) <= float(final_iou) <= 1
        assert backend == "numba"


def test_default_scene_converges_and_saves_plot(capsys):
    main(["demo"])
    assert_all_losses_converged(capsys.readouterr().out)
    assert imread("ioukit-demo.png").std() > 0.05


@pytest.mark.parametrize("angle", [[], [2.5]], ids=["axis-aligned", "rotated"])
def test_labels_converge_without_matplotlib(angle, label_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    boxes = [10, 20, 30, 4], [5, 5, 0, 9], [0.1, 0.2, 0.01, 0.02]
    label_path.write_text(create_coco_json(*(box + angle for box in boxes)))
    main(["demo", "--labels", str(label_path)])
    output = capsys.readouterr().out
    assert_all_losses_converged(output)
    assert output.startswith("2 boxes (1 with zero area skipped)")
    assert "plot extra" in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_labels_accepts_encodings_and_crlf(encoding, label_path):
    label_path.write_text(create_coco_json([10, 20, 30, 4]), encoding, newline="\r\n")
    assert read_ground_truth(label_path).boxes.tolist() == [[25, 22, 30, 4, 0]]


def test_read_labels_accepts_result_list_in_degrees(label_path):
    label_path.write_text('[{"bbox": [1, 2, 3, 4, 90], "score": 0.5}]')
    assert read_ground_truth(label_path, "cxcywh_deg_ccw").boxes[0].tolist() == pytest.approx([1, 2, 3, 4, -1.5707963])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("1,2,3,4", "is not JSON.*line 1"),
        ('{"images": []}', "contains no boxes"),
        ("[]", "contains no boxes"),
        ('[{"caption": "a cat"}]', 'annotation 1 has no "bbox"'),
        (create_coco_json([1, 2, 3, 4], [1, 2, 3]), r"annotation 2 needs.*\[1, 2, 3\]"),
        (create_coco_json([1, 2, 3, "4"]), "annotation 1 needs"),
        (create_coco_json([1, 2, 3, float("nan")]), "finite numbers.*null"),
        (create_coco_json([1, 2, 3, 4], [1, 2, 3, 4, 0]), "annotation 2 has 5 numbers, but the first has 4"),
        (create_coco_json([1, 2, 3, 4, 45]), "angles reach 45.*--fmt cxcywh_deg"),
        (create_coco_json([1, 2, 0, 4]), "no box has a positive area"),
    ],
)
def test_invalid_label_file_exits_with_cause(text, message, label_path):
    if text:
        label_path.write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(["demo", "--labels", str(label_path)])
