"""`ioukit train`, on tiny images."""

import csv
import json
import math
import os
import shutil
import statistics
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock

from ioukit import register_kind
from ioukit.cli.main import main
from ioukit.datasets import load_dataset
from ioukit.integrations import loss_state, use_loss
from ioukit.lab.common.loss_spec import LossSpec
from ioukit.lab.training import torch_trainer
from ioukit.lab.training.detectors import TorchvisionDetector, TransformersDetector
from ioukit.lab.training.fingerprints import compute_fingerprint, is_same_loss
from ioukit.lab.training.runs import Run, TrainingConfig
from testing.fixtures.dataset_directories import (
    CLASS_NAMES,
    format_voc_xml,
    format_yolo_text,
    make_splits,
    write_image,
    write_text,
    write_voc,
    write_voc_beside_images,
    write_yolo,
)
from testing.fixtures.ultralytics_models import import_ultralytics_offline
from testing.processes import ROOT, run_python

STORED_FIXTURE = ROOT / "tests/stored/format_1/train"
SSD = "ssdlite320_mobilenet_v3_large"
SMALL_RUN_ARGUMENTS = ["--seeds", "0", "--epochs", "2", "--batch", "4", "--image-size", "64", "--pictures", "none"]
SSD_SETTINGS = ["--set", "weights_backbone=None", "detections_per_img=5"]


@pytest.fixture(autouse=True)
def _write_dataset(tmp_path, monkeypatch, eager):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IOUKIT_BACKEND", "eager")
    write_voc(Path("data"), make_splits())


def run_train(*arguments, model=SSD):
    main(["train", model, "data", *SMALL_RUN_ARGUMENTS, *(SSD_SETTINGS if model == SSD else []), *arguments])


def interrupt_at_epoch(interrupted_epoch):
    """Return a context in which training raises just before it records the 0-based `interrupted_epoch`."""
    record_epoch = Run.record_epoch

    def record_or_interrupt(run, epoch, detections):
        if epoch == interrupted_epoch:
            raise InterruptedError("stopped")
        record_epoch(run, epoch, detections)

    return mock.patch.object(Run, "record_epoch", record_or_interrupt)


def load_weights(output_directory, run_name):
    return torch.load(f"{output_directory}/runs/{run_name}/weights/last.pt")


@pytest.fixture
def fake_runs(monkeypatch):
    """Replace training with a fake, and return the list of the loss name and seed of each run that it is called for.

    The fake detects the objects of 0, 1 or 2 validation images perfectly, depending on the kind and the seed.
    """
    calls = []

    def train_model(run, device):
        calls.append((run.loss.name, run.seed))
        image_count = {"giou": [0, 1, 1], "ciou": [1, 2, 2], "diou": [1, 0, 2]}.get(run.loss.kind, [2])[run.seed]
        selections = [slice(None if index < image_count else 0) for index in range(2)]
        detected = [image.select_objects(rows).objects for image, rows in zip(run.data.val, selections, strict=True)]
        for epoch in range(run.config.epochs):
            run.record_epoch(epoch, [objects | {"scores": [1.0] * len(objects["labels"])} for objects in detected])

    monkeypatch.setattr(torch_trainer, "train_model", train_model)
    monkeypatch.setattr(torch_trainer, "validate_inputs", lambda *_: None)
    return calls


def test_summary_has_mean_and_standard_deviation_over_seeds(fake_runs, capsys):
    run_train("--kinds", "giou,ciou,diou", "--seeds", "0", "1", "2", "--pictures", "svg")
    half_ap = 100 * 51 / 101  # the AP at recall 0.5: COCO samples 101 recall values
    expected = {"mean": statistics.mean([0, half_ap, half_ap]), "spread": statistics.stdev([0, half_ap, half_ap])}
    summary = json.loads(Path("ioukit-train/summary.json").read_text())
    assert summary["giou"]["AP75"] == pytest.approx(expected) == summary["giou"]["small"]
    assert summary["giou"]["large"] == {"mean": None, "spread": None}
    output = capsys.readouterr().out
    assert "33.7 ± 29.2" in output
    margin = 4.303 * statistics.stdev([half_ap, 100 - half_ap, 100 - half_ap]) / math.sqrt(3)  # Student's t
    interval = f"95% interval +{49.83 - margin:.1f} to +{49.83 + margin:.1f}"
    assert f"ciou against giou: +49.8 AP ({interval}), significant" in output
    assert output.count("not significant") == 1
    assert len(list(csv.DictReader(Path("ioukit-train/epochs.csv").read_text().splitlines()))) == 3 * 3 * 2
    assert "CIoU" in Path("ioukit-train/curves.svg").read_text()


