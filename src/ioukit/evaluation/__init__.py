"""Mean average precision (mAP) and related metrics, by each benchmark's protocol and on any format."""

from .accumulator import AveragePrecision, average_precision
from .bootstrap import ConfidenceInterval
from .curves import OperatingPoint, PrecisionRecallCurve
from .errors import ConfusionMatrix, ErrorBreakdown
from .evaluator import DetectionEvaluator, evaluate_detections
from .result import Evaluation, ImageErrors
from .scores import Scores

__all__ = [
    "AveragePrecision",
    "ConfidenceInterval",
    "ConfusionMatrix",
    "DetectionEvaluator",
    "ErrorBreakdown",
    "Evaluation",
    "ImageErrors",
    "OperatingPoint",
    "PrecisionRecallCurve",
    "Scores",
    "average_precision",
    "evaluate_detections",
]
