"""The registered loss, cost and calculator, in the detectors of MMDetection and MMRotate."""

import copy
import datetime
from importlib import import_module

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

import ioukit
from ioukit.integrations import use_loss
from testing.generators import make_boxes
from testing.processes import run_python

for package in "mmdet", "mmrotate":
    pytest.importorskip(package)

from mmengine.structures import InstanceData  # noqa: E402

from ioukit.integrations.mmdet import IoUKitCost, IoUKitLoss, IoUKitOverlaps  # noqa: E402
from testing.fixtures.mmdet_models import (  # noqa: E402
    AXIS_ALIGNED_CONFIG,
    ROTATED_CONFIG,
    build_model,
    make_batch,
    make_override,
)

pytestmark = pytest.mark.usefixtures("eager")

NARROW_BACKBONE = {"backbone.depth": 18, "backbone.base_channels": 8, "backbone.init_cfg": None}
SMALL_RETINANET = NARROW_BACKBONE | {
    "neck.in_channels": [8, 16, 32, 64],
    "neck.out_channels": 32,
    "bbox_head.in_channels": 32,
    "bbox_head.feat_channels": 32,
    "bbox_head.stacked_convs": 1,
}
WITH_EXAMPLE_CONFIGS = pytest.mark.parametrize(
    "path", [AXIS_ALIGNED_CONFIG, ROTATED_CONFIG], ids=["axis_aligned", "rotated"]
)


def build_small_model(path, changes=None):
    torch.manual_seed(0)
    model = build_model(path, SMALL_RETINANET | (changes or {}))
    model.bbox_head.init_weights()
    return model


def make_loss_config(kind, **settings):
    return make_override("mmdet.IoUKitLoss", kind=kind, **settings)


def write_derived_config(base_config, directory):
    path = directory / "config.py"
    path.write_text(f"_base_ = {base_config!r}")
    return path


def run_step(model, batch):
    """Return the loss terms and the flattened gradient of all parameters."""
    model.zero_grad()
    total, terms = model.parse_losses(model.loss(*batch))
    total.backward()
    gradient = torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
    return {name: term.detach() for name, term in terms.items()}, gradient


def assert_same_loss_and_gradient(model, reference, batch):
    (terms, gradient), (expected, expected_gradient) = run_step(model, batch), run_step(reference, batch)
    assert expected["loss_bbox"] > 0
    assert_close(terms, expected, rtol=1e-4, atol=0)
    assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


def test_retinanet_matches_builtin_loss_and_gradients():
    reference_changes = {
        "bbox_head.loss_bbox": make_override("GIoULoss", loss_weight=2),
        "train_cfg.assigner.iou_calculator": make_override("BboxOverlaps2D"),
    }
    model = build_small_model(AXIS_ALIGNED_CONFIG, {"bbox_head.loss_bbox": make_loss_config("giou", loss_weight=2)})
    reference = build_small_model(AXIS_ALIGNED_CONFIG, reference_changes)
    assert_same_loss_and_gradient(model, reference, make_batch(is_rotated=False))


def test_rotated_retinanet_matches_builtin_loss_and_gradients():
    reference = build_small_model(ROTATED_CONFIG, {"bbox_head.loss_bbox": make_override("GDLoss", loss_type="gwd")})
    model = build_small_model(ROTATED_CONFIG, {"bbox_head.loss_bbox": make_loss_config("gwd", fmt="cxcywh_rad")})
    assert_same_loss_and_gradient(model, reference, make_batch(is_rotated=True))


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("atss/atss_r50_fpn_1x_coco.py", make_loss_config("giou", loss_weight=2)),
        ("fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", make_loss_config("iou", mode="log")),
    ],
    ids=["atss", "fcos"],
)
def test_heads_that_pass_only_positives_match_builtin_loss(name, loss, tmp_path):
    path, batch = write_derived_config(f"mmdet::{name}", tmp_path), make_batch(is_rotated=False)
    reference, model = build_small_model(path), build_small_model(path, {"bbox_head.loss_bbox": loss})
    if "fcos" in name:  # its untrained boxes are empty, where the reference's logarithm depends on an epsilon
        for head in reference.bbox_head, model.bbox_head:
            torch.nn.init.constant_(head.conv_reg.bias, 2)
    assert_same_loss_and_gradient(model, reference, batch)


