"""Exported `nms` and `postprocess_detections` select what eager does, in ONNX Runtime and at any size."""

from functools import cache, partial

import pytest
import torch
import torchvision

import ioukit
from ioukit.frontend.config import get_call_config
from ioukit.onnx_export.box_nms import find_box_format
from ioukit.onnx_export.formulas import FormulaCall
from testing.generators import make_scattered_shapes
from testing.onnx_models import OnnxModel, assert_matches_eager, corrupt_shapes

slow = partial(pytest.param, marks=pytest.mark.slow)


def make_candidates(fmt, count, dtype=torch.float32):
    """Return shapes, scores with many ties, and labels of which one is frequent."""
    shapes = make_scattered_shapes(fmt, count, dtype=dtype, offset_range=count**0.5 / 3)
    labels = torch.randint(-20, 20, (count,)).clamp(min=-3) * 2**40
    return shapes, (torch.rand(count, dtype=dtype) * 50).round() - 10, labels


@cache
def export_nms(fmt, kind="iou", threshold=0.3, dtype=torch.float32):
    def suppress(shapes, scores, labels):
        return (
            ioukit.nms(shapes, scores, threshold, fmt=fmt, kind=kind, labels=labels),
            ioukit.nms(shapes, scores, threshold, fmt=fmt, kind=kind, max_kept=40),
        )

    return OnnxModel(suppress, *make_candidates(fmt, 5, dtype))


@pytest.mark.parametrize(
    ("fmt", "kind", "threshold", "dtype", "operator"),
    [
        ("xyxy", "iou", 0.3, torch.float32, "NonMaxSuppression"),
        ("cxcywh_rad", "iou", 0.3, torch.float32, "Loop"),
        slow("box3d", "iou", 0.0, torch.float32, "Loop"),
        slow("xyxy", "diou", -0.1, torch.float64, "Loop"),
        slow("cxcywh", "nwd", 0.8, torch.float32, "Loop"),
    ],
)
def test_nms_matches_eager(fmt, kind, threshold, dtype, operator):
    model = export_nms(fmt, kind, threshold, dtype)
    assert model.operators & {"NonMaxSuppression", "Loop"} == {operator}
    for count in 0, 1, 2, 30, 400:
        shapes, scores, labels = make_candidates(fmt, count, dtype)
        assert_matches_eager(model, shapes, scores, labels)
        assert_matches_eager(model, corrupt_shapes(shapes), corrupt_shapes(scores), labels)
    assert_matches_eager(model, shapes, torch.full_like(scores, -torch.inf), labels)
    assert_matches_eager(model, shapes[:1].expand_as(shapes), scores, torch.arange(len(scores)) // 2)


@pytest.mark.parametrize(
    ("options", "threshold", "dtype", "expected"),
    [
        ({}, 0, torch.float32, True),
        ({"inner": 0.7}, 0.5, torch.float32, False),
        ({"n": 9}, 0.5, torch.float32, False),
        ({}, -0.1, torch.float32, False),
        ({}, 0.5, torch.float64, False),
    ],
)
def test_only_plain_iou_becomes_the_operator(options, threshold, dtype, expected):
    config = get_call_config("iou", "ltwh", options)
    call = FormulaCall(config.similarity_without_target_check, config.scalars, dtype, ((4,), (4,)))
    assert (find_box_format(call, [threshold]) is not None) == expected


@pytest.mark.parametrize("scale", [2.0**-66, 1, 2.0**64])
def test_box_nms_matches_torchvision_at_any_scale(scale):
    boxes, _, labels = make_candidates("xyxy", 300)
    scores, labels = torch.rand(300), labels.unique(return_inverse=True)[1]
    expected = torchvision.ops.batched_nms(boxes.double(), scores.double(), labels, 0.3)
    assert export_nms("xyxy", "iou", 0.3, torch.float32)(boxes * scale, scores, labels)[0].tolist() == expected.tolist()


@pytest.mark.parametrize("fmt", ["xyxy", "cxcywh_rad"])
def test_suppressed_shapes_do_not_suppress(fmt):
    """Each box of a chain that is longer than the loop's window overlaps only its neighbors enough."""
    boxes = torch.arange(300.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 3, 1])
    inputs = ioukit.convert(boxes, "xyxy", fmt), -torch.arange(300.0), torch.zeros(300, dtype=torch.int64)
    kept, first_kept = export_nms(fmt, "iou", 0.3, torch.float32)(*inputs)
    assert kept.tolist() == [*range(0, 300, 2)]
    assert first_kept.tolist() == [*range(0, 80, 2)]


@pytest.mark.slow
def test_float_labels_and_exact_thresholds():
    """The IoUs are 1/2 and 1/10, whose float32 value exceeds the float64 0.1."""

    def suppress(rows):
        return [ioukit.nms(rows[:, :4], rows[:, 4], threshold, labels=rows[:, 5]) for threshold in (0.5, 0.1)]

    labels = torch.tensor([0.0, -0.0, 0, 0.5, torch.nan, torch.nan, torch.inf])
    rows = torch.tensor([[0.0, 0, 1, height, 1, 0] for height in (10, 5, 1, 10, 10, 10, 10)])
    rows[:, 5] = labels
    model = OnnxModel(suppress, rows[:3])
    assert [x.tolist() for x in model(rows)] == [[0, 1, 2, 3, 4, 6], [0, 3, 4, 6]]
    assert_matches_eager(model, rows)
    assert_matches_eager(model, rows[:0])


@pytest.mark.parametrize(
    ("fmt", "is_per_class", "options"),
    [
        ("cxcywh", False, {"max_candidates": 200}),
        slow("xyxy", True, {"iou_threshold": [0.1, 0.5, 0.1], "score_threshold": [0.3, 0.9, 0.6]}),
        slow("cxcywh_deg", True, {"iou_threshold": [0.1, 0.5, 0.1], "multi_label": False, "max_candidates": 100}),
        slow("box3d", False, {"class_agnostic": True, "multi_label": False, "score_threshold": [0.3, 0.9, 0.6]}),
    ],
)
def test_postprocessing_matches_eager(fmt, is_per_class, options):
    def make_inputs(image_count, anchor_count):
        shapes = make_scattered_shapes(fmt, image_count, anchor_count, *[3] * is_per_class, offset_range=8)
        scores = (torch.rand(image_count, anchor_count, 3) * 10).round() / 10
        scores[1:2] = 0  # an image without candidates
        return shapes, scores

    options = {"iou_threshold": 0.3, "score_threshold": 0.6, "max_detections": 60} | options
    model = OnnxModel(partial(ioukit.postprocess_detections, fmt=fmt, **options), *make_inputs(2, 5), dynamic_rank=2)
    assert ("Loop" in model.operators) == (fmt in ("cxcywh_deg", "box3d"))
    for sizes in (0, 4), (1, 1), (2, 20), (3, 200), (2, 0):
        shapes, scores = make_inputs(*sizes)
        assert_matches_eager(model, shapes, scores, rtol=0, atol=0)
        assert_matches_eager(model, corrupt_shapes(shapes), corrupt_shapes(scores), rtol=0, atol=0)
        assert_matches_eager(model, shapes, scores * 0, rtol=0, atol=0)
