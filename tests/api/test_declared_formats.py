"""Every function reads the format of torchvision's BoundingBoxes."""

import pickle

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_convert
from torchvision.tv_tensors import BoundingBoxes

import ioukit
from testing.generators import make_boxes

pytestmark = pytest.mark.usefixtures("eager")

SCORES = torch.linspace(0.1, 0.9, 6)
ROTATED_FORMATS = "CXCYWHR", "XYWHR", "XYXYXYXY"


def wrap_boxes(tensor, name):
    return BoundingBoxes(tensor, format=name, canvas_size=(100, 100))


def make_declared_boxes(name):
    """Return two `BoundingBoxes` in torchvision's format `name`, the same boxes as plain tensors, and their `fmt`."""
    source, fmt = ("cxcywhr", "cxcywh_deg_ccw") if name in ROTATED_FORMATS else ("xyxy", "xyxy")
    pair = make_boxes(fmt, 2, 6, dtype=torch.float64)
    pair[1] = pair[0] + 0.1 * torch.rand_like(pair[0])
    return [wrap_boxes(box_convert(boxes, source, name.lower()), name) for boxes in pair], pair, fmt


def compute_average_precision(a, b, **options):
    labels = [0] * len(a)
    predictions, targets = [{"boxes": a, "scores": SCORES, "labels": labels}], [{"boxes": b, "labels": labels}]
    return ioukit.average_precision(predictions, targets, **options).ap


CALLS = {
    "iou": ioukit.iou,
    "pairwise_iou": ioukit.pairwise_iou,
    "best_match": ioukit.best_match,
    "iou_loss": lambda a, b, **options: ioukit.iou_loss(a, b, "iou", **options),
    "IoULoss": lambda a, b, **options: ioukit.IoULoss("iou", **options)(a, b),
    "nms": lambda a, _, **options: ioukit.nms(a, SCORES, 0.1, **options),
    "soft_nms": lambda a, _, **options: ioukit.soft_nms(a, SCORES, **options),
    "optimal_match": ioukit.optimal_match,
    "greedy_match": lambda a, b, **options: ioukit.greedy_match(a, b, SCORES, 0.9, **options),
    "collision_loss": lambda a, _, **options: ioukit.collision_loss(a, **options),
    "convert": lambda a, _, fmt=None: ioukit.convert(a, fmt, "polygon").mean(1),
    "average_precision": compute_average_precision,
}


@pytest.mark.parametrize("name", ["XYXY", "XYWH", "CXCYWH", *ROTATED_FORMATS])
@pytest.mark.parametrize("call", CALLS)
def test_declared_format_is_read(call, name):
    declared, plain, fmt = make_declared_boxes(name)
    assert_close(CALLS[call](*declared), CALLS[call](*plain, fmt=fmt))


@pytest.mark.parametrize("call", CALLS)
def test_explicit_format_must_agree(call):
    declared, plain, _ = make_declared_boxes("XYWH")
    assert_close(CALLS[call](*declared, fmt="LTWH"), CALLS[call](*plain))
    with pytest.raises(ValueError, match="'xyxy' contradicts boxes that declare the format XYWH"):
        CALLS[call](*declared, fmt="xyxy")


def test_integer_boxes_run_on_the_cpu_kernel():
    with ioukit.backend("numba"):
        actual = ioukit.iou(wrap_boxes([[10, 10, 20, 20]], "XYWH"), wrap_boxes([[15, 15, 20, 20]], "XYWH"))
    assert type(actual) is torch.Tensor
    assert actual.item() == pytest.approx(225 / 575)


@pytest.mark.parametrize("names", [("XYWH", "CXCYWH"), ("XYXY", "XYWH"), ("XYWHR", "XYXYXYXY"), ("CXCYWHR", "XYWHR")])
def test_each_argument_is_read_in_its_declared_format(names):
    (a, b), plain, fmt = make_declared_boxes(names[0])
    b = wrap_boxes(box_convert(b.as_subclass(torch.Tensor), names[0].lower(), names[1].lower()), names[1])
    assert_close(ioukit.pairwise_iou(a, b), ioukit.pairwise_iou(*plain, fmt=fmt))