def test_detr_matches_builtin_loss_and_gradients(tmp_path):
    path = write_derived_config("mmdet::detr/detr_r50_8xb2-150e_coco.py", tmp_path)
    small_detr = NARROW_BACKBONE | {"neck.in_channels": [64], "encoder.num_layers": 1, "decoder.num_layers": 2}
    other_costs = {"type": "ClassificationCost"}, {"type": "BBoxL1Cost", "weight": 5, "box_format": "xywh"}
    changes = {
        "bbox_head.loss_iou": make_loss_config("giou", loss_weight=2),
        "train_cfg.assigner.match_costs": [*other_costs, {"type": "mmdet.IoUKitCost", "kind": "giou", "weight": 2}],
    }
    reference = build_model(path, small_detr).eval()  # disables dropout
    model = build_model(path, small_detr | changes).eval()
    model.load_state_dict(reference.state_dict())
    assert isinstance(model.bbox_head.assigner.match_costs[2], IoUKitCost)
    assert_same_loss_and_gradient(model, reference, make_batch(is_rotated=False))


@WITH_EXAMPLE_CONFIGS
def test_example_configs_change_the_loss_and_training_reduces_it(path):
    model, batch = build_small_model(path), make_batch(path == ROTATED_CONFIG)
    fmt = model.bbox_head.loss_bbox.loss.criterion.fmt
    iou_model = build_small_model(path, {"bbox_head.loss_bbox": make_loss_config("iou", fmt=fmt)})
    optimizer, losses = torch.optim.Adam(model.bbox_head.parameters(), 1e-3), []
    for _ in range(6):
        losses.append(run_step(model, batch)[0]["loss_bbox"])
        optimizer.step()
    assert not losses[0].isclose(run_step(iou_model, batch)[0]["loss_bbox"], rtol=0.05)
    assert losses[-1] < 0.95 * losses[0]


@WITH_EXAMPLE_CONFIGS
def test_batch_without_objects_gives_zero_box_loss_and_gradient(path):
    model = build_small_model(path)
    terms, gradient = run_step(model, make_batch(path == ROTATED_CONFIG, object_count=0))
    assert terms["loss_bbox"] == 0
    assert gradient.isfinite().all()
    assert not model.bbox_head.retina_reg.weight.grad.any()  # zero and not None, as DDP requires


@WITH_EXAMPLE_CONFIGS
def test_autocast_approximates_float32(path):
    model, batch = build_small_model(path), make_batch(path == ROTATED_CONFIG)
    float32_terms = run_step(model, batch)[0]
    with torch.autocast("cpu", torch.bfloat16):
        terms, gradient = run_step(model, batch)
    assert_close(terms["loss_bbox"], float32_terms["loss_bbox"], rtol=0.05, atol=0)
    assert gradient.isfinite().all()


@WITH_EXAMPLE_CONFIGS
def test_head_that_passes_encoded_offsets_raises(path):
    with pytest.raises(ValueError, match="reg_decoded_bbox=True"):
        build_small_model(path, {"bbox_head.reg_decoded_bbox": False}).loss(*make_batch(path == ROTATED_CONFIG))


@pytest.mark.parametrize("key", ["bbox_head.loss_bbox", "train_cfg.assigner.iou_calculator"])
def test_rotated_boxes_with_axis_aligned_fmt_raise(key):
    with pytest.raises(ValueError, match="cxcywh_rad"):
        build_small_model(ROTATED_CONFIG, {f"{key}.fmt": "xyxy"}).loss(*make_batch(is_rotated=True))


