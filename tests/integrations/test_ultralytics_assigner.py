"""`use_assigner` on Ultralytics' models and trainer."""

import copy
import pickle
from functools import partial
from importlib.util import find_spec
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.testing import assert_close

import ioukit
from ioukit.integrations import restore_assigner, restore_loss, use_assigner, use_loss
from ioukit.integrations.ultralytics.class_loss import compute_class_loss
from testing.fixtures.adapter_checks import Detector
from testing.fixtures.assigner_checks import AssignerChecks, assert_same_training
from testing.fixtures.ultralytics_models import (
    build_model,
    compute_terms,
    make_batch,
    make_network,
    read_box_losses,
    train_one_epoch_of_two,
    write_dataset,
)

if not find_spec("ultralytics"):  # importorskip would import it before it is configured as offline
    pytest.skip("needs ultralytics", allow_module_level=True)

pytestmark = pytest.mark.usefixtures("eager", "_block_connections")


def run_forward(network, object_counts):
    batch = make_batch(network, max(object_counts), image_count=len(object_counts))
    is_kept = (torch.arange(max(object_counts)) < torch.tensor(object_counts)[:, None]).flatten()
    batch |= {name: batch[name][is_kept] for name in batch.keys() & {"batch_idx", "cls", "bboxes", "keypoints"}}
    return dict(enumerate(network(batch)[0].flatten()))


@pytest.fixture
def make_detector(build_network):
    def build_model(name):
        """Shrink the untrained boxes from 15 strides to about 3, or their CIoU is 0 and every anchor ties."""
        network = build_network(name)
        head = network.model[-1]
        for layers in (x for name in ("cv2", "one2one_cv2") for x in getattr(head, name, None) or ()):
            layers[-1].bias.data[:] = -0.5 * torch.arange(16).repeat(4) if head.reg_max > 1 else 1.5
        return network

    return lambda name: Detector(partial(build_model, name), run_forward, ())


@pytest.mark.parametrize("name", ["yolov3-tiny", "rtdetr"])
class TestAssigner(AssignerChecks):
    @pytest.fixture
    def detector(self, name, make_detector):
        return make_detector(name)

    @staticmethod
    def pickle_model(model):
        return pickle.loads(ForkingPickler.dumps(model))


@pytest.mark.parametrize(
    "name",
    ["yolo26n", "yolo11n-obb"]
    + [pytest.param(x, marks=pytest.mark.slow) for x in ("yolo11n", "yolo26n-obb", "yolo11n-seg", "yolo11n-pose")],
)
def test_training_gives_the_original_losses_and_gradients(name, make_detector):
    detector = make_detector(name)
    assert_same_training(detector, detector.build_model())


