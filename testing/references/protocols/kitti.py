"""KITTI by mmdet3d's Numba port of the devkit, for `box3d` boxes with `boxes_2d`.

The port's rotated IoU needs CUDA, so shapely replaces it.
"""

import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import shapely

from .common import OVERLAP_DECIMALS, average_classes, register_package

CLASS_THRESHOLDS = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
DIFFICULTIES = "easy", "moderate", "hard"

_IOU_CRITERION = -1  # the port's other criterion is the intersection area
_RESULT_PREFIXES = "map_2d", "map_bev", "map_3d", "aos"


def compute_rotated_overlaps(a, b, criterion):
    """Return the matrix for rows of x, z, length, width and `rotation_y`, as the port's `rotate_iou_gpu_eval` does."""
    polygons_a, polygons_b = _make_footprints(a), _make_footprints(b)
    rows, columns = shapely.STRtree(polygons_b).query(polygons_a)
    areas = np.zeros((len(a), len(b)))
    areas[rows, columns] = shapely.area(shapely.intersection(polygons_a[rows], polygons_b[columns]))
    areas = areas.round(OVERLAP_DECIMALS)
    if criterion == _IOU_CRITERION:
        return areas / (np.add.outer(a[:, 2] * a[:, 3], b[:, 2] * b[:, 3]) - areas)
    return areas


def _make_footprints(boxes):
    x, z, length, width, rotation_y = boxes.T[..., None]
    offsets = length * np.array([-0.5, -0.5, 0.5, 0.5]) + 1j * width * np.array([-0.5, 0.5, 0.5, -0.5])
    corners = x + 1j * z + offsets * np.exp(-1j * rotation_y)
    return shapely.polygons(np.stack([corners.real, corners.imag], -1))


def prepare_mmdet3d(predictions, targets, thresholds=CLASS_THRESHOLDS, recall_points=40, use_jit=False):
    """`thresholds` selects the classes. Without `use_jit` the port runs as Python, which avoids its compilation.

    The returned function takes a replacement for `compute_rotated_overlaps`.
    """
    register_package("mmdet3d_kitti", "mmdet3d", "evaluation/functional/kitti_utils")
    port = import_module("mmdet3d_kitti.eval")
    python_functions = {name: value.py_func for name, value in vars(port).items() if hasattr(value, "py_func")}
    ground_truth, detections = [*map(_convert_to_camera, targets)], [*map(_convert_to_camera, predictions)]
    classes = [[*CLASS_THRESHOLDS].index(label) for label in thresholds]
    min_overlaps = np.tile([*thresholds.values()], (1, 3, 1))
    # The port gives 0 where a class has no object.
    object_counts = [[port._prepare_data(ground_truth, detections, x, i)[-1] for i in range(3)] for x in classes]
    # The port's collections take longer than a small evaluation.
    patches = {"gc": mock.Mock()} | ({} if use_jit else python_functions)

    def run_mmdet3d(compute_overlaps=compute_rotated_overlaps):
        sys.modules["mmdet3d_kitti.rotate_iou"] = SimpleNamespace(rotate_iou_gpu_eval=compute_overlaps)
        with mock.patch.multiple(port, **patches):
            results = port.do_eval(ground_truth, detections, classes, min_overlaps, ["bbox", "bev", "3d", "aos"])
        class_metrics = {label: {} for label in thresholds}
        for prefix, percentages in zip(
            _RESULT_PREFIXES, {11: results[:4], 40: results[4:]}[recall_points], strict=True
        ):
            fractions = np.where(object_counts, percentages[..., 0] / 100, np.nan).tolist()
            for metrics, values in zip(class_metrics.values(), fractions, strict=True):
                metrics |= {f"{prefix}_{name}": value for name, value in zip(DIFFICULTIES, values, strict=True)}
        for metrics in class_metrics.values():
            metrics["map"] = metrics["map_3d_moderate"]
        return average_classes(list(metrics), class_metrics)

    return run_mmdet3d


def _convert_to_camera(image):
    """Return the port's annotation of one image, in which x points right, y down and z forward."""
    x, y, z, length, width, height, yaw = image["boxes"].T
    annotation = {
        "name": image["labels"],
        "bbox": np.ascontiguousarray(image["boxes_2d"], float),
        "alpha": image["alpha"],
        "location": np.stack([-y, height / 2 - z, x], 1),
        "dimensions": np.stack([length, height, width], 1),
        "rotation_y": -yaw - np.pi / 2,
    }
    port_keys = {"scores": "score", "truncated": "truncated", "occluded": "occluded"}
    return annotation | {port_key: image[key] for key, port_key in port_keys.items() if key in image}
