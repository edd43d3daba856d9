"""`use_nms` through Ultralytics' `predict`, `track`, `val` and `train`."""

import copy
import functools
import json
import pickle
import weakref
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import ioukit
from ioukit.integrations import restore_loss, restore_nms, use_loss, use_nms
from ioukit.integrations.ultralytics.suppression import suppress_predictions
from testing.fixtures.ultralytics_models import build_model, write_dataset
from testing.fixtures.ultralytics_outputs import inject_output, make_output
from testing.processes import run_doc_examples

if not find_spec("ultralytics"):  # importorskip would import it before it is configured as offline
    pytest.skip("needs ultralytics", allow_module_level=True)

pytestmark = pytest.mark.usefixtures("eager", "_block_connections")

CLASS_COUNT, ANCHOR_COUNT = 3, 84
IMAGE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
ARGUMENTS = {"imgsz": 64, "device": "cpu", "verbose": False}
HEADS = {"detect": ["Detect"], "obb": ["OBB", 1], "segment": ["Segment", 4, 8], "pose": ["Pose", [2, 3]]}


@pytest.fixture(scope="module")
def original_nms(ultralytics):
    return import_module("ultralytics.utils.nms").non_max_suppression


@pytest.fixture(scope="module")
def build_tiny_model(ultralytics, tmp_path_factory):
    """Return a function from a task to a model of five convolutions and a head."""

    def build(task):
        path, (name, *arguments) = tmp_path_factory.mktemp("model") / "tiny.yaml", HEADS[task]
        head = [[[2, 3, 4], 1, name, ["nc", *arguments]]]
        backbone = [[-1, 1, "Conv", [8, 3, 2]]] * 5
        config = {"nc": CLASS_COUNT, "backbone": backbone, "head": head}
        path.write_text(json.dumps(config | ({"kpt_shape": [2, 3]} if task == "pose" else {})))
        model = ultralytics.YOLO(path, task=task)
        model.model.kpt_shape = [2, 3]  # older versions set it only in training
        return model

    return functools.cache(build)


@pytest.fixture
def make_model(build_tiny_model):
    return lambda task: inject_output(copy.deepcopy(build_tiny_model(task)))


@pytest.fixture
def suppression_calls(monkeypatch):
    """The calls that reach ioukit, since axis-aligned results do not show whose NMS ran."""
    calls, module = [], import_module("ioukit.integrations.ultralytics.nms")
    monkeypatch.setattr(
        module, "suppress_predictions", lambda *a, **k: calls.append(k) or suppress_predictions(*a, **k)
    )
    return calls


def suppress_with_shapely(output, conf=0.25, iou=0.5, classes=None, agnostic=False, multi_label=False, max_det=300):
    """Return the rows (cx, cy, w, h, score, class, angle) that greedy NMS keeps of one image's `output`."""
    candidates, kept = [], []
    for x, y, width, height, *scores, angle in output.T.tolist():
        rectangle = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        polygon = shapely.affinity.rotate(rectangle, angle, use_radians=True)
        for label, score in enumerate(scores):
            if score > conf and (multi_label or score == max(scores)) and (classes is None or label in classes):
                candidates.append((score, label, polygon, [x, y, width, height, score, label, angle]))
    for _, label, polygon, row in sorted(candidates, key=lambda candidate: -candidate[0]):
        rivals = (other for other, other_row in kept if agnostic or other_row[5] == label)
        if all(polygon.intersection(other).area <= iou * polygon.union(other).area for other in rivals):
            kept.append((polygon, row))
    return torch.tensor([row for _, row in kept[:max_det]]).reshape(-1, 7)


def predict_scores(model, **arguments):
    (result,) = model.predict(IMAGE, **ARGUMENTS | arguments)
    return result.obb.conf


def has_exact_nms(model, **arguments):
    expected = suppress_with_shapely(make_output(1, ANCHOR_COUNT, CLASS_COUNT)[0])[:, 4]
    return predict_scores(model, conf=0.25, iou=0.5, **arguments).tolist() == expected.tolist()


def list_tensors(results):
    fields = (getattr(result, name) for result in results for name in ("boxes", "obb", "masks", "keypoints"))
    return [field.data for field in fields if field is not None]


def record_validation(model):
    """Return a list that receives the detections of each image that a validator of `model` evaluates."""
    detections = []

    def wrap_update(validator):
        def update_metrics(predictions, batch):
            detections.extend(copy.deepcopy(predictions))
            type(validator).update_metrics(validator, predictions, batch)

        validator.update_metrics = update_metrics

    model.add_callback("on_val_start", wrap_update)
    return detections


