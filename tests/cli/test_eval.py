"""`ioukit eval` and its readers."""

import json
import math
from collections import namedtuple
from pathlib import Path

import pytest

import ioukit
from ioukit.cli.main import main
from testing.fixtures.annotation_files import (
    IMAGE_SIZE,
    SQUARE,
    TextDirectory,
    convert_to_rotated,
    make_dota_class_directory,
    make_text_directory,
    save_annotations,
)
from testing.processes import ROOT
from testing.references.coco import assert_same_metrics, compute_pycocotools_metrics, convert_to_coco, make_scenes

DATA_DIRECTORY = ROOT.parent / "shared/data"
SIZE_METRIC_INDICES = [3, 4, 5, 9, 10, 11]  # AP and AR for small, medium and large objects

needs_data = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="needs the real data")


Scene = namedtuple("Scene", ["predictions", "targets", "expected_metrics"])


@pytest.fixture(scope="module")
def scene():
    """Predictions, targets and pycocotools' metrics. There are no crowds, which text files cannot represent."""
    predictions, targets = make_scenes(4, image_count=6)
    targets = [target | {"iscrowd": target["iscrowd"] & False} for target in targets]
    return Scene(predictions, targets, compute_pycocotools_metrics(*convert_to_coco(predictions, targets)))


def get_metrics(report):
    return [math.nan if report[name] is None else report[name] for name in ioukit.Scores().figures()]


def test_coco_json_with_crowds_and_annotation_id_0_matches_pycocotools(evaluate):
    ground_truth, results = convert_to_coco(*make_scenes(0))
    expected = compute_pycocotools_metrics(ground_truth, results)
    ground_truth["images"].reverse()
    for entry in ground_truth["annotations"]:
        entry["id"] = 0
    assert_same_metrics(get_metrics(evaluate(ground_truth, results)), expected)


@pytest.mark.parametrize(("fmt", "options"), [("cxcywh_rad", []), ("cxcywh_deg", ["--fmt", "cxcywh_deg"])])
def test_rotated_coco_json_matches_pycocotools(fmt, options, scene, evaluate):
    ground_truth, results = convert_to_coco(scene.predictions, scene.targets)
    convert_to_rotated(ground_truth["annotations"] + results, fmt)
    assert_same_metrics(get_metrics(evaluate(ground_truth, results, *options)), scene.expected_metrics)


def test_different_ids_are_matched_by_name(scene, evaluate):
    ground_truth, results = convert_to_coco(scene.predictions, scene.targets)
    detections = {
        "images": [{"id": 5 - i, "file_name": f"C:\\val\\IMG{i}.png"} for i in range(6)],
        "categories": [{"id": 7, "name": "Small_Car"}, {"id": 0, "name": "ship"}, {"id": 1, "name": "unused"}],
        "annotations": [x | {"image_id": 5 - x["image_id"], "category_id": 7 - x["category_id"]} for x in results],
    }
    assert_same_metrics(get_metrics(evaluate(ground_truth, detections)), scene.expected_metrics)


@pytest.mark.parametrize(
    "make_image_fields",
    [
        lambda i: {"image_id": f"img{i}"},
        lambda i: {"image_id": str(i)},
        lambda i: {"image_id": 5 - i, "file_name": f"img{i}.jpg"},
    ],
    ids=["name as id", "id as string", "file_name"],
)
def test_results_can_identify_images_by_name(make_image_fields, scene, evaluate):
    ground_truth, results = convert_to_coco(scene.predictions, scene.targets)
    results = [result | make_image_fields(result["image_id"]) for result in results]
    assert_same_metrics(get_metrics(evaluate(ground_truth, results)), scene.expected_metrics)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"image_id": 99}, "no image '99'"),
        ({"category_id": 1}, "no class '1'"),
        ({"score": None}, 'annotation 2 has no "score"'),
        ({"score": "0.5"}, 'annotation 2 needs a finite number as "score"'),
        ({"image_id": [1]}, "annotation 2 needs an integer or a string"),
    ],
)
def test_invalid_result_raises(overrides, message, scene, evaluate):
    ground_truth, results = convert_to_coco(scene.predictions, scene.targets)
    results[1] |= overrides
    with pytest.raises(SystemExit, match=message):
        evaluate(ground_truth, results)


def test_allow_unknown_excludes_unknown_images_and_classes(scene, evaluate):
    ground_truth, results = convert_to_coco(scene.predictions, scene.targets)
    unknown_results = [results[0] | {"image_id": 99}, results[0] | {"category_id": 1}]
    report = evaluate(ground_truth, unknown_results + results, "--allow-unknown")
    assert_same_metrics(get_metrics(report), scene.expected_metrics)
    assert len(report["notes"]) == 2


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([{"id": 1}], 'the "image_id" 0, which is not in "images"'),
        ([{"id": 0, "file_name": "a.jpg"}, {"id": 0, "file_name": "b.jpg"}], "assigns the id 0 to 'b.jpg'"),
        ([{"id": 0, "file_name": "day/a.jpg"}, {"id": 1, "file_name": "night/a.jpg"}], "'a' could be any of"),
        ([{"file_name": "a.jpg"}], 'in "images", entry 1 has no "id"'),
    ],
)
def test_invalid_image_list_raises(images, message, evaluate):
    entry = {"image_id": 0, "category_id": 0, "bbox": [0, 0, 1, 1]}
    with pytest.raises(SystemExit, match=message):
        evaluate({"images": images, "annotations": [entry]}, [entry | {"image_id": "a", "score": 1}])


