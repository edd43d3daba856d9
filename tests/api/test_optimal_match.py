"""The threshold of `optimal_match`, its decoder-layer dimension, and its transfer to the CPU."""

import math
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from ioukit import greedy_match, optimal_match
from ioukit.matching.transfer import move_to_cpu
from testing.generators import make_boxes
from testing.references import exact

pytestmark = pytest.mark.usefixtures("eager")


@given(st.integers(0, 2**32), st.integers(0, 4), st.integers(0, 4), st.sampled_from([0, 0.125, 0.25, 0.5, 1]))
def test_threshold_equals_brute_force(seed, pred_count, target_count, threshold):
    """The grid is so coarse that many IoUs equal the threshold."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(3, size=(pred_count + target_count, 2))
    pred, target = np.split(np.hstack([corners, corners + rng.integers(1, 4, size=corners.shape)]), [pred_count])
    similarity = [[exact.iou(a, b, "xyxy") for b in target.tolist()] for a in pred.tolist()]

    def compute_objective(matches):
        values = [similarity[i][j] for i, j in enumerate(matches) if j >= 0 and similarity[i][j] >= threshold]
        return len(values), sum(values)

    matches = optimal_match(pred, target, threshold=threshold)
    optimum = max(map(compute_objective, set(permutations([*range(target_count), *[-1] * pred_count], pred_count))))
    assert compute_objective(matches) == pytest.approx(optimum)
    assert (matches >= 0).sum() == optimum[0]


def test_threshold_applies_before_the_assignment():
    """The IoUs are [[0.9, 0.42], [0.43, 0.07]]. The diagonal has the larger sum, but only one pair above 0.3."""
    pred, target = [[1, 0, 10, 1], [-4, 0, 6, 1]], [[0, 0, 10, 1], [5, 0, 13, 1]]
    assert optimal_match(pred, target).tolist() == [0, 1]
    assert optimal_match(pred, target, threshold=0.3).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", [0.7, np.float64(0.7)])
def test_similarity_equal_to_threshold_matches_as_in_greedy_match(dtype, threshold):
    pred, target = torch.tensor([[[0, 0, 7, 1]], [[0, 0, 10, 1]]], dtype=dtype)
    assert optimal_match(pred, target, threshold=threshold) == greedy_match(pred, target, [1], threshold) == 0


def test_threshold_ignores_cost_and_gain():
    pred, target = [[0, 0, 1, 1], [5, 5, 6, 6]], [[0, 0, 1, 2]]
    assert optimal_match(pred, target, threshold=0.5, cost=[[9], [-9]], gain=0).tolist() == [0, -1]


@pytest.mark.parametrize("threshold", [math.nan, "0.5"])
def test_invalid_threshold_raises(threshold):
    with pytest.raises((TypeError, ValueError), match="threshold must be a finite number"):
        optimal_match([[0, 0, 1, 1]], [[0, 0, 1, 1]], threshold=threshold)


def test_layers_are_matched_independently():
    pred, target, cost = make_boxes("xyxy", 3, 2, 8), make_boxes("xyxy", 2, 4), torch.rand(3, 2, 8, 4)
    mask = torch.arange(4) < torch.tensor([[4], [1]])
    expected = [optimal_match(x, target, "giou", mask=mask, cost=y) for x, y in zip(pred, cost, strict=True)]
    assert_close(optimal_match(pred, target, "giou", mask=mask, cost=cost), torch.stack(expected))


@pytest.mark.parametrize("shape", [(3, 1), (1, 1), (3, 0)])
@pytest.mark.parametrize("cost_dtype", [torch.bfloat16, torch.float64])
def test_tensors_are_copied_in_one_transfer(shape, cost_dtype, monkeypatch):
    """CPU tensors pose as those of another device."""
    transfers = []
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(tensor) or tensor.clone())
    mask, cost = torch.tensor(True).expand(shape[1]), torch.rand(shape[::-1], dtype=cost_dtype, requires_grad=True).T
    values = [torch.rand(shape), mask, None, cost, np.ones(2)]
    assert_close(move_to_cpu(*values), values, rtol=0, atol=0)
    assert len(transfers) == 1
