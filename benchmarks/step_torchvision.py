"""Times a training step of torchvision's detectors, and writes the result to the docs."""

import torch
from torch import nn
from torchvision.models import detection, mobilenet_v3_small
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

import ioukit
from benchmarks.detector_steps import HEADER, IMAGE_SIZE, make_batch, measure_row, write_step_report

CLASS_COUNT, CHANNELS = 21, 32


def build_detectors():
    backbone = nn.Sequential(mobilenet_v3_small().features[:7], nn.Conv2d(40, CHANNELS, 1))
    backbone.out_channels = CHANNELS
    anchors = AnchorGenerator(((32, 64, 128),), ((0.5, 1, 2),))
    points = AnchorGenerator(((16,),), ((1,),))
    size = {"min_size": IMAGE_SIZE, "max_size": IMAGE_SIZE}
    head = {"box_head": TwoMLPHead(CHANNELS * 49, 128), "box_predictor": FastRCNNPredictor(128, CLASS_COUNT)}
    return {
        "Faster R-CNN": detection.FasterRCNN(backbone, rpn_anchor_generator=anchors, **head, **size),
        "RetinaNet": detection.RetinaNet(backbone, CLASS_COUNT, anchor_generator=anchors, **size),
        "FCOS": detection.FCOS(backbone, CLASS_COUNT, anchor_generator=points, **size),
        "SSDlite": detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=CLASS_COUNT),
    }


def measure_steps():
    """Median of 7 rounds"""
    images, boxes = make_batch()
    targets = [{"boxes": x, "labels": torch.ones(len(x)).long()} for x in ioukit.convert(boxes, "cxcywh", "xyxy")]

    def compute_loss(model):
        return sum(model(list(images), targets).values())

    yield HEADER
    for name, model in build_detectors().items():
        yield measure_row(name, model, compute_loss, rounds=7, has_assigner=name != "FCOS")


if __name__ == "__main__":
    write_step_report(measure_steps, "torchvision", "frameworks/torchvision.md")
