"""Detections with duplicates, and their conversion to the inputs of ensemble-boxes and SAHI."""

import numpy as np


def make_duplicated_boxes(box_count, copy_count=4, class_count=3, seed=0, spacing=40):
    """Return `xyxy` boxes within the unit square, distinct scores, labels, and model indices below `copy_count`.

    An object has `copy_count` perturbed copies on average. Its sides are 16 to 64, and its neighbors `spacing` apart.
    """
    rng, object_count = np.random.default_rng(seed), -(-box_count // copy_count)
    image_size, objects = spacing * object_count**0.5 + 200, rng.integers(object_count, size=box_count)
    centers, sizes = rng.uniform(100, image_size - 100, (object_count, 2)), rng.uniform(16, 64, (object_count, 2))
    boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])[objects]
    boxes += rng.uniform(-0.15, 0.15, boxes.shape) * np.tile(sizes[objects], 2)
    scores, labels = rng.uniform(0.05, 1, box_count), rng.integers(class_count, size=object_count)[objects]
    return boxes / image_size, scores, labels, rng.integers(copy_count, size=box_count)


def split_by_model(model_indices, model_count, *arrays):
    """Return each of `arrays` as the list of one array per model that ensemble-boxes takes."""
    return [[array[model_indices == model] for model in range(model_count)] for array in arrays]


def make_sahi_predictions(boxes, scores, labels):
    from sahi.prediction import ObjectPrediction

    return [
        ObjectPrediction(bbox=box, score=score, category_id=label, category_name=str(label))
        for box, score, label in zip(boxes.tolist(), scores.tolist(), labels.tolist(), strict=True)
    ]