def write_task_dataset(root, task):
    corners = "0 0.25 0.3 0.75 0.3 0.75 0.7 0.25 0.7"
    labels = {"detect": "0 0.5 0.5 0.5 0.4", "pose": "0 0.5 0.5 0.5 0.4 0.4 0.4 2 0.6 0.6 2"}
    arguments = write_dataset(root, labels.get(task, corners))
    (root / "data.yaml").write_text("{train: images, val: images, names: [a, b, c], kpt_shape: [2, 3]}")
    return arguments


option_strategy = st.fixed_dictionaries(
    {
        "classes": st.none() | st.lists(st.integers(0, CLASS_COUNT), min_size=1, max_size=3),
        "agnostic": st.booleans(),
        "multi_label": st.booleans(),
        "max_det": st.sampled_from([1, 10, 2**30]),
    }
)
thresholds = st.sampled_from([0, 0.25, 0.5, 0.7, 1])


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(1, 3), thresholds, thresholds, st.sampled_from([20, 30_000]), option_strategy)
def test_axis_aligned_output_equals_the_original(original_nms, seed, image_count, conf, iou, max_nms, options):
    output = make_output(image_count, ANCHOR_COUNT, CLASS_COUNT, seed)
    output[:, 2, 0] *= -1
    options = options | {"nc": CLASS_COUNT, "max_nms": max_nms, "return_idxs": True}
    actual_rows, actual_indices = suppress_predictions(original_nms, (output, None), conf, iou, **options)
    rows, indices = original_nms(output.clone(), conf, iou, **options)
    assert_close(actual_rows, rows, rtol=0, atol=0)
    assert [x.tolist() for x in actual_indices] == [x.flatten().tolist() for x in indices]


@settings(max_examples=20)
@given(st.integers(0, 999), thresholds, st.sampled_from([0.1, 0.5, 0.7]), option_strategy)
def test_rotated_output_equals_greedy_nms_by_shapely(original_nms, seed, conf, iou, options):
    output = make_output(2, 30, CLASS_COUNT, seed)
    actual = suppress_predictions(original_nms, output, conf, iou, nc=CLASS_COUNT, rotated=True, **options)
    assert_close(actual, [suppress_with_shapely(x, conf, iou, **options) for x in output], rtol=0, atol=0)


def test_high_class_indices_do_not_round_the_boxes(original_nms):
    output = torch.zeros(1, 4 + 80, 2)
    output[0, :4] = torch.tensor([[5, 5, 10, 10], [5, 3.51, 10, 7.02]]).T  # IoU 0.702, or 0.7 at a resolution of 1/16
    output[0, -1] = torch.tensor([0.9, 0.8])
    assert len(suppress_predictions(original_nms, output, 0.25, 0.701)[0]) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_rows_are_float32(original_nms, dtype):
    output = make_output(2, ANCHOR_COUNT, CLASS_COUNT).to(dtype)
    actual = suppress_predictions(original_nms, output, 0.25, 0.7, nc=CLASS_COUNT)
    assert_close(actual, suppress_predictions(original_nms, output.float(), 0.25, 0.7, nc=CLASS_COUNT))


def test_candidates_are_the_boxes_before_suppression(original_nms):
    if "candidates" not in original_nms.__code__.co_varnames:
        pytest.skip("this version has no such parameter")
    output, actual, expected = make_output(2, ANCHOR_COUNT, CLASS_COUNT)[:, :-1], [], []
    output[..., 1] = output[..., 0] * torch.tensor([1] * 4 + [0.99] * CLASS_COUNT)  # IoU 1
    suppress_predictions(original_nms, output, 0.01, 0.5, candidates=actual)
    original_nms(output, 0.01, 0.5, candidates=expected)
    assert [sorted(x.tolist()) for x in actual] == [sorted(x.tolist()) for x in expected]


@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
def test_axis_aligned_predictions_do_not_change(make_model, suppression_calls, task):
    original, model = make_model(task), use_nms(make_model(task))
    cases = [{}, {"conf": 0.6, "iou": 0.2}, {"max_det": 3}, {"classes": 1}, {"classes": [0, 2], "agnostic_nms": True}]
    for arguments in [*cases, {"conf": 1.0}]:
        actual, expected = (x.predict([IMAGE] * 2, **ARGUMENTS | arguments) for x in (model, original))
        assert_close(list_tensors(actual), list_tensors(expected), rtol=0, atol=0)
        assert task == "segment" or bool(len(expected[0])) == (arguments in cases)
    assert len(suppression_calls) == len(cases) + 1


