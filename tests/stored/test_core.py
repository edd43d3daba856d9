"""Pickles, state dicts and exported programs from a release still load. `write_format_1.py` wrote these files."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import ioukit

DIRECTORY = Path(__file__).parent / "format_1"


@pytest.fixture
def expected():
    return torch.load(DIRECTORY / "expected.pt")


def load_pickle(name):
    return pickle.loads((DIRECTORY / name).read_bytes())


def test_loss_state_dict_resumes_the_running_mean(expected, eager):
    loss = ioukit.IoULoss("wiou-v3", reduction="sum", momentum=0.25)
    loss.load_state_dict(torch.load(DIRECTORY / "loss_state_dict.pt"))
    assert_close(loss(*expected["inputs"][0]), expected["loss"])


def test_pickled_loss_keeps_its_options_and_running_mean(expected, eager):
    assert_close(load_pickle("loss.pkl")(*expected["inputs"][0]), expected["loss"])


def test_pickled_metrics_compute_and_accept_more_images(expected, eager):
    for metric, expected_metrics in zip(load_pickle("average_precision.pkl"), expected["metrics"], strict=True):
        assert metric.compute().figures() == pytest.approx(expected_metrics, nan_ok=True)
        target = {"boxes": [[0, 0, 2, 2, 0][: 4 if metric.fmt == "xyxy" else 5]], "labels": ["car"], "image_id": 1}
        metric.update([{"boxes": [], "scores": [], "labels": []}], [target])
        assert metric.compute().objects == 11


def test_pickled_best_match_result_loads_under_its_old_class_name():
    result = ioukit.BestMatch([0.5], [1])
    stored = pickle.dumps(result, protocol=2).replace(b"ioukit.measure\nBestMatch\n", b"ioukit.measure\nBest\n")
    assert b"BestMatch" not in stored
    assert pickle.loads(stored) == result


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch cannot load a program that a later version exported")
def test_exported_program_gives_the_same_results(expected):
    program = torch.export.load(DIRECTORY / "operators.pt2").module()
    assert_close(program(*expected["inputs"]), expected["program"])