TEXT_VARIANTS = {
    "clean": str,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r").rstrip(),
    "tabs and empty rows": lambda text: "\n" + text.replace(" ", "\t").replace("\n", "\t\n \n"),
    "commas": lambda text: text.replace(" ", ",").replace("\n", ",\n,,,\n"),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "semicolons": lambda text: text.replace(" ", ";").upper() + ';;;\n""\n',
    "headers": lambda text: f"imagesource:GoogleEarth\ngsd:0.26\nclass x1 y1 x2 y2\n{text}# checked\n",
}


@pytest.mark.parametrize("transform_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
@pytest.mark.parametrize("syntax", ["yolo", "obb", "dota"])
def test_text_variants_match_pycocotools(syntax, transform_text, scene, evaluate):
    predictions, targets, expected = scene
    options = [] if syntax == "dota" else ["--image-size", *map(str, IMAGE_SIZE)]
    directories = [make_text_directory(images, syntax, transform_text) for images in (targets, predictions)]
    report = evaluate(*directories, *options)
    assert_same_metrics(get_metrics(report), expected)


def test_dota_class_files_match_text_ground_truth(scene, evaluate):
    report = evaluate(make_text_directory(scene.targets, "dota"), make_dota_class_directory(scene.predictions))
    assert_same_metrics(get_metrics(report), scene.expected_metrics)


def test_dota_class_files_match_json_ground_truth(scene, evaluate):
    ground_truth, _ = convert_to_coco(scene.predictions, scene.targets)
    convert_to_rotated(ground_truth["annotations"], "cxcywh_rad")
    report = evaluate(ground_truth, make_dota_class_directory(scene.predictions))
    assert_same_metrics(get_metrics(report), scene.expected_metrics)


def test_normalized_coordinates_give_no_metrics_by_size(scene, evaluate):
    report = evaluate(make_text_directory(scene.targets, "yolo"), make_text_directory(scene.predictions, "yolo"))
    expected = [math.nan if index in SIZE_METRIC_INDICES else x for index, x in enumerate(scene.expected_metrics)]
    assert_same_metrics(get_metrics(report), expected)
    assert "--image-size" in report["notes"][-1]


def test_yolo_classes_are_matched_by_name(evaluate):
    ground_truth = TextDirectory({"a.txt": "0 .5 .5 .2 .2", "classes.txt": "cat\ndog\n"})
    report = evaluate(ground_truth, TextDirectory({"A.TXT": "1 .5 .5 .2 .2 .9", "classes.txt": "dog\ncat\n"}))
    assert [(x["name"], x["ap"]) for x in report["classes"]] == [("cat", pytest.approx(1))]


def test_difficult_object_is_ignored_and_unannotated_image_gives_false_positives(evaluate):
    ground_truth = TextDirectory({"a.txt": f"{SQUARE} tennis court", "b.txt": f"{SQUARE} tennis court 1"})
    scores = {"a.txt": 0.1, "b.txt": 0.9, "c.txt": 0.5}
    detections = TextDirectory({name: f"{SQUARE} tennis-court {score}" for name, score in scores.items()})
    report = evaluate(ground_truth, detections)
    assert (report["ap"], report["objects"], report["images"]) == (pytest.approx(0.5), 1, 3)
    assert "no image 'c'" in report["notes"][0]


@pytest.mark.parametrize("detections", [[], TextDirectory(), TextDirectory({"a.txt": "\n"})])
def test_no_detections_give_zero_ap(detections, evaluate):
    assert evaluate(TextDirectory({"a.txt": f"{SQUARE} ship 0"}), detections)["ap"] == 0


@pytest.mark.usefixtures("evaluate")
def test_table_escapes_names_and_notes_go_to_stderr(capsys):
    ground_truth = TextDirectory({"a.txt": f"{SQUARE} sh\x1bip 0"})
    detections = TextDirectory({"a.txt": f"{SQUARE} sh\x1bip 0.5\n" * 3})
    paths = save_annotations("labels", ground_truth), save_annotations("detections", detections)
    main(["eval", *paths, "--max-detections", "2"])
    output, notes = capsys.readouterr()
    assert output.splitlines()[-1].split()[:9] == ["All", "classes", "1", "2", *["1.000"] * 4, "-"]
    assert "\x1b" not in output
    assert "1 detections" in notes


@pytest.mark.parametrize(
    ("ground_truth", "detections", "message"),
    [
        ("0 .5 .5 .2 .2\n\n0 .5 .5 .2", "", r"labels.a\.txt, line 3: expected YOLO's"),
        ("0 .5 .5 .2 .2", "0 .5 .5 .2 .2 .9\n0 .5 .5 .2 .2", r"detections.a\.txt, line 2: expected.*w h score"),
        ("0 .5 .5 .2 .2\nthe end", "", "line 2"),
        ("0 0,1 0,1 0,2 0,2", "", "line 1.*'0,1'"),
        ("cat .5 .5 .2 .2", "", "line 1.*'cat'"),
        ("0|.5|.5|.2|.2", "", "line 1"),
        ("0 .5 .5 nan .2", "", "line 1: a number is not finite"),
        ("0 50 50 20 20", "", "must be normalized"),
        (".5 .5 .2 .2 0", "", "first field must be the YOLO class"),
        (f"0 .5 .5 .2 .2\n{SQUARE} ship", "", "line 2: this line is DOTA, but"),
        (f"{SQUARE} ship 0.9", "", "pass the ground truth first"),
        (f"{SQUARE} ship 0", f"{SQUARE} ship 0.5\n{SQUARE} ship", "then one number, the score"),
        (f"{SQUARE} ship 0", f"{SQUARE} ship 0.5 0.9", "then one number, the score"),
        (f"{SQUARE} ship 0", f"{SQUARE} boat 0.9", "no class 'boat'"),
        (f"{SQUARE} ship 0", "0 .5 .5 .2 .2 1", "size of the image 'a' is unknown"),
        ("0 .5 .5 .2 .2\n1 .5 .5 .2 .2", "1 .5 .5 .2 .2 1\n2 .5 .5 .2 .2 1", "no class '2'"),
        ("0 .5 .5 .2 .2".encode("utf-16"), "", r"a\.txt is not UTF-8"),
        ("gsd:0.3", "", "no ground-truth objects"),
    ],
)
def test_invalid_text_raises(ground_truth, detections, message, evaluate):
    with pytest.raises(SystemExit, match=message):
        evaluate(TextDirectory({"a.txt": ground_truth}), TextDirectory({"a.txt": detections}))


@pytest.mark.parametrize(
    ("detections", "options", "message"),
    [
        (TextDirectory({"b.txt": f"{SQUARE} ship 1"}), [], "no image 'b'"),
        (TextDirectory({"a.jpg": ""}), [], "no .txt files"),
        (TextDirectory({"Task1_ship.txt": "a 0.5 1 2 3 4"}), [], "line 1: expected 'image score"),
        (Path("labels/a.txt"), [], "pass the directory"),
        (TextDirectory(), ["--image-size", "9", "9"], "is in pixels"),
        (TextDirectory(), ["--fmt", "xyxy"], "--fmt applies only to JSON"),
        (
            [{"image_id": "a", "category_id": "ship", "score": 1, "bbox": [1] * 5}],
            ["--fmt", "xyxy"],
            "cannot be read as",
        ),
    ],
)
def test_invalid_detections_or_options_raise(detections, options, message, evaluate):
    with pytest.raises(SystemExit, match=message):
        evaluate(TextDirectory({"a.txt": f"{SQUARE} ship 0"}), detections, *options)


@needs_data
def test_coco_sample_matches_pycocotools(evaluate):
    paths = [
        DATA_DIRECTORY / f"coco_val2014_100/instances_val2014_{name}.json" for name in ("100", "fakebbox100_results")
    ]
    actual = get_metrics(evaluate(*paths))
    assert [round(x, 3) for x in actual[:3]] == [0.505, 0.697, 0.573]
    assert_same_metrics(actual, compute_pycocotools_metrics(*(json.loads(path.read_bytes()) for path in paths)))


@needs_data
def test_voc_sample_requires_matching_by_name(evaluate):
    paths = [DATA_DIRECTORY / f"voc100_detections/{name}.json" for name in ("instances_v2", "coco_dets")]
    ground_truth, detections = (json.loads(path.read_bytes()) for path in paths)
    with pytest.raises(SystemExit, match="the ground truth has no image"):
        evaluate(ground_truth, detections["annotations"])
    for section, name, key in ("images", "file_name", "image_id"), ("categories", "name", "category_id"):
        id_by_name = {entry[name]: entry["id"] for entry in ground_truth[section]}
        id_mapping = {entry["id"]: id_by_name[entry[name]] for entry in detections[section]}
        for entry in detections["annotations"]:
            entry[key] = id_mapping[entry[key]]
    expected = compute_pycocotools_metrics(ground_truth, detections["annotations"])
    assert_same_metrics(get_metrics(evaluate(*paths)), expected)


@needs_data
def test_dota_ground_truth_as_detections_gives_ap_1(evaluate):
    directory = DATA_DIRECTORY / "dota_examples/labelTxt"
    report = evaluate(directory, directory)
    assert (report["ap"], report["detections"]) == (pytest.approx(1), 814)