def test_finished_runs_are_reused_and_new_settings_get_a_new_directory(fake_runs):
    run_train("--kinds", "giou")
    run_train("--kinds", "giou,ciou")
    run_train("--kinds", "giou", "--epochs", "3")
    run_train("--kinds", "giou", "--epochs", "3")
    assert fake_runs == [("giou", 0), ("ciou", 0), ("giou", 0)]
    assert sorted(path.name for path in Path().glob("ioukit*")) == ["ioukit-train", "ioukit-train-2"]
    with pytest.raises(SystemExit, match=r"holds a comparison with epochs 2, not 3\. Pass another --out"):
        run_train("--kinds", "giou", "--epochs", "3", "--out", "ioukit-train")
    with pytest.raises(SystemExit, match="holds a comparison with data"):
        run_train("--kinds", "giou", "--classes", "cat", "--out", "ioukit-train")


def list_output_directories():
    return sorted(path.name for path in Path().glob("ioukit-train*"))


def test_edited_image_starts_a_new_comparison(fake_runs, capsys):
    run_train("--kinds", "giou")
    path = Path("data/JPEGImages/t0.png")
    original = path.read_bytes()
    write_image(path, [])
    run_train("--kinds", "giou")
    assert "ioukit-train holds a comparison with data" in capsys.readouterr().err
    path.write_bytes(original)
    run_train("--kinds", "giou")
    assert len(fake_runs) == 2
    assert list_output_directories() == ["ioukit-train", "ioukit-train-2"]


def test_renamed_and_reordered_data_keeps_its_runs_and_image_order(fake_runs, monkeypatch):
    run_train("--kinds", "giou")
    shutil.rmtree("data")
    splits = make_splits()
    splits["train"] = {f"x{9 - index}": objects for index, objects in enumerate(splits["train"].values())}
    write_voc_beside_images(Path("moved"), splits)
    monkeypatch.setattr(torch_trainer, "train_model", mock.Mock(wraps=torch_trainer.train_model))
    main(["train", SSD, "moved", *SMALL_RUN_ARGUMENTS, *SSD_SETTINGS, "--kinds", "giou,ciou"])
    assert fake_runs == [("giou", 0), ("ciou", 0)]
    run, _ = torch_trainer.train_model.call_args.args
    assert [image.path.stem for image in run.data.train] == ["x9", "x8", "x7", "x6"]


def test_comparison_is_found_after_an_earlier_directory_is_deleted(fake_runs):
    run_train("--kinds", "giou")
    run_train("--kinds", "giou", "--epochs", "3")
    shutil.rmtree("ioukit-train")
    run_train("--kinds", "giou", "--epochs", "3")
    assert (len(fake_runs), list_output_directories()) == (2, ["ioukit-train-2"])


def test_runs_without_a_manifest_are_not_reused(fake_runs):
    run_train("--kinds", "giou")
    Path("ioukit-train/comparison.json").unlink()
    with pytest.raises(SystemExit, match=r"has runs but no comparison\.json"):
        run_train("--kinds", "giou", "--out", "ioukit-train")


def test_image_edited_during_a_run_stops_it_but_a_touched_one_does_not(fake_runs, monkeypatch):
    def edit_and_train(run, device, train_run=torch_trainer.train_model):
        path = run.data.train[0].path
        os.utime(path, (0, 0)) if run.loss.kind == "giou" else write_image(path, [])
        train_run(run, device)

    monkeypatch.setattr(torch_trainer, "train_model", edit_and_train)
    with pytest.raises(SystemExit, match=r"t0\.png changed during the comparison"):
        run_train("--kinds", "giou,ciou")
    assert [path.parent.name for path in Path().rglob("history.json")] == ["giou_seed0"]


