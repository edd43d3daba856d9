"""`load_dataset` and `ioukit inspect` on the directories that real tools export."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ioukit.cli.main import main
from ioukit.datasets import load_dataset
from ioukit.datasets.yolo_export import write_split

BOX = "0 .5 .5 .25 .5"
BNDBOX = "<bndbox><xmin>5</xmin><ymin>6</ymin><xmax>30</xmax><ymax>28</ymax></bndbox>"
XML = f"<annotation><object><name>{{}}</name>{BNDBOX}</object></annotation>"
KITTI = "Car 0 0 0 5 5 30 30 1.5 1.6 4 1 1.7 9 0\nDontCare -1 -1 -10 1 1 9 9 -1 -1 -1 -1000 -1000 -1000 -10"
ICDAR = "0,0,10,0,10,10,0,10,word"


def make_files(image_pattern, label_pattern, names, label=BOX):
    return {
        path: content
        for x in names
        for path, content in [(image_pattern.format(x), None), (label_pattern.format(x), label)]
    }


YOLO = make_files("images/train/{}.jpg", "labels/train/{}.txt", "abc") | make_files(
    "images/val/{}.jpg", "labels/val/{}.txt", "d"
)
ROBOFLOW = make_files("train/images/{}.jpg", "train/labels/{}.txt", "abc") | make_files(
    "valid/images/{}.jpg", "valid/labels/{}.txt", "d"
)
LAYOUTS = {
    "VOC with the class train": make_files("JPEGImages/{}.jpg", "Annotations/{}.xml", "abcd", XML.format("train"))
    | {
        f"ImageSets/Main/{name}.txt": text
        for name, text in [("train", "a\nb\nc"), ("val", "d"), ("train_train", "a 1")]
    },
    "lists with a prefix": YOLO
    | {"data.yaml": "train: train.txt\nval: val.txt\nnames: [x]", "val.txt": r"C:\set\images\val\d.jpg"}
    | {"train.txt": "\n".join(f"data/images/train/{x}.jpg" for x in "abc")},
    "Darknet lists": make_files("obj/{}.jpg", "obj/{}.txt", "abcd")
    | {"train.txt": "data/obj/a.jpg\ndata/obj/b.jpg\ndata/obj/c.jpg", "valid.txt": "data/obj/d.jpg"},
    "YAML with the root's name": ROBOFLOW | {"data.yaml": "train: set/train/images\nval: set/valid/images\nnames: [x]"},
    "YAML of another machine": ROBOFLOW
    | {"data.yaml": "train: /content/s/train/images\nval: D:\\s\\valid\\images\nnames: [x]"},
    "YAML with a renamed split": {key.replace("valid", "val"): value for key, value in ROBOFLOW.items()}
    | {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [x]"},
    "nested directories": make_files("images/train/x/y/{}.jpg", "labels/train/x/y/{}.txt", "abc")
    | make_files("images/val/{}.jpg", "labels/val/{}.txt", "d"),
    "JSON beside labels": YOLO | {"annotations/instances_val.json": {}},
    "one split": make_files("images/train/{}.jpg", "labels/train/{}.txt", "abcd")
    | {"data.yaml": "train: images/train\nnames: [x]"},
    "one split of those named": make_files("train/images/{}.jpg", "train/labels/{}.txt", "abcd")
    | {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [x]"},
    "other image types": make_files("images/train/{}.avif", "labels/train/{}.txt", "abc")
    | make_files("images/val/{}.jfif", "labels/val/{}.txt", "d"),
    "XML among text": {key: value for key, value in YOLO.items() if key != "labels/train/b.txt"}
    | {"labels/train/b.xml": XML.format("cat")},
    "KITTI": make_files("training/image_2/{}.png", "training/label_2/{}.txt", "abcd", KITTI)
    | {"ImageSets/train.txt": "a\nb\nc", "ImageSets/val.txt": "d"},
    "ICDAR": make_files(
        "ch4_training_images/img_{}.jpg", "ch4_training_localization_transcription_gt/gt_img_{}.txt", "1234", ICDAR
    ),
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_gives_all_images_and_objects(files, write_files, run_command):
    write_files({f"set/{name}": content for name, content in files.items()})
    splits = run_command("inspect set --pictures none")["splits"]
    assert [(split["images"], split["objects"]) for split in splits.values()] == [(3, 3), (1, 1)]


def test_path_of_another_machine_does_not_resolve_to_all_images(write_files):
    write_files(YOLO | {"data.yaml": "train: /content/first/images\nval: images/val\nnames: [x]"})
    with pytest.raises(ValueError, match="'/content/first/images', which does not exist"):
        load_dataset(".")


def test_everything_unused_is_counted(write_files):
    extra_files = {"labels/train/e.txt": BOX, "images/train/e.heic": b"", "labels/train/a.xml": XML.format("0")}
    write_files(YOLO | extra_files)
    assert sorted(load_dataset(".").notes) == [
        "Images skipped for an unsupported file type: 1.",
        "Label files with no image: 1.",
        "Text files skipped for an XML file of the same name: 1.",
    ]


def test_declared_case_variants_stay_apart_and_others_are_merged(write_files):
    write_files(YOLO | {"labels/train/a.txt": "1 .5 .5 .2 .2", "obj.names": "a\nA"})
    assert load_dataset(".").class_names == ["A", "a"]
    write_files({"labels/train/b.xml": XML.format("Cat"), "labels/train/c.xml": XML.format("cat")})
    dataset = load_dataset(".")
    assert (dataset.class_names, dataset.notes[0]) == (
        ["A", "a", "Cat"],
        "Spellings merged into one class: 'Cat = cat'.",
    )


def test_split_with_only_four_vertex_polygons_gives_boxes(write_files):
    write_files(YOLO | {"labels/val/d.txt": "0 .25 .5 .5 .25 .75 .5 .5 .75"})
    assert load_dataset(".", train="train", val="val").val[0].objects["boxes"].tolist() == [[16, 12, 48, 36]]


def test_export_converts_image_types_that_ultralytics_skips(write_files):
    write_files(LAYOUTS["other image types"])
    write_split(Path("out"), "val", load_dataset(".").val)
    assert Image.open("out/images/val/0.png").size == (64, 48)


def test_inspect_prints_counts_and_draws_names_as_text(write_files, capsys):
    pytest.importorskip("matplotlib")
    write_files({f"set/{name}": content for name, content in (YOLO | {"classes.txt": r"$\bad{$"}).items()})
    main(["inspect", "set"])
    assert [r"$\bad{$", "3", "1"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    pixels = np.array(Image.open("ioukit-inspect/labels.png").convert("RGB"))
    assert (pixels == (31, 119, 180)).all(2).sum() > 1000  # the first class's color


def test_class_names_of_one_split_apply_to_all(write_files):
    write_files(YOLO | {"labels/train/classes.txt": "cat"})
    assert load_dataset(".").class_names == ["cat"]


def test_holdout_names_the_splits_that_it_ignores(write_files):
    files = make_files("JPEGImages/{}.jpg", "Annotations/{}.xml", "abc", XML.format("cat"))
    write_files(files | {"ImageSets/Main/trainval.txt": "a\nb", "ImageSets/Main/test.txt": "c"})
    assert [note.split("'")[1] for note in load_dataset(".").notes[1:]] == ["trainval", "test"]


def test_eval_counts_label_files_with_no_image(write_files, run_command):
    write_files(YOLO | {"data.yaml": "val: images/val\nnames: [x]", "labels/val/e.txt": BOX, "d/d.txt": f"{BOX} 1"})
    assert "Labels: Label files with no image: 1." in run_command("eval data.yaml d")["notes"]
