"""examples/merge_tiles.py, on generated labels."""

import importlib
import re
import sys

import pytest

from examples import harness


def test_enclosing_restores_objects_that_no_tile_contains(tmp_path, monkeypatch, capsys, eager):
    pytest.importorskip("shapely")
    monkeypatch.setitem(sys.modules, "harness", harness)  # a script imports it by its bare name
    script = importlib.import_module("examples.merge_tiles")
    (tmp_path / "labelTxt").mkdir()
    lines = [f"35 {y} 125 {y} 125 {y + 8} 35 {y + 8} ship 0" for y in (0, 10, 20)]  # each tile has 65 of 90 pixels
    (tmp_path / "labelTxt/P1.txt").write_text("\n".join(lines))
    script.print_table(script.read_targets(tmp_path), tile_size=100, overlap=40, seed_count=1)
    output = capsys.readouterr().out
    assert "3 objects, 6 detections, 6 of them cut" in output
    ap75_by_method = dict(re.findall(r"^\| (.*) \| [\d.]+ \| ([\d.]+) \| [\d.]+ \| [\d.]+ \|$", output, re.MULTILINE))
    assert (ap75_by_method["NMS, `ios`"], ap75_by_method["Enclosing, `ios`"]) == ("0.000", "1.000")