def test_model_edited_between_runs_stops_the_comparison(fake_runs, monkeypatch):
    monkeypatch.setattr(torch_trainer, "hash_inputs", lambda config: {"model": f"after {len(fake_runs)} runs"})
    with pytest.raises(SystemExit, match="changed during the comparison"):
        run_train("--kinds", "giou,ciou")
    assert fake_runs == [("giou", 0)]


CUSTOM_KINDS = """
import ioukit, kind_helper
ioukit.register_kind("edited", penalty=kind_helper.compute_penalty)
ioukit.register_kind("unedited", curve=lambda iou: iou * iou)
"""


def test_edited_helper_retrains_only_the_losses_that_use_it(fake_runs, monkeypatch, capsys):
    def train_with_penalty(expression):
        Path("kind_helper.py").write_text(f"def compute_penalty(pair): return {expression}")
        fake_runs.clear()
        try:
            run_train("--import", "kinds.py", "--kinds", "stock,unedited,edited,giou:matcher=edited")
        finally:
            del sys.modules["kind_helper"]
        return [name for name, _ in fake_runs]

    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("kinds.py").write_text(CUSTOM_KINDS)
    assert len(train_with_penalty("0.5 * pair.iof")) == 4
    assert train_with_penalty("pair.iof / 2  # refactored") == []
    assert train_with_penalty("0.6 * pair.iof") == ["edited", "giou:matcher=edited"]
    assert "The current one is in runs/edited_seedN_v2" in capsys.readouterr().out
    assert train_with_penalty("0.5 * pair.iof") == []
    assert len(list(Path("ioukit-train/runs").glob("*/history.json"))) == 6


@pytest.mark.parametrize("fmt", ["xyxy", "polygon"])
@pytest.mark.parametrize(
    "compute_penalty",
    [
        lambda pair: 1.00001 * pair.iof,
        lambda pair: pair.iof.detach(),
        lambda pair: pair.iof * (pair.iou < 0.995),
        lambda pair: pair.iof + (pair.iou == 0),
        lambda pair: pair.iof * (pair.target.w < 8000),
        lambda pair: pair.iof * (pair.target.w > 0.002),
    ],
)
def test_fingerprint_detects_small_and_local_changes(compute_penalty, fmt):
    def compute_custom_fingerprint(penalty):
        register_kind("custom", penalty=penalty)
        return compute_fingerprint(LossSpec.from_string("custom"), fmt)

    changed = compute_custom_fingerprint(compute_penalty)
    assert not is_same_loss(changed, compute_custom_fingerprint(lambda pair: pair.iof))


def test_stored_identity_is_stable(fake_runs):
    """Users' directories store such values. A change without a migration would retrain all their runs."""
    shutil.rmtree("data")
    shutil.copytree(STORED_FIXTURE / "data", "data")
    run_train("--kinds", "giou")
    manifest = json.loads(Path("ioukit-train/comparison.json").read_text())
    assert manifest["data"] == "ee1a4cd5c193447c"
    assert manifest["losses"] == {"giou": [pytest.approx([-304.075009078, -415.968365364], abs=1e-6, rel=0)]}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_skipped_steps_are_reported(capsys):
    register_kind("broken", similarity=lambda pair: (pair.iou - 2).sqrt())
    run_train("--kinds", "broken")
    assert "broken, seed 0: steps skipped because the gradient was not finite: 2." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [(SSD, {}, 500), (SSD, {"detections_per_img": 5}, 5), ("fasterrcnn_mobilenet_v3_large_320_fpn", {}, 500)],
)
def test_detection_limit_is_raised_unless_it_is_set(name, settings, expected):
    with torch.device("meta"):
        detector = TorchvisionDetector(name, CLASS_NAMES, None, {"weights_backbone": None} | settings)
    detector.raise_detection_limit(500)
    assert getattr(detector.model, "roi_heads", detector.model).detections_per_img == expected


