"""Loading the dataset directories of `ioukit train`."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from ioukit.datasets import load_dataset
from ioukit.lab.training import format_1
from testing.fixtures.dataset_directories import (
    CLASS_NAMES,
    DATASET_WRITERS,
    make_splits,
    write_coco,
    write_coco_with_reused_names,
    write_text,
    write_voc,
    write_yolo,
)

pytestmark = pytest.mark.usefixtures("eager")


def list_objects(images):
    """Return the objects of each of `images` as `make_splits` does."""
    objects = [image.objects for image in images]
    return [list(zip(x["labels"].tolist(), x["boxes"].round(6).tolist(), strict=True)) for x in objects]


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("write_dataset", DATASET_WRITERS)
def test_every_layout_gives_the_same_objects(write_dataset, tmp_path):
    data = load_dataset(write_dataset(tmp_path, make_splits()))
    assert (data.class_names, data.fmt, data.notes) == (CLASS_NAMES, "xyxy", [])
    for images, (split, expected) in zip((data.train, data.val), make_splits().items(), strict=True):
        assert list_objects(images) == list(expected.values())
        assert {image.size for image in images} == {(80, 64)}
        if write_dataset is write_coco_with_reused_names:
            assert all(split in image.path.parent.name for image in images)


def test_rotated_boxes_are_converted_to_polygons(tmp_path):
    root = write_coco(tmp_path, make_splits())
    for path in root.glob("annotations/instances*"):
        content = json.loads(path.read_text())
        for entry in content["annotations"]:
            entry["bbox"] = [40, 30, 20, 10, np.pi / 2]
        path.write_text(json.dumps(content))
    data = load_dataset(root)
    assert data.fmt == "polygon"
    assert sorted(list_objects(data.val)[0][0][1]) == [[35, 20], [35, 40], [45, 20], [45, 40]]


@pytest.mark.parametrize("write_dataset", [write_voc, write_coco, write_yolo])
def test_zero_area_boxes_are_dropped_and_counted(write_dataset, tmp_path):
    splits = make_splits()
    splits["train"]["t0"] += [(0, [5, 5, 5, 5]), (1, [9, 5, 3, 8])]
    splits["val"]["v1"] = [(0, [5, 5, 20, 5])]
    data = load_dataset(write_dataset(tmp_path, splits))
    assert data.notes == ["Boxes dropped for zero area: 3.", "Images with no objects: 1."]
    assert list_objects(data.train) == list(make_splits()["train"].values())


def test_boxes_are_clipped_only_in_the_training_split(tmp_path):
    images = {"x": [(0, [70, -4, 90, 20]), (1, [100, 0, 120, 9])]}
    data = load_dataset(write_voc(tmp_path, {"train": images, "val": images}))
    assert list_objects(data.train) == [[(0, [70, 0, 80, 20])]]
    assert list_objects(data.val) == [images["x"]]
    assert "Images in both the training and the validation split: 1." in data.notes


def test_crowds_are_dropped_only_from_the_training_split(tmp_path):
    for path in write_coco(tmp_path, make_splits()).glob("annotations/instances*"):
        replace_in_file(path, '"bbox"', '"iscrowd": 1, "bbox"')
    data = load_dataset(tmp_path)
    assert data.train[0].objects["labels"].tolist() == [1]
    assert data.val[0].objects["iscrowd"].tolist() == [1, 0]


def test_classes_and_splits_can_be_selected(tmp_path):
    root = write_voc(tmp_path, make_splits() | {"test": {"x": [(1, [1, 2, 30, 40])]}})
    replace_in_file(root / "Annotations/t0.xml", "dog", "DOG")
    data = load_dataset(root, train=["train", "ImageSets/Main/val.txt"], val="TEST", classes=["Dog"])
    assert [image.objects["labels"].tolist() for image in data.train] == [[0]] * 6
    assert list_objects(data.val) == [[(0, [1, 2, 30, 40])]]


def test_class_names_are_unicode_normalized(tmp_path):
    root = write_voc(tmp_path, make_splits())
    replace_in_file(root / "Annotations/t0.xml", "cat", "ch&#226;t")
    replace_in_file(root / "Annotations/t1.xml", "cat", "cha&#770;t")
    assert len(load_dataset(root).class_names) == 3


def test_dataset_without_splits_holds_out_a_fifth(tmp_path):
    shutil.rmtree(write_voc(tmp_path, make_splits(8, 2)) / "ImageSets")
    data = load_dataset(tmp_path)
    assert (len(data.train), len(data.val), len({image.path for image in data.train + data.val})) == (8, 2, 10)
    assert "2 of its 10 images are held out" in data.notes[0]
    assert format_1.hash_data(load_dataset(tmp_path)) == format_1.hash_data(data)


def test_exif_orientation_is_applied(tmp_path):
    path = write_yolo(tmp_path, make_splits()) / "images/val/v0.png"
    original, exif = Image.open(path).copy(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    original.rotate(90, expand=True).save(path, exif=exif)
    image = load_dataset(tmp_path).val[0]
    assert list_objects([image]) == [make_splits()["val"]["v0"]]
    assert np.array_equal(image.load_pixels(), original)


def test_format_1_digest_depends_on_annotations_but_not_on_the_path(tmp_path):
    first, second = (write_voc(tmp_path / name, make_splits()) for name in "ab")
    assert format_1.hash_data(load_dataset(first)) == format_1.hash_data(load_dataset(second))
    replace_in_file(second / "Annotations/v0.xml", "cat", "dog")
    assert format_1.hash_data(load_dataset(first)) != format_1.hash_data(load_dataset(second))


@pytest.mark.parametrize(
    ("write_dataset", "file", "old", "new", "message"),
    [
        (write_voc, "Annotations/t1.xml", "</object>", "", r"t1.xml: Opening and ending tag mismatch"),
        (write_voc, "Annotations/t1.xml", "<xmin>", "<xmin>x", r"t1.xml: .*is not a number"),
        (write_voc, "Annotations/t1.xml", "<name>cat</name>", "", r"t1.xml: an <object> has no <name>"),
        (write_voc, "Annotations/t1.xml", ">80<", ">160<", r"an image of 160 x 64, but .*t1.png is 80 x 64"),
        (write_voc, "ImageSets/Main/val.txt", "v1", "v9", r"line 2: there is no image 'v9'"),
        (write_coco, "annotations/instances_val2017.json", "v1.png", "v9.png", r"'v9.png', which is not found"),
        (write_coco, "annotations/instances_val2017.json", ": 80", ": 40", r"an image of 40 x 64"),
        (write_yolo, "labels/val/v0.txt", "0 ", "5 ", r"line 1: the class 5 is not among the 2"),
        (write_yolo, "data.yaml", "images/val", "gone", r"names 'gone', which does not exist"),
        (write_yolo, "data.yaml", "train:", "[train:", r"data.yaml is not YAML"),
    ],
)
def test_invalid_annotation_error_names_the_cause(write_dataset, file, old, new, message, tmp_path):
    replace_in_file(write_dataset(tmp_path, make_splits()) / file, old, new)
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path)


def test_truncated_image_error_names_the_file(tmp_path):
    image = write_voc(tmp_path, make_splits()) / "JPEGImages/t1.png"
    image.write_bytes(image.read_bytes()[:20])
    with pytest.raises(ValueError, match=r"t1\.png cannot be read as an image"):
        load_dataset(tmp_path)


def test_invalid_declared_size_is_ignored(tmp_path):
    replace_in_file(
        write_coco(tmp_path, make_splits()) / "annotations/instances_val2017.json", ": 80", ": " + "9" * 400
    )
    assert load_dataset(tmp_path).val[0].size == (80, 64)


@pytest.mark.parametrize("write_dataset", [write_voc, write_coco, write_yolo])
def test_decomposed_image_name_matches_its_annotations(write_dataset, tmp_path):
    splits = make_splits()
    splits["val"] = {"\N{LATIN SMALL LETTER E WITH ACUTE}": splits["val"]["v0"]}
    (image,) = write_dataset(tmp_path, splits).rglob("\N{LATIN SMALL LETTER E WITH ACUTE}.png")
    image.rename(image.with_stem("e\N{COMBINING ACUTE ACCENT}"))
    assert len(load_dataset(tmp_path).val[0].objects["boxes"]) == 2


def test_missing_or_ambiguous_input_raises(tmp_path):
    with pytest.raises(ValueError, match="found no annotated images"):
        load_dataset(tmp_path)
    write_coco(tmp_path, make_splits())
    with pytest.raises(ValueError, match="no object has the class 'cow'; the classes are 'cat', 'dog'"):
        load_dataset(tmp_path, classes=["cow"])
    with pytest.raises(ValueError, match="has no split 'test'"):
        load_dataset(tmp_path, val=["test"])
    write_text(tmp_path / "annotations/instances_val2014.json", "{}")
    with pytest.raises(ValueError, match=r"could be any of .*val2014.*--val"):
        load_dataset(tmp_path)
    assert len(load_dataset(tmp_path, val=["val2017"]).val) == 2


@pytest.mark.parametrize("write_dataset", [write_voc, write_coco, write_yolo])
def test_images_that_differ_only_in_case_keep_their_annotations(write_dataset, tmp_path):
    splits = make_splits()
    splits["val"] = dict(zip("Xx", splits["val"].values(), strict=True))
    assert list_objects(load_dataset(write_dataset(tmp_path, splits)).val) == list(splits["val"].values())
