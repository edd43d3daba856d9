"""`IoULoss`, and Wise-IoU's running mean."""

import copy
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.generators import make_boxes
from testing.references.published import PublishedLosses


def test_module_matches_function():
    pair, weight = make_boxes("ltwh", 2, 9), torch.rand(9)
    module = ioukit.IoULoss("n-ciou", fmt="ltwh", reduction="sum", n=2)
    assert module(*pair, weight) == ioukit.iou_loss(*pair, "n-ciou", fmt="ltwh", weight=weight, reduction="sum", n=2)
    module.options["n"] = 0
    assert_close(module(*pair), ioukit.iou_loss(*pair, "ciou", fmt="ltwh", reduction="sum"))
    assert repr(module) == "IoULoss('n-ciou', fmt='ltwh', reduction='sum', n=0)"
    assert not module.state_dict()


@pytest.mark.parametrize("kind", ["wiou-v2", "wiou-v3"])
def test_running_mean_is_updated_before_use_and_only_in_training(kind, backend):
    module, mean = ioukit.IoULoss(kind, momentum=0.25), 1
    for is_training in True, True, False:
        pair = make_boxes("xyxy", 2, 30)
        if is_training:
            mean = 0.75 * mean + 0.25 * PublishedLosses(*pair).iou().mean()
        assert_close(module.train(is_training)(*pair), PublishedLosses(*pair)[kind](mean=mean).mean())
        assert_close(module.running_mean, mean)


def test_running_mean_ignores_padding_nonfinite_pairs_and_empty_batches(backend):
    module, pair = ioukit.IoULoss("wiou-v3", momentum=1), make_boxes("xyxy", 2, 9)
    expected = PublishedLosses(*pair[:, 3:]).iou().mean()
    pair[0, 0, 0] = math.inf
    module(*pair, torch.tensor([1, 0, math.nan, 1, 1, 1, 1, 1, 1]))
    module(*pair[:, :0])
    module(*pair[:, :1])
    assert_close(module.running_mean, expected)


def test_two_calls_share_one_backward_pass(backend):
    module, (pred, target) = ioukit.IoULoss("wiou-v3", reduction="none", momentum=0.5), make_boxes("xyxy", 2, 9)
    module_copy, pred_copy = copy.deepcopy(module), pred.clone().requires_grad_()
    (module(pred.requires_grad_(), target) + module(pred, target)).sum().backward()
    for _ in range(2):
        module_copy(pred_copy, target).sum().backward()
    assert_close(pred.grad, pred_copy.grad)


def test_running_mean_survives_pickling_and_stays_float32():
    module = ioukit.IoULoss("wiou-v3")
    module.load_state_dict({"running_mean": torch.tensor(0.123456)})  # the stored format
    for module_copy in copy.deepcopy(module).half(), pickle.loads(pickle.dumps(module)):
        assert_close(dict(module_copy.state_dict()), {"running_mean": torch.tensor(0.123456)}, rtol=0, atol=0)
