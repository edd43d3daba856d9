"""`ioukit eval` stops if another reading of the files fits far better, and scores a bad detector."""

import re

import numpy as np
import pytest

from ioukit.cli.main import main

WIDTH, HEIGHT = 64, 48
SQUARE, OTHER_SQUARE = "0 0 10 0 10 10 0 10", "20 0 30 0 30 10 20 10"


def make_labels(image_count=3, class_ids=(1, 2, 3), seed=0):
    """Return a COCO dataset with one object per image and class. Image i is named i + 1, cyclically."""
    rng = np.random.default_rng(seed)
    boxes = np.dstack(
        [*rng.uniform(15, 40, (2, image_count, len(class_ids))), *rng.uniform(3, 8, (2, image_count, len(class_ids)))]
    )
    return {
        "images": [
            {"id": i, "file_name": f"{(i + 1) % image_count}.jpg", "width": WIDTH, "height": HEIGHT}
            for i in range(image_count)
        ],
        "categories": [{"id": id_, "name": f"class {id_}"} for id_ in class_ids],
        "annotations": [
            {"image_id": i, "category_id": id_, "bbox": boxes[i, j].tolist()}
            for i in range(image_count)
            for j, id_ in enumerate(class_ids)
        ],
    }


def make_results(labels, **transforms):
    """Return perfect detections, with the function `transforms[key]` applied to each one's `key`."""
    return [
        x | {"score": 0.9} | {key: transform(x[key]) for key, transform in transforms.items()}
        for x in labels["annotations"]
    ]


def normalize_box(box):
    return (np.array(box) / ((WIDTH, HEIGHT) * 2)).tolist()


def format_yolo_files(labels, directory, template="{label} {box}"):
    files = {}
    for image in labels["images"]:
        entries = [x for x in labels["annotations"] if x["image_id"] == image["id"]]
        boxes = [normalize_box([x + w / 2, y + h / 2, w, h]) for x, y, w, h in (x["bbox"] for x in entries)]
        lines = (
            template.format(label=x["category_id"] - 1, box=" ".join(map(str, box)))
            for x, box in zip(entries, boxes, strict=True)
        )
        files[f"{directory}/{image['file_name'].replace('jpg', 'txt')}"] = "\n".join(lines)
    return files


def get_suggested_options(command):
    """Return the options for the better reading and those for the default, from the error of `command`."""
    with pytest.raises(SystemExit, match="fit far better") as error_info:
        main(command.split())
    return re.search(r"that way, pass (.*)\. To keep the default, pass (.*)", str(error_info.value)).groups()


