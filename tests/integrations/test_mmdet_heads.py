"""IoUKitLoss and the assigners against the built-in ones, in the heads of MMDetection and MMRotate."""

import copy
import functools
from importlib import import_module

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

for package in "mmdet", "mmrotate":
    pytest.importorskip(package)

from mmengine import DefaultScope, MessageHub  # noqa: E402
from mmengine.hub import get_config  # noqa: E402
from mmengine.registry import MODELS  # noqa: E402

from ioukit.integrations.mmdet import IoUKitLoss, IoUKitOverlaps  # noqa: E402
from testing.fixtures.mmdet_models import make_batch  # noqa: E402

pytestmark = pytest.mark.usefixtures("eager")

IMAGE_SIZE, CHANNELS = 128, 32
FPN_STRIDES = 8, 16, 32, 64, 128
# The config of each dense head, and the strides of its feature maps.
HEADS = {
    "atss": ("mmdet::atss/atss_r50_fpn_1x_coco.py", FPN_STRIDES),
    "autoassign": ("mmdet::autoassign/autoassign_r50-caffe_fpn_1x_coco.py", FPN_STRIDES),
    "centernet": ("mmdet::centernet/centernet-update_r50-caffe_fpn_ms-1x_coco.py", FPN_STRIDES),
    "ddod": ("mmdet::ddod/ddod_r50_fpn_1x_coco.py", FPN_STRIDES),
    "fcos": ("mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", FPN_STRIDES),
    "fsaf": ("mmdet::fsaf/fsaf_r50_fpn_1x_coco.py", FPN_STRIDES),
    "gfl": ("mmdet::gfl/gfl_r50_fpn_1x_coco.py", FPN_STRIDES),
    "rtmdet": ("mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py", FPN_STRIDES[:3]),
    "tood": ("mmdet::tood/tood_r50_fpn_1x_coco.py", FPN_STRIDES),
    "yolof": ("mmdet::yolof/yolof_r50-c5_8xb8-1x_coco.py", (32,)),
    "yolox": ("mmdet::yolox/yolox_s_8xb8-300e_coco.py", FPN_STRIDES[:3]),
    "rpn": ("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", (4, 8, 16, 32, 64)),
    "rotated_atss": ("mmrotate::rotated_atss/rotated-atss-le90_r50_fpn_1x_dota.py", FPN_STRIDES),
    "rotated_fcos": ("mmrotate::rotated_fcos/rotated-fcos-le90_r50_fpn_1x_dota.py", FPN_STRIDES),
    "rotated_rtmdet": ("mmrotate::rotated_rtmdet/rotated_rtmdet_l-3x-dota.py", FPN_STRIDES[:3]),
}


@functools.cache
def load_model_config(name):
    return get_config(HEADS[name][0]).model


def get_head_config(name):
    model = load_model_config(name)
    head, train_cfg = (
        (model.rpn_head, model.train_cfg.rpn) if name == "rpn" else (model.bbox_head, model.get("train_cfg"))
    )
    head = {**head, "train_cfg": train_cfg, "in_channels": CHANNELS, "feat_channels": CHANNELS}
    if name.startswith("rotated") and train_cfg:  # the built-in calculator needs a compiled MMCV
        train_cfg.assigner.iou_calculator = {"type": IoUKitOverlaps, "fmt": "cxcywh_rad"}
    if name.endswith("rtmdet"):
        head["norm_cfg"] = {"type": "BN"}
    extra_settings = {"rpn": {"reg_decoded_bbox": True, "num_classes": 1}, "ddod": {"use_dcn": False}}
    return head | extra_settings.get(name, {})


def build_head(name, loss_config, **changes):
    scope = HEADS[name][0].partition("::")[0]
    import_module(f"{scope}.models")
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(scope):
        return MODELS.build(get_head_config(name) | {"loss_bbox": loss_config} | changes)


