"""A comparison in stored format 1 finds its data, although the readers now give other labels for the same files."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

from ioukit.cli.main import main
from ioukit.datasets import load_dataset
from ioukit.datasets.dataset import read_raw_dataset
from ioukit.lab.training import format_1, torch_trainer
from testing.fixtures.dataset_directories import (
    make_splits,
    write_coco,
    write_image,
    write_text,
    write_voc,
    write_yolo,
    write_yolo_with_classes_file,
)
from testing.processes import ROOT

pytestmark = pytest.mark.usefixtures("eager")


def write_voc_at_the_border(root, splits):
    splits["train"]["t0"].append((0, [-1, -1, 80, 64]))
    write_voc(root, splits)


def write_dota(root, splits):
    for split in splits:
        write_image(root / split / "images/a.png", [])
        write_text(root / split / "labelTxt/a.txt", "0 0 9 0 9 9 0 9 Small-Car 0")


def write_yolo_with_typed_names(root, splits):
    write_text(write_yolo(root, splits) / "data.yaml", "train: images/train\nval: images/val\nnames: [no, 1.10]")


def write_yolo_with_obj_names(root, splits):
    (write_yolo_with_classes_file(root, splits) / "classes.txt").rename(root / "obj.names")


def write_yolo_with_gif(root, splits):
    write_image(write_yolo(root, splits) / "images/val/other.gif", [])


def write_darknet(root, splits):
    write_yolo(root, {".": splits["train"] | splits["val"]})
    (root / "data.yaml").unlink()
    for split, images in splits.items():
        write_text(root / f"{split}.txt", "\n".join(f"images/{name}.png" for name in images))


# ioukit 0.1.0 computed these. Never recompute them with a later release.
DIGESTS = {
    write_coco: "0e7c3cb0b2083cc3",
    write_voc_at_the_border: "da1b70a47abc9f01",
    write_dota: "2551e2bcfc04d8c8",
    write_yolo_with_typed_names: "43effc02616824ce",
    write_yolo_with_obj_names: "30d9e9ef5967da35",
    write_yolo_with_gif: "2ec757355fd1b742",
    write_darknet: "82298e6f2149e580",
}


@pytest.mark.parametrize("write_dataset", DIGESTS)
def test_stored_digest_is_reproduced(write_dataset, tmp_path):
    write_dataset(tmp_path, make_splits())
    datasets = format_1.list_datasets(read_raw_dataset(tmp_path, None, None, None), [])
    assert DIGESTS[write_dataset] in map(format_1.hash_data, datasets)


def test_voc_comparison_keeps_its_unshifted_labels(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format_1/train", tmp_path / "copy"))
    write_voc_at_the_border(Path("voc"), make_splits())
    manifest = Path("ioukit-train/comparison.json")
    stored = json.loads(manifest.read_text()) | {"data": DIGESTS[write_voc_at_the_border], "settings": {}}
    manifest.write_text(json.dumps(stored))
    arguments = [
        "train",
        "model",
        "voc",
        "--kinds",
        "giou",
        "--seeds",
        "0",
        "--epochs",
        "2",
        "--batch",
        "2",
        "--image-size",
        "64",
    ]

    def get_first_run(*options):
        with (
            mock.patch.object(torch_trainer, "train_model", side_effect=KeyboardInterrupt) as train_model,
            pytest.raises(SystemExit, match="130"),
        ):
            main([*arguments, *options])
        return train_model.call_args.args[0]

    boxes = load_dataset("voc").val[0].objects["boxes"]
    for _ in range(2):  # the second command opens the migrated directory
        run = get_first_run()
        assert run.directory.parents[1].name == "ioukit-train"
        assert (run.data.val[0].objects["boxes"] == boxes + 1).all()
        assert "without subtracting one pixel" in capsys.readouterr().err
    assert (get_first_run("--out", "new").data.val[0].objects["boxes"] == boxes).all()
