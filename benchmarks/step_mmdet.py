"""Times a training step of MMDetection's and MMRotate's RetinaNet, and writes the result to the docs."""

import platform
from functools import partial
from importlib import import_module

import torch

from benchmarks.report import write_report
from benchmarks.timing import benchmark_interleaved
from testing.fixtures.mmdet_models import AXIS_ALIGNED_CONFIG, ROTATED_CONFIG, build_model, make_batch, make_override

SMALL_RETINANET = {
    "backbone.depth": 18,
    "backbone.init_cfg": None,
    "backbone.base_channels": 16,
    "neck.in_channels": [16, 32, 64, 128],
    "neck.out_channels": 32,
    "bbox_head.num_classes": 3,
    "bbox_head.in_channels": 32,
    "bbox_head.feat_channels": 32,
}
LOSS_KEY, CALCULATOR_KEY = "bbox_head.loss_bbox", "train_cfg.assigner.iou_calculator"


def run_training_step(model, images, samples):
    model.parse_losses(model.loss(images, samples))[0].backward()


def run_loss_step(model, outputs, samples):
    losses = model.bbox_head.loss_by_feat(*outputs, [x.gt_instances for x in samples], [x.metainfo for x in samples])
    model.parse_losses(losses)[0].backward()


def measure_rows(path, variants):
    """Yield table rows for the config at `path`, with one column per dict of config changes in `variants`."""
    models = [build_model(path, SMALL_RETINANET | changes) for changes in variants]
    images, samples = make_batch(path == ROTATED_CONFIG, object_count=18, image_size=256)
    outputs = [[level.detach().requires_grad_() for level in levels] for levels in models[0](images)]
    cases = ("Whole step", run_training_step, images), ("Assignment and losses", run_loss_step, outputs)
    for label, run_step, inputs in cases:
        seconds = benchmark_interleaved(*(partial(run_step, model, inputs, samples) for model in models), rounds=5)
        yield label, *(f"{1000 * x:.1f}" for x in seconds)


def measure_axis_aligned():
    """RetinaNet with GIoU"""
    yield "Part", "Original", "With the loss", "With the calculator too", "With the loss and assigner"
    original_loss = {LOSS_KEY: make_override("GIoULoss")}
    original_calculator = {CALCULATOR_KEY: make_override("BboxOverlaps2D")}
    ioukit_loss = {LOSS_KEY: make_override("mmdet.IoUKitLoss", kind="giou")}
    assigner = make_override("mmdet.IoUKitMaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4)
    variants = [original_loss | original_calculator, ioukit_loss | original_calculator, ioukit_loss]
    variants.append(ioukit_loss | {"train_cfg.assigner": assigner})
    yield from measure_rows(AXIS_ALIGNED_CONFIG, variants)


def measure_rotated():
    """Rotated RetinaNet with GWD, both with ioukit's calculator"""
    yield "Part", "Original", "With the loss"
    losses = make_override("GDLoss", loss_type="gwd"), make_override("mmdet.IoUKitLoss", kind="gwd", fmt="cxcywh_rad")
    yield from measure_rows(ROTATED_CONFIG, [{LOSS_KEY: loss} for loss in losses])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    versions = ", ".join(f"{name} {import_module(name).__version__}" for name in ("torch", "mmdet", "mmrotate"))
    machine = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    tables = [measure_axis_aligned, measure_rotated]
    write_report(f"Measured on one thread of {machine}, {versions}.", tables, "frameworks/mmdet.md")