@pytest.mark.parametrize(
    ("transforms", "expected_options"),
    [
        ({"image_id": lambda i: (i + 1) % 3}, "--image-key name"),
        ({"category_id": lambda id_: id_ - 1}, "--class-offset 1"),
        ({"category_id": lambda id_: id_ + 1}, "--class-offset -1"),
        ({"bbox": normalize_box}, "--normalized detections"),
        ({"bbox": lambda box: [*box[:2], box[0] + box[2], box[1] + box[3]]}, "--detection-fmt xyxy"),
        ({"image_id": lambda i: (i + 1) % 3, "category_id": lambda id_: id_ + 1}, "--image-key name --class-offset -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_options_for_both_readings(transforms, expected_options, write_files, run_command):
    write_files({"l.json": make_labels(), "d.json": make_results(make_labels(), **transforms)})
    options, default_options = get_suggested_options("eval l.json d.json")
    assert options == expected_options
    assert run_command(f"eval l.json d.json {options}")["ap"] == pytest.approx(1)
    assert run_command(f"eval l.json d.json {default_options} --allow-unknown")["ap"] < 0.2


def test_contiguous_class_indices_are_detected(write_files, run_command):
    labels = make_labels(class_ids=(1, 5, 9))
    write_files({"l.json": labels, "d.json": make_results(labels, category_id=lambda id_: id_ // 4)})
    assert get_suggested_options("eval l.json d.json")[0] == "--class-key index"
    assert run_command("eval l.json d.json --class-key index")["ap"] == pytest.approx(1)


def test_score_in_the_second_column_is_detected(write_files, run_command):
    write_files(format_yolo_files(make_labels(), "l") | format_yolo_files(make_labels(), "d", "{label} 0.9 {box}"))
    options, default_options = get_suggested_options("eval l d")
    assert run_command(f"eval l d {options}")["ap"] == pytest.approx(1)
    assert run_command(f"eval l d {default_options}")["ap"] == 0


@pytest.mark.parametrize("path", ["labels/val", "data.yaml", "val.txt"])
def test_ultralytics_json_without_the_last_class_against_yolo_labels(path, write_files, run_command):
    labels = make_labels()
    results = [x for x in make_results(labels, image_id=lambda i: (i + 1) % 3) if x["category_id"] < 3]
    images = {f"images/val/{i}.jpg": None for i in range(3)}
    configs = {"data.yaml": "val: images/val\nnames: [a, b, c]", "val.txt": "\n".join(images)}
    write_files(format_yolo_files(labels, "labels/val") | images | configs | {"d.json": results})
    assert get_suggested_options(f"eval {path} d.json")[0] == "--class-offset -1"
    report = run_command(f"eval {path} d.json --class-offset -1")
    assert {x["name"]: round(x["ap"], 6) for x in report["classes"]} == {"a": 1, "b": 1, "c": 0}


def test_image_sizes_come_from_json_or_options(write_files, run_command):
    labels = make_labels()
    results = make_results(labels, image_id=lambda i: (i + 1) % 3, category_id=lambda id_: id_ - 1)
    files = format_yolo_files(labels, "l") | format_yolo_files(labels, "d", "{label} {box} 0.9")
    write_files(files | {"l.json": labels, "d.json": results} | {f"other/{i}.png": None for i in range(3)})
    with pytest.raises(SystemExit, match=r"size of the image '0' is unknown.*--images"):
        run_command("eval l d.json")
    for arguments in "l d.json --images other", "l d.json --image-size 64 48", "l.json d --class-offset 1":
        assert run_command(f"eval {arguments}")["ap"] == pytest.approx(1)


def test_normalized_detections_are_detected_without_image_sizes(write_files):
    labels = make_labels()
    write_files({"l.json": labels["annotations"], "d.json": make_results(labels, bbox=normalize_box)})
    assert get_suggested_options("eval l.json d.json")[0] == "--normalized detections --image-size WIDTH HEIGHT"


def test_kitti_detections_without_2d_boxes_are_detected(write_files, run_command):
    write_files(
        {"l/0.txt": "Car 0 0 0 5 5 50 50 1.5 1.6 4 1 1.7 9 0", "d/0.txt": "Car 0 0 0 0 0 0 0 1.5 1.6 4 1 1.7 9 0 1"}
    )
    assert get_suggested_options("eval l d") == ("--fmt box3d", "--fmt xyxy")
    assert run_command("eval l d --fmt box3d")["ap"] == pytest.approx(1)


@pytest.mark.parametrize("image_count", [1, 3, 30, 300])
@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("fault", ["random boxes", "random classes", "one class", "zero boxes"])
def test_bad_detector_gets_its_score(fault, seed, image_count, write_files, run_command):
    rng = np.random.default_rng(seed)
    labels = make_labels(image_count, class_ids=range(1, 7))
    results = {
        "random boxes": make_results(make_labels(image_count, range(1, 7), seed)),
        "random classes": make_results(labels, category_id=lambda _: int(rng.integers(1, 7))),
        "one class": make_results(labels, category_id=lambda _: seed),
        "zero boxes": make_results(labels, bbox=lambda _: [0, 0, 0, 0]),
    }
    write_files({"l.json": labels, "d.json": results[fault]})
    assert run_command("eval l.json d.json")["ap"] < 0.6


def test_case_variants_on_both_sides_need_an_option(write_files, run_command):
    write_files({"l/a.txt": f"{SQUARE} A 0\n{OTHER_SQUARE} a 0", "d/a.txt": f"{SQUARE} a 0.9\n{OTHER_SQUARE} A 0.9"})
    with pytest.raises(SystemExit, match=r"'A', 'a'.*--case-sensitive"):
        run_command("eval l d")
    assert run_command("eval l d --case-sensitive")["ap"] == 0
    assert run_command("eval l d --no-case-sensitive")["ap"] == pytest.approx(1)
    write_files({"l/classes.txt": "A\na"})
    assert run_command("eval l d")["ap"] == 0


def test_case_variants_on_one_side_are_merged_with_a_note(write_files, run_command):
    write_files({"l/a.txt": f"{SQUARE} Car\n{OTHER_SQUARE} car", "d/a.txt": f"{SQUARE} car 1\n{OTHER_SQUARE} car 1"})
    report = run_command("eval l d")
    assert (report["ap"], report["notes"][0]) == (pytest.approx(1), "Spellings merged into one class: 'Car = car'.")
