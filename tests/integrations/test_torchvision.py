"""`use_loss` and `use_assigner` on torchvision's detectors, with tiny backbones."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ioukit
from ioukit.integrations import restore_assigner, restore_loss, use_assigner, use_loss
from testing.fixtures.adapter_checks import (
    AdapterChecks,
    Detector,
    assert_checkpoints_load_without_ioukit,
    assert_ranks_share_running_means,
    assert_use_loss_raises,
    snapshot_attributes,
)
from testing.fixtures.assigner_checks import AssignerChecks
from testing.processes import run_doc_examples

pytest.importorskip("torchvision")
from torchvision import models, ops
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

IMAGE_SIZE_OPTIONS = {"min_size": 64, "max_size": 64}


def make_backbone(channels=8):
    layers = nn.Sequential(nn.Conv2d(3, channels, 8, 8), nn.Tanh())
    layers.out_channels = channels
    return layers


def make_anchors():
    return AnchorGenerator(((16, 32),), ((0.5, 1, 2),))


def build_faster_rcnn(model_class=detection.FasterRCNN, **options):
    return model_class(
        make_backbone(),
        rpn_anchor_generator=make_anchors(),
        rpn_batch_size_per_image=16,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 1),
        box_head=TwoMLPHead(32, 16),
        box_predictor=FastRCNNPredictor(16, 3),
        box_batch_size_per_image=16,
        **IMAGE_SIZE_OPTIONS,
        **options,
    )


def build_retinanet(model_class=detection.RetinaNet):
    return model_class(make_backbone(), 3, anchor_generator=make_anchors(), **IMAGE_SIZE_OPTIONS)


def build_fcos():
    anchors = AnchorGenerator(((8,),), ((1,),))
    model = detection.FCOS(make_backbone(32), 3, anchor_generator=anchors, **IMAGE_SIZE_OPTIONS)
    nn.init.ones_(model.head.regression_head.bbox_reg.bias)  # avoids empty boxes, where GIoU is not differentiable
    return model


def build_ssd():
    layers = make_backbone()
    layers.out_channels = [layers.out_channels]
    return detection.ssd.SSD(layers, DefaultBoxGenerator([[2]], scales=[0.3, 0.5]), (64, 64), 3)


def make_batch(object_counts):
    corners_and_sizes = [(torch.rand(count, 2) * 28, torch.rand(count, 2) * 26 + 10) for count in object_counts]
    boxes = [torch.cat([corner, corner + size], 1) for corner, size in corners_and_sizes]
    targets = [{"boxes": x, "labels": torch.arange(len(x)) % 2 + 1} for x in boxes]
    return list(torch.rand(len(object_counts), 3, 64, 64)), targets


def run_forward(model, object_counts):
    return model(*make_batch(object_counts))


DETECTORS = {
    "faster_rcnn": Detector(build_faster_rcnn, run_forward, ("loss_rpn_box_reg", "loss_box_reg")),
    "retinanet": Detector(build_retinanet, run_forward, ("bbox_regression",)),
    "fcos": Detector(build_fcos, run_forward, ("bbox_regression",), matcher_arguments={}),
    "ssd": Detector(build_ssd, run_forward, ("bbox_regression",)),
}
RCNN, RETINANET, FCOS, SSD = DETECTORS.values()
WITH_IOU_MATCHING = pytest.mark.parametrize("detector", ["faster_rcnn", "retinanet", "ssd"], indirect=True)


@pytest.fixture(params=list(DETECTORS))
def detector(request):
    return DETECTORS[request.param]


class TestEveryDetector(AdapterChecks):
    def test_detections_do_not_change(self, detector):
        model, (images, _) = detector.build_model().eval(), make_batch((0, 0))
        original = model(images)
        assert_close(use_loss(model, "n-ciou", **detector.matcher_arguments)(images), original, rtol=0, atol=0)

    @pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_torchscript_requires_restore_loss(self, detector):
        with pytest.raises(RuntimeError, match="restore_loss"):
            torch.jit.script(use_loss(detector.build_model(), "n-ciou"))


@WITH_IOU_MATCHING
class TestAssigner(AssignerChecks):
    def test_no_matrix_is_computed(self, detector, monkeypatch):
        model = use_assigner(detector.build_model())
        monkeypatch.setattr(ops.boxes, "_box_inter_union", None)
        assert detector.compute_box_terms(model).all()

    def test_thresholds_can_change_afterwards(self, detector):
        models = [model := detector.build_model(), use_assigner(copy.deepcopy(model))]
        for module in (module for model in models for module in model.modules()):
            if hasattr(module, "proposal_matcher"):
                vars(module.proposal_matcher).update(high_threshold=0.3, low_threshold=0.2)
        assert_close(*map(detector.compute_terms, models))

    def test_detections_do_not_change(self, detector):
        model, (images, _) = detector.build_model().eval(), make_batch((0, 0))
        original = model(images)
        assert_close(use_assigner(model)(images), original, rtol=0, atol=0)


def test_assigner_combines_with_the_matcher_of_one_stage(eager):
    model = build_faster_rcnn()
    use_loss(model.rpn, "giou", matcher="n-iou")
    expected = RCNN.compute_terms(model)
    assert_close(RCNN.compute_terms(use_assigner(model)), expected)
    restore_assigner(model.roi_heads)
    assert_close(RCNN.compute_terms(model), expected)
    model.rpn = build_faster_rcnn().rpn
    with pytest.raises(RuntimeError, match="call use_assigner again"):
        RCNN.compute_terms(model)


def test_assigner_rejects_other_rules():
    class CustomMatcher(detection._utils.Matcher):
        pass

    custom_matcher, custom_similarity = build_retinanet(), build_faster_rcnn()
    custom_matcher.proposal_matcher = CustomMatcher(0.5, 0.4)
    custom_similarity.rpn.box_similarity = ops.distance_box_iou
    for model, error, message in [
        (build_fcos(), TypeError, "does not support FCOS"),
        (custom_matcher, TypeError, "CustomMatcher"),
        (custom_similarity, RuntimeError, "does not reproduce this RegionProposalNetwork"),
    ]:
        before = snapshot_attributes(model)
        with pytest.raises(error, match=message):
            use_assigner(model)
        assert snapshot_attributes(model) == before


@pytest.mark.parametrize("kind", ["giou", "diou", "ciou"])
def test_retinanet_reproduces_builtin_losses(kind):
    original = build_retinanet()
    model = use_loss(copy.deepcopy(original), kind)
    original.head.regression_head._loss_type = kind
    assert_close(RETINANET.run_step(model), RETINANET.run_step(original))


def test_fcos_reproduces_builtin_giou():
    model = build_fcos()
    original = FCOS.run_step(model)
    assert_close(FCOS.run_step(use_loss(model, "giou")), original)


@pytest.mark.parametrize("detector", ["faster_rcnn", "ssd"], indirect=True)
def test_giou_has_the_normalization_of_smooth_l1(detector, monkeypatch):
    """GIoU is invariant to translation and per-axis scaling, so deltas give the same loss against any anchor."""

    def compute_giou_from_deltas(pred, target, reduction, beta=None):
        coder = next(coders)
        unit_anchors = torch.tensor([0.0, 0, 1, 1]).expand_as(pred)
        boxes = [coder.decode_single(x, unit_anchors) for x in (pred, target)]
        return ops.generalized_box_iou_loss(*boxes, reduction, 0)

    original = detector.build_model()
    actual = detector.run_step(use_loss(copy.deepcopy(original), "giou"))
    callers = [original] * 3 if detector is SSD else [original.rpn, original.roi_heads]  # SSD calls it per image
    coders = (caller.box_coder for caller in callers)
    monkeypatch.setattr(nn.functional, "smooth_l1_loss", compute_giou_from_deltas)
    assert_close(actual, detector.run_step(original))


def test_retinanet_keeps_the_scale_of_focal_eiou(eager):
    model = build_retinanet()
    eiou = RETINANET.compute_box_terms(use_loss(model, "eiou"))
    assert_close(RETINANET.compute_box_terms(use_loss(model, "focal-eiou", gamma=0)), eiou)


@WITH_IOU_MATCHING
def test_iou_matcher_reproduces_original_matches(detector):
    model = detector.build_model()
    original = detector.run_step(use_loss(model, "giou"), (9, 0, 5))
    assert_close(detector.run_step(use_loss(model, "giou", matcher="iou"), (9, 0, 5)), original, rtol=0, atol=0)


@WITH_IOU_MATCHING
def test_matcher_receives_the_anchor_as_pred(detector, eager, monkeypatch):
    def compute_tversky(targets, anchors):
        return ioukit.pairwise_iou(anchors, targets, "tversky", alpha=0.2).T

    model = detector.build_model()
    iou_terms = detector.compute_terms(use_loss(model, "giou"))
    actual = detector.compute_terms(use_loss(model, "giou", matcher="tversky", matcher_options={"alpha": 0.2}))
    assert not any(torch.allclose(actual[name], iou_terms[name]) for name in actual)
    restore_loss(model)
    monkeypatch.setattr(ops.boxes, "box_iou", compute_tversky)
    if detector is RCNN:
        model.rpn.box_similarity = compute_tversky
    assert_close(actual, detector.compute_terms(use_loss(model, "giou")))


def test_original_box_term_is_not_computed(detector, eager, monkeypatch):
    for name in "l1_loss", "smooth_l1_loss":
        monkeypatch.setattr(nn.functional, name, None)
    monkeypatch.setattr(detection.fcos, "generalized_box_iou_loss", None)
    assert detector.compute_box_terms(use_loss(detector.build_model(), "giou")).all()


def test_rcnn_keeps_a_patched_classification_loss(eager, monkeypatch):
    monkeypatch.setattr(detection.roi_heads, "fastrcnn_loss", lambda logits, *_: (logits.new_tensor(7), None))
    assert RCNN.compute_terms(use_loss(build_faster_rcnn(), "giou"))["loss_classifier"] == 7


def test_fcos_rejects_a_matcher():
    assert_use_loss_raises(build_fcos(), ValueError, "by position", matcher="giou")


def test_rcnn_stages_take_separate_losses(eager):
    model = build_faster_rcnn()
    original, giou_terms = RCNN.compute_box_terms(model), RCNN.compute_box_terms(use_loss(model, "giou"))
    use_loss(model.roi_heads, "giou", gain=10)
    assert_close(RCNN.compute_box_terms(model), giou_terms * torch.tensor([1, 10]))
    restore_loss(model.rpn)
    assert_close(RCNN.compute_box_terms(model), torch.stack([original[0], 10 * giou_terms[1]]))
    assert_close(RCNN.compute_box_terms(restore_loss(model)), original)


@pytest.mark.parametrize("task", ["mask", "keypoint"])
def test_mask_and_keypoint_terms_do_not_change(task, eager):
    pool, head = ops.MultiScaleRoIAlign(["0"], 2, 1), nn.Conv2d(8, 3, 1)
    submodules = {f"{task}_roi_pool": pool, f"{task}_head": head, f"{task}_predictor": nn.Identity()}
    model = build_faster_rcnn(detection.MaskRCNN if task == "mask" else detection.KeypointRCNN, **submodules)

    def run_with_task_targets(model, object_counts):
        images, targets = make_batch(object_counts)
        for target in targets:
            centers = target["boxes"].view(-1, 2, 2).mean(1, keepdim=True).expand(-1, 3, 2)
            target["keypoints"] = nn.functional.pad(centers, (0, 1), value=1)
            target["masks"] = torch.ones(len(centers), 64, 64, dtype=torch.uint8)
        return model(images, targets)

    AdapterChecks().test_only_box_terms_change(Detector(lambda: model, run_with_task_targets, RCNN.box_term_names))


def test_ssdlite_changes_only_box_terms(eager):
    build_model = partial(detection.ssdlite320_mobilenet_v3_large, weights_backbone=None, num_classes=3)
    AdapterChecks().test_only_box_terms_change(Detector(build_model, run_forward, SSD.box_term_names))


def test_boxes_are_decoded_in_float32(eager):
    """The prediction equals its anchor and its target, whose coordinates bfloat16 would round."""
    model, box = use_loss(build_ssd(), "iou"), torch.tensor([[601.0, 601, 606, 606]])
    outputs = {"bbox_regression": torch.zeros(1, 1, 4, dtype=torch.bfloat16), "cls_logits": torch.zeros(1, 1, 3)}
    targets = [{"boxes": box, "labels": torch.tensor([1])}]
    assert model.compute_loss(targets, outputs, [box], [torch.tensor([0])])["bbox_regression"] == 0


def test_replaced_predictor_keeps_the_loss_and_replaced_rpn_raises(eager):
    model = use_loss(build_faster_rcnn(), "giou", gain=0)
    model.roi_heads.box_predictor = FastRCNNPredictor(16, 5)
    assert not RCNN.compute_box_terms(model).any()
    model.rpn = build_faster_rcnn().rpn
    with pytest.raises(RuntimeError, match="rpn was replaced"):
        RCNN.compute_terms(model)
    assert not RCNN.compute_box_terms(use_loss(model, "giou", gain=0)).any()


def test_subclass_is_supported_only_if_it_calls_the_loss(eager):
    class Delegating(detection.RetinaNet):
        def forward(self, images, targets=None):
            return super().forward(images, targets)

    class CustomLoss(detection.RetinaNet):
        def compute_loss(self, targets, head_outputs, anchors):
            return {"bbox_regression": head_outputs["bbox_regression"].abs().mean()}

    assert RETINANET.compute_box_terms(use_loss(build_retinanet(Delegating), "giou", gain=0)) == 0
    assert_use_loss_raises(build_retinanet(CustomLoss), TypeError, "CustomLoss.compute_loss does not use head")


@pytest.mark.parametrize(
    ("build_model", "path", "method"),
    [
        (build_faster_rcnn, "rpn", "compute_loss"),
        (build_faster_rcnn, "roi_heads", "forward"),
        (build_fcos, "head", "compute_loss"),
    ],
)
def test_patched_method_raises(build_model, path, method):
    model = build_model()
    submodule = model.get_submodule(path)
    setattr(submodule, method, partial(getattr(submodule, method)))
    assert_use_loss_raises(model, TypeError, f"{method} is not that of")


def test_version_that_bypasses_fastrcnn_loss_raises(monkeypatch):
    monkeypatch.setattr(detection.roi_heads.RoIHeads, "forward", lambda self, *inputs: self.losses(*inputs))
    assert_use_loss_raises(build_faster_rcnn(), TypeError, "does not use fastrcnn_loss")


def test_unsupported_models_and_heads_raise():
    assert_use_loss_raises(models.squeezenet1_1(), TypeError, "SqueezeNet is not supported")
    model = build_retinanet()
    model.head.regression_head = nn.Identity()
    assert_use_loss_raises(model, TypeError, "no regression_head.box_coder")
    model.head = nn.Identity()
    assert_use_loss_raises(model, TypeError, "Identity has no compute_loss")


@pytest.mark.slow
def test_checkpoints_load_without_ioukit(tmp_path, eager):
    assert_checkpoints_load_without_ioukit(DETECTORS, tmp_path)


@pytest.mark.slow
def test_ranks_share_running_means(tmp_path):
    assert_ranks_share_running_means(__name__, tmp_path)


def test_doc_examples_run(eager):
    assert run_doc_examples("docs/frameworks/torchvision.md")["losses"]["loss_box_reg"] > 0
