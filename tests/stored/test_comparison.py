"""`ioukit train` opens and migrates an output directory in stored format 1.

ioukit 0.1.0 wrote `stored/format_1/train/ioukit-train` with `ARGUMENTS` and perfect detections: one finished run, and
one that was interrupted in its second epoch. `uninterrupted.safetensors` has the final weights of that run without the
interruption. One validation image has 120 objects of one class. Never regenerate these files with a later release.
"""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from ioukit.cli.main import main
from ioukit.lab.training import torch_trainer
from testing.processes import ROOT

pytest.importorskip("transformers")
from safetensors.torch import load_file

FIXTURE = ROOT / "tests/stored/format_1/train"
ARGUMENTS = ["train", "model", "data", "--import", "kinds.py", "--seeds", "0", "--epochs", "2", "--batch", "2"]
ARGUMENTS += ["--image-size", "64", "--pictures", "none", "--device", "cpu"]
ARGUMENTS += ["--set", "optimizer=SGD", "lr0=0.1", "momentum=0", "id2label={0:'Cat',1:'Dog'}"]
FINISHED_KIND, INTERRUPTED_KIND = "custom:mode='Square'", "wiou-v3"
FINISHED_RUN = Path("ioukit-train/runs/custom%3Amode=%27Square%27_seed0")
INTERRUPTED_RUN = Path("ioukit-train/runs/wiou-v3_seed0")


@pytest.fixture(autouse=True)
def _copy_fixture(tmp_path, monkeypatch, eager):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(torch_trainer, "_predict_detections", detect_perfectly)


def detect_perfectly(detector, images):
    return [image.objects | {"scores": [1.0] * len(image.objects["labels"])} for image in images]


def read_json(path):
    return json.loads(path.read_bytes())


def test_finished_run_is_reported_without_training():
    Path("ioukit-train/summary.json").unlink()
    for _ in range(2):  # the second command opens the migrated directory
        with mock.patch.object(torch_trainer, "train_model") as train_model:
            main([*ARGUMENTS, "--kinds", FINISHED_KIND])
        train_model.assert_not_called()
        assert read_json(Path("ioukit-train/summary.json")) == read_json(FIXTURE / "ioukit-train/summary.json")
    weights = FINISHED_RUN / "weights/model.safetensors"
    assert weights.read_bytes() == (FIXTURE / weights).read_bytes()


def test_interrupted_run_resumes_with_the_same_weights_and_detection_limit():
    with mock.patch.object(torch_trainer, "_predict_detections", wraps=detect_perfectly) as detect:
        main([*ARGUMENTS, "--kinds", INTERRUPTED_KIND])
    assert detect.call_count == 1
    actual = load_file(INTERRUPTED_RUN / "weights/model.safetensors")
    torch.testing.assert_close(actual, load_file("uninterrupted.safetensors"))
    stored_epoch, resumed_epoch = read_json(INTERRUPTED_RUN / "history.json")
    assert resumed_epoch["ap"] == pytest.approx(stored_epoch["ap"])
    assert resumed_epoch["ap"] < 0.95


def test_new_runs_keep_the_stored_values_and_detection_limit(capsys):
    with mock.patch.object(torch_trainer, "train_model", wraps=torch_trainer.train_model) as train_model:
        main([*ARGUMENTS, "--kinds", FINISHED_KIND, "--seeds", "0", "1"])
    ((run, _),) = (call.args for call in train_model.call_args_list)
    assert (run.seed, run.loss.options, run.config.settings["id2label"][0]) == (1, {"mode": "square"}, "cat")
    assert read_json(Path("ioukit-train/summary.json"))[FINISHED_KIND]["AP"]["spread"] == 0
    output = capsys.readouterr().out
    assert "custom with {'mode': 'square'}" in output
    assert "an image has 120 objects of one class" in output


def test_new_directory_gets_the_values_as_written():
    main([*ARGUMENTS, "--kinds", "giou", "--out", "new"])
    assert read_json(Path("new/runs/giou_seed0/weights/config.json"))["id2label"] == {"0": "Cat", "1": "Dog"}


def test_migrated_directory_detects_later_edits():
    main([*ARGUMENTS, "--kinds", FINISHED_KIND])
    Path("kinds.py").write_text(Path("kinds.py").read_text().replace("iou * iou", "iou**3"))
    main([*ARGUMENTS, "--kinds", FINISHED_KIND])
    assert Path(f"{FINISHED_RUN}_v2/history.json").exists()
    shutil.copy("uninterrupted.safetensors", "model/model.safetensors")
    with pytest.raises(SystemExit, match="holds a comparison with model"):
        main([*ARGUMENTS, "--kinds", FINISHED_KIND, "--out", "ioukit-train"])
