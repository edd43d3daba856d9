"""The stress checks detect injected faults. CI runs the stress command itself."""

import sys

import pytest
import torch

import ioukit
from ioukit.runtime.compiled import NUMBA

if sys.platform != "linux":
    pytest.skip("the stress tests require Linux", allow_module_level=True)

from stress import growth, kinds, overlaps, readers, training


@pytest.mark.parametrize(
    "corrupt",
    [lambda iou: iou * 0.9999, lambda iou: iou + 1e-6, lambda iou: iou / (iou > 0)],
    ids=["scaled", "offset", "nan-if-disjoint"],
)
def test_overlap_check_detects_incorrect_iou(corrupt, monkeypatch):
    assert overlaps.check_source("xyxy", 14, 50, 2).passed
    original_iou = ioukit.iou
    monkeypatch.setattr(ioukit, "iou", lambda a, b, fmt: corrupt(original_iou(a, b, fmt=fmt)))
    assert not overlaps.check_source("xyxy", 14, 50, 2).passed


def test_kind_check_detects_kernel_that_differs_from_eager(monkeypatch):
    launch_kernel = NUMBA.launch_kernel
    monkeypatch.setattr(NUMBA, "launch_kernel", lambda *args: [output * 1.001 for output in launch_kernel(*args)])
    assert not kinds.check_format("xyxy", ["iou"]).passed


def test_training_check_detects_memory_leak():
    leaked = []
    result = training.check_memory_growth(lambda _: leaked.append(torch.ones(10_000)), 0, 1000)
    assert not result.passed


def test_growth_check_detects_quadratic_memory():
    workload = growth.Workload("{}", 500, lambda size: lambda: torch.ones(size, size))
    assert not growth.check_growth(workload, timed=False).passed


@pytest.mark.parametrize("read", [lambda text: int(text) > 0, lambda text: text == "1"], ids=["crashes", "misreads"])
def test_reader_check_detects_faulty_reader(read, tmp_path):
    path = tmp_path / "number"
    path.write_text("1")
    assert not readers.fuzz_reader("", lambda path: read(path.read_text("latin-1")), [path], 30).passed