def compute_losses(name, head):
    """Return the loss terms of `head`, and the feature maps that they depend on."""
    if name == "tood":
        head.deform_sampling = lambda features, offsets: features  # it needs a compiled MMCV
        MessageHub.get_current_instance().update_info("epoch", 0)
    if name.endswith("fcos"):  # its untrained boxes are empty, where the built-in loss depends on an epsilon
        torch.nn.init.constant_(head.conv_reg.bias, 2)
    sizes = [IMAGE_SIZE // stride for stride in HEADS[name][1]]
    features = [torch.randn(2, CHANNELS, size, size, requires_grad=True) for size in sizes]
    return head.loss(features, make_batch(name.startswith("rotated"), image_size=IMAGE_SIZE)[1]), features


def compute_box_loss(name, loss_config):
    """Return the box term and its gradient with respect to the feature maps."""
    losses, features = compute_losses(name, build_head(name, loss_config))
    (term,) = (value for key, value in losses.items() if key in ("loss_bbox", "loss_rpn_bbox", "loss_pos"))
    loss = sum(term) if isinstance(term, list) else term
    return loss, torch.cat([x.flatten() for x in torch.autograd.grad(loss, features, materialize_grads=True)])


@pytest.mark.parametrize("name", HEADS)
def test_default_settings_match_builtin_loss(name):
    """The built-in loss gets the reduction from the head's config, while IoUKitLoss must infer it."""
    reduction = get_head_config(name)["loss_bbox"].get("reduction", "mean")
    if name.startswith("rotated"):
        reference_config, options = {"type": "GDLoss", "loss_type": "gwd"}, {"kind": "gwd", "fmt": "cxcywh_rad"}
    else:
        reference_config, options = {"type": "IoULoss", "mode": "linear"}, {"kind": "iou"}
    expected, expected_gradient = compute_box_loss(name, reference_config | {"reduction": reduction, "loss_weight": 2})
    loss, gradient = compute_box_loss(name, {"type": "mmdet.IoUKitLoss", "loss_weight": 2, **options})
    assert expected_gradient.norm() > 0
    assert_close(loss, expected, rtol=1e-4, atol=0)
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@pytest.mark.parametrize("name", ["rpn", "atss", "gfl", "tood", "yolox", "rtmdet", "rotated_rtmdet"])
def test_assigner_gives_the_builtin_losses_and_gradients(name):
    """Only the assigner's `type` changes, and for rotated boxes `fmt` replaces `iou_calculator`."""
    config, results = get_head_config(name), []
    train_cfg = copy.deepcopy(config["train_cfg"])
    train_cfg.assigner.type = f"mmdet.IoUKit{train_cfg.assigner.type.removeprefix('mmdet.')}"
    loss_config = config["loss_bbox"]
    if name.startswith("rotated"):
        train_cfg.assigner.fmt = train_cfg.assigner.pop("iou_calculator")["fmt"]
        loss_config = {"type": "GDLoss", "loss_type": "gwd"}
    for changes in {}, {"train_cfg": train_cfg}:
        head = build_head(name, loss_config, **changes)
        if name == "tood":
            head.initial_epoch = 0  # until then it uses its `initial_assigner`
        if name.endswith("rtmdet"):
            for layer in head.rtm_reg:
                torch.nn.init.constant_(layer.bias, 1)  # avoids empty boxes, whose IoUs tie
        losses, features = compute_losses(name, head)
        results.append((losses, torch.autograd.grad(sum(tree_leaves(losses)), features, materialize_grads=True)))
    assert_close(*results, rtol=1e-4, atol=1e-6)


def test_roi_head_matches_builtin_loss():
    """Starts from the head's predictions, since RoIAlign needs a compiled MMCV."""
    import_module("mmdet.models")
    config = load_model_config("rpn").roi_head.bbox_head.to_dict() | {"in_channels": 1, "reg_decoded_bbox": True}
    targets = make_batch(is_rotated=False, object_count=6)[1][0].gt_instances.bboxes
    rois, labels = torch.cat([torch.zeros(6, 1), targets + 3], 1), torch.tensor([0, 5, 80, 2, 80, 80])
    deltas, weights = torch.randn(6, 320, requires_grad=True), (labels < 80).float()[:, None].expand(-1, 4)
    results = []
    for loss_config in {"type": "GIoULoss"}, {"type": "IoUKitLoss", "kind": "giou"}:
        with DefaultScope.overwrite_default_scope("mmdet"):
            head = MODELS.build(config | {"loss_bbox": loss_config})
        loss = head.loss(None, deltas, rois, labels, None, targets, weights)["loss_bbox"]
        results.append((loss, *torch.autograd.grad(loss, deltas)))
    assert results[0][0] > 0
    assert_close(*results)


@pytest.mark.parametrize(("name", "required"), [("yolox", "sum"), ("fsaf", "none")])
def test_reduction_that_contradicts_the_head_raises(name, required):
    config = {"type": IoUKitLoss, "kind": "giou"}
    assert build_head(name, config | {"reduction": required}).loss_bbox.reduction == required
    with pytest.raises(ValueError, match=f"reduction must be '{required}' or omitted; got 'mean'"):
        build_head(name, config | {"reduction": "mean"})


@pytest.mark.parametrize("name", ["gfl", "tood"])
def test_nwd_requires_a_constant_in_stride_units(name):
    config = {"type": IoUKitLoss, "kind": "nwd"}
    assert compute_box_loss(name, config | {"constant": 2})[0] > 0
    with pytest.raises(ValueError, match="default constant is in pixels"):
        build_head(name, config)