@pytest.mark.parametrize("component_class", [IoUKitLoss, IoUKitCost, IoUKitOverlaps])
@pytest.mark.parametrize(
    ("settings", "message"), [({"kind": "kld"}, "kld"), ({"fmt": "cxcywh"}, "fmt must be"), ({"nn": 1}, "nn")]
)
def test_invalid_settings_raise_at_build_time(component_class, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        component_class(**{"kind": "iou"} | settings)


def test_use_loss_error_refers_to_the_config():
    with pytest.raises(TypeError, match="from their config"):
        use_loss(build_small_model(AXIS_ALIGNED_CONFIG), "giou")


@pytest.mark.parametrize("weight_shape", [None, (6,), (6, 4)])
@pytest.mark.parametrize(
    ("reduction", "avg_factor"),
    [("mean", None), ("mean", 3), ("mean", torch.tensor(2.5)), ("sum", None), ("none", None), ("none", 3)],
)
def test_weights_and_reductions_match_builtin_loss(reduction, avg_factor, weight_shape):
    pred, target = make_boxes("xyxy", 2, 6)
    weight = weight_shape and torch.rand(weight_shape).index_fill(0, torch.tensor([1, 4]), 0)
    expected = import_module("mmdet.models").GIoULoss(loss_weight=2)(pred, target, weight, avg_factor, reduction)
    assert_close(IoUKitLoss("giou", loss_weight=2)(pred, target, weight, avg_factor, reduction), expected)
    assert_close(IoUKitLoss("giou", loss_weight=2, reduction=reduction)(pred, target, weight, avg_factor), expected)


@pytest.mark.parametrize(("reduction", "message"), [("sum", "avg_factor"), ("max", "reduction must be")])
def test_invalid_reductions_raise(reduction, message):
    with pytest.raises(ValueError, match=message):
        IoUKitLoss("giou", reduction=reduction)(*make_boxes("xyxy", 2, 6), avg_factor=2)


def test_focal_eiou_ignores_negatives():
    target = make_boxes("xyxy", 6)
    pred, weight = target + 0.1, (torch.arange(6) < 2).float()
    expected = ioukit.iou_loss(pred[:2], target[:2], "focal-eiou")
    pred[2:] = torch.nan
    assert_close(IoUKitLoss("focal-eiou")(pred, target, weight, avg_factor=2), expected)


@pytest.mark.parametrize("mode", ["iou", "iof", "giou"])
@pytest.mark.parametrize("is_aligned", [False, True])
def test_calculator_matches_builtin_calculator(mode, is_aligned):
    a, b = map(import_module("mmdet.structures.bbox").HorizontalBoxes, make_boxes("xyxy", 2, 6))
    reference = import_module("mmdet.models.task_modules").BboxOverlaps2D()
    assert_close(IoUKitOverlaps()(a, b, mode, is_aligned), reference(a, b, mode, is_aligned))


def test_calculator_kind_replaces_only_iou_mode_and_is_nonnegative():
    a, b = torch.tensor([[0.0, 0, 2, 2]], requires_grad=True), torch.tensor([[0.0, 0, 2, 8], [9, 9, 10, 10]])
    calculator = IoUKitOverlaps("n-giou", n=1)
    assert_close(calculator(a, b), torch.tensor([[0.4, 0]]))
    assert_close(calculator(a, b, "iof"), torch.tensor([[1.0, 0]]))
    calculator(a, b).sum().backward()
    assert a.grad.any()


def test_angle_convention_matches_mmrotate():
    a, b = (sample.gt_instances.bboxes for sample in make_batch(is_rotated=True, object_count=5)[1])
    expected = ioukit.pairwise_iou(*(x.convert_to("qbox").vertices for x in (a, b)), fmt="polygon")
    assert_close(IoUKitOverlaps(fmt="cxcywh_rad")(a, b), expected)


def assign_max_iou(calculator, anchors, targets):
    """Return each anchor's 1-based ground-truth index, or 0 for a negative, with RetinaNet's thresholds."""
    assigner = import_module("mmdet.models.task_modules").MaxIoUAssigner(
        0.5, 0.4, min_pos_iou=0, iou_calculator=calculator
    )
    instances = InstanceData(bboxes=targets, labels=torch.zeros(len(targets), dtype=torch.long))
    return assigner.assign(InstanceData(priors=anchors), instances).gt_inds.tolist()


def test_target_with_only_negative_similarities_gets_only_its_best_anchor():
    anchors = torch.tensor([[0.0, 0, 32, 32]]) + 32 * torch.arange(3)[:, None]
    target = torch.tensor([[34.0, 34, 36, 36]])
    assert ioukit.pairwise_iou(anchors, target, "diou").max() < 0
    assert assign_max_iou({"type": IoUKitOverlaps, "kind": "diou"}, anchors, target) == [0, 1, 0]


def test_asymmetric_kind_requires_targets_first():
    with pytest.raises(ValueError, match="targets_first is required"):
        IoUKitOverlaps("tversky", alpha=0.1)
    anchors, target = torch.tensor([[0.0, 0, 1, 1], [1, 1, 2, 2], [0, 0, 20, 20]]), torch.tensor([[0.0, 0, 4, 4]])
    assert assign_max_iou({"type": IoUKitOverlaps, "kind": "iof", "targets_first": True}, anchors, target) == [1, 1, 0]
    assert_close(IoUKitOverlaps("iof", targets_first=False)(anchors, target), torch.tensor([[1], [1], [0.04]]))


def test_head_in_kfiou_mode_raises():
    changes = {"bbox_head.type": "RotatedRetinaHead", "bbox_head.loss_bbox_type": "kfiou"}
    with pytest.raises(ValueError, match="loss_bbox_type='kfiou'"):
        build_small_model(ROTATED_CONFIG, changes).loss(*make_batch(is_rotated=True))


def get_running_mean(loss):
    return loss.loss.criterion.running_mean.item()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_running_mean_updates_only_in_training(reduction):
    loss, target = IoUKitLoss("wiou-v3", momentum=1, reduction=reduction), torch.tensor([[0.0, 0, 1, 4]])
    clone, pred = copy.deepcopy(loss), torch.tensor([[0.0, 0, 1, 1]])
    loss.eval()(pred, target)
    assert get_running_mean(loss) == 1
    loss.train()(pred, target)
    assert (get_running_mean(loss), get_running_mean(clone)) == (0.75, 1)


def run_rank(rank, directory):
    distributed.init_process_group("gloo", (directory / "store").as_uri(), datetime.timedelta(seconds=60), 2, rank)
    synchronized_loss = IoUKitLoss("wiou-v3", momentum=1, synchronize=True)
    local_loss = IoUKitLoss("wiou-v3", momentum=1)
    pair = torch.tensor([[[0.0, 0, 1, 1]], [[0, 0, 1, 4]]])
    if rank:  # rank 0 has no positives: one head skips the loss, and another passes weights of 0
        local_loss(*pair)
    synchronized_loss(*pair, torch.full((1, 4), float(rank)))
    torch.save([get_running_mean(synchronized_loss), get_running_mean(local_loss)], directory / f"{rank}.pt")


def test_rank_without_positives_does_not_block_other_ranks(tmp_path):
    torch.multiprocessing.start_processes(run_rank, (tmp_path,), nprocs=2, start_method="fork")
    assert [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)] == [[0.75, 1], [0.75, 0.75]]


