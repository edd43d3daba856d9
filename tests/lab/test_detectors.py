"""The detector wrappers of the training loop."""

import pytest

pytest.importorskip("torchvision")

from ioukit.lab.training.detectors import TorchvisionDetector

MODEL_NAME = "fasterrcnn_mobilenet_v3_large_320_fpn"


@pytest.mark.parametrize("key", ["min_size", "max_size"])
def test_size_setting_conflicts_with_image_size(key):
    with pytest.raises(ValueError, match=f"--image-size 64 would override {key}"):
        TorchvisionDetector(MODEL_NAME, ["cell"], 64, {"weights_backbone": None, key: 96})


def test_size_settings_apply_without_image_size():
    settings = {"weights_backbone": None, "min_size": 96, "max_size": 128}
    transform = TorchvisionDetector(MODEL_NAME, ["cell"], None, settings).model.transform
    assert (transform.min_size, transform.max_size) == ((96,), 128)