def test_transformers_detection_limit_is_raised():
    transformers = pytest.importorskip("transformers")
    from testing.fixtures.detr_models import make_detector

    make_detector("ConditionalDetr", query_count=150).save_pretrained("small")
    transformers.ConditionalDetrImageProcessor().save_pretrained("small")
    model = TransformersDetector("small", CLASS_NAMES, 64, {}).eval()
    model.raise_detection_limit(120)
    assert len(model.detect_objects(torch.zeros(3, 64, 80, dtype=torch.uint8))["boxes"]) == 120


def test_transformers_model_is_identified_by_its_files(fake_runs):
    pytest.importorskip("transformers")
    for name in "first", "renamed", "teacher":
        shutil.copytree(STORED_FIXTURE / "model", name)
    Path("renamed/README.md").write_text("A model card")
    for name in "first", "renamed":
        run_train("--kinds", "giou", "--set", "backbone=teacher", model=name)
    assert len(fake_runs) == 1
    for path in "first/model.safetensors", "first/preprocessor_config.json", "teacher/model.safetensors":
        Path(path).write_bytes(Path(path).read_bytes() + b" ")
        run_train("--kinds", "giou", "--set", "backbone=teacher", model="first")
    assert len(fake_runs) == 4


def test_locked_run_is_trained_last(fake_runs, monkeypatch):
    lock, train_model = FileLock("out/runs/giou_seed0/run.lock"), torch_trainer.train_model
    monkeypatch.setattr(torch_trainer, "train_model", lambda *arguments: (train_model(*arguments), lock.release()))
    lock.acquire()
    run_train("--kinds", "giou,ciou", "--out", "out")
    assert fake_runs == [("ciou", 0), ("giou", 0)]


def test_resumed_run_matches_uninterrupted_run_and_differs_from_stock():
    run_train("--kinds", "wiou-v3,stock", "--epochs", "3", "--out", "uninterrupted")
    with interrupt_at_epoch(2), pytest.raises(SystemExit, match="stopped"):
        run_train("--kinds", "wiou-v3", "--epochs", "3")
    (running_mean,) = torch.load("ioukit-train/runs/wiou-v3_seed0/resume.pt")["loss"].values()
    assert running_mean < 1
    with mock.patch.object(Run, "record_epoch", autospec=True, side_effect=Run.record_epoch) as record_epoch:
        run_train("--kinds", "wiou-v3", "--epochs", "3")
    assert record_epoch.call_count == 1
    expected = load_weights("uninterrupted", "wiou-v3_seed0")
    torch.testing.assert_close(load_weights("ioukit-train", "wiou-v3_seed0"), expected, rtol=0, atol=0)
    assert not all(map(torch.equal, expected.values(), load_weights("uninterrupted", "stock_seed0").values()))


