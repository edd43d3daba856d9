"""`use_loss` and `use_assigner` on YOLOX, at 1/16 of its width."""

import copy

import pytest
import torch
from torch.testing import assert_close

import ioukit
from ioukit.integrations import restore_loss, use_assigner, use_loss
from testing.fixtures.adapter_checks import (
    AdapterChecks,
    Detector,
    assert_checkpoints_load_without_ioukit,
    assert_ranks_share_running_means,
    assert_use_loss_raises,
)
from testing.fixtures.assigner_checks import AssignerChecks
from testing.processes import run_doc_examples

pytest.importorskip("yolox")
from yolox import models
from yolox.config import YoloxConfig
from yolox.utils import ModelEMA

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.cuda.amp.autocast")


def build_model():
    model = YoloxConfig("tiny", num_classes=2, depth=0.33, width=0.0625).get_model()
    for layer in model.head.reg_preds:
        layer.bias.data[2:] = 1  # about the ground truth's size, so that each box gets several positives
    return model


def run_forward(model, object_counts):
    labels = torch.zeros(len(object_counts), 9, 5)
    for image, count in zip(labels, object_counts, strict=True):
        image[:count] = torch.cat([torch.randint(2, (count, 1)), torch.rand(count, 4) * 28 + 14], 1)
    terms = model(torch.rand(len(object_counts), 3, 64, 64), labels)
    assert_close(terms.pop("total_loss"), sum(terms[f"{name}_loss"] for name in ("iou", "conf", "cls", "l1")))
    return {name: term for name, term in terms.items() if torch.is_tensor(term)}


YOLOX = Detector(build_model, run_forward, ("iou_loss",))
DETECTORS = {"yolox": YOLOX}


@pytest.fixture
def detector():
    return YOLOX


class TestYolox(AdapterChecks):
    pass


class TestAssigner(AssignerChecks):
    def test_overflowing_size_does_not_affect_other_matches(self, detector):
        model = detector.build_model()
        model.head.reg_preds[2].bias.data[2] = 100
        original = detector.compute_terms(model)
        assert_close(detector.compute_terms(use_assigner(model))["cls_loss"], original["cls_loss"])

    def test_head_with_other_rules_raises(self, detector):
        model = detector.build_model()
        constrain = model.head.get_geometry_constraint
        model.head.get_geometry_constraint = lambda boxes, *args: constrain(boxes + 4, *args)
        with pytest.raises(RuntimeError, match="does not reproduce this YoloxHead of yolox"):
            use_assigner(model)


@pytest.mark.parametrize(("kind", "options"), [("iou", {"mode": "square"}), ("giou", {})])
@pytest.mark.parametrize("matcher", [None, "iou"])
def test_reproduces_builtin_losses(kind, options, matcher):
    original = build_model()
    original.head.use_l1 = True
    model = use_loss(copy.deepcopy(original), kind, matcher=matcher, **options)
    original.head.iou_loss.loss_type = kind
    assert_close(YOLOX.run_step(model), YOLOX.run_step(original), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "options"), [("tversky", {"alpha": 0.1}), ("giou", {})])
def test_matcher_replaces_simota_iou(kind, options, eager, monkeypatch):
    def compute_overlap(targets, pred, xyxy):
        return ioukit.pairwise_iou(pred, targets, kind, fmt="cxcywh", **options).T.relu()

    model = build_model()
    actual = YOLOX.run_step(use_loss(model, "giou", matcher=kind, matcher_options=options))
    assert not torch.allclose(actual[0]["cls_loss"], YOLOX.compute_terms(use_loss(model, "giou"))["cls_loss"])
    monkeypatch.setattr(models.yolo_head, "bboxes_iou", compute_overlap)
    assert_close(actual, YOLOX.run_step(model))


def test_overflowing_size_does_not_affect_other_matches(eager):
    model = build_model()
    model.head.reg_preds[2].bias.data[2] = 100
    original = YOLOX.compute_terms(model)
    actual = YOLOX.compute_terms(use_loss(model, "iou", mode="square", matcher="iou"))
    assert_close(actual["cls_loss"], original["cls_loss"])


def test_trainer_setup_keeps_the_loss(eager):
    """The trainer gets its model and optimizer from the config, and evaluates and saves an EMA of the model."""
    config = YoloxConfig("tiny", num_classes=2, depth=0.33, width=0.0625)
    keys = use_loss(config.get_model(), "wiou-v3", gain=0, matcher="diou").state_dict().keys()
    model = config.get_model()
    optimizer, ema_model, terms = config.get_optimizer(2), ModelEMA(model), YOLOX.compute_terms(model)
    sum(terms.values()).backward()
    optimizer.step()
    ema_model.update(model)
    assert terms["iou_loss"] == 0
    assert keys == ema_model.ema.state_dict().keys() == build_model().state_dict().keys()
    images = torch.rand(1, 3, 64, 64)
    assert_close(ema_model.ema(images), restore_loss(ema_model.ema)(images), rtol=0, atol=0)


def test_inference_wrapper_is_supported(eager):
    wrapper = models.Yolox(build_model(), models.YoloxProcessor("yolox_nano"))
    assert YOLOX.compute_box_terms(use_loss(wrapper, "giou", gain=0).module) == 0
    assert YOLOX.compute_box_terms(restore_loss(wrapper).module) > 0


def test_replaced_head_raises_in_training():
    model = use_loss(build_model(), "giou")
    model.head = build_model().head
    with pytest.raises(RuntimeError, match="head was replaced"):
        YOLOX.compute_terms(model)


def test_config_and_bare_head_raise():
    with pytest.raises(TypeError, match="get_model"):
        use_loss(YoloxConfig("tiny"), "giou")
    assert_use_loss_raises(build_model().head, TypeError, "YoloxHead is not supported")


def test_custom_assignment_supports_a_loss_but_no_matcher(eager):
    class CustomHead(models.YoloxHead):
        def get_assignments(self, *inputs):
            return super().get_assignments(*inputs)

    model = build_model()
    model.head = CustomHead(2, 0.0625)
    assert_use_loss_raises(model, TypeError, "get_assignments is not that of YoloxHead", matcher="giou")
    assert YOLOX.compute_box_terms(use_loss(model, "giou", gain=0)) == 0


def test_upstream_yolox_package_raises(monkeypatch):
    model = build_model()
    monkeypatch.delattr(models, "YoloxModule")
    assert_use_loss_raises(model, TypeError, "install pixeltable-yolox")


@pytest.mark.slow
def test_checkpoints_load_without_ioukit(tmp_path, eager):
    assert_checkpoints_load_without_ioukit(DETECTORS, tmp_path)


@pytest.mark.slow
def test_ranks_share_running_means(tmp_path):
    assert_ranks_share_running_means(__name__, tmp_path)


def test_doc_examples_run(eager):
    namespace = run_doc_examples("docs/frameworks/yolox.md")
    assert namespace["losses"]["iou_loss"] > 0
    assert "iou_loss" in vars(namespace["NCIoUNano"]().get_model().head)
