"""`use_loss` on Ultralytics' models and trainer."""

import copy
import datetime
import logging
import pickle
import shutil
from importlib.util import find_spec
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

import ioukit
from ioukit.integrations import loss_state, restore_loss, use_loss
from testing.fixtures.ultralytics_models import (
    build_model,
    compute_terms,
    get_running_means,
    interrupt_training,
    make_batch,
    make_network,
    read_box_losses,
    run_step,
    train_one_epoch_of_two,
    write_dataset,
)
from testing.processes import run_python

if not find_spec("ultralytics"):  # importorskip would import it before it is configured as offline
    pytest.skip("needs ultralytics", allow_module_level=True)

pytestmark = pytest.mark.usefixtures("eager", "_block_connections")

DETECT_MODELS = ["yolov3-tiny", "yolov5n", "yolov6n", "yolov8n", "yolov9t", "yolov10n", "yolo11n", "yolo12n", "yolo26n"]
OBB_MODELS = ["yolov8n-obb", "yolo11n-obb", "yolo26n-obb"]
OTHER_TASK_MODELS = ["yolo11n-seg", "yolo26n-seg", "yolo11n-pose", "yolo26n-pose"]
ONE_MODEL_PER_CRITERION = ["yolov8n", "yolo26n", "yolov8n-obb", "yolo26n-obb"]


@pytest.mark.parametrize(
    ("name", "has_matcher"),
    [(name, False) for name in [*DETECT_MODELS, *OBB_MODELS, "rtdetr"]]
    + [(name, True) for name in [*ONE_MODEL_PER_CRITERION, *OTHER_TASK_MODELS, "rtdetr"]],
)
def test_equivalent_kind_matches_original_loss_and_gradients(name, has_matcher, build_network):
    model = build_network(name)
    batch = make_batch(model)
    expected, expected_gradient = run_step(model, batch)
    kind, options = ("probiou", {"added_variance": 0.01}) if name in OBB_MODELS else ("ciou", {})
    kind = "giou" if name == "rtdetr" else kind
    actual, gradient = run_step(use_loss(model, kind, matcher=kind if has_matcher else None, **options), batch)
    assert expected.flatten()[0] > 0
    assert_close(actual, expected, rtol=1e-4, atol=0)
    assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


@pytest.mark.parametrize("name", ONE_MODEL_PER_CRITERION)
def test_another_kind_changes_only_the_iou_term_and_training_reduces_it(name, build_network):
    model = build_network(name)
    batch = make_batch(model)
    original, actual = compute_terms(model, batch), compute_terms(use_loss(model, "mgiou"), batch)
    assert not actual[0].isclose(original[0], rtol=0.05)
    assert_close(actual[1:], original[1:])

    # The assigner weights each pair by its IoU, which grows as boxes improve, so check the unweighted loss.
    losses, optimizer = [], torch.optim.Adam(model.parameters(), 1e-4)
    loss = model.criterion.losses[0].criterion
    loss.register_forward_hook(lambda _, args, __: losses.append(ioukit.iou_loss(*args[:2], "mgiou", fmt=loss.fmt)))
    for _ in range(5):
        optimizer.zero_grad()
        model(batch)[0][0].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", OTHER_TASK_MODELS)
