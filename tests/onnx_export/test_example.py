"""examples/export_onnx.py, which exports the example detector from images to detections."""

import re
import runpy
import sys

import pytest
import torch
from torch.testing import assert_close

from testing.processes import ROOT


@pytest.mark.slow
def test_exported_detector_matches_pytorch(tmp_path, monkeypatch, capsys):
    path = tmp_path / "detector.onnx"
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["export_onnx.py", "rotated", "--steps", "60", "--out", str(path)])
    script = runpy.run_path(str(ROOT / "examples/export_onnx.py"), run_name="__main__")
    exported_ap, original_ap = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert original_ap > 0.02
    assert exported_ap == pytest.approx(original_ap, abs=0.002)

    images = script["images"][:3].repeat(1, 1, 2, 1)[..., :112, :48].contiguous()  # no size is the example input's
    with torch.no_grad():
        expected = script["DeployedDetector"](script["model"])(images)
    actual = script["run_model"](path, images)
    assert_close(torch.from_numpy(actual.counts), expected.counts)
    assert_close(torch.from_numpy(actual.scores), expected.scores, rtol=0, atol=1e-5)
