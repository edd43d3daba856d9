"""The options of `ioukit eval` that select the metrics, its intervals, and what it writes into `--out`."""

import csv
import json
import os
import pty
import termios
from contextlib import redirect_stderr
from pathlib import Path

import pytest

from ioukit.cli.main import main
from testing.fixtures.annotation_files import SQUARE, TextDirectory, save_annotations

CATEGORIES = [{"id": 3, "name": "small car"}, {"id": 7, "name": "ship"}]
ODD_NAMES = ["=1+1", " @SUM(A1)", "$x^2$ \\frac{", "_hidden", "山", "a\nb\x1b", 'say "a, b"', "long " * 30]


def make_entry(image_id, category_id, width=10, left=0, **fields):
    return {"image_id": image_id, "category_id": category_id, "bbox": [left, 0, width, 10], **fields}


LABELS = {
    "categories": CATEGORIES,
    "annotations": [make_entry("a", 3), make_entry("b", 3), make_entry("b", 7, left=50)],
}
RESULTS = [
    make_entry("b", 7, width=8, left=50, score=0.9),  # IoU 0.8
    make_entry("a", 3, width=6, score=0.8),  # IoU 0.6
    make_entry("b", 7, score=0.3),  # on the car
]


def read_csv(name):
    with Path("report", f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"small car": 0.5, "ship": 1}),
        (["--iou-thresholds", "0.7"], {"small car": 0, "ship": 1}),
        (["--iou-thresholds", "0.5", "0.7,0.9"], {"small car": 1 / 6, "ship": 2 / 3}),
        (["--iou-thresholds", "0.5", "ship=0.9"], {"small car": 0.5, "ship": 0}),
        (["--iou-thresholds", "Small_Car=0.7,7=.8"], {"small car": 0, "ship": 1}),
        (["--iou-thresholds", "ship=0.5,0.9", "--classes", "SHIP"], {"ship": 0.5}),
        (["--iou-thresholds", "0.5", "ship=0.9", "--classes", "3"], {"small car": 0.5}),
        (["--classes", "ship,small car", "--recall-points", "11"], {"small car": 6 / 11, "ship": 1}),
        (["--kind", "iof", "--iou-thresholds", "0.95"], {"small car": 0.5, "ship": 1}),
        (["--kind", "nwd:constant=0.1"], {"small car": 0, "ship": 0}),
    ],
)
def test_options_select_the_metrics(options, expected, evaluate):
    default_threshold = [] if "--iou-thresholds" in options else ["--iou-thresholds", "0.5"]
    report = evaluate(LABELS, RESULTS, "--recall-points", "inf", *default_threshold, *options)
    assert {entry["name"]: entry["metrics"]["map"] for entry in report["classes"]} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--classes boat", "--classes names the class 'boat', but the labels have 'small car', 'ship'"),
        ("--iou-thresholds boat=0.5", "--iou-thresholds names the class 'boat'"),
        ("--iou-thresholds ship=0.5", "no threshold for 'small car'"),
        ("--iou-thresholds 50", "fractions up to 1"),
        ("--iou-thresholds ship=", "fractions up to 1"),
        ("--iou-thresholds 0,5", "fractions up to 1"),
        ("--iou-thresholds 0.5 0.6 ship=0.5", "same number of thresholds"),
        ("--recall-points 1.5", "recall_points must be"),
        ("--kind oiu", "oiu"),
        ("--kind iou:size=3", "size"),
        ("--bootstrap 1", "--bootstrap must be from 2"),
        ("--protocol icdar2015 --classes ship", "has no classes"),
        ("--protocol kitti", "'Car', 'Pedestrian' and 'Cyclist'"),
        ("--out labels/report", "not a writable directory"),
    ],
)
def test_invalid_option_raises(options, message, evaluate):
    with pytest.raises(SystemExit, match=message):
        evaluate(LABELS, RESULTS, *options.split())


def test_best_f1_is_in_the_json_and_the_text(evaluate, capsys):
    report = evaluate(LABELS, RESULTS)
    assert report["best_f1"] == pytest.approx({"score_threshold": 0.8, "precision": 1, "recall": 2 / 3, "f1": 0.8})
    assert [entry["best_f1"]["score_threshold"] for entry in report["classes"]] == [0.8, 0.9]
    main(["eval", "labels", "detections"])
    assert "Best F1 at IoU 0.5: 0.800, with scores of at least 0.8 " in capsys.readouterr().out
    assert sorted(path.name for path in Path().iterdir()) == ["detections", "labels"]