def test_gain_scales_only_the_iou_term_of_other_tasks(name, build_network):
    model = build_network(name)
    batch = make_batch(model)
    expected = compute_terms(model, batch)
    expected[0] *= 3
    assert_close(compute_terms(use_loss(model, "ciou", gain=3), batch), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n-obb"])
def test_original_iou_term_is_not_computed(name, build_network, monkeypatch):
    model = use_loss(build_network(name), "iou")
    for function_name in "bbox_iou", "probiou":
        monkeypatch.setattr(f"ultralytics.utils.loss.{function_name}", None)
    assert compute_terms(model, make_batch(model)).all()


def test_rtdetr_loss_replaces_every_giou_term_and_is_restored(build_network):
    model = build_network("rtdetr")
    batch, keys = make_batch(model), list(model.state_dict())
    original, criterion = compute_terms(model, batch), model.criterion
    without_giou = compute_terms(use_loss(model, "n-ciou", gain=0), batch)
    assert not compute_terms(use_loss(model, "giou", matcher="iof"), batch).isclose(original)
    assert list(model.state_dict()) == keys
    assert restore_loss(model).criterion is criterion
    assert compute_terms(model, batch) == original
    criterion.loss_gain["giou"] = 0
    assert_close(without_giou, compute_terms(model, batch))


def test_rtdetr_updates_the_running_mean_once_from_the_last_layer(build_network):
    model = use_loss(build_network("rtdetr"), "iou")
    batch = make_batch(model)
    last_layer_loss = model(batch)[1]["giou_loss"].item() / 2
    compute_terms(use_loss(model, "wiou-v3", momentum=0.5), make_batch(model, object_count=0))
    compute_terms(model, batch)
    assert get_running_means(model) == pytest.approx([(1 + last_layer_loss) / 2], rel=1e-3)


def test_loss_can_be_scaled_replaced_restored_and_copied(build_network):
    model, other = build_network("yolo26n"), build_network("yolo26n")
    batch, keys = make_batch(model), list(model.state_dict())
    original, criterion = compute_terms(model, batch), model.criterion
    unscaled_terms = compute_terms(use_loss(model, "n-giou"), batch)
    matcher_terms = compute_terms(use_loss(model, "wiou-v3", matcher="n-iou", matcher_options={"n": 5}), batch)
    assert not matcher_terms[1].isclose(original[1])  # the class targets depend on the matcher
    assert list(model.state_dict()) == keys
    scaled_terms = unscaled_terms * torch.tensor([3, 1, 1])
    assert_close(compute_terms(use_loss(model, "n-giou", gain=3), batch), scaled_terms)
    assert_close(compute_terms(other, batch), original)

    clones = copy.deepcopy(model), pickle.loads(ForkingPickler.dumps(model))
    assert restore_loss(model).criterion is criterion
    assert_close(compute_terms(model, batch), original)
    for clone in clones:
        assert clone.criterion.network is clone
        assert_close(compute_terms(clone, batch), scaled_terms)


def test_axis_aligned_loss_receives_pixels(build_network):
    model, targets = use_loss(build_network("yolov8n"), "nwd"), []
    batch = make_batch(model, object_count=1, image_count=1, image_size=128)
    model.criterion.losses[0].criterion.register_forward_hook(lambda _, args, __: targets.append(args[1]))
    compute_terms(model, batch)
    assert len(targets[0])
    assert_close(targets[0], ioukit.convert(batch["bboxes"] * 128, "cxcywh", "xyxy").expand_as(targets[0]))


@pytest.mark.parametrize(("matcher", "expected"), [("giou", [0.25, 0]), ("iof", [1.0, 0])])
def test_matcher_receives_pred_first_and_is_nonnegative(matcher, expected, build_network):
    model, assigners = build_network("yolov8n"), []
    model.criterion = model.init_criterion()
    model.criterion.assigner.register_forward_hook(lambda assigner, *_: assigners.append(assigner))
    compute_terms(use_loss(model, "ciou", matcher=matcher), make_batch(model))
    target, pred = torch.tensor([[0.0, 0, 2, 8], [9, 9, 10, 10]]), torch.tensor([[0.0, 0, 2, 2]] * 2)
    assert_close(assigners[0].iou_calculation(target, pred), torch.tensor(expected))


@pytest.mark.parametrize("name", ONE_MODEL_PER_CRITERION)
def test_batch_without_objects_matches_original_loss(name, build_network):
    model = build_network(name)
    batch = make_batch(model, object_count=0)
    original = run_step(model, batch)
    use_loss(model, "mgiou" if name in OBB_MODELS else "wiou-v3", matcher="iou")
    assert_close(run_step(model, batch), original)


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n-obb"])
def test_autocast_approximates_float32(name, build_network):
    model = use_loss(build_network(name), "n-giou", matcher="giou")
    batch = make_batch(model)
    float32_terms = compute_terms(model, batch)
    with torch.autocast("cpu", torch.bfloat16):
        terms, gradient = run_step(model, batch)
    assert_close(terms[0], float32_terms[0], rtol=0.2, atol=0)
    assert gradient.isfinite().all()


def test_each_branch_updates_its_running_mean_only_in_training(build_network):
    model = use_loss(build_network("yolo26n"), "wiou-v3", momentum=0.5)
    batch = make_batch(model)
    compute_terms(model.eval(), batch)
    assert get_running_means(model) == [1, 1]
    clone = copy.deepcopy(model)
    compute_terms(model.train(), batch)
    assert len({1, *get_running_means(model)}) == 3
    assert get_running_means(clone) == [1, 1]


def run_rank(rank, model, directory):
    distributed.init_process_group("gloo", (directory / "store").as_uri(), datetime.timedelta(seconds=60), 2, rank)
    wrapped = use_loss(torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True), "wiou-v3")
    for object_count in rank + 1, rank:  # in the second step rank 0 has no objects
        wrapped(make_batch(model, object_count))[0].sum().backward()
    torch.save(get_running_means(model), directory / f"{rank}.pt")


