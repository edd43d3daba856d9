"""The registered assigners against MMDetection's, on scenes without ties."""

import pickle
from importlib import import_module

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("mmdet")

from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.structures import InstanceData

import ioukit.integrations.mmdet  # noqa: F401  (registers the assigners)
import testing.fixtures.mmdet_models  # noqa: F401  (stubs MMCV's compiled operators)

pytestmark = pytest.mark.usefixtures("eager")

LEVEL_SIZES, STRIDES, IMAGE_SIZE = [256, 64], (8, 16), 128
THRESHOLDS = {"pos_iou_thr": 0.5, "neg_iou_thr": 0.3}
CASES = [
    ("MaxIoUAssigner", THRESHOLDS),
    ("MaxIoUAssigner", THRESHOLDS | {"min_pos_iou": 0.4, "gt_max_assign_all": False, "ignore_iof_thr": 0.3}),
    ("MaxIoUAssigner", THRESHOLDS | {"ignore_iof_thr": 0.2, "ignore_wrt_candidates": False, "gpu_assign_thr": 1}),
    ("MaxIoUAssigner", {"pos_iou_thr": 0.5, "neg_iou_thr": (0.1, 0.4), "match_low_quality": False}),
    ("ATSSAssigner", {"topk": 9}),
    ("ATSSAssigner", {"topk": 5, "ignore_iof_thr": 0.3}),
    ("TaskAlignedAssigner", {"topk": 13}),
    ("SimOTAAssigner", {}),
    ("SimOTAAssigner", {"center_radius": 2.0, "candidate_topk": 6, "iou_weight": 2.0, "cls_weight": 3.0}),
    ("DynamicSoftLabelAssigner", {}),
    ("DynamicSoftLabelAssigner", {"soft_center_radius": 1.0, "topk": 8, "iou_weight": 1.0}),
]


def make_boxes(centers, min_size, max_size):
    sizes = torch.empty_like(centers).uniform_(min_size, max_size)
    return torch.cat([centers - sizes / 2, centers + sizes / 2], 1)


def make_arguments(name, object_count):
    """Return the keyword arguments of the method `assign` of the assigner `name`."""
    axes = [torch.arange(0.0, IMAGE_SIZE, stride) for stride in STRIDES]
    points = torch.cat([torch.cartesian_prod(axis, axis) for axis in axes])
    strides = torch.tensor(STRIDES).repeat_interleave(torch.tensor(LEVEL_SIZES))[:, None].expand(-1, 2)
    takes_points = name in ("SimOTAAssigner", "DynamicSoftLabelAssigner")
    pred = InstanceData(priors=torch.cat([points, strides], 1) if takes_points else make_boxes(points, 20, 50))
    if takes_points or name == "TaskAlignedAssigner":
        pred.bboxes, pred.scores = make_boxes(points, 20, 50), torch.rand(len(points), 4)
    boxes = make_boxes(20 + 88 * torch.rand(object_count + 2, 2), 26, 60)
    arguments = {"num_level_priors": LEVEL_SIZES} if name == "ATSSAssigner" else {}
    return arguments | {
        "pred_instances": pred,
        "gt_instances": InstanceData(bboxes=boxes[2:], labels=torch.randint(4, (object_count,))),
        "gt_instances_ignore": InstanceData(bboxes=boxes[:2]),
    }


def build_assigner(name, **settings):
    import_module("mmdet.models")
    return TASK_UTILS.build({"type": name, **settings})


def assert_same_result(actual, expected):
    assert actual.num_gts == expected.num_gts
    assert_close((actual.gt_inds, actual.labels), (expected.gt_inds, expected.labels))
    assert_close(actual.max_overlaps, expected.max_overlaps.clamp(min=0))
    assert_close(getattr(actual, "assign_metrics", None), getattr(expected, "assign_metrics", None))


@pytest.mark.parametrize("object_count", [0, 1, 8])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_result_equals_the_original(name, settings, object_count):
    arguments = make_arguments(name, object_count)
    expected = build_assigner(name, **settings).assign(**arguments)
    assigner = pickle.loads(pickle.dumps(build_assigner(f"IoUKit{name}", **settings)))
    assert_same_result(assigner.assign(**arguments), expected)
    assert object_count < 8 or (expected.gt_inds > 0).any()


@pytest.mark.parametrize(("name", "settings"), dict(CASES).items())
def test_kind_equals_the_original_with_that_calculator(name, settings):
    arguments, options = make_arguments(name, 8), {"alpha": 0.2, "beta": 0.9}
    calculator = {"type": "IoUKitOverlaps", "kind": "tversky", "targets_first": name == "MaxIoUAssigner", **options}
    expected = build_assigner(name, iou_calculator=calculator, **settings).assign(**arguments)
    arguments["gt_instances"].bboxes = HorizontalBoxes(arguments["gt_instances"].bboxes)
    assigner = build_assigner(f"IoUKit{name}", kind="tversky", kind_options=options, **settings)
    assert_same_result(assigner.assign(**arguments), expected)


def test_dynamic_soft_label_uses_the_centers_of_masks():
    name = "DynamicSoftLabelAssigner"
    arguments = make_arguments(name, 8)
    masks = torch.zeros(8, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.bool)
    for mask, (x, y) in zip(masks, arguments["gt_instances"].bboxes[:, :2].clamp(min=0).long(), strict=True):
        mask[y : y + 12, x : x + 12] = True
    arguments["gt_instances"].masks = masks
    assert_same_result(build_assigner(f"IoUKit{name}").assign(**arguments), build_assigner(name).assign(**arguments))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 0.8}, "alpha"),
        ({"iou_calculator": {}}, "iou_calculator"),
        ({"kind": "kld"}, "kld"),
        ({"fmt": "xywh"}, "fmt"),
    ],
)
def test_unsupported_settings_raise_at_build_time(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_assigner("IoUKitATSSAssigner", topk=9, **settings)
