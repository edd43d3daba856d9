"""Small detection scenes on a coarse grid, where scores and IoUs tie, and IoUs and sizes equal the thresholds.

Each function returns predictions and targets, with one dict of arrays per image. Some images have no objects, no
detections or neither.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from testing.references.exact3d import CORNER_SIGNS

LABELS = 1, 1, 1, 2, 2, 3, 9  # with repeats, so that the classes differ in frequency
UNDETECTED_LABEL, ABSENT_LABEL = 9, 5  # the first has no detections, and the second no objects
FREQUENCIES = {1: "f", 2: "c", 3: "r", ABSENT_LABEL: "c", UNDETECTED_LABEL: "r"}


def make_grid_scenes(rng, image_count=8, object_counts=(1, 10), dimensions=2, sizes=(1, 2, 3, 4, 5, 6, 8, 10)):
    """Return boxes of a corner and a size in grid cells. A detection copies an object, with a few changes."""
    predictions, targets = [], []
    for index in range(image_count):
        count = rng.integers(*object_counts, endpoint=True)
        boxes = np.hstack([rng.integers(4, size=(count, dimensions)), rng.choice(sizes, (count, dimensions))])
        boxes = boxes[np.where(rng.random(count) < 0.15, 0, np.arange(count))]  # identical objects
        labels = rng.choice(LABELS, count)
        sources = rng.integers(count, size=rng.integers(object_counts[0], 3 * count, endpoint=True))
        changes = rng.choice([-1, 0, 1, 2], (len(sources), 2 * dimensions), p=[0.1, 0.75, 0.1, 0.05])
        detected_labels = np.where(rng.random(len(sources)) < 0.8, labels[sources], rng.choice(LABELS, len(sources)))
        prediction = {
            "boxes": np.maximum(boxes[sources] + changes, np.repeat([0, 1], dimensions)).astype(float),
            "labels": np.where(detected_labels == UNDETECTED_LABEL, ABSENT_LABEL, detected_labels),
            "scores": rng.integers(1, 17, len(sources)) / 16,
        }
        for images, image in (predictions, prediction), (targets, {"boxes": boxes.astype(float), "labels": labels}):
            is_empty = index > 0 and rng.random() < 0.2  # several tools fail if all images are empty
            images.append({key: values[:0] if is_empty else values for key, values in image.items()})
    return predictions, targets


def update_images(images, make_fields):
    """Return `images`, each with the fields of `make_fields(image, row_count)`."""
    return [image | make_fields(image, len(image["boxes"])) for image in images]


def map_boxes(scenes, function):
    return tuple(update_images(images, lambda image, _: {"boxes": function(image["boxes"])}) for images in scenes)


def add_flags(rng, images, key, probability=0.2):
    return update_images(images, lambda _, count: {key: rng.random(count) < probability})


def convert_to_xyxy(boxes):
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def convert_to_quadrilaterals(boxes):
    return convert_to_xyxy(boxes)[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def make_coco_scenes(rng, **options):
    """Return `ltwh` boxes with crowds. As a mask's area does, `"area"` may differ from the box's."""
    predictions, targets = map_boxes(make_grid_scenes(rng, **options), lambda boxes: boxes * 16)
    targets = update_images(targets, lambda x, count: {"area": x["boxes"][:, 2:].prod(1) / rng.integers(1, 3, count)})
    return predictions, add_flags(rng, targets, "iscrowd", 0.1)


def make_lvis_scenes(rng, **options):
    """Return `ltwh` boxes of the classes in `FREQUENCIES`."""

    def make_label_lists(image, _):
        present, selected = set(image["labels"].tolist()), {label for label in FREQUENCIES if rng.random() < 0.4}
        return {"neg_category_ids": [*selected - present], "not_exhaustive_category_ids": [*selected & present]}

    predictions, targets = map_boxes(make_grid_scenes(rng, **options), lambda boxes: boxes * 16)
    return predictions, update_images(add_flags(rng, targets, "ignore"), make_label_lists)


def make_polygon_scenes(rng, flag_key, is_jittered):
    """Return sheared quadrilaterals. The shear preserves the tied IoUs, unless the vertices are jittered."""

    def shear_boxes(boxes):
        vertices = convert_to_quadrilaterals(boxes) @ np.array([[8, 6], [-2, 8]]) + 100
        return vertices + is_jittered * rng.integers(-64, 65, vertices.shape) / 64

    predictions, targets = map_boxes(make_grid_scenes(rng), shear_boxes)
    return predictions, add_flags(rng, targets, flag_key)


def make_kitti_scenes(rng, is_rotated, image_count=24):
    """Return `box3d` boxes. The 2-D boxes are their projections along x, of heights around the limits 25 and 40."""
    detection_names = {1: "Car", 2: "Pedestrian", 3: "Cyclist"}

    def make_common_fields(image, count):
        corners, sizes = np.split(image["boxes"], 2, 1)
        return {
            "boxes": np.c_[corners + sizes / 2, sizes, is_rotated * rng.normal(0.5, 0.1, count)],
            "boxes_2d": convert_to_xyxy(np.c_[corners[:, 1:], sizes[:, 1:]]) * 5,
            "alpha": rng.uniform(-np.pi, np.pi, count),
            "labels": np.array([detection_names.get(label, "DontCare") for label in image["labels"]], "U14"),
        }

    def make_target_fields(image, count):
        neighbors = np.where(image["labels"] == "Car", "Van", "Person_sitting")
        return {
            "labels": np.where(rng.random(count) < 0.15, neighbors, image["labels"]),
            "truncated": rng.choice([0, 0, 0, 0, 0.15, 0.2, 0.3, 0.5, 0.6], count),
            "occluded": rng.choice([0, 0, 0, 0, 0, 1, 2, 3], count),
        }

    predictions, targets = make_grid_scenes(rng, image_count, dimensions=3, sizes=(4, 5, 6, 8, 9, 10, 10, 12, 14))
    # Detections of DontCare regions are cars.
    predictions = update_images(predictions, lambda x, _: {"labels": np.where(x["labels"] > 3, 1, x["labels"])})
    predictions, targets = (update_images(images, make_common_fields) for images in (predictions, targets))
    return predictions, update_images(targets, make_target_fields)


def make_omni3d_scenes(rng, is_rotated, **options):
    """Return `corners3d` boxes, with depths around the limits 10 and 35."""

    def make_fields(image, count):
        corners, sizes = np.split(image["boxes"], 2, 1)
        rotations = Rotation.from_rotvec(is_rotated * rng.normal(0.4, 0.3, (count, 3))).as_matrix()
        return {
            "boxes": (corners + sizes / 2)[:, None] + (CORNER_SIGNS * sizes[:, None] / 2) @ rotations,
            "boxes_2d": convert_to_xyxy(np.c_[corners[:, :2], sizes[:, :2]]),
            "depth": rng.choice([2.0, 10, 20, 35, 50], count),
        }

    predictions, targets = (update_images(x, make_fields) for x in make_grid_scenes(rng, dimensions=3, **options))
    return predictions, add_flags(rng, targets, "ignore")
