"""The detector in examples/dense_detector.py."""

import math
import re
import runpy
import sys
from itertools import product

import pytest
import torch
from torchvision.ops import box_convert, box_iou, generalized_box_iou_loss

from examples import dense_detector
from examples.dense_detector import ANCHOR_SIZES, HEADS, STRIDES, AnchorBasedDetector, generate_batch

pytestmark = pytest.mark.usefixtures("eager")

HEIGHT, WIDTH = 48, 80
# The (x, y, stride, w, h) of each anchor, where x and y are its cell's top left corner.
ANCHORS = [
    (x, y, stride, *size)
    for stride, sizes in zip(STRIDES, ANCHOR_SIZES, strict=True)
    for y, x, size in product(range(0, HEIGHT, stride), range(0, WIDTH, stride), sizes)
]


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def sample_targets(count):
    return torch.rand(count, 4) * torch.tensor([WIDTH, HEIGHT, 60, 60]) + torch.tensor([0, 0, 4, 4])


def find_reference_anchor(target):
    center_x, center_y, width, height = target.tolist()

    def compute_size_iou(index):
        x, y, stride, anchor_width, anchor_height = ANCHORS[index]
        intersection = min(width, anchor_width) * min(height, anchor_height)
        is_in_cell = x <= center_x < x + stride and y <= center_y < y + stride
        return is_in_cell * intersection / (width * height + anchor_width * anchor_height - intersection)

    return max(range(len(ANCHORS)), key=compute_size_iou)


def test_zero_outputs_decode_to_the_anchors():
    model = AnchorBasedDetector(2)
    for parameter in model.outputs.parameters():
        torch.nn.init.zeros_(parameter)
    boxes, scores = model(torch.randn(1, 3, HEIGHT, WIDTH))
    assert boxes[0].tolist() == [[x + stride / 2, y + stride / 2, w, h] for x, y, stride, w, h in ANCHORS]
    assert (scores == 0.25).all()


def test_each_target_gets_the_best_anchor_of_its_cell():
    targets = sample_targets(100)
    actual = AnchorBasedDetector(2).assign_anchors(targets, HEIGHT, WIDTH)
    assert actual.tolist() == [find_reference_anchor(target) for target in targets]


def test_center_outside_the_image_gets_the_nearest_cell():
    targets = torch.tensor([[WIDTH, -3, 10, 10], [WIDTH - 1, 1, 10, 10.0]])
    assert AnchorBasedDetector(2).assign_anchors(targets, HEIGHT, WIDTH).tolist() == [27, 27]


def test_anchor_based_losses_equal_a_loop_over_anchors():
    model, images = AnchorBasedDetector(2), torch.randn(2, 3, HEIGHT, WIDTH)
    targets, labels = [sample_targets(4), sample_targets(1)], [torch.tensor([0, 1, 1, 0]), torch.tensor([1])]
    box_loss = score_loss = ignored_count = 0
    for boxes, logits, objects, classes in zip(*model.predict_boxes(images), targets, labels, strict=True):
        positives = [find_reference_anchor(target) for target in objects]
        boxes, objects = (box_convert(shapes, "cxcywh", "xyxy") for shapes in (boxes, objects))
        box_loss += generalized_box_iou_loss(boxes[positives], objects, "sum").item()
        for index, (objectness, *_) in enumerate(logits.sigmoid().tolist()):
            if index in positives:
                score_loss -= math.log(objectness)
            elif box_iou(boxes[[index]], objects).max() > 0.5:
                ignored_count += 1
            else:
                score_loss -= math.log(1 - objectness)
        for scores, label in zip(logits[positives, 1:].sigmoid().tolist(), classes.tolist(), strict=True):
            score_loss -= math.log(scores[label]) + math.log(1 - scores[1 - label])
    assert ignored_count > 0
    actual = model.compute_losses(images, *dense_detector.pad_targets(targets, labels), "giou")
    assert [loss.item() for loss in actual] == pytest.approx([box_loss / 5, score_loss / 5], rel=1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_padding_does_not_affect_the_losses(head):
    model = HEADS[head](3)
    images, targets, labels = generate_batch(4, model.fmt)
    assert (labels < 0).any()
    expected = model.compute_losses(images, targets, labels, "diou")
    targets[labels < 0] = torch.nan
    assert model.compute_losses(images, targets, labels, "diou") == expected


@pytest.mark.parametrize("head", HEADS)
def test_batch_without_objects_has_only_a_score_loss(head):
    model = HEADS[head](3)
    images, targets, labels = generate_batch(2, model.fmt)
    box_loss, score_loss = model.compute_losses(images, targets[:, :0], labels[:, :0], "diou")
    (box_loss + score_loss).backward()
    assert box_loss == 0 < score_loss
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("head", "shape"), [("anchor-based", (2, 225, 4)), ("anchor-free", (2, 75, 4)), ("rotated", (2, 75, 5))]
)
def test_traced_model_returns_shapes_and_class_scores(head, shape):
    model, images = HEADS[head](3).eval(), torch.randn(2, 3, HEIGHT, WIDTH)
    shapes, class_scores = torch.export.export(model, (torch.zeros_like(images),)).module()(images)
    assert (shapes.shape, class_scores.shape) == (shape, (*shape[:2], 3))
    torch.testing.assert_close((shapes, class_scores), model(images))


@pytest.mark.parametrize(
    "head", ["anchor-based", *(pytest.param(name, marks=pytest.mark.slow) for name in ("anchor-free", "rotated"))]
)
def test_script_learns_to_detect_rectangles(head, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dense_detector.py", head, "--steps", "100"])
    runpy.run_path(dense_detector.__file__, run_name="__main__")
    assert float(re.search(r"AP50 ([\d.]+)", capsys.readouterr().out)[1]) > 0.6