@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
def test_axis_aligned_validation_does_not_change(make_model, suppression_calls, tmp_path, task):
    arguments, models = write_task_dataset(tmp_path, task), (use_nms(make_model(task)), make_model(task))
    actual, expected = map(record_validation, models)
    for model in models:
        model.val(**arguments | {"max_det": 40})
    assert len(actual) == 4
    assert suppression_calls
    assert_close(actual, expected, rtol=0, atol=0)


def test_rotated_predictions_are_exact_only_in_that_model(make_model):
    model, other = make_model("obb"), make_model("obb")
    original_scores = predict_scores(model)
    assert has_exact_nms(use_nms(use_nms(model)))
    assert not has_exact_nms(other)
    assert_close(predict_scores(restore_nms(model)), original_scores)
    assert vars(model).keys() == vars(other).keys()
    assert model.callbacks == other.callbacks


def assert_validation_is_exact(detections):
    """Four images of 64 px are padded to 96 px, which gives 189 anchors."""
    expected = [suppress_with_shapely(x, 0.5, 0.3, multi_label=True) for x in make_output(4, 189, CLASS_COUNT)]
    assert_close([x["bboxes"] for x in detections], [x[:, [0, 1, 2, 3, 6]] for x in expected])


def test_rotated_validation_is_exact(make_model, tmp_path):
    model = use_nms(make_model("obb"))
    detections = record_validation(model)
    model.val(**write_task_dataset(tmp_path, "obb"), conf=0.5, iou=0.3)
    assert_validation_is_exact(detections)


def test_end_to_end_predictions_do_not_change(ultralytics):
    model, arguments = build_model(ultralytics, "yolo26n-obb"), ARGUMENTS | {"conf": 0.0, "max_det": 9, "nms": False}
    expected = list_tensors(model.predict(IMAGE, **arguments))
    assert_close(list_tensors(use_nms(model).predict(IMAGE, **arguments)), expected, rtol=0, atol=0)
    assert model.predictor.model.end2end
    assert len(expected[0]) == 9


@pytest.mark.parametrize(
    ("tracker", "arguments"),
    [("ultralytics-tracker", {"classes": [1], "max_det": 4}), ("botsort", {}), ("tracktrack", {})],
)
@pytest.mark.slow
def test_tracks_do_not_change(ultralytics, make_model, suppression_calls, tmp_path, tracker, arguments):
    directory = ultralytics.utils.ROOT / "cfg/trackers"
    if not (directory / "ultralytics-tracker.yaml").exists():
        pytest.skip("the trackers of older versions need the package lap")
    config = ultralytics.utils.YAML.load(directory / f"{tracker}.yaml")
    ultralytics.utils.YAML.save(tmp_path / "tracker.yaml", config | {"with_reid": True, "gmc_method": "none"})
    arguments = ARGUMENTS | arguments | {"tracker": str(tmp_path / "tracker.yaml"), "persist": True}
    actual, expected = (
        [model.track(IMAGE, **arguments)[0] for _ in range(4)]
        for model in (use_nms(make_model("detect")), make_model("detect"))
    )
    assert expected[-1].boxes.is_track
    assert len(suppression_calls) == (8 if tracker == "tracktrack" else 4)
    assert_close(list_tensors(actual), list_tensors(expected))


def test_copies_keep_the_nms_independently(make_model):
    model = use_nms(make_model("obb"))
    clones = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    restore_nms(model)
    for clone in clones:
        clone.reset_callbacks()
        clone.clear_callback(event="on_predict_start")
        assert has_exact_nms(clone)
    assert not has_exact_nms(model)


def test_saved_file_does_not_refer_to_ioukit(build_tiny_model, tmp_path):
    model = use_nms(copy.deepcopy(build_tiny_model("obb")))
    predict_scores(model)
    model.save(tmp_path / "model.pt")
    assert b"ioukit" not in (tmp_path / "model.pt").read_bytes()


def test_predictor_is_freed_without_garbage_collection(make_model):
    model = use_nms(make_model("obb"))
    predict_scores(model)
    reference, model.predictor = weakref.ref(model.predictor), None
    assert reference() is None


