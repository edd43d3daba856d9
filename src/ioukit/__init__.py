"""IoU metrics and losses, NMS, matching and mAP for PyTorch, for axis-aligned, rotated, polygonal and 3-D shapes."""

from importlib import import_module as _import_module

from .assignment import Assignment, assign_atss, assign_max_iou, assign_simota, assign_task_aligned
from .collision import collision_loss
from .containment import contains_points
from .conversion import convert, sort_corners
from .evaluation import AveragePrecision, DetectionEvaluator, Evaluation, Scores, average_precision, evaluate_detections
from .format_info import FormatInfo, get_format_info, list_formats
from .frontend.faces import CUBOID_FACES
from .geometry.numerics.safe_math import power, ratio, root, saturating
from .geometry.shapes.axis_aligned import UprightPair
from .geometry.shapes.pair import Pair
from .geometry.shapes.rotated import RotatedPair
from .kinds.registry import list_kinds, register_kind
from .loss import IoULoss, iou_loss
from .matching import greedy_match, optimal_match
from .measure import BestMatch, best_match, find_top_matches, iou, pairwise_iou
from .merging import MergedDetections, merge_detections
from .overlapping_pairs import find_overlapping_pairs
from .postprocessing import Detections, postprocess_detections
from .runtime.dispatch import current_backend
from .runtime.preference import backend
from .suppression import nms, soft_nms
from .utils.errors import BackendError
from .utils.import_hooks import call_after_import as _call_after_import

_call_after_import("onnxscript", lambda: _import_module(".onnx_export.translations", __name__))

__version__ = "0.1.0"  # a literal, because reading the package metadata would slow down the import

__all__ = [
    "CUBOID_FACES",
    "Assignment",
    "AveragePrecision",
    "BackendError",
    "BestMatch",
    "DetectionEvaluator",
    "Detections",
    "Evaluation",
    "FormatInfo",
    "IoULoss",
    "MergedDetections",
    "Pair",
    "RotatedPair",
    "Scores",
    "UprightPair",
    "assign_atss",
    "assign_max_iou",
    "assign_simota",
    "assign_task_aligned",
    "average_precision",
    "backend",
    "best_match",
    "collision_loss",
    "contains_points",
    "convert",
    "current_backend",
    "evaluate_detections",
    "find_overlapping_pairs",
    "find_top_matches",
    "get_format_info",
    "greedy_match",
    "iou",
    "iou_loss",
    "list_formats",
    "list_kinds",
    "merge_detections",
    "nms",
    "optimal_match",
    "pairwise_iou",
    "postprocess_detections",
    "power",
    "ratio",
    "register_kind",
    "root",
    "saturating",
    "soft_nms",
    "sort_corners",
]
