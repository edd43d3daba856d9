"""Omni3D's rules on top of pycocotools, for `corners3d` boxes with `depth` and `boxes_2d`.

The official evaluator is not packaged, and needs Detectron2 and PyTorch3D.
"""

from functools import partial
from itertools import combinations

import numpy as np
from pycocotools import mask as mask_utils
from pycocotools.cocoeval import COCOeval
from scipy.spatial import ConvexHull

from .coco import convert_to_json, run_evaluator, summarize_evaluator
from .common import OVERLAP_DECIMALS

REPORTED_THRESHOLDS = 0.15, 0.25, 0.5
RANGE_NAMES = "near", "medium", "far"

_PARAMETERS = {"iouThrs": np.arange(1, 11) / 20, "areaRng": [[0, 1e5], [0, 10], [10, 35], [35, 1e5]]}
_EXCLUDED_DEPTH = -1  # outside every range
_PLANE_TRIPLES = np.array(list(combinations(range(12), 3)))


def evaluate_omni3d(predictions, targets, proximity=False):
    evaluator_type = partial(_DepthEvaluator, proximity=proximity)
    evaluator = run_evaluator(evaluator_type, *convert_cuboids_to_json(predictions, targets), _PARAMETERS)
    return summarize_evaluator(evaluator, REPORTED_THRESHOLDS, RANGE_NAMES)


def convert_cuboids_to_json(predictions, targets):
    """Return COCO's JSON of the 2-D boxes, whose entries also have `"corners"` and `"depth"`."""

    def convert_image(image):
        top_left, bottom_right = np.split(image["boxes_2d"], 2, 1)
        return image | {"boxes": np.hstack([top_left, bottom_right - top_left]), "corners": image["boxes"]}

    return convert_to_json([*map(convert_image, predictions)], [*map(convert_image, targets)])


class _DepthEvaluator(COCOeval):
    """pycocotools ignores the objects, and the unmatched detections, whose `"area"` is outside a range."""

    def __init__(self, ground_truth, detections, iou_type, proximity):
        super().__init__(ground_truth, detections, iou_type)
        self.proximity = proximity
        for entry in *ground_truth.anns.values(), *detections.anns.values():
            entry["area"] = _EXCLUDED_DEPTH if entry.get("ignore") else entry["depth"]

    def computeIoU(self, image_id, label):
        objects = self._gts[image_id, label]
        detections = sorted(self._dts[image_id, label], key=lambda entry: -entry["score"])[: self.params.maxDets[-1]]
        if not (objects and detections):
            return []
        ious = np.array([[compute_cuboid_iou(a["corners"], b["corners"]) for b in objects] for a in detections])
        if self.proximity:
            boxes = ([entry["bbox"] for entry in entries] for entries in (detections, objects))
            is_near = mask_utils.iou(*boxes, [0] * len(objects)) > 0.3
            ious *= is_near
            for index in np.flatnonzero(~is_near.any(1)):
                detections[index]["area"] = _EXCLUDED_DEPTH
        return ious


def compute_cuboid_iou(a, b):
    """Return the IoU of two `(8, 3)` lists of corners, from the convex hull of the points where three faces meet."""
    a, b = np.array(a, float), np.array(b, float)
    edges = np.vstack([corners[[1, 3, 4]] - corners[0] for corners in (a, b)])
    lengths = np.linalg.norm(edges, axis=1)
    if not lengths.all() or (a.min(0) >= b.max(0)).any() or (b.min(0) >= a.max(0)).any():
        return 0.0
    axes = edges / lengths[:, None]
    starts = np.r_[axes[:3] @ a[0], axes[3:] @ b[0]]
    normals, limits = np.vstack([axes, -axes]), np.r_[starts + lengths, -starts]
    triples = _PLANE_TRIPLES[abs(np.linalg.det(normals[_PLANE_TRIPLES])) > 1e-9]
    points = np.linalg.solve(normals[triples], limits[triples][..., None])[..., 0]
    points = points[(points @ normals.T <= limits + 1e-9).all(1)]
    if len(points) < 4 or np.linalg.matrix_rank(points - points[0], tol=1e-7) < 3:
        return 0.0
    volume = ConvexHull(points).volume
    return round(volume / (lengths[:3].prod() + lengths[3:].prod() - volume), OVERLAP_DECIMALS)