@pytest.mark.slow
def test_two_processes_take_as_many_steps_as_one():
    write_voc(Path("data"), make_splits(7, 2))
    run_train("--kinds", "wiou-v3", "--epochs", "1", "--device", "cpu,cpu")
    assert len(json.loads(Path("ioukit-train/runs/wiou-v3_seed0/history.json").read_text())) == 1
    state = load_weights("ioukit-train", "wiou-v3_seed0")
    step_counts = {int(value) for name, value in state.items() if name.endswith("num_batches_tracked")}
    assert step_counts == {7 // 4}  # as on one device


@pytest.mark.slow
def test_two_processes_give_the_same_weights_as_one():
    """The model has no batch normalization or dropout and nothing is flipped, so sharding a batch changes nothing."""
    pytest.importorskip("transformers")
    from safetensors.torch import load_file

    shutil.copytree(STORED_FIXTURE / "model", "model")
    write_voc(Path("data"), make_splits(7, 2))
    settings = "--set", "optimizer=SGD", "lr0=0.1", "clip=0", "fliplr=0"
    run_train("--kinds", "wiou-v3", *settings, "--device", "cpu", "--out", "one", model="model")
    run_train("--kinds", "wiou-v3", *settings, "--device", "cpu,cpu", "--out", "two", model="model")
    expected, actual = (load_file(f"{name}/runs/wiou-v3_seed0/weights/model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(actual, expected)
    initial = load_file("model/model.safetensors")
    assert max((actual[name] - initial[name]).abs().max() for name in initial) > 0.01


def test_horizontal_flip_keeps_boxes_on_their_objects():
    (image, *_) = load_dataset(Path("data")).train
    ((pixels, boxes, labels),) = torch_trainer._AugmentingCollator(flip_probability=1)([image])
    rows, columns = pixels[1].numpy().nonzero()  # only the dog has any green
    assert labels.tolist() == [0, 1]
    assert boxes[1].tolist() == pytest.approx([columns.min(), rows.min(), columns.max(), rows.max()], abs=1)


def test_torchvision_labels_exclude_the_background_class():
    detector = TorchvisionDetector(SSD, CLASS_NAMES, 64, {"weights_backbone": None}).eval()
    assert set(detector.detect_objects(torch.zeros(3, 64, 80))["labels"].tolist()) == {0, 1}


@pytest.mark.parametrize("name", ["Detr", "RTDetr"])
def test_transformers_model_trains_and_reloads(name):
    transformers = pytest.importorskip("transformers")
    from testing.fixtures.detr_models import make_detector

    make_detector(name).save_pretrained("small")
    getattr(transformers, f"{name}ImageProcessor")().save_pretrained("small")
    write_text(Path("data/Annotations/t0.xml"), format_voc_xml([]))
    run_train("--kinds", "n-ciou:n=5", "--set", "backbone_rate=0", model="small")
    load = transformers.AutoModelForObjectDetection.from_pretrained
    before, after = load("small"), load("ioukit-train/runs/n-ciou%3An=5_seed0/weights")
    assert after.config.id2label == {0: "cat", 1: "dog"}
    pairs = zip(before.named_parameters(), after.parameters(), strict=True)
    updated_names = [name for (name, old), new in pairs if not torch.equal(old, new)]
    assert any("decoder" in name for name in updated_names)
    assert not any("backbone" in name for name in updated_names)


@pytest.mark.parametrize(
    ("arguments", "model", "message"),
    [
        ([], "ssdlite", f"unknown model 'ssdlite'.*{SSD}"),
        (["--kinds", "giou,kld"], SSD, "'kld'"),
        (["--kinds", "stock:n=5"], SSD, "takes no options"),
        (["--set", "lr=1"], SSD, "unknown setting 'lr'"),
        (["--set", "lr0"], SSD, "expected NAME=VALUE"),
        (["--set", "lr0=fast"], SSD, "lr0 must be a non-negative number"),
        (["--batch", "8"], SSD, "there are 4"),
        (["--epochs", "0"], SSD, "epochs must be from 1"),
        (["--device", "nowhere"], SSD, "cannot use the device 'nowhere'"),
    ],
)
def test_invalid_arguments_raise_before_training(arguments, model, message):
    with pytest.raises(SystemExit, match=message):
        run_train(*arguments, model=model)
    assert not list(Path().rglob("history.json"))


@pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")
@pytest.mark.slow
def test_ultralytics_trainer():
    """Runs in a subprocess, since Ultralytics chooses its settings directory when it is first imported."""
    run_python(f"from {__name__} import check_ultralytics; check_ultralytics()")


def check_ultralytics():
    with import_ultralytics_offline(Path.cwd()), mock.patch("ioukit.integrations.ultralytics.logging") as logging:
        corrupt_path = Path("data/JPEGImages/t0.jpg")  # Ultralytics overwrites a JPEG with trailing bytes
        write_image(corrupt_path, [])
        corrupt_path.write_bytes(content := corrupt_path.read_bytes() + b"tail")
        corrupt_path.with_suffix(".png").unlink()
        with interrupt_at_epoch(1), pytest.raises(SystemExit, match="stopped"):
            run_train("--kinds", "n-ciou", model="yolov8n.yaml")
        with interrupt_at_epoch(0):
            run_train("--kinds", "n-ciou", model="yolov8n.yaml")
        assert ["n-ciou" in call.args[1] for call in logging.getLogger().info.call_args_list] == [True] * 2
        assert corrupt_path.read_bytes() == content
        actual = Path("ioukit-train/yolo-data/labels/val/1.txt").read_text().split()
        expected = format_yolo_text(make_splits()["val"]["v1"]).split()
        assert [*map(float, actual)] == pytest.approx([*map(float, expected)], abs=1e-6)
        for setting, message in {"patience=5": "controls patience", "mosiac=0": "mosaic", "lr0=1": "ignores"}.items():
            with pytest.raises(SystemExit, match=message):
                run_train("--set", setting, model="yolov8n.yaml")
        with pytest.raises(SystemExit, match="axis-aligned boxes need a model for 'detect'"):
            run_train(model="yolov8n-obb.yaml")
        write_yolo(Path("rotated"), make_splits(), rotated=True)
        main(
            [
                "train",
                "yolo26n-obb.yaml",
                "rotated",
                *SMALL_RUN_ARGUMENTS,
                "--epochs",
                "1",
                "--kinds",
                "iou",
                "--out",
                "obb",
            ]
        )
        assert json.loads(Path("obb/summary.json").read_text())["iou"]["AP"]["mean"] >= 0
        check_ultralytics_identity()


TINY_YOLO = "nc: 2\nbackbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 4]]]\nhead: [[[-1], 1, Detect, [nc]]]\n"


def check_ultralytics_identity():
    from ultralytics import YOLO

    from ioukit.lab.training import ultralytics_trainer

    def hash_inputs(model, **settings):
        return ultralytics_trainer.hash_inputs(TrainingConfig(model, 1, 1, None, settings))

    Path("a.yaml").write_text(TINY_YOLO)
    Path("b.yaml").write_text(f"# A comment\n{TINY_YOLO}")
    assert hash_inputs("a.yaml") == hash_inputs("b.yaml")
    Path("b.yaml").write_text(TINY_YOLO.replace("[8,", "[16,"))
    assert hash_inputs("a.yaml") != hash_inputs("b.yaml")
    assert hash_inputs("yolov8n.yaml") != hash_inputs("yolov8s.yaml")  # two scales of one file

    Path("cfg.yaml").write_text("pretrained: a.pt")
    digests = []
    for _ in range(2):
        model = YOLO("a.yaml")
        model.ckpt = {"train_args": {"single_cls": True}}
        model.save("a.pt")
        digests.append(hash_inputs("a.pt")["model"])
        assert hash_inputs("a.yaml", pretrained=shutil.copy("a.pt", "b.pt"))["pretrained"] == digests[-1]
        assert hash_inputs("a.yaml", cfg="cfg.yaml")["pretrained"] == digests[-1]
    assert digests[0] != digests[1]

    assert YOLO("a.pt").overrides["single_cls"]
    run_train("--kinds", "stock", "--epochs", "1", "--out", "tuned", model="a.pt")
    assert YOLO("tuned/runs/stock_seed0/weights/last.pt").names == dict(enumerate(CLASS_NAMES))
    run = mock.Mock(config=TrainingConfig("a.pt", 1, 4, None, {}))
    with pytest.raises(ValueError, match="reduced --batch from 4 to 2"):
        ultralytics_trainer._finish_epoch(run, mock.Mock(batch_size=2))


@pytest.mark.parametrize(
    ("name", "stage_count"), [("fasterrcnn_mobilenet_v3_large_320_fpn", 2), ("fcos_resnet50_fpn", 1)]
)
def test_loss_state_has_one_running_mean_per_stage(name, stage_count):
    with torch.device("meta"):
        model = TorchvisionDetector(name, CLASS_NAMES, None, {"weights_backbone": None}).model
    assert len(loss_state(model)) == 0
    assert len(loss_state(use_loss(model, "wiou-v3")).state_dict()) == stage_count
