"""Whole models that were pickled with a loss of ioukit 0.1.0 still train. `write_format_1_adapters.py` wrote them."""

import gzip
import io
import pickle
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from ioukit.integrations import loss_state, restore_loss, ultralytics
from ioukit.integrations.config import LossConfig
from testing.fixtures.pickled_models import compute_loss_terms, run_training_steps

DIRECTORY = Path(__file__).parent / "format_1/adapters"
USE_LOSS_MODELS = [
    "torchvision-faster_rcnn",
    "torchvision-retinanet",
    "torchvision-ssd",
    "transformers-yolos",
    "yolox-head",
]
MMDET_HEADS = ["mmdet-retina_head", "mmdet-detr_head"]

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.filterwarnings("ignore:.*torch.cuda.amp.autocast")]


def load_fixture(name):
    framework = name.partition("-")[0]
    pytest.importorskip(framework)
    if framework == "mmdet":
        import_module("testing.fixtures.mmdet_models")  # stubs MMCV's compiled operators
    content = gzip.decompress((DIRECTORY / f"{name}.pt.gz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=False)


@pytest.mark.parametrize("name", USE_LOSS_MODELS + MMDET_HEADS)
def test_pickled_model_trains_with_the_same_loss(name):
    stored = load_fixture(name)
    model = pickle.loads(pickle.dumps(stored["model"]))  # it can also be saved again
    assert_close(run_training_steps(model, stored["inputs"]), stored["history"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", USE_LOSS_MODELS)
def test_restore_loss_removes_the_pickled_loss(name):
    stored = load_fixture(name)
    model = stored["model"]
    assert max(loss_state(model).state_dict().values()) < 1
    terms = compute_loss_terms(restore_loss(model), stored["inputs"])
    assert_close(terms, stored["original_terms"], rtol=1e-4, atol=1e-6)
    assert b"ioukit" not in pickle.dumps(model)


def test_pickled_yolo_callbacks_keep_their_arguments():
    start_callback, epoch_callback, tune = pickle.loads((DIRECTORY / "ultralytics-callbacks.pkl").read_bytes())
    assert start_callback.args == (LossConfig("wiou-v3", {"momentum": 0.5}, 2, "n-iou", {"n": 1}),)
    assert ultralytics._is_adapter_callback(start_callback)
    assert ultralytics._is_adapter_callback(epoch_callback)
    with pytest.raises(TypeError, match="restore_loss"):
        tune()
