"""`ioukit curves`, `fit`, `simulate` and `correlate`: their output, their files and their errors."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ioukit
from ioukit.cli.commands import curves as curves_command
from ioukit.cli.main import main
from testing.processes import run_doc_examples

CUSTOM_KINDS_SOURCE = """
import ioukit
print("output at import time")
ioukit.register_kind(r"=$\\oops$", curve=lambda u, *, gain=1.0: gain * u)
ioukit.register_kind("broken", similarity=lambda pair: (pair.mgiou - 2).sqrt(), shapes=["upright", "ellipsoid"])
"""


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch, eager):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("custom_kinds.py").write_text(CUSTOM_KINDS_SOURCE)
    yield
    sys.modules.pop("custom_kinds", None)


@pytest.fixture
def run_with_json(capsys):
    """Return a function that runs a command with `--json --out out`, and returns its parsed summary."""

    def run_command(command):
        main([*command.split(), "--json", "--out", "out"])
        summary = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        assert summary == json.loads(Path("out/summary.json").read_text())
        return summary

    return run_command


def read_csv_columns(name):
    header, *rows = csv.reader(Path(f"out/{name}.csv").read_text("utf-8").splitlines())
    return dict(zip(header, np.array(rows, float).T, strict=True))


def list_plots():
    """Return the names of the saved plots, and assert that none is blank."""
    for path in Path("out").glob("*.png"):
        assert np.asarray(Image.open(path)).std() > 10
    return {path.stem for path in Path("out").glob("*.png")}


def test_curves_escapes_custom_kind_name(run_with_json):
    summary = run_with_json(r"curves --import custom_kinds --kinds =$\oops$:gain=2")
    assert summary[r"=$\oops$:gain=2"]["gradient_at_0.5"] == pytest.approx(-2)
    assert list(read_csv_columns("loss")) == ["IoU", r"'=$\oops$:gain=2"]
    assert list_plots() == {"curves", "position", "size", "angle"}


def test_fit_writes_tables_plots_and_animation(run_with_json):
    summary = run_with_json("fit --kinds ciou --steps 4 --start=-0.5,0,2,1 --target 0,0,2,1")
    assert summary["ciou"]["start"] == pytest.approx(0.6)
    assert read_csv_columns("convergence")["ciou"][-1] == summary["ciou"]["end"] > 0.6
    assert read_csv_columns("shapes")["ciou pred x"][0] == -0.5
    assert list_plots() == {"snapshots", "convergence", "coordinates"}
    assert Image.open("out/animation.gif").n_frames == 5


def test_simulate_summary_matches_tables(run_with_json):
    summary = run_with_json("simulate --points 2 --update published")
    assert list(summary) == ["iou", "giou", "diou", "ciou", "alpha-ciou", "n-ciou"]
    for kind, metrics in summary.items():
        assert metrics["update"] == "published"
        assert metrics["final_error"] == read_csv_columns("error")[kind][200]
        assert metrics["final_error"] == pytest.approx(343 * read_csv_columns("positions")[kind].sum(), rel=1e-5)
        assert (metrics["median_error"] > 0.05) == (metrics["unconverged"] > 0.5)
    assert read_csv_columns("sweep")["n"][-1] == 15
    assert list_plots() == {"error", "positions", "sweep"}


def test_diverged_cases_count_as_unconverged(run_with_json):
    summary = run_with_json("simulate --points 1 --sweep-points 0 --import custom_kinds.py --kinds broken")["broken"]
    assert (summary["final_error"], summary["unconverged"]) == (None, 1)


@pytest.mark.parametrize("command", ["curves --fmt xyxy", "fit --steps 1 --fmt ellipsoid", "correlate --fmt xyxy"])
def test_nan_metrics_are_reported_as_null(command, run_with_json):
    assert "null" in json.dumps(run_with_json(f"{command} --import custom_kinds.py --kinds broken"))


def test_correlate_reads_pairs_file(run_with_json):
    Path("pairs.csv").write_text("0,0,1,1,0,0,2,1\n0,0,1,1,0,0,4,1\n0,0,1,1,0,0,1,1\n")
    summary = run_with_json("correlate --pairs pairs.csv --fmt XYXY --kinds dice")
    assert summary["dice"]["xyxy"]["spearman"] == pytest.approx(1)
    assert read_csv_columns("xyxy")["dice"] == pytest.approx([2 / 3, 0.4, 1])
    assert list_plots() == {"xyxy"}


def test_runs_are_reproducible_and_keep_earlier_output(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for seed in "010":
        main(["simulate", "--points", "1", "--kinds", "diou", "--update", "published", "--seed", seed])
    first, second, third = (Path(f"ioukit-simulate{suffix}/error.csv").read_text() for suffix in ("", "-2", "-3"))
    assert first == third != second
    output = capsys.readouterr()
    assert "Update: the DIoU authors' published update" in output.out
    assert "plot extra" in output.err


def test_concurrent_commands_write_to_separate_directories(monkeypatch):
    def run_during_other_command(**arguments):
        monkeypatch.setattr(curves_command, "curves", curves)
        main(["curves", "--kinds", "giou", "--pictures", "none"])
        return curves(**arguments)

    curves = curves_command.curves
    monkeypatch.setattr(curves_command, "curves", run_during_other_command)
    main(["curves", "--kinds", "diou", "--pictures", "none"])
    summaries = [json.loads(Path(f"ioukit-curves{suffix}/summary.json").read_text()) for suffix in ("", "-2")]
    assert [list(summary) for summary in summaries] == [["giou"], ["diou"]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("curves --kinds ciuo", "Did you mean 'ciou'"),
        ("curves --kinds ciou:m=3", "unknown option 'm'"),
        ("curves --kinds n-iou,n=3", "expected KIND:NAME=VALUE"),
        ("curves --kinds n-iou:n=-1", "above -1"),
        ("curves --kinds ,", "at least one kind"),
        ("curves --import nowhere", "cannot import 'nowhere'"),
        ("curves --out custom_kinds.py/out", "not a writable directory"),
        ("simulate --points 0", "points must be from 1 to 100,000"),
        ("simulate --points 1000000000", "points must be from"),
        ("simulate --seed -1", "seed must be from"),
        ("simulate --points 100000 --kinds ciou,gwd", "'gwd' is not defined for 'cxcywh'"),
        ("simulate --kinds ciou,siou --update published", "does not support 'siou'"),
        ("simulate --kinds alpha-ciou --update published", "alpha-ciou:penalty_alpha=1"),
        ("simulate --kinds ciou:inner=0.8 --update published", "does not support"),
        ("simulate --fmt cuboid --update published", "only axis-aligned boxes"),
        ("simulate --fmt xywh", "ambiguous"),
        ("fit --start 0,0,1,1", "both --start and --target"),
        ("fit --start 0,0,1 --target 0,0,1,1", "start must be 4 finite numbers"),
        ("fit --start 0,0,1,1 --target 2,2,1,1 --fmt xyxy", "target is empty"),
        ("fit --kinds mgiou-,ciou", "'crowd' supports only"),
        ("fit --scene tangle --fmt cuboid", "use the scene 'shapes'"),
        ("fit --scene shapes --update published", "for the scene 'pair'"),
        ("correlate --fmt ellipse", "no exact IoU"),
        ("correlate --kinds mpdiou", "needs the option image_size"),
        ("correlate --pairs pairs.csv", "requires --fmt"),
        ("correlate --pairs pairs.csv --fmt xyxy", "No such file"),
    ],
)
def test_invalid_arguments_exit_before_creating_output(command, message):
    with pytest.raises(SystemExit, match=message):
        main(command.split())
    assert not list(Path().glob("ioukit-*"))


def test_correlate_prints_row_per_kind_and_format(capsys):
    main(["correlate", "--kinds", "dice,n-iou", "--fmt", "xyxy", "--count", "20", "--pictures", "none"])
    header, *rows = (line.split() for line in capsys.readouterr().out.split("\n\n")[1].splitlines())
    assert header[:3] == ["kind", "fmt", "spearman"]
    assert [row[:3] for row in rows] == [["dice", "xyxy", "1"], ["n-iou", "xyxy", "1"]]


def test_option_named_spread_is_printed_as_an_option(capsys):
    ioukit.register_kind("scaled", curve=lambda u, *, spread=1.0: spread * u)
    main(["fit", "--kinds", "scaled:spread=2", "--steps", "1", "--pictures", "none"])
    assert "  spread=2\n" in capsys.readouterr().out


def test_documented_example_runs():
    assert run_doc_examples("docs/experiments.md")["result"].runs
