"""COCO by pycocotools, for `ltwh` boxes."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .common import ReferenceResult, compute_defined_mean, drop_undefined_classes, list_labels

SIZE_NAMES = "small", "medium", "large"


def evaluate_with_pycocotools(predictions, targets, **parameters):
    """`parameters` are attributes of pycocotools' `Params`, such as `iouThrs`."""
    evaluator = run_evaluator(COCOeval, *convert_to_json(predictions, targets), parameters)
    return summarize_evaluator(evaluator, (0.5, 0.75), SIZE_NAMES)


def convert_to_json(predictions, targets):
    """Return the contents of a COCO dataset file and of a results file. An image's id is its index."""
    annotations = [{"iscrowd": 0} | entry for entry in _generate_entries(targets)]
    for annotation_id, entry in enumerate(annotations, 1):
        entry |= {"id": annotation_id, "area": entry.get("area", entry["bbox"][2] * entry["bbox"][3])}
    dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(targets))],
        "categories": [{"id": label, "name": str(label)} for label in list_labels(predictions, targets)],
        "annotations": annotations,
    }
    return dataset, list(_generate_entries(predictions))


def _generate_entries(images):
    json_keys = {"boxes": "bbox", "labels": "category_id", "scores": "score"}
    json_keys |= {key: key for key in ("area", "iscrowd", "ignore", "corners", "depth")}
    for image_id, image in enumerate(images):
        arrays = {json_key: np.asarray(image[key]) for key, json_key in json_keys.items() if key in image}
        columns = [(array.astype(int) if array.dtype == bool else array).tolist() for array in arrays.values()]
        yield from (dict(zip(arrays, row, strict=True), image_id=image_id) for row in zip(*columns, strict=True))


def run_evaluator(evaluator_type, dataset, results, parameters):
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = dataset
        ground_truth.createIndex()
        evaluator = evaluator_type(ground_truth, ground_truth.loadRes(results), "bbox")
        vars(evaluator.params).update(parameters)
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def summarize_evaluator(evaluator, reported_thresholds, range_names):
    params = evaluator.params
    arrays = evaluator.eval["precision"], evaluator.eval["recall"]
    levels = {f"{100 * x:.0f}": np.isclose(params.iouThrs, x) for x in reported_thresholds}
    return summarize_arrays(*arrays, params.catIds, levels, range_names, params.maxDets)


def summarize_arrays(precision, recall, labels, levels, range_names, limits):
    """Return the metrics of `precision`, `(T, R, C, ranges, limits)`, and `recall`, which lacks the R recall points.

    `levels` maps each reported threshold's percentage to a mask of the T thresholds.
    """

    def summarize_classes(selection):
        precisions, recalls = precision[:, :, selection], recall[:, selection]
        arrays = {"map": precisions[..., 0, -1]}
        arrays |= {f"map_{name}": precisions[mask][..., 0, -1] for name, mask in levels.items() if mask.any()}
        arrays |= {f"mar_{limit}": recalls[..., 0, index] for index, limit in enumerate(limits)}
        for index, name in enumerate(range_names, 1):
            arrays |= {f"map_{name}": precisions[..., index, -1], f"mar_{name}": recalls[..., index, -1]}
        return {name: compute_defined_mean(array) for name, array in arrays.items()}

    class_metrics = {int(label): summarize_classes(index) for index, label in enumerate(labels)}
    return ReferenceResult(summarize_classes(slice(None)), drop_undefined_classes(class_metrics))
