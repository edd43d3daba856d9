"""A kind's or a format's name from another library raises an error that leads to the equivalent here."""

import pytest
import torch

import ioukit

BOX, ROTATED_BOX = [0, 0, 2, 1], [0, 0, 2, 1, 0.3]
RIOU_MESSAGE = "'riou' is Rectified IoU, not the rotated IoU, which is 'iou' with a rotated fmt"


@pytest.mark.parametrize("fmt", ["xyxyxyxy", "XYXYXYXY"])
def test_xyxyxyxy_suggests_polygon_and_reshape(fmt, eager):
    boxes = torch.tensor([[0.0, 0, 2, 0, 2, 1, 0, 1]])
    with pytest.raises(ValueError, match=r"Use 'polygon'.*boxes\.reshape\(-1, 4, 2\)"):
        ioukit.iou(boxes, boxes, fmt=fmt)
    assert ioukit.iou(boxes.reshape(-1, 4, 2), boxes.reshape(-1, 4, 2), fmt="polygon") == 1


@pytest.mark.parametrize("kind", ["wiou", "WIoU", "Wise-IoU", "wise_iou"])
def test_wiou_suggests_v3(kind):
    with pytest.raises(ValueError, match=f"unknown kind '{kind}'. Use 'wiou-v3'"):
        ioukit.IoULoss(kind)


@pytest.mark.parametrize(
    ("kind", "base_kind", "arguments"),
    [
        ("inner-ciou", "ciou", "inner=0.7"),
        ("Inner_SIoU", "siou", "inner=0.7"),
        ("inner-iou", "iou", "inner=0.7"),
        ("inner-shape-iou", "shape-iou", "inner=0.7"),
        ("inner-wiou", "wiou-v3", "inner=0.7"),
        ("focaler", "iou", "focaler=True"),
        ("focaler-giou", "giou", "focaler=True"),
        ("focaler-inner-eiou", "eiou", "inner=0.7, focaler=True"),
    ],
)
def test_modifier_prefix_suggests_base_kind_with_option(kind, base_kind, arguments):
    with pytest.raises(ValueError, match=f"use '{base_kind}' with, for example, {arguments}$"):
        ioukit.IoULoss(kind)


@pytest.mark.parametrize("kind", ["inner-mgiou", "focaler-unknown"])
def test_modifier_is_not_suggested_without_a_base_kind_that_has_it(kind):
    with pytest.raises(ValueError, match=f"unknown kind '{kind}'.*Choose from"):
        ioukit.IoULoss(kind)


@pytest.mark.parametrize("kind", ["rotated-iou", "skew-iou", "SkewIoU", "box_iou_rotated", "obb-iou", "r-iou"])
def test_rotated_iou_names_suggest_iou_with_rotated_format(kind):
    with pytest.raises(ValueError, match=RIOU_MESSAGE):
        ioukit.iou(ROTATED_BOX, ROTATED_BOX, kind, fmt="cxcywh_rad")


def test_riou_on_unsupported_format_is_explained():
    with pytest.raises(ValueError, match=f"'riou' is not defined for 'ellipse'.*{RIOU_MESSAGE}"):
        ioukit.iou(ROTATED_BOX, ROTATED_BOX, "riou", fmt="ellipse")


def test_riou_on_rotated_boxes_is_rectified_iou(eager):
    rotated = ioukit.iou([0, 0, 2, 1, 0.3], [0, 0, 4, 1, 0.3], "riou", fmt="cxcywh_rad")
    assert rotated == pytest.approx(ioukit.iou([0, 0, 2, 1], [0, 0, 4, 1], "riou"))
    assert rotated != pytest.approx(0.5)


@pytest.mark.parametrize("kind", ["wiou", "inner-ciou", "rotated-iou"])
def test_custom_kind_takes_precedence_over_hint(kind, eager):
    ioukit.register_kind(kind, curve=torch.sqrt)
    assert ioukit.iou(BOX, BOX, kind.upper()) == 1