def test_custom_predictor_is_served_and_reused(make_model):
    model = use_nms(make_model("obb"))

    class CountingPredictor(model.task_map["obb"]["predictor"]):
        call_count = 0

        def postprocess(self, *args):
            self.call_count += 1
            return super().postprocess(*args)

    assert all(has_exact_nms(model, predictor=CountingPredictor) for _ in range(2))
    assert model.predictor.call_count == 2


def test_predictor_that_bypasses_the_nms_is_refused(make_model):
    model = use_nms(make_model("obb"))
    base = model.task_map["obb"]["predictor"]

    class BypassingPredictor(base):
        def postprocess(self, *args):
            return base.postprocess(self, *args)

    with pytest.raises(TypeError, match=r"BypassingPredictor\.postprocess does not reach the NMS"):
        predict_scores(model, predictor=BypassingPredictor)


def test_tiles_are_refused_only_for_rotated_boxes(ultralytics, make_model):
    if "tile" not in ultralytics.utils.DEFAULT_CFG_DICT:
        pytest.skip("this version has no tiling")
    image, models = np.tile(IMAGE, (2, 1, 1)), (use_nms(make_model("detect")), make_model("detect"))
    assert_close(*(list_tensors(model.predict(image, tile=True, **ARGUMENTS)) for model in models))
    model = use_nms(make_model("obb"))
    assert has_exact_nms(model)
    with pytest.raises(ValueError, match="tile=True"):
        predict_scores(model, tile=True)


def test_unsupported_models_are_refused(ultralytics, make_model):
    with pytest.raises(TypeError, match=r"not its \.model; got DetectionModel"):
        use_nms(make_model("detect").model)
    with pytest.raises(TypeError, match="got 'classify'"):
        use_nms(build_model(ultralytics, "yolo11n-cls"))
    with pytest.raises(TypeError, match="RTDETRPredictor"):
        use_nms(build_model(ultralytics, "rtdetr"))


def test_unsupported_versions_are_refused(ultralytics, make_model, original_nms, monkeypatch):
    @functools.wraps(original_nms)
    def suppress_by_other_rules(prediction, conf_thres, iou_thres, **options):
        return original_nms(prediction, conf_thres, iou_thres / 2, **options)

    def suppress_with_new_parameter(prediction, conf_thres, iou_thres, end2end=False, soft=False, **options):
        return original_nms(prediction, conf_thres, iou_thres, **options)

    model = make_model("obb")
    for function in suppress_by_other_rules, suppress_with_new_parameter:
        monkeypatch.setattr("ultralytics.utils.nms.non_max_suppression", function)
        with pytest.raises(RuntimeError, match="does not reproduce"):
            use_nms(model)
    monkeypatch.undo()
    monkeypatch.setattr(ultralytics, "__version__", "8.5.0")
    with pytest.raises(ValueError, match=r"got 8\.5\.0"):
        use_nms(model)
    assert not has_exact_nms(model)


@pytest.mark.slow
def test_training_validates_with_the_nms(build_tiny_model, suppression_calls, tmp_path):
    model = use_loss(use_nms(copy.deepcopy(build_tiny_model("obb"))), "iou")
    model.train(**write_task_dataset(tmp_path, "obb"))
    assert len(suppression_calls) == 2  # after the epoch, and of the best checkpoint
    assert b"ioukit.integrations" not in model.trainer.last.read_bytes()
    assert has_exact_nms(inject_output(restore_loss(model)))


@pytest.mark.slow
def test_default_backend_is_exact(make_model):
    with ioukit.backend("auto"):
        assert has_exact_nms(use_nms(make_model("obb")))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_exported_model_is_served(ultralytics, build_tiny_model, suppression_calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = use_nms(copy.deepcopy(build_tiny_model("obb")))
    exported = ultralytics.YOLO(model.export(format="torchscript", imgsz=64), task="obb")
    original_scores, expected = (predict_scores(x, conf=0.0) for x in (exported, model))
    assert len(expected) > len(original_scores)
    assert len(predict_scores(use_nms(exported), conf=0.0)) == len(expected)
    assert_close(predict_scores(restore_nms(exported), conf=0.0), original_scores)


@pytest.mark.slow
def test_documented_example_passes_its_assertions(ultralytics):
    assert run_doc_examples("docs/frameworks/ultralytics-nms.md")["model"].task == "obb"
