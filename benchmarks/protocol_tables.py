"""The table of each evaluation protocol against its reference tool on real data. See `benchmarks.report`."""

import json
from functools import partial

import numpy as np

import ioukit
from benchmarks.scenes import make_quadrilateral_detections
from examples.real_data import read_icdar_images
from testing.references.protocols.coco import evaluate_with_pycocotools
from testing.references.protocols.common import ReferenceResult
from testing.references.protocols.dota import evaluate_with_dotadevkit
from testing.references.protocols.icdar import evaluate_with_mmeval
from testing.references.protocols.kitti import DIFFICULTIES, prepare_mmdet3d
from testing.references.protocols.lvis import prepare_lvis
from testing.references.protocols.voc import evaluate_with_mmdet
from testing.tied_scenes import convert_to_quadrilaterals, convert_to_xyxy, map_boxes

_COCO_KEYS = {"boxes": "bbox", "labels": "category_id"}


def compare_protocols_on_datasets(data_directory):
    """Each protocol on real data. The difference from the reference tool is the largest over all metrics and classes"""
    yield "Data", "Protocol", "Reference", "Metrics", "ioukit", "Largest difference"
    for generate_cases in _generate_coco_cases, _generate_voc_cases, _generate_polygon_cases, _generate_kitti_cases:
        for data_name, tool_name, evaluation, reference, names in generate_cases(data_directory):
            values = ", ".join(f"{evaluation.metrics[name]:.6f}" for name in names)
            labels = data_name, f"`{evaluation.protocol}`", tool_name, ", ".join(f"`{name}`" for name in names)
            yield *labels, values, f"{reference.compute_max_difference(evaluation):.0e}".replace("0e+00", "0")


def _generate_coco_cases(data_directory):
    directory = data_directory / "coco_val2014_100"
    dataset, results = (_read_json(directory / f"instances_val2014_{x}.json") for x in ("100", "fakebbox100_results"))
    image_ids = sorted(image["id"] for image in dataset["images"])
    predictions = _group_entries(results, image_ids, _COCO_KEYS | {"scores": "score"})
    targets = _group_entries(dataset["annotations"], image_ids, _COCO_KEYS | {"area": "area", "iscrowd": "iscrowd"})
    evaluate = partial(ioukit.evaluate_detections, predictions, fmt="ltwh")
    reference = evaluate_with_pycocotools(predictions, targets)
    yield "COCO, 100 images", "pycocotools", evaluate(targets), reference, ["map", "map_50", "map_75"]

    frequencies = {entry["id"]: "rcf"[entry["id"] % 3] for entry in dataset["categories"]}
    targets = [{key: values[image["iscrowd"] == 0] for key, values in image.items()} for image in targets]
    for image in targets:
        image["neg_category_ids"] = [x for x in frequencies if x % 2 == 0 and x not in image["labels"]]
        image["not_exhaustive_category_ids"] = [x for x in frequencies if x % 5 == 0 and x in image["labels"]]
    evaluation = evaluate(targets, protocol="lvis", frequencies=frequencies)
    names = "map", "map_rare", "map_common", "map_frequent"
    yield "The same, made federated", "`lvis`", evaluation, prepare_lvis(predictions, targets, frequencies)(), names


def _generate_voc_cases(data_directory):
    """The two files have different ids, so their entries are joined by name."""
    results, dataset = (
        _read_json(data_directory / f"voc100_detections/{x}.json") for x in ("coco_dets", "instances_v2")
    )
    file_names, images = sorted(image["file_name"] for image in dataset["images"]), []
    for content, keys in (results, _COCO_KEYS | {"scores": "score"}), (dataset, _COCO_KEYS):
        image_names = {entry["id"]: entry["file_name"] for entry in content["images"]}
        class_names = {entry["id"]: entry["name"] for entry in content["categories"]}
        entries = [
            entry | {"image_id": image_names[entry["image_id"]], "category_id": class_names[entry["category_id"]]}
            for entry in content["annotations"]
        ]
        images.append(_group_entries(entries, file_names, keys))
    boxes = map_boxes(images, convert_to_xyxy)
    for protocol in "voc07", "voc12":
        evaluation = ioukit.evaluate_detections(*boxes, protocol=protocol)
        yield "VOC, 100 images", "MMDetection", evaluation, evaluate_with_mmdet(*boxes, protocol), ["map"]
    polygons = map_boxes(images, lambda boxes: convert_to_quadrilaterals(boxes + np.array([0, 0, 1, 1])))
    yield "The same, as quadrilaterals", *_evaluate_dota(*polygons)
    yield "The same, by the exact area", *_evaluate_dota(*polygons, use_11_points=False)