@pytest.mark.parametrize("name", ["yolo26n", pytest.param("rtdetr", marks=pytest.mark.slow)])
def test_ranks_share_running_means(name, build_network, tmp_path):
    torch.multiprocessing.start_processes(run_rank, (build_network(name), tmp_path), nprocs=2, start_method="fork")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first == second
    assert max(first) < 1


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("rtdetr", {"kind": "nwd"}, "in pixels"),
        ("yolov8n-cls", {"kind": "giou"}, "ClassificationModel"),
        ("yolov8n-world", {"kind": "giou"}, "WorldModel"),
        ("yolov8n", {"kind": "probiou"}, "probiou"),
        ("yolov8n", {"kind": "giou", "matcher": "kld"}, "kld"),
        ("yolov8n-obb", {"kind": "ciou"}, "ciou"),
    ],
)
def test_invalid_model_or_arguments_leave_the_model_unchanged(name, arguments, message, ultralytics):
    model = build_model(ultralytics, name)
    before = copy.deepcopy(model.callbacks)
    with pytest.raises((TypeError, ValueError), match=message):
        use_loss(model, **arguments)
    assert model.callbacks == before
    assert getattr(model.model, "criterion", None) is None


@pytest.mark.parametrize("version", ["8.3.253", "8.4.139", "8.5.0", "9.0.0rc1"])
def test_unsupported_versions_raise(version, ultralytics, build_network, monkeypatch):
    monkeypatch.setattr(ultralytics, "__version__", version)
    with pytest.raises(ValueError, match=f"ultralytics>=8.4.140,<8.5; got {version}"):
        use_loss(build_network("yolov8n"), "giou")


def test_calls_that_would_silently_use_the_original_loss_raise(ultralytics, build_network):
    model = ultralytics.YOLO("yolov8n.yaml")
    before = copy.deepcopy(model.callbacks)
    with pytest.raises(TypeError, match="pass the YOLO object to use_loss"):
        use_loss(model.model, "giou")
    with pytest.raises(TypeError, match="original loss"):
        use_loss(model, "giou").tune()
    assert restore_loss(model).tune.__func__ is ultralytics.YOLO.tune
    assert model.train.__func__ is ultralytics.YOLO.train
    assert model.callbacks == before

    custom = build_network("yolov8n")
    custom.criterion = torch.nn.L1Loss()
    with pytest.raises(TypeError, match=r"criterion must be .*; got L1Loss"):
        use_loss(custom, "giou")


def test_yolo_wrapper_installs_the_loss_in_its_network(ultralytics):
    model = use_loss(ultralytics.YOLO("yolov8n.yaml"), "giou", gain=0)
    for network in map(make_network, (copy.deepcopy(model), model)):
        assert compute_terms(network, make_batch(network))[0] == 0
    assert compute_terms(restore_loss(model).model, make_batch(network))[0] > 0


@pytest.mark.slow
def test_training_and_validation_use_the_loss_until_it_is_restored(ultralytics, tmp_path, caplog):
    arguments = write_dataset(tmp_path, "0 0.25 0.31 0.75 0.31 0.75 0.69 0.25 0.69")
    model = use_loss(use_loss(ultralytics.YOLO("yolov8n-obb.yaml"), "kld"), "mgiou", gain=0, matcher="iou")
    logger = logging.getLogger("ultralytics")
    logger.addHandler(caplog.handler)
    model.train(**arguments)
    logger.removeHandler(caplog.handler)
    assert read_box_losses(model) == (0, 0)
    (line,) = {line for line in caplog.messages if "ioukit:" in line}
    assert "mgiou" in line
    restore_loss(model).train(**arguments)
    assert min(read_box_losses(model)) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "term"), [("yolo11n-seg", "box_loss"), ("rtdetr", "giou_loss")])
def test_trainers_of_other_tasks_use_the_loss(name, term, ultralytics, tmp_path):
    model = use_loss(build_model(ultralytics, name), "wiou-v3", gain=0)
    model.train(**write_dataset(tmp_path, "0 0.25 0.31 0.75 0.31 0.75 0.69 0.25 0.69"))
    assert read_box_losses(model, term) == (0, 0)
    assert b"ioukit.integrations" not in model.trainer.last.read_bytes()


WISE_IOU = {"kind": "wiou-v3", "momentum": 0.5, "gain": 0}  # a box loss of 0 shows that it is in use


@pytest.fixture(scope="module")
def interrupted_model(ultralytics, tmp_path_factory):
    root = tmp_path_factory.mktemp("interrupted")
    model = use_loss(ultralytics.YOLO("yolo26n.yaml"), **WISE_IOU)
    with ioukit.backend("eager"):
        shutil.copyfile(train_one_epoch_of_two(model, root), root / "last.pt")
    return model


