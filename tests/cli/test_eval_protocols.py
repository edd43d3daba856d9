"""`ioukit eval --protocol`: each file format gives its protocol everything that it needs."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import ioukit
from testing import tied_scenes
from testing.fixtures.annotation_files import SQUARE, TextDirectory
from testing.processes import ROOT
from testing.references.protocols.coco import convert_to_json
from testing.references.protocols.omni3d import convert_cuboids_to_json, evaluate_omni3d

DATA_DIRECTORY = ROOT.parent / "shared/data"
CAR = "Car 0 0 0.2 5 5 90 90 1.5 1.6 4 1 1.7 9 0"
CUBE = [[x, y, z + 5] for z in (0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))]
OMNI3D_LABEL = {"image_id": 0, "category_id": 0, "bbox2D_proj": [0, 0, 50, 50], "bbox3D_cam": CUBE}
OMNI3D_RESULT = {"image_id": 0, "category_id": 0, "bbox": [0, 0, 50, 50], "bbox3D": CUBE, "score": 0.5}
VOC_XML = (
    "<annotation><object><name>cat</name>"
    "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox></object></annotation>"
)

needs_data = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="needs the real data")


def assert_same_metrics(report, expected):
    actual = {name: math.nan if value is None else value for name, value in report["metrics"].items()}
    assert actual == pytest.approx(expected, abs=1e-9, nan_ok=True)


def format_kitti_lines(image):
    for index, (x, y, z, length, width, height, yaw) in enumerate(image["boxes"]):
        fields = [image[key][index] if key in image else -1 for key in ("labels", "truncated", "occluded", "alpha")]
        fields += [*image["boxes_2d"][index], height, width, length, -y, height / 2 - z, x, -yaw - math.pi / 2]
        yield " ".join(map(str, [*fields, *image.get("scores", [])[index : index + 1]])) + "\n"


def make_object_files(images):
    return TextDirectory({f"{index:06}.txt": "".join(format_kitti_lines(x)) for index, x in enumerate(images)})


def make_tracking_files(images):
    """Return sequences of 10 frames."""
    directory = TextDirectory({f"{index:04}.txt": "" for index in range(math.ceil(len(images) / 10))})
    for index, image in enumerate(images):
        directory[f"{index // 10:04}.txt"] += "".join(f"{index % 10} -1 {x}" for x in format_kitti_lines(image))
    return directory


def make_omni3d_dataset(*labels, name="KITTI test", class_name="car"):
    return {
        "info": {"name": name},
        "images": [{"id": 0, "width": 100, "height": 100, "file_path": "a/b.jpg"}],
        "categories": [{"id": 0, "name": class_name}],
        "annotations": labels,
    }


@pytest.mark.parametrize("make_files", [make_object_files, make_tracking_files])
@pytest.mark.parametrize("seed", range(2))
def test_kitti_files_give_the_metrics_of_their_arrays(seed, make_files, evaluate):
    predictions, targets = tied_scenes.make_kitti_scenes(np.random.default_rng(seed), is_rotated=True)
    expected = ioukit.evaluate_detections(predictions, targets, protocol="kitti", fmt="box3d")
    report = evaluate(make_files(targets), make_files(predictions), "--protocol", "kitti")
    assert 0 < expected.metrics["aos_hard"] < expected.metrics["map_2d_hard"]
    assert_same_metrics(report, expected.metrics)
    assert {x["name"]: x["objects"] for x in report["classes"]} == expected.object_counts


@pytest.mark.parametrize("placeholders", ["-1 -1 -1 -1000 -1000 -1000 -10", "0 0 0 0 0 0 0"])
def test_kitti_detections_without_3d_boxes_get_the_2d_metrics(placeholders, evaluate):
    labels = TextDirectory({f"{index}.txt": CAR for index in range(41)})
    detections = TextDirectory(dict.fromkeys(labels, f"Car -1 -1 -10 5 5 90 90 {placeholders} 0.9"))
    report = evaluate(labels, detections, "--protocol", "kitti")
    assert report["metrics"] == dict.fromkeys(["map", "map_2d_easy", "map_2d_moderate", "map_2d_hard"], 1)
    assert report["notes"] == ["Only the 2-D boxes were evaluated."]
    with pytest.raises(SystemExit, match="detections has no 3-D boxes"):
        evaluate(labels, detections, "--protocol", "kitti", "--fmt", "box3d")


@pytest.mark.parametrize("box", ["0 0 0 0", "-1 -1 -1 -1"])
def test_kitti_detections_without_2d_boxes_need_labels_without_them(box, evaluate):
    line = CAR.replace("5 5 90 90", box)
    labels = TextDirectory({f"{index}.txt": CAR for index in range(41)})
    detections = TextDirectory(dict.fromkeys(labels, f"{line} 0.9"))
    with pytest.raises(SystemExit, match="detections has no 2-D boxes") as error:
        evaluate(labels, detections, "--protocol", "kitti")
    assert evaluate(labels, detections, *str(error.value).rpartition(": ")[2].split())["metrics"]["map"] == 1
    metrics = evaluate(TextDirectory(dict.fromkeys(labels, line)), detections, "--protocol", "kitti")["metrics"]
    assert (metrics["map_3d_easy"], "map_2d_easy" in metrics) == (1, False)


def test_kitti_3d_metrics_do_not_need_accurate_2d_boxes(evaluate):
    labels = TextDirectory({f"{index}.txt": CAR for index in range(41)})
    detections = TextDirectory(dict.fromkeys(labels, f"{CAR} 0.9".replace("5 5 90 90", "0 0 50 50")))
    metrics = evaluate(labels, detections, "--protocol", "kitti")["metrics"]
    assert (metrics["map_2d_moderate"], metrics["map_3d_moderate"]) == (0, 1)


def test_tracking_frames_without_objects_are_images(evaluate):
    Path("a.txt").write_text(f"3 0 {CAR}")
    Path("b.txt").write_text(f"1 0 {CAR} 0.9\n3 0 {CAR} 0.8")
    report = evaluate(Path("a.txt"), Path("b.txt"), "--protocol", "voc12")
    assert (report["images"], report["metrics"]["map"], report["notes"]) == (4, 0.5, [])


@pytest.mark.parametrize("seed", range(3))
def test_lvis_files_give_the_metrics_of_their_arrays(seed, evaluate):
    predictions, targets = tied_scenes.make_lvis_scenes(np.random.default_rng(seed))
    frequencies = tied_scenes.FREQUENCIES
    expected = ioukit.evaluate_detections(predictions, targets, protocol="lvis", fmt="ltwh", frequencies=frequencies)
    dataset, results = convert_to_json(predictions, targets)
    dataset["categories"] = [{"id": id_, "frequency": code} for id_, code in frequencies.items()]
    for image, target in zip(dataset["images"], targets, strict=True):
        image |= {key: target[key] for key in ("neg_category_ids", "not_exhaustive_category_ids")}
        image["coco_url"] = f"http://example.org/val2017/{image['id']:012}.jpg"
    assert_same_metrics(evaluate(dataset, results, "--protocol", "lvis"), expected.metrics)
    assert "--protocol lvis" in evaluate(dataset, results)["notes"][-1]


@pytest.mark.parametrize("name", ["KITTI", "Objectron", "SUNRGBD"])
def test_omni3d_files_match_the_reference(name, evaluate):
    predictions, targets = tied_scenes.make_omni3d_scenes(np.random.default_rng(0), is_rotated=True, image_count=4)
    dataset, results = convert_cuboids_to_json(predictions, targets)
    dataset["info"] = {"name": f"{name} Test"}
    dataset["images"] = [image | {"width": 10, "height": 10} for image in dataset["images"]]
    for entry in dataset["annotations"]:
        (left, top, width, height), is_ignored = entry.pop("bbox"), entry.pop("ignore")
        entry |= {"bbox2D_trunc": [left, top, left + width, top + height], "bbox3D_cam": entry["corners"]}
        entry |= {"center_cam": [0, 0, entry.pop("depth")], "behind_camera": is_ignored}
    report = evaluate(dataset, [entry | {"bbox3D": entry["corners"]} for entry in results], "--protocol", "omni3d")
    expected = evaluate_omni3d(predictions, targets, proximity=name != "KITTI").metrics
    assert 0 < expected["map"] < 1
    assert_same_metrics(report, expected)


@pytest.mark.parametrize(
    ("fields", "is_ignored"),
    [
        ({"valid3D": True, "behind_camera": False, "visibility": 0.34, "truncation": 0.33, "depth_error": 0.5}, False),
        (dict.fromkeys(["visibility", "truncation", "lidar_pts", "segmentation_pts", "depth_error"], -1), False),
        ({"valid3D": False, "bbox3D_cam": -1}, True),
        ({"valid3D": False, "bbox3D_cam": [[-1] * 3] * 8, "center_cam": [-1] * 3}, True),
        ({"behind_camera": True}, True),
        ({"dimensions": [1, 0, 1]}, True),
        ({"lidar_pts": 0}, True),
        ({"segmentation_pts": 0}, True),
        ({"depth_error": 0.51}, True),
        ({"visibility": 0.33}, True),
        ({"truncation": 0.34}, True),
        ({"bbox2D_proj": [0, 0, 9, 6.25]}, True),
        ({"bbox2D_proj": [0, 0, 9, 6.26]}, False),
        ({"bbox2D_proj": [0, 0, 9, 150], "bbox2D_trunc": [-1] * 4}, True),
        ({"bbox2D_proj": [0, 0, 9, 150], "bbox2D_trunc": [0, 0, 9, 100]}, False),
        ({"bbox2D_proj": [-1] * 4, "bbox2D_tight": [0, 0, 50, 50]}, True),
        ({"bbox2D_proj": [-1] * 4}, True),
    ],
)
def test_omni3d_ignore_rules(fields, is_ignored, evaluate):
    report = evaluate(make_omni3d_dataset(OMNI3D_LABEL, OMNI3D_LABEL | fields), [OMNI3D_RESULT], "--protocol", "omni3d")
    assert (report["objects"], report["metrics"]["mar_near"]) == ((1, 1) if is_ignored else (2, 0.5))


def test_omni3d_files_give_2d_boxes_under_other_protocols(evaluate):
    dataset, results = make_omni3d_dataset(OMNI3D_LABEL), [OMNI3D_RESULT | {"bbox": [0, 0, 50, 31]}]
    report = evaluate(dataset, results)
    assert (report["ap"], "--protocol omni3d" in report["notes"][-1]) == (pytest.approx(0.3), True)
    assert evaluate(dataset, results, "--fmt", "corners3d")["ap"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("label", "result", "message"),
    [
        ({"bbox3D_cam": CUBE[:7]}, {}, 'labels: annotation 2 needs 8 corners of 3 finite numbers as "bbox3D_cam"'),
        ({}, {"bbox3D": None}, 'detections: annotation 2 needs 8 corners of 3 finite numbers as "bbox3D"'),
        ({"bbox2D_proj": [0, 0, 1e30, 9]}, {}, "labels: annotation 2 needs finite numbers"),
    ],
)
def test_invalid_omni3d_entry_raises(label, result, message, evaluate):
    with pytest.raises(SystemExit, match=message):
        evaluate(make_omni3d_dataset(OMNI3D_LABEL, OMNI3D_LABEL | label), [OMNI3D_RESULT, OMNI3D_RESULT | result])


@pytest.mark.parametrize(("protocol", "expected"), [("voc07", 1), ("voc12", 1), ("dota", 0)])
def test_voc_counts_pixels_inclusively(protocol, expected, evaluate):
    """The IoU is 8 / 16 in pixels, and 3 / 9 in continuous coordinates."""
    detections = TextDirectory({"comp4_det_test_cat.txt": "a 0.9 1 1 4 2"})
    report = evaluate(TextDirectory({"a.xml": VOC_XML}), detections, "--protocol", protocol)
    assert report["metrics"]["map"] == pytest.approx(expected)


def test_voc_adds_no_pixel_to_normalized_boxes(evaluate):
    directories = TextDirectory({"a.txt": "0 .2 .2 .1 .1"}), TextDirectory({"a.txt": "0 .3 .2 .1 .1 .9"})
    report = evaluate(*directories, "--protocol", "voc12")
    assert (report["metrics"]["map"], "no pixel is added" in report["notes"][0]) == (0, True)


@pytest.mark.parametrize("flag", [{"ignore": 1}, {"difficult": True}, {"difficult": "1"}])
@pytest.mark.parametrize(("protocol", "object_count"), [("coco", 3), ("lvis", 2), ("voc07", 2), ("icdar2015", 2)])
def test_json_flags_count_except_under_coco(protocol, object_count, flag, evaluate):
    entry = {"image_id": 0, "category_id": 0, "bbox": [0, 0, 9, 9]}
    labels = [entry, entry | flag, entry | {"difficult": "0"}]
    assert evaluate(labels, [entry | {"score": 1}], "--protocol", protocol)["objects"] == object_count


def test_named_protocol_keeps_its_limit(evaluate):
    labels = [{"image_id": 0, "category_id": 0, "bbox": [10 * index, 0, 9, 9]} for index in range(400)]
    results = [entry | {"score": 1} for entry in labels]
    reports = [evaluate(labels, results, *options) for options in ([], ["--protocol", "coco"], ["--protocol", "lvis"])]
    assert [(x["max_detections"], x["detections"]) for x in reports] == [(None, 400), (100, 100), (300, 300)]


@pytest.mark.parametrize(
    ("labels", "detections", "protocol"),
    [
        ({"a.txt": CAR}, {"a.txt": f"{CAR} 1"}, "kitti"),
        ({"a.txt": f"{SQUARE} ship 0"}, {"Task1_ship.txt": f"a 1 {SQUARE}"}, "dota"),
        ({"a.xml": VOC_XML}, {"comp4_det_test_cat.txt": "a 0.9 1 1 4 4"}, "voc07"),
        ({"gt_img_1.txt": f"{SQUARE} word"}, {"res_img_1.txt": SQUARE}, "icdar2015"),
    ],
)
def test_note_names_the_protocol_of_the_files(labels, detections, protocol, evaluate):
    directories = TextDirectory(labels), TextDirectory(detections)
    assert f"--protocol {protocol}" in evaluate(*directories)["notes"][-1]
    assert evaluate(*directories, "--protocol", protocol)["notes"] == []


@pytest.mark.parametrize("protocol", ["coco", "lvis", "voc07", "voc12", "dota", "kitti", "omni3d", "icdar2015"])
def test_no_detections_score_zero_and_write_a_report(protocol, evaluate):
    options = "--protocol", protocol, "--out", "report", "--pictures", "none", "--bootstrap", "2"
    assert evaluate(TextDirectory({"a.txt": CAR}), TextDirectory(), *options)["interval"]["high"] == 0
    assert Path("report/worst_images.csv").read_text().splitlines()[1] == "a,0,0,1"


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("voc100_detections instances_v2.json coco_dets.json --protocol voc07", {"map": 0.598969}),
        ("voc100_detections instances_v2.json coco_dets.json --protocol voc12", {"map": 0.610913}),
        ("icdar2015 gt detections --protocol icdar2015", {"f1": 0.832429}),
        (
            "kitti_tracking label_02 tracker_output --protocol kitti --classes Car",
            {"map_2d_easy": 0.966357, "map_2d_hard": 0.912419, "map_bev_moderate": 0.882830, "map": 0.807406},
        ),
        ("kitti_tracking label_02 tracker_output --protocol kitti --classes Car --recall-points 11", {"map": 0.800291}),
    ],
)
def test_real_data_gives_the_reference_tools_figures(arguments, expected, evaluate):
    directory, labels, detections, *options = arguments.split()
    with ioukit.backend("numba"):
        metrics = evaluate(*(DATA_DIRECTORY / directory / name for name in (labels, detections)), *options)["metrics"]
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@needs_data
def test_federated_coco_sample_gives_the_lvis_packages_figures(evaluate):
    directory = DATA_DIRECTORY / "coco_val2014_100"
    dataset = json.loads((directory / "instances_val2014_100.json").read_bytes())
    dataset["annotations"] = [entry for entry in dataset["annotations"] if not entry["iscrowd"]]
    dataset["categories"] = [entry | {"frequency": "rcf"[entry["id"] % 3]} for entry in dataset["categories"]]
    for image in dataset["images"]:
        present_ids = {entry["category_id"] for entry in dataset["annotations"] if entry["image_id"] == image["id"]}
        image["neg_category_ids"] = sorted(set(range(0, 100, 2)) - present_ids)
        image["not_exhaustive_category_ids"] = [id_ for id_ in present_ids if id_ % 5 == 0]
    report = evaluate(dataset, directory / "instances_val2014_fakebbox100_results.json", "--protocol", "lvis")
    actual = [report["metrics"][name] for name in ("map", "map_rare", "map_common", "map_frequent")]
    assert actual == pytest.approx([0.54113, 0.55818, 0.53963, 0.52448], abs=5e-6)
