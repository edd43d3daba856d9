"""`use_assigner` against the frameworks' own code: YOLO11's whole criterion, and DETR's matching."""

import copy
from functools import partial

import torch
import ultralytics

from benchmarks.formatting import format_ratio
from benchmarks.timing import benchmark_interleaved
from ioukit.integrations import use_assigner, use_loss
from testing.fixtures.ultralytics_models import make_batch, make_network

IMAGE_COUNT, IMAGE_SIZE, CLASS_COUNT, QUERY_COUNT = 16, 640, 80, 300
OBJECT_SIZES = {7: (16, 320), 300: (8, 64)}  # objects per image -> the range of their sides, in pixels
OBJECT_COUNTS = {
    "7": [7] * IMAGE_COUNT,
    "1 to 28, mean 7": [1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 6, 8, 11, 15, 20, 28],
    "30": [30] * IMAGE_COUNT,
}


def compare_yolo_criterion():
    """YOLO11's criterion, forward and backward: 16 images, 8,400 anchors and 80 classes"""
    yield "Objects per image", "Original (ms)", "`use_assigner` (ms)", "Speedup", "With `use_loss` (ms)", "Speedup"
    original = make_network(ultralytics.YOLO("yolo11n.yaml"))
    with_assigner = use_assigner(copy.deepcopy(original))
    networks = original, with_assigner, use_loss(copy.deepcopy(with_assigner), "ciou")
    torch.manual_seed(0)
    outputs = make_head_outputs()
    for object_count, (min_size, max_size) in OBJECT_SIZES.items():
        batch = make_batch(original, object_count, image_size=1, image_count=IMAGE_COUNT)
        batch["cls"].random_(CLASS_COUNT)
        batch["bboxes"][:, :2].uniform_(0.05, 0.95)
        batch["bboxes"][:, 2:].uniform_(min_size / IMAGE_SIZE, max_size / IMAGE_SIZE)
        baseline, *times = benchmark_interleaved(
            *(partial(run_criterion, x, batch, outputs) for x in networks), rounds=3
        )
        cells = [cell for seconds in times for cell in (f"{1e3 * seconds:,.0f}", format_ratio(baseline / seconds))]
        yield str(object_count), f"{1e3 * baseline:,.0f}", *cells


def make_head_outputs():
    """Return random outputs of YOLO11's head, whose boxes extend about 2 strides from their anchors."""
    features = [torch.empty(IMAGE_COUNT, 0, IMAGE_SIZE // stride, IMAGE_SIZE // stride) for stride in (8, 16, 32)]
    anchor_count = sum(level.shape[-1] ** 2 for level in features)
    boxes = torch.randn(IMAGE_COUNT, 4, 16, anchor_count) - 0.5 * torch.arange(16)[:, None]
    scores = torch.randn(IMAGE_COUNT, CLASS_COUNT, anchor_count) - 4
    return {"boxes": boxes.flatten(1, 2).requires_grad_(), "scores": scores.requires_grad_(), "feats": features}


def run_criterion(network, batch, outputs):
    torch.autograd.grad(network.loss(batch, outputs)[0].sum(), [outputs["boxes"], outputs["scores"]])


def compare_detr_matching():
    """Hungarian matching of all decoder layers, against transformers: 16 images, 300 queries and 80 classes"""
    from transformers import RTDetrConfig
    from transformers.loss.loss_for_object_detection import HungarianMatcher
    from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher

    yield "Matcher", "Objects per image", "Original (ms)", "`use_assigner` (ms)", "Speedup"
    torch.manual_seed(0)
    cases = ("DETR", HungarianMatcher(1, 5, 2), 6), ("RT-DETR", RTDetrHungarianMatcher(RTDetrConfig()), 7)
    for name, matcher, layer_count in cases:
        shape = IMAGE_COUNT, QUERY_COUNT
        layers = [
            {"logits": torch.randn(*shape, CLASS_COUNT), "pred_boxes": make_normalized_boxes(*shape)}
            for _ in range(layer_count)
        ]
        for label, counts in OBJECT_COUNTS.items():
            targets = [
                {"class_labels": torch.randint(CLASS_COUNT, (count,)), "boxes": make_normalized_boxes(count)}
                for count in counts
            ]
            calls = (partial(function, matcher, layers, targets) for function in (match_each_layer, match_all_layers))
            baseline, seconds = benchmark_interleaved(*calls, rounds=3)
            times = f"{1e3 * baseline:,.0f}", f"{1e3 * seconds:,.1f}"
            yield f"{name}, {layer_count} layers", label, *times, format_ratio(baseline / seconds)


def make_normalized_boxes(*shape):
    return torch.cat([0.1 + 0.8 * torch.rand(*shape, 2), 0.02 + 0.3 * torch.rand(*shape, 2)], -1)


def match_each_layer(matcher, layers, targets):
    return [matcher(layer, targets) for layer in layers]


def match_all_layers(matcher, layers, targets):
    from ioukit.integrations.transformers.matcher import match_layers

    return match_layers(matcher, {"kind": "giou", "fmt": "cxcywh"}, layers, targets)
