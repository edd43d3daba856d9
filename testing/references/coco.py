"""Random detection scenes, and their reference metrics from pycocotools."""

import copy
import math

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def make_scenes(seed, image_count=4, max_object_count=12, grid_step=16):
    """Return predictions and targets in `ltwh` for `image_count` images of at most `max_object_count` objects.

    The grid is so coarse that IoUs, areas and scores tie, and fall exactly on COCO's thresholds.
    """
    rng = np.random.default_rng(seed)

    def make_objects(count):
        boxes = np.hstack([rng.integers(2, size=(count, 2)), rng.choice([1, 2, 3, 4, 5, 6, 8], (count, 2))])
        return {"boxes": boxes * grid_step, "labels": rng.choice([0, 0, 0, 7], count)}

    counts = rng.integers([2 * max_object_count, max_object_count], size=(image_count, 2)) * (
        rng.random((image_count, 2)) < 0.85
    )
    counts[0] += 1  # pycocotools fails on an empty list
    return (
        [make_objects(count) | {"scores": rng.integers(1, 9, count) / 8} for count in counts[:, 0]],
        [make_objects(count) | {"iscrowd": rng.random(count) < 0.15} for count in counts[:, 1]],
    )


def convert_to_coco(predictions, targets):
    """Return `targets` as a COCO dataset, and `predictions` as a list of COCO results."""

    def generate_entries(images):
        for image_id, image in enumerate(images):
            for i, box in enumerate(image["boxes"].tolist()):
                entry = {"image_id": image_id, "category_id": int(image["labels"][i]), "bbox": box}
                if "scores" in image:
                    yield entry | {"score": float(image["scores"][i])}
                else:
                    area = float(image["area"][i]) if "area" in image else box[2] * box[3]
                    yield entry | {"area": area, "iscrowd": int(image["iscrowd"][i])}

    dataset = {
        "images": [{"id": i, "file_name": f"img{i}.jpg"} for i in range(len(targets))],
        "categories": [{"id": 0, "name": "small car"}, {"id": 7, "name": "ship"}],
        "annotations": [entry | {"id": i} for i, entry in enumerate(generate_entries(targets), 1)],
    }
    return dataset, list(generate_entries(predictions))


def compute_pycocotools_metrics(dataset, results, category_id=None):
    """Return pycocotools' twelve `stats`, with NaN for its -1, for one `category_id` or for all."""
    ground_truth = COCO()
    ground_truth.dataset = copy.deepcopy(dataset) | {"info": {}}
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(copy.deepcopy(results)), "bbox")
    if category_id is not None:
        evaluator.params.catIds = [category_id]
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return [math.nan if x == -1 else x for x in evaluator.stats]


def assert_same_metrics(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)