@pytest.fixture
def checkpoint_path(interrupted_model):
    """A copy outside the run's directory, so that no resume overwrites it."""
    return interrupted_model.trainer.save_dir.parent / "last.pt"


@pytest.mark.slow
def test_resume_restores_loss_state(ultralytics, interrupted_model, checkpoint_path):
    def record_means(trainer):
        resumed.extend([get_running_means(trainer.model), get_running_means(trainer.ema.ema)])

    expected, resumed = get_running_means(interrupted_model.trainer.model), []
    assert max(expected) < 1
    model = use_loss(ultralytics.YOLO(checkpoint_path), **WISE_IOU)
    model.reset_callbacks()
    model.add_callback("on_train_start", record_means)
    model.train(resume=True)
    assert resumed == [expected, expected]
    assert read_box_losses(model) == (0, 0)
    assert model.trainer.model.criterion.original.updates == 2  # the schedule of the branch weights continued
    assert "ioukit_use_loss" not in (model.trainer.save_dir / "args.yaml").read_text()
    assert model.trainer.get_validator().args.epochs == model.trainer.args.epochs


def test_multi_gpu_workers_resume_and_record_the_loss_again(ultralytics, checkpoint_path):
    from ultralytics.models.yolo.detect import DetectionTrainer

    class Launcher(DetectionTrainer):
        """Builds its worker from the arguments and pickled callbacks, as a multi-GPU launch does."""

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.ddp = True

        def train(self):
            callbacks = pickle.loads(pickle.dumps(model.callbacks))
            self.worker = DetectionTrainer(overrides=vars(self.args), _callbacks=callbacks)
            self.worker.train()

    model = use_loss(ultralytics.YOLO("yolo26n.yaml"), **WISE_IOU)
    model.add_callback("on_model_save", interrupt_training)
    with pytest.raises(InterruptedError):
        model.train(trainer=Launcher, resume=str(checkpoint_path))
    worker = model.trainer.worker
    assert (worker.start_epoch, worker.read_results_csv()["train/box_loss"][-1]) == (1, 0)
    for path in checkpoint_path, worker.last:
        record = torch.load(path, weights_only=False)["train_args"]["resume_requires_ioukit_use_loss"]
        assert record["arguments"] == WISE_IOU


@pytest.mark.parametrize(
    "change", [{"kind": "wiou-v2"}, {"momentum": 0.1}, {"gain": 2}, {"matcher": "iou"}], ids=",".join
)
def test_resume_with_another_loss_raises(change, ultralytics, checkpoint_path):
    with pytest.raises(ValueError, match=r"kind='wiou-v3', gain=0.0, momentum=0.5\), but .* use_loss"):
        use_loss(ultralytics.YOLO(checkpoint_path), **WISE_IOU | change).train(resume=True)


def test_fine_tuning_accepts_another_loss(ultralytics, checkpoint_path, tmp_path):
    model = use_loss(ultralytics.YOLO(checkpoint_path), "giou")
    model.train(**write_dataset(tmp_path))
    assert min(read_box_losses(model)) > 0


@pytest.mark.slow
def test_only_resume_needs_ioukit(interrupted_model, checkpoint_path, tmp_path):
    interrupted_model.save(tmp_path / "saved.pt")
    shutil.copyfile(checkpoint_path, tmp_path / "last.pt")
    run_python(f"""
        import os, sys, pytest
        sys.modules["ioukit"] = None
        os.chdir({str(tmp_path)!r})
        from ultralytics import YOLO
        with pytest.raises(SyntaxError, match="resume_requires_ioukit_use_loss"):
            YOLO("last.pt").train(resume=True)
        for path in "last.pt", "saved.pt":
            assert len(YOLO(path).predict(torch.rand(1, 3, 64, 64))) == 1
        assert os.path.isfile(YOLO("last.pt").export(format="torchscript", imgsz=64))
        model = YOLO("last.pt")
        model.train(**{write_dataset(tmp_path)!r})
        assert model.trainer.read_results_csv()["train/box_loss"][-1] > 0
        assert b"ioukit_use_loss" not in model.trainer.last.read_bytes()
    """)


def test_loss_state_holds_the_running_means_of_a_network(build_network):
    model = use_loss(build_network("yolo26n"), "wiou-v3", momentum=0.5)
    compute_terms(model, make_batch(model))
    assert [mean.item() for mean in loss_state(model).state_dict().values()] == get_running_means(model)
