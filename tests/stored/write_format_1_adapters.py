"""Wrote `format_1/adapters/`, with commit 8e7904f on the path. Do not run it on later code.

Each `.pt.gz` is a gzipped `torch.save` of a whole model after `use_loss`, its inputs, and its next steps' loss terms.
"""

import copy
import gzip
import io
import pickle
import tempfile
from importlib import import_module
from pathlib import Path

import torch
import transformers
from mmengine import ConfigDict, DefaultScope
from mmengine.registry import MODELS
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign
from yolox.models import YoloxHead, YoloxModule

import ioukit
from ioukit.integrations import use_loss
from testing.fixtures import mmdet_models
from testing.fixtures.pickled_models import compute_loss_terms, run_training_steps
from testing.fixtures.ultralytics_models import import_ultralytics_offline

DIRECTORY = Path(__file__).parent / "format_1/adapters"
LOSS = {"kind": "wiou-v3", "momentum": 0.5}
MATCHER = {"matcher": "n-iou", "matcher_options": {"n": 1}}
BOXES = torch.tensor([[1.0, 2, 9, 11], [6, 5, 15, 13]])


def make_backbone(out_channels=2):
    backbone = nn.Conv2d(3, 2, 4, 4)
    backbone.out_channels = out_channels
    return backbone


def make_torchvision_models():
    anchors, size = AnchorGenerator(((8,),), ((1,),)), {"min_size": 16, "max_size": 16, "size_divisible": 16}
    roi_layers = {
        "box_roi_pool": MultiScaleRoIAlign(["0"], 1, 1),
        "box_head": TwoMLPHead(2, 4),
        "box_predictor": FastRCNNPredictor(4, 2),
    }
    # The samplers take every candidate, so no loss depends on the random number generator.
    models = {
        "faster_rcnn": detection.FasterRCNN(make_backbone(), rpn_anchor_generator=anchors, **roi_layers, **size),
        "retinanet": detection.RetinaNet(make_backbone(), 2, anchor_generator=anchors, **size),
        "ssd": detection.ssd.SSD(make_backbone([2]), DefaultBoxGenerator([[2]], scales=[0.5, 0.7]), (16, 16), 2),
    }
    inputs = {"images": [torch.rand(3, 16, 16)], "targets": [{"boxes": BOXES, "labels": torch.tensor([1, 1])}]}
    return {f"torchvision-{name}": (model, inputs) for name, model in models.items()}


def make_yolox():
    model = YoloxModule(nn.Identity(), YoloxHead(2, width=1 / 128, strides=[4], in_channels=[256]))
    labels = nn.functional.pad(ioukit.convert(BOXES, "xyxy", "cxcywh"), (1, 0))
    return model, {"x": [torch.randn(1, 2, 4, 4)], "targets": labels[None]}


def make_yolos():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.YolosConfig(image_size=[16, 16], patch_size=4, num_detection_tokens=4, **sizes)
    labels = [{"class_labels": torch.tensor([0, 1]), "boxes": ioukit.convert(BOXES / 16, "xyxy", "cxcywh")}]
    return transformers.YolosForObjectDetection(config), {"pixel_values": torch.rand(1, 3, 16, 16), "labels": labels}


def make_mmdet_heads():
    for name in "mmdet.models", "ioukit.integrations.mmdet":
        import_module(name)
    loss = {"type": "IoUKitLoss", "loss_weight": 2, **LOSS}
    calculator, cost = {"type": "IoUKitOverlaps", "kind": "n-iou", "n": 1}, {"type": "IoUKitCost", "kind": "diou"}
    assigner = {"type": "MaxIoUAssigner", "pos_iou_thr": 0.5, "neg_iou_thr": 0.4, "iou_calculator": calculator}
    retina = {
        "type": "RetinaHead",
        "in_channels": 2,
        "feat_channels": 2,
        "stacked_convs": 1,
        "anchor_generator": {"type": "AnchorGenerator", "scales": [2], "ratios": [1], "strides": [4]},
        "reg_decoded_bbox": True,
        "loss_bbox": loss,
        "train_cfg": {"assigner": assigner, "allowed_border": -1, "pos_weight": -1},
    }
    detr = {
        "type": "DETRHead",
        "embed_dims": 2,
        "loss_iou": loss,
        "train_cfg": {"assigner": {"type": "HungarianAssigner", "match_costs": [cost]}},
    }
    with DefaultScope.overwrite_default_scope("mmdet"):
        retina, detr = (MODELS.build(ConfigDict(config, num_classes=2)) for config in (retina, detr))
    samples = {"batch_data_samples": mmdet_models.make_batch(False, 2, 16, 1)[1]}
    return {
        "mmdet-retina_head": (retina, {"x": [torch.randn(1, 2, 4, 4)], **samples}),
        "mmdet-detr_head": (detr, {"hidden_states": torch.randn(1, 1, 4, 2), **samples}),
    }


def write_model(name, model, inputs):
    stored = {"model": model, "inputs": inputs}
    if not name.startswith("mmdet"):
        stored["original_terms"] = compute_loss_terms(model, inputs).detach()
        use_loss(model, gain=2, **LOSS, **MATCHER)
    compute_loss_terms(model, inputs)  # moves the running means away from 1
    stored["history"] = run_training_steps(copy.deepcopy(model), inputs)
    torch.save(stored, buffer := io.BytesIO())
    (DIRECTORY / f"{name}.pt.gz").write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def write_ultralytics_callbacks():
    """Write what `use_loss` adds to the pickle of a `YOLO` object, which is too large to store whole."""
    with tempfile.TemporaryDirectory() as directory, import_ultralytics_offline(Path(directory)) as ultralytics:
        model = use_loss(ultralytics.YOLO("yolov8n.yaml"), gain=2, **LOSS, **MATCHER)
    callbacks = [model.callbacks[event][-1] for event in ("on_pretrain_routine_end", "on_train_epoch_end")]
    (DIRECTORY / "ultralytics-callbacks.pkl").write_bytes(pickle.dumps([*callbacks, model.tune]))


if __name__ == "__main__":
    torch.manual_seed(0)
    DIRECTORY.mkdir(exist_ok=True)
    cases = {"yolox-head": make_yolox(), "transformers-yolos": make_yolos()}
    with ioukit.backend("eager"):
        for name, case in (cases | make_torchvision_models() | make_mmdet_heads()).items():
            write_model(name, *case)
        write_ultralytics_callbacks()
