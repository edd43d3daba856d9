"""Ultralytics checkpoints written by ioukit 0.1.0 still resume.

The fixture is all that 0.1.0 added to a checkpoint: an entry of the optimizer's first parameter group, here after one
epoch of `use_loss(YOLO("yolo26n.yaml"), "wiou-v3", momentum=0.5)`.
"""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from ioukit.integrations import use_loss
from testing.fixtures.ultralytics_models import get_running_means, import_ultralytics_offline, train_one_epoch_of_two
from testing.processes import ROOT, run_python

FIXTURE = ROOT / "tests/stored/format_1/ultralytics_param_group.json"


@pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")
@pytest.mark.slow
def test_resume_restores_stored_running_means(tmp_path, monkeypatch):
    """Runs in a subprocess, since Ultralytics reads its settings directory only at its first import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IOUKIT_BACKEND", "eager")
    run_python(f"from {__name__} import resume_fixture; resume_fixture()")
    expected = [0.8111059665679932, 0.7164399027824402]
    assert json.loads(Path("running_means.json").read_text()) == expected


def resume_fixture():
    def save_running_means(trainer):
        Path("running_means.json").write_text(json.dumps(get_running_means(trainer.model)))

    with import_ultralytics_offline(Path.cwd()) as ultralytics:
        path = train_one_epoch_of_two(ultralytics.YOLO("yolo26n.yaml"), Path.cwd())
        checkpoint = torch.load(path, weights_only=False)
        checkpoint["optimizer"]["param_groups"][0] |= json.loads(FIXTURE.read_text())
        torch.save(checkpoint, path)
        model = use_loss(ultralytics.YOLO(path), "wiou-v3", momentum=0.5)
        model.add_callback("on_train_start", save_running_means)
        model.train(resume=True)