def test_plain_tensor_with_non_xyxy_boxes_requires_fmt():
    (a, b), plain, _ = make_declared_boxes("XYWH")
    pred = a.as_subclass(torch.Tensor).requires_grad_()
    with pytest.raises(ValueError, match=r"the others declare none.*fmt='ltwh'"):
        ioukit.iou(pred, b)
    assert_close(ioukit.iou(pred, b, fmt="ltwh"), ioukit.iou(*plain))
    assert_close(ioukit.iou(plain[0], wrap_boxes(plain[1], "XYXY")), ioukit.iou(*plain))
    assert ioukit.pairwise_iou([], b).shape == (0, 6)


def test_gradient_reaches_declared_boxes():
    (a, b), *_ = make_declared_boxes("XYWH")
    pred = a.as_subclass(torch.Tensor).clone().requires_grad_()
    ioukit.iou_loss(a.requires_grad_(), b, "giou").backward()
    ioukit.iou_loss(pred, b, "giou", fmt="ltwh").backward()
    assert_close(a.grad, pred.grad)


def test_format_is_read_under_compile():
    declared, plain, _ = make_declared_boxes("XYWH")
    assert_close(torch.compile(ioukit.iou, backend="eager", fullgraph=True)(*declared), ioukit.iou(*plain))


def test_format_is_read_under_function_transforms():
    declared, plain, _ = make_declared_boxes("XYWH")
    assert_close(torch.vmap(ioukit.iou)(*declared), ioukit.iou(*plain))
    assert_close(torch.func.grad_and_value(CALLS["iou_loss"])(*declared)[1], CALLS["iou_loss"](*plain))


def test_module_accepts_a_kind_for_rotated_boxes_without_fmt():
    declared, plain, fmt = make_declared_boxes("XYWHR")
    assert_close(ioukit.IoULoss("probiou")(*declared), ioukit.iou_loss(*plain, "probiou", fmt=fmt))
    with pytest.raises(ValueError, match="'probiou' is not defined for 'xyxy'"):
        ioukit.IoULoss("probiou")(*make_declared_boxes("XYXY")[1])


def test_accumulator_accepts_batches_in_different_axis_aligned_formats():
    (_, target), plain, _ = make_declared_boxes("XYWH")
    metric, labels = ioukit.AveragePrecision(), [0] * 6
    metric.update([{"boxes": [], "scores": [], "labels": []}], [{"boxes": target, "labels": labels}])
    for detections in wrap_boxes(plain[1], "XYXY"), target:
        metric.update(
            [{"boxes": detections, "scores": SCORES, "labels": labels}], [{"boxes": target, "labels": labels}]
        )
    assert metric.compute().ar == pytest.approx(2 / 3)


def test_mixed_families_and_lists_of_bounding_boxes_raise():
    (axis_aligned, _), *_ = make_declared_boxes("XYWH")
    with pytest.raises(ValueError, match="all must be axis-aligned"):
        ioukit.iou(axis_aligned, make_declared_boxes("CXCYWHR")[0][0])
    with pytest.raises(TypeError, match="list of BoundingBoxes would lose their format XYWH"):
        ioukit.pairwise_iou([axis_aligned], [axis_aligned])


def test_accumulator_takes_its_format_from_the_first_boxes():
    metric, empty = ioukit.AveragePrecision(), [{"boxes": [], "scores": [], "labels": []}]

    def add_image(name):
        image = [{"boxes": make_declared_boxes(name)[0][0], "scores": SCORES, "labels": [0] * 6}]
        metric.update(image, image)

    metric.update(empty, empty)
    add_image("XYXYXYXY")
    metric.update(empty, empty)
    with pytest.raises(ValueError, match="shapes in 'xyxy' with those in 'polygon'"):
        add_image("XYWH")
    scores = pickle.loads(pickle.dumps(metric)).compute()
    assert (scores.ap, scores.objects) == (1, 6)