@pytest.mark.slow
def test_runner_checkpoint_records_the_loss_and_loads_without_ioukit(tmp_path):
    from mmengine import DefaultScope
    from mmengine.runner import Runner, load_state_dict

    model = build_small_model(AXIS_ALIGNED_CONFIG, {"bbox_head.loss_bbox": make_loss_config("wiou-v3")})
    images, samples = make_batch(is_rotated=False)
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: {"inputs": list(images), "data_samples": samples})
    with DefaultScope.overwrite_default_scope("mmdet"):
        Runner(
            model,
            str(tmp_path),
            train_dataloader=loader,
            train_cfg={"by_epoch": True, "max_epochs": 1},
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.01}},
            default_scope=None,
        ).train()
    assert get_running_mean(model.bbox_head.loss_bbox) < 1
    state = torch.load(tmp_path / "epoch_1.pth", weights_only=False)["state_dict"]
    resumed = build_small_model(AXIS_ALIGNED_CONFIG, {"bbox_head.loss_bbox": make_loss_config("wiou-v3")})
    load_state_dict(resumed, state)
    assert get_running_mean(resumed.bbox_head.loss_bbox) == get_running_mean(model.bbox_head.loss_bbox)
    with pytest.warns(UserWarning, match="kind='wiou-v3'"):
        load_state_dict(build_small_model(AXIS_ALIGNED_CONFIG), state)
    process = run_python(f"""
        import sys, torch
        sys.modules["ioukit"] = None
        print(*torch.load({str(tmp_path / "epoch_1.pth")!r}, weights_only=False)["state_dict"])
    """)
    reference = build_small_model(write_derived_config("mmdet::retinanet/retinanet_r50_fpn_1x_coco.py", tmp_path))
    assert process.stdout.split()[-len(reference.state_dict()) :] == list(reference.state_dict())
