"""Synthetic validation sets with the statistics of real ones. Each function returns predictions and targets."""

import numpy as np

import ioukit

LVIS_CLASS_COUNT = 1203
LVIS_FREQUENCIES = {label: "f" if label < 405 else "c" if label < 866 else "r" for label in range(LVIS_CLASS_COUNT)}

_KITTI_NAMES = np.array(["Car", "Pedestrian", "Cyclist", "Van", "DontCare"])
_KITTI_SHARES = 0.57, 0.1, 0.04, 0.06, 0.23
_KITTI_SIZES = np.array([[3.9, 1.6, 1.5], [0.8, 0.6, 1.75], [1.8, 0.6, 1.75], [5, 1.9, 2.2], [3.9, 1.6, 1.5]])
_FOCAL_LENGTH = 720


def make_coco_scenes(image_count, class_count, detection_count=100, mean_object_count=7.3, draw_labels=None):
    """Return `ltwh` boxes. An image has objects of three classes, and 1% of the objects are crowds.

    Every detection lies near an object, and 40% have a random class. `draw_labels(rng, count)` replaces the uniform
    distribution of the classes.
    """
    rng, predictions, targets = np.random.default_rng(0), [], []
    draw_labels = draw_labels or (lambda rng, count: rng.integers(class_count, size=count))
    for count in rng.geometric(1 / mean_object_count, image_count):
        labels = rng.choice(draw_labels(rng, 3), count)
        boxes = np.hstack([rng.uniform(0, 500, (count, 2)), np.exp(rng.uniform(2, 5.7, (count, 2)))]).round(2)
        targets.append({"boxes": boxes, "labels": labels, "iscrowd": rng.random(count) < 0.01})
        sources, errors, scores = _draw_detections(rng, count, detection_count, 4)
        detected_boxes = abs(boxes[sources] + errors * np.tile(boxes[sources, 2:], 2)).round(2)
        is_correct = rng.random(detection_count) < 0.6
        detected_labels = np.where(is_correct, labels[sources], draw_labels(rng, detection_count))
        predictions.append({"boxes": detected_boxes, "labels": detected_labels, "scores": scores})
    return predictions, targets


def make_lvis_scenes(image_count):
    """Return `ltwh` boxes: about 12 objects and 300 detections per image, of classes with a long-tailed frequency."""

    def draw_labels(rng, count):
        return (LVIS_CLASS_COUNT * rng.random(count) ** 3).astype(int)

    predictions, targets = make_coco_scenes(image_count, LVIS_CLASS_COUNT, 300, 12.3, draw_labels)
    rng = np.random.default_rng(1)
    for target in targets:
        del target["iscrowd"]
        present = np.unique(target["labels"])
        target["neg_category_ids"] = np.setdiff1d(draw_labels(rng, 10), present).tolist()
        target["not_exhaustive_category_ids"] = present[rng.random(len(present)) < 0.1].tolist()
    return predictions, targets


def make_dota_scenes(image_count):
    """Return quadrilaterals of 15 classes: about 63 objects per image in one cluster, and three detections of each."""
    rng, targets = np.random.default_rng(0), []
    for count in rng.geometric(1 / 63, image_count):
        centers, sizes = rng.normal(2000, 40 * count**0.5, (count, 2)), rng.lognormal(3.5, 0.5, (count, 1)) * [1, 0.4]
        boxes = ioukit.convert(np.c_[centers, sizes, rng.uniform(0, np.pi, count)], "cxcywh_rad", "polygon")
        labels = np.char.add("class-", rng.choice(rng.integers(15, size=2), count).astype(str))
        targets.append({"boxes": boxes.round(1), "labels": labels, "difficult": rng.random(count) < 0.05})
    return make_quadrilateral_detections(targets), targets


def make_quadrilateral_detections(targets):
    """Return three detections per object: an affine distortion of a random object, 10% with another object's class."""
    rng, predictions = np.random.default_rng(2), []
    for target in targets:
        count = len(target["boxes"])
        sources, errors, scores = _draw_detections(rng, count, 3 * count, 4)
        vertices = target["boxes"][sources]
        centers, axes = vertices.mean(1, keepdims=True), vertices[:, [1, 3]] - vertices[:, :1]
        boxes = centers + (vertices - centers) * np.exp(errors[:, None, 2:]) + errors[:, None, :2] @ axes
        labels = np.where(
            rng.random(3 * count) < 0.9, target["labels"][sources], rng.choice(target["labels"], 3 * count)
        )
        predictions.append({"boxes": boxes.round(1), "labels": labels, "scores": scores})
    return predictions


def make_kitti_scenes(image_count):
    """Return `box3d` boxes with KITTI's other fields: about 7 labels per frame, and two detections of each."""
    rng, predictions, targets = np.random.default_rng(0), [], []
    for count in rng.geometric(1 / 7, image_count):
        classes = rng.choice(len(_KITTI_NAMES), count, p=_KITTI_SHARES)
        sizes = _KITTI_SIZES[classes] * rng.lognormal(0, 0.08, (count, 3))
        centers = np.c_[rng.uniform(6, 60, count), rng.uniform(-15, 15, count), sizes[:, 2] / 2 - 1.65]
        boxes = np.c_[centers, sizes, rng.uniform(-np.pi, np.pi, count)]
        visibility = {"truncated": (rng.random(count) ** 8).round(2), "occluded": rng.choice([0, 0, 0, 1, 2], count)}
        targets.append(_project_boxes(boxes) | visibility | {"labels": _KITTI_NAMES[classes]})
        sources, errors, scores = _draw_detections(rng, count, 2 * count, 7)
        boxes = boxes[sources] + 0.4 * errors * np.c_[sizes, sizes, np.ones(count)][sources]
        labels = _KITTI_NAMES[np.where(classes[sources] > 2, 0, classes[sources])]
        predictions.append(_project_boxes(boxes) | {"labels": labels, "scores": scores})
    return predictions, targets


def _project_boxes(boxes):
    """Return `boxes` with the 2-D boxes of their cross sections, and their observation angles."""
    x, y, z, _, width, height, yaw = boxes.T
    boxes_2d = _FOCAL_LENGTH * np.c_[-y - width / 2, -z - height / 2, width / 2 - y, height / 2 - z] / x[:, None]
    return {"boxes": boxes, "boxes_2d": boxes_2d, "alpha": np.arctan2(y, x) - yaw - np.pi / 2}


def _draw_detections(rng, object_count, detection_count, coordinate_count):
    """Return each detection's object, its errors relative to that object's size, and a score that falls with them."""
    difficulties = rng.random(detection_count)
    errors = rng.normal(0, 0.03 + 0.24 * difficulties[:, None], (detection_count, coordinate_count))
    scores = ((1 - difficulties) * rng.uniform(0.3, 1, detection_count)).round(4)
    return rng.integers(object_count, size=detection_count), errors, scores
