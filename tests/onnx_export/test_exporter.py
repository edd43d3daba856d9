"""How `torch.onnx.export` finds the translations, and the errors for what it cannot export."""

import importlib.util
import io
import sys
from functools import partial
from unittest import mock

import pytest
import torch

import ioukit
from ioukit.utils.import_hooks import call_after_import
from testing.generators import make_shapes
from testing.onnx_models import FunctionModule, OnnxModel


def test_import_hook_runs_after_the_module_and_keeps_its_loader(tmp_path, monkeypatch):
    (tmp_path / "hooked_module.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    values = []
    with mock.patch.dict(sys.modules):
        call_after_import("hooked_module", lambda: values.append(sys.modules["hooked_module"].VALUE))
        assert importlib.util.find_spec("hooked_module").loader.get_source("hooked_module") == "VALUE = 1"
        assert not values
        assert isinstance(importlib.import_module("hooked_module").__loader__, importlib.machinery.SourceFileLoader)
        call_after_import("hooked_module", lambda: values.append(2))
    assert values == [1, 2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda boxes: ioukit.nms(boxes, boxes[:, 0], 0.5),
        lambda boxes: ioukit.pairwise_iou(boxes, boxes),
        lambda boxes: ioukit.convert(boxes, "xyxy", "ltwh"),
        lambda x: ioukit.postprocess_detections(x[None], x[None], iou_threshold=1, score_threshold=0, max_detections=1),
    ],
)
def test_torchscript_exporter_is_rejected(function):
    with pytest.raises(NotImplementedError, match="pass dynamo=True"):
        torch.onnx.export(FunctionModule(function), (make_shapes("xyxy", 3),), io.BytesIO(), dynamo=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "fmt", "message"),
    [
        (lambda x: ioukit.soft_nms(x, x[:, 0]), "xyxy", "soft_nms cannot be exported"),
        (lambda x: ioukit.iou_loss(x, x, "giou"), "xyxy", "reduction of 'giou' on 'xyxy' cannot be exported"),
        (lambda x: ioukit.best_match(x, x)[0].indices, "xyxy", "No ONNX function found for .*ioukit"),
    ],
)
def test_unsupported_functions_are_rejected(function, fmt, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        OnnxModel(function, make_shapes(fmt, 3))


@pytest.mark.slow
def test_dynamic_vertex_count_is_rejected():
    with pytest.raises(torch.onnx.OnnxExporterError, match="needs static vertex counts"):
        OnnxModel(partial(ioukit.iou, fmt="polygon"), *make_shapes("polygon", 2, 3), dynamic_rank=2)
