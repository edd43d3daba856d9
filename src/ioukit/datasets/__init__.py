"""Readers of annotation files and datasets: COCO, YOLO, DOTA, Pascal VOC, KITTI and ICDAR 2015."""

from .annotations import Annotations, IdTable
from .dataset import Dataset, load_dataset
from .images import AnnotatedImage
from .reading import read_annotations

__all__ = ["AnnotatedImage", "Annotations", "Dataset", "IdTable", "load_dataset", "read_annotations"]