@pytest.mark.parametrize(
    ("labels", "detections"),
    [
        ([make_entry(0, 0), make_entry(1, 0)], [make_entry(0, 0)]),
        (TextDirectory(dict.fromkeys(["a.txt", "b.txt"], "0 .5 .5 .2 .2")), TextDirectory({"a.txt": "0 .5 .5 .2 .2"})),
        (
            TextDirectory(dict.fromkeys(["a.txt", "b.txt"], f"{SQUARE} ship")),
            TextDirectory({"a.txt": f"{SQUARE} ship"}),
        ),
    ],
    ids=["JSON", "YOLO", "DOTA"],
)
def test_detections_without_scores_get_precision_recall_and_f1(labels, detections, evaluate):
    report = evaluate(labels, detections, "--out", "report", "--pictures", "none")
    assert report["metrics"] == pytest.approx({"precision": 1, "recall": 0.5, "f1": 2 / 3})
    assert (report["ap"], report["best_f1"], read_csv("matches")[0][2]) == (None, None, "true positive")


def test_swapped_arguments_raise(evaluate):
    with pytest.raises(SystemExit, match="pass the ground truth first"):
        evaluate(RESULTS, LABELS)


def test_allow_unknown_excludes_a_class_from_f1(evaluate):
    report = evaluate(LABELS, [make_entry("a", 99, score=1), *RESULTS], "--allow-unknown")
    assert (report["best_f1"]["precision"], report["detections"]) == (1, 3)


def test_baseline_gives_the_paired_difference(evaluate, capsys):
    labels = [make_entry(index, 0) for index in range(40)]
    results = [entry | {"score": 0.5} for entry in labels]
    # Each has a false positive in an image that the other does not name.
    save_annotations("baseline", [*results[:20], make_entry(-5, 0, score=0.1)])
    options = "--protocol", "voc12", "--baseline", "baseline", "--bootstrap", "50"
    report = evaluate(labels, [make_entry(99, 0, score=0.1), *results], *options)
    difference = report["baseline"]["difference"]
    assert (report["images"], report["interval"]["low"], report["baseline"]["metrics"]["map"]) == (42, 1, 0.5)
    assert 0.2 < difference["low"] < difference["estimate"] == 0.5 < difference["high"] < 0.8
    main(["eval", "labels", "detections", *options])
    assert capsys.readouterr().out.endswith("better than the baseline\n")
    with pytest.raises(SystemExit, match="only one of detections and labels has scores"):
        evaluate(labels, results, "--baseline", "labels")


def test_tables_list_matches_images_and_confusions(evaluate):
    report = evaluate(LABELS, RESULTS, "--out", "report", "--pictures", "none")
    assert json.loads(Path("report/summary.json").read_bytes()) == report
    assert [",".join(row) for row in read_csv("matches")] == [
        "a,small car,true positive,0,0.8,0.0,0.0,6.0,10.0",
        "b,ship,true positive,1,0.9,50.0,0.0,8.0,10.0",
        "b,ship,false positive,,0.3,0.0,0.0,10.0,10.0",
    ]
    assert read_csv("worst_images") == [["b", "1", "0", "1"]]
    expected_confusions = [["small car", "small car", "1"], ["small car", "(background)", "1"], ["ship", "ship", "1"]]
    assert read_csv("confusion_matrix") == expected_confusions
    assert [row[:4] for row in read_csv("curves")] == [
        ["small car", "0.8", "1.0", "0.5"],
        ["ship", "0.9", "1.0", "1.0"],
    ]
    assert [row[:2] for row in read_csv("errors") if row[1] != "0"] == [["classification", "1"]]


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_tables_and_plots(evaluate):
    matplotlib = pytest.importorskip("matplotlib")
    labels = [make_entry(name, name) for name in ODD_NAMES]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        evaluate(labels, [entry | {"score": 0.5} for entry in labels], "--out", "report", "--pictures", "svg")
    expected_names = {"'=1+1", "' @SUM(A1)", *ODD_NAMES[2:]}
    assert {tuple(row[:2]) for row in read_csv("matches")} == {(name, name) for name in expected_names}
    assert {path.stem for path in Path("report").glob("*.svg")} == {
        "precision_recall",
        "f1",
        "confusion_matrix",
        "errors",
    }
    matrix = Path("report/confusion_matrix.svg").read_text("utf-8")
    assert all(f">{text}<" in matrix for text in ("=1+1", "$x^2$ \\frac{", "_hidden", "a\\nb\\x1b"))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("class_count", "score", "plot_count"), [(1, 12.5, 4), (120, 0.5, 4), (2, None, 1), (0, 1, 4)])
def test_plots_are_saved(class_count, score, plot_count, evaluate):
    pytest.importorskip("matplotlib")
    labels = [make_entry(0, index, left=20 * index) for index in range(class_count or 1)]
    evaluate(labels, [entry | {"score": score} for entry in labels[:class_count]], "--out", "report")
    assert len(list(Path("report").glob("*.png"))) == plot_count


def test_progress_is_shown_only_on_a_terminal(evaluate, capsys):
    evaluate(LABELS, RESULTS)
    main(["eval", "labels", "detections"])
    assert capsys.readouterr().err == ""
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    with os.fdopen(reader, "rb", buffering=0) as output:
        with os.fdopen(writer, "w") as terminal, redirect_stderr(terminal):
            main(["eval", "labels", "detections"])
        assert b"Evaluating: stage 3 of 3" in output.read(4096)
