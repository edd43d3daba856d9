"""The experiment in examples/detector_losses.py, on a tiny generated dataset."""

import importlib
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw

from testing.processes import ROOT

pytestmark = pytest.mark.usefixtures("eager")


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """Return the script's module, in a directory that has a Pascal VOC dataset `bccd` of white boxes."""
    monkeypatch.chdir(tmp_path)
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        Path("bccd", directory).mkdir(parents=True)
    for split, x, y in ("train", 8, 16), ("val", 200, 40), ("test", 100, 120):
        image = Image.new("RGB", (320, 240))
        ImageDraw.Draw(image).rectangle((x, y, x + 59, y + 39), "white")
        image.save(f"bccd/JPEGImages/{split}.jpg")
        box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + 60}</xmax><ymax>{y + 40}</ymax>"
        annotation = f"<annotation><object><name>cell</name><bndbox>{box}</bndbox></object></annotation>"
        Path(f"bccd/Annotations/{split}.xml").write_text(annotation)
        Path(f"bccd/ImageSets/Main/{split}.txt").write_text(split)
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("detector_losses")


@pytest.fixture
def split(experiment):
    return experiment.load_split(experiment.load_dataset("bccd", val=["val", "test"]).train * 10)


def test_augmented_boxes_enclose_their_pixels(experiment, split):
    torch.manual_seed(0)
    centers = set()
    for batch in (batch for _ in range(5) for batch in experiment.sample_batches(split)):
        for image, [box] in zip(batch.images, batch.boxes, strict=True):
            pixels = (image[0] > 4).nonzero().flip(1)
            low, high = pixels.amin(0), pixels.amax(0) + 1
            assert box.tolist() == pytest.approx([*((low + high) / 2).tolist(), *(high - low).tolist()], abs=0.6)
            centers.add(tuple(box[:2].tolist()))
    assert len(centers) > 40
    assert len({(x > 80, y > 64) for x, y in centers}) == 4


def test_arms_of_one_seed_differ_only_in_the_box_loss(experiment, split):
    def train_weights(kind, gain, seed):
        model = next(experiment.train_detector(split, 1, kind, gain, seed, 1))
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    expected = train_weights("ciou", 0, 0)
    assert torch.equal(train_weights("mgiou", 0, 0), expected)
    assert not torch.equal(train_weights("ciou", 0, 1), expected)
    assert not torch.equal(train_weights("ciou", 5, 0), train_weights("mgiou", 5, 0))


def test_interval_is_students_t(experiment):
    # The standard error is 1 / sqrt(3), and the 0.975 quantile with 2 degrees of freedom is 4.303.
    assert experiment.format_interval([1, 2, 3]) == "+2.00 (-0.48 to +4.48)"
    assert experiment.format_interval([-1]) == "-1.00"


def test_report_pairs_the_last_windows_by_seed(experiment, capsys):
    def create_run(final_ap):
        curves = {metric: [0, 0, 0, 10, final_ap] for metric in experiment.METRICS}
        return curves | {"gradient_ratios": {"n-ciou": 7}, "cpu_seconds": 60}

    runs = {arm: [create_run(ap) for ap in (20, 40, 60)] for arm in experiment.ARMS}
    runs["N-CIoU"] = [create_run(ap) for ap in (21, 42, 63)]
    experiment.print_report(runs, 20)
    output = capsys.readouterr().out
    assert "| N-CIoU | 42.0 ± 21.0 | +2.00 (-0.48 to +4.48) |" in output
    assert "| 10.0 ± 0.0 | 40.0 ± 20.0 | +30.00 (-19.68 to +79.68) |" in output
    assert "CPU time: 12 minutes" in output


def test_resume_trains_only_missing_runs_of_the_same_data(experiment, monkeypatch):
    trained_arms = []
    run_arm = experiment.run_arm
    monkeypatch.setattr(experiment, "run_arm", lambda *args: trained_arms.append(args[3]) or run_arm(*args))
    monkeypatch.setattr(experiment, "WINDOW_COUNT", 2)
    experiment.main(Path(), 1, 1)
    next(Path().glob("detector-losses/*/mgiou*.json")).unlink()
    experiment.main(Path("bccd"), 1, 1)
    assert trained_arms == [*experiment.ARMS, "MGIoU"]

    trained_arms.clear()
    Path("bccd/JPEGImages/val.jpg").write_bytes(Path("bccd/JPEGImages/test.jpg").read_bytes())
    experiment.main(Path("bccd"), 1, 1)
    assert trained_arms == list(experiment.ARMS)
