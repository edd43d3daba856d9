"""Target assignment for dense detectors. Each assigner is a few formulas, and the searches that rank their values."""

from .atss import assign_atss
from .max_iou import assign_max_iou
from .scene import Assignment
from .simota import assign_simota
from .task_aligned import assign_task_aligned

__all__ = ["Assignment", "assign_atss", "assign_max_iou", "assign_simota", "assign_task_aligned"]