def _generate_polygon_cases(data_directory):
    targets = []
    for path in sorted(data_directory.glob("dota_examples/labelTxt/*.txt")):
        rows = np.loadtxt(path, str, skiprows=2)
        boxes = rows[:, :8].astype(float).reshape(-1, 4, 2)
        targets.append({"boxes": boxes, "labels": rows[:, 8], "difficult": rows[:, 9] != "0"})
    yield "DOTA, 5 images, synthetic detections", *_evaluate_dota(make_quadrilateral_detections(targets), targets)

    predictions, targets = [], []
    for detections, words in read_icdar_images(data_directory):
        predictions.append({"boxes": [word.quad for word in detections]})
        targets.append({"boxes": [word.quad for word in words], "ignore": [not word.is_legible for word in words]})
    evaluation = ioukit.evaluate_detections(predictions, targets, protocol="icdar2015", fmt="polygon")
    reference = evaluate_with_mmeval(predictions, targets)
    yield "ICDAR 2015, 350 images", "mmeval", evaluation, reference, ["precision", "recall", "f1"]


def _generate_kitti_cases(data_directory):
    """Each frame is an image. The tracker reports only cars, and no observation angle, so there is no AOS."""
    predictions, targets = [], []
    for path in sorted(data_directory.glob("kitti_tracking/label_02/*.txt")):
        tables = [np.loadtxt(x, str) for x in (path.parents[1] / "tracker_output" / path.name, path)]
        for frame in range(max(table[:, 0].astype(int).max() for table in tables) + 1):
            for images, table in zip((predictions, targets), tables, strict=True):
                images.append(_convert_kitti_rows(table[table[:, 0] == str(frame)]))
    for recall_points, views in (40, ("2d", "bev", "3d")), (11, ["3d"]):
        options = {"protocol": "kitti", "fmt": "box3d", "classes": ["Car"], "recall_points": recall_points}
        evaluation = ioukit.evaluate_detections(predictions, targets, **options)
        metrics = prepare_mmdet3d(predictions, targets, {"Car": 0.7}, recall_points, use_jit=True)().metrics
        for view in views:
            names = [f"map_{view}_{difficulty}" for difficulty in DIFFICULTIES]
            reference = ReferenceResult({name: metrics[name] for name in names}, {})
            yield f"KITTI, {len(targets):,} frames, AP{recall_points}", "mmdet3d", evaluation, reference, names


def _evaluate_dota(predictions, targets, use_11_points=True):
    options = {"protocol": "dota", "fmt": "polygon", "recall_points": 11 if use_11_points else np.inf}
    reference = evaluate_with_dotadevkit(predictions, targets, use_11_points=use_11_points)
    return "dotadevkit", ioukit.evaluate_detections(predictions, targets, **options), reference, ["map"]


def _read_json(path):
    return json.loads(path.read_bytes())


def _group_entries(entries, image_ids, json_keys):
    """Return one dict of arrays for each of `image_ids`. `json_keys` maps its keys to those of the COCO `entries`."""
    columns = {key: np.array([entry[json_key] for entry in entries]) for key, json_key in json_keys.items()}
    entry_image_ids = np.array([entry["image_id"] for entry in entries])
    return [{key: values[entry_image_ids == image_id] for key, values in columns.items()} for image_id in image_ids]


def _convert_kitti_rows(rows):
    numbers = rows[:, 3:].astype(float)
    height, width, length, x, y, z, rotation_y = numbers[:, 7:14].T
    image = {
        "boxes": np.stack([z, -x, height / 2 - y, length, width, height, -rotation_y - np.pi / 2], 1),
        "boxes_2d": numbers[:, 3:7],
        "labels": rows[:, 2],
        "alpha": numbers[:, 2],
    }
    has_scores = numbers.shape[1] > 14
    return image | (
        {"scores": numbers[:, 14]} if has_scores else {"truncated": numbers[:, 0], "occluded": numbers[:, 1]}
    )