@pytest.mark.parametrize(
    ("name", "backend_name"),
    [("yolo11n", "eager"), ("yolo26n-obb", "eager"), pytest.param("yolo11n", "numba", marks=pytest.mark.slow)],
)
def test_tiny_thin_and_crowded_objects_give_the_original_loss(name, backend_name, build_network):
    network = build_network(name)
    batch = make_batch(network, object_count=40, image_size=1)
    batch["bboxes"][:, 2:4] = torch.empty(80, 2).uniform_(-5.5, 0).exp()
    batch["cls"].random_(network.nc)
    features = [torch.empty(2, 0, size, size) for size in (80, 40, 20)]
    boxes = torch.randn(2, 4, 16, 8400).sub(0.5 * torch.arange(16)[:, None]).flatten(1, 2)
    outputs = {"feats": features, "scores": torch.randn(2, network.nc, 8400), "boxes": boxes}
    if name == "yolo26n-obb":
        outputs |= {"boxes": 4 * torch.rand(2, 4, 8400), "angle": torch.rand(2, 1, 8400)}
        outputs = {"one2many": outputs, "one2one": outputs}
    expected = network.loss(batch, outputs)
    with ioukit.backend(backend_name):
        assert_close(use_assigner(network).loss(batch, outputs), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("settings", [{}, {"pos_weight": torch.tensor(3.0)}, {"reduction": "sum"}], ids=",".join)
def test_class_loss_and_its_derivatives_equal_the_original(settings):
    original = torch.nn.BCEWithLogitsLoss(**{"reduction": "none"} | settings)
    logits = torch.tensor([-200.0, -30, -3, 0, 0.5, 19, 30, 200], requires_grad=True)
    targets, weights, results = torch.tensor([[0], [0.3], [1]]).expand(3, 8), torch.rand(3, 8), []
    for function in original, partial(compute_class_loss, original):
        losses = function(logits.expand(3, 8), targets) * weights
        (gradient,) = torch.autograd.grad(losses.sum(), logits, create_graph=True)
        results.append([losses, gradient, torch.autograd.grad(gradient.sum() + losses.sum(), logits)])
    assert_close(*results)


def ignore_min_stride(original, self, sizes, mask):
    return original(self, sizes, mask) * 0 if self.__dict__.get("n_max_boxes") else original(self, sizes, mask)


def prefer_alignment(original, self, mask, overlaps, count, alignment):
    return original(self, mask, alignment, count, alignment)


def consider_only_claimants(original, self, mask, overlaps, *args):
    return original(self, mask, overlaps * mask, *args)


@pytest.mark.parametrize(
    ("method_name", "change"),
    [
        ("widen_thin_boxes", ignore_min_stride),
        ("widen_thin_boxes", lambda original, self: None),
        ("select_highest_overlaps", prefer_alignment),
        ("select_highest_overlaps", consider_only_claimants),
        ("iou_calculation", lambda original, self, target, pred: ioukit.iou(pred, target, "diou").clamp(min=0)),
        ("forward", lambda original, self, scores, pred, points, labels, targets, mask: None),
    ],
)
def test_version_with_other_rules_raises(method_name, change, ultralytics, build_network, monkeypatch):
    assigner_class, network = ultralytics.utils.tal.TaskAlignedAssigner, build_network("yolov3-tiny")
    original = getattr(assigner_class, method_name)
    monkeypatch.setattr(assigner_class, method_name, lambda *args: change(original, *args))
    with pytest.raises(
        RuntimeError, match=f"does not reproduce this TaskAlignedAssigner of .* {ultralytics.__version__}"
    ):
        use_assigner(network)
    assert getattr(network, "criterion", None) is None


@pytest.mark.parametrize(("name", "message"), [("yolo26n-seg", "got SegTask"), ("yolo26n-pose", "got PoseTask")])
def test_assigners_that_rank_by_masks_or_keypoints_raise(name, message, build_network):
    with pytest.raises(TypeError, match=message):
        use_assigner(build_network(name))


def test_wrapper_keeps_each_setting_through_a_pickle(ultralytics):
    model = build_model(ultralytics, "rtdetr")
    before = copy.deepcopy(model.callbacks)
    model = pickle.loads(pickle.dumps(use_loss(use_assigner(model, "iof"), "giou", gain=0)))
    criterion = use_loss(model, "diou").model.criterion
    assert (criterion.config.kind, criterion.similarity["kind"]) == ("diou", "iof")
    assert restore_loss(model).train.keywords["assigner"].kind == "iof"
    assert restore_assigner(model).callbacks == before
    network = make_network(model)
    assert compute_terms(network, make_batch(network)) > 0


@pytest.mark.slow
def test_trainer_uses_the_assigner_and_resumes_only_with_its_kind(ultralytics, tmp_path, monkeypatch):
    model = use_assigner(use_loss(ultralytics.YOLO("yolov8n.yaml"), "giou", gain=0), "n-iou", n=2)
    model.add_callback("on_train_start", lambda _: monkeypatch.setattr(ultralytics.utils.tal, "bbox_iou", None))
    path = train_one_epoch_of_two(model, tmp_path)
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"use_assigner=\{'kind': 'n-iou', 'n': 2\}"):
        use_assigner(use_loss(ultralytics.YOLO(path), "giou", gain=0)).train(resume=True)
    resumed = use_loss(use_assigner(ultralytics.YOLO(path), "n-iou", n=2), "giou", gain=0)
    resumed.train(resume=True)
    assert read_box_losses(resumed) == (0, 0)
    assert resumed.trainer.ema.ema.criterion.similarity == {"kind": "n-iou", "fmt": "xyxy", "n": 2}


@pytest.mark.slow
def test_default_assigner_trains_like_the_original_and_leaves_no_record(ultralytics, tmp_path):
    arguments, results = write_dataset(tmp_path) | {"save_period": 1}, []
    for function in use_assigner, restore_assigner:
        torch.manual_seed(0)
        model = function(ultralytics.YOLO("yolov8n.yaml"))
        model.train(**arguments)
        assert b"ioukit_use_loss" not in (model.trainer.wdir / "epoch0.pt").read_bytes()
        assert type(model.trainer.model.criterion).__name__ == ("Criterion" if not results else "v8DetectionLoss")
        results.append(read_box_losses(model))
    assert results[0] == pytest.approx(results[1], rel=1e-3)
