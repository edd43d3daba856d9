"""`optimal_match` and `greedy_match`, against brute force."""

import math
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torchvision.ops import generalized_box_iou

from ioukit import greedy_match, optimal_match
from testing.generators import (
    AXIS_ALIGNED_FORMATS,
    NONBOX_FORMATS,
    ROTATED_FORMATS,
    get_face_options,
    make_boxes,
    make_shapes,
)
from testing.references import exact

pytestmark = pytest.mark.usefixtures("eager")

SEEDS = st.integers(0, 2**32)
A, B, C = [0, 0, 4, 4], [0, 0, 4, 3], [9, 9, 11, 11]


def make_grid_boxes(rng, count):
    """Return `count` boxes on so coarse a grid that many IoUs tie, or equal a threshold."""
    corner = rng.integers(3, size=(count, 2))
    return np.hstack([corner, corner + rng.integers(1, 4, size=(count, 2))])


def compute_exact_matrix(pred, target):
    rows = [[exact.iou(a, b, "xyxy") for b in target.tolist()] for a in pred.tolist()]
    return np.reshape(rows, (len(pred), len(target)))


def compute_objective(total_cost, matches):
    """Return the key that an optimal assignment minimizes: the negated number of matches, and then their cost."""
    costs = [total_cost[i, j] for i, j in enumerate(matches) if j >= 0 and total_cost[i, j] < math.inf]
    return -len(costs), sum(costs)


@given(SEEDS, st.integers(0, 4), st.integers(0, 4), st.sampled_from([0, 0.5]), st.sampled_from([0, 1, 2.5]))
def test_optimal_match_equals_brute_force(seed, pred_count, target_count, forbidden_fraction, gain):
    rng = np.random.default_rng(seed)
    pred, target = make_grid_boxes(rng, pred_count), make_grid_boxes(rng, target_count)
    mask = rng.random(target_count) < 0.8
    is_forbidden = rng.random((pred_count, target_count)) < forbidden_fraction
    cost = np.where(is_forbidden, math.inf, rng.normal(size=(pred_count, target_count)))
    total_cost = np.where(mask, cost - gain * compute_exact_matrix(pred, target), math.inf)
    matches = optimal_match(pred, target, mask=mask, cost=cost, gain=gain)
    assignments = set(permutations([*range(target_count), *[-1] * pred_count], pred_count))
    optimum = min(compute_objective(total_cost, assignment) for assignment in assignments)
    assert compute_objective(total_cost, matches) == pytest.approx(optimum)
    assert len(set(matches[matches >= 0])) == (matches >= 0).sum() == -optimum[0]


def test_padded_batch_matches_detr_assignment():
    pred, target, cost = make_boxes("xyxy", 4, 30).requires_grad_(), make_boxes("xyxy", 4, 6), torch.rand(4, 30, 6)
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0]]).bool()
    target[~mask], cost.mT[~mask] = math.nan, math.nan
    matches = optimal_match(pred, target, "giou", mask=mask, cost=cost.requires_grad_(), gain=2)
    expected = torch.full((4, 30), -1)
    for i, target_mask in enumerate(mask):
        total_cost = cost[i][:, target_mask] - 2 * generalized_box_iou(pred[i], target[i, target_mask])
        rows, columns = linear_sum_assignment(total_cost.detach())
        expected[i, rows] = target_mask.nonzero()[columns, 0]
    torch.testing.assert_close(matches, expected)


@given(SEEDS, st.integers(0, 8), st.integers(0, 6), st.sampled_from([0, 0.25, 1 / 3, 0.5, 1]))
def test_greedy_match_equals_reference(seed, pred_count, target_count, threshold):
    rng = np.random.default_rng(seed)
    pred, target = make_grid_boxes(rng, pred_count), make_grid_boxes(rng, target_count)
    scores = rng.integers(3, size=pred_count)
    labels, target_labels = rng.integers(2, size=pred_count), rng.integers(2, size=target_count)
    mask = rng.random(target_count) < 0.8
    overlaps, expected = compute_exact_matrix(pred, target), [-1] * pred_count
    for i in sorted(range(pred_count), key=lambda i: -scores[i]):
        available = [j for j in range(target_count) if mask[j] and j not in expected and labels[i] == target_labels[j]]
        candidates = [j for j in available if overlaps[i, j] >= threshold]
        expected[i] = max(candidates, key=overlaps[i].__getitem__, default=-1)
    matches = greedy_match(pred, target, scores, threshold, labels=labels, target_labels=target_labels, mask=mask)
    assert matches.tolist() == expected


@pytest.mark.parametrize("fmt", AXIS_ALIGNED_FORMATS + ROTATED_FORMATS + NONBOX_FORMATS)
def test_matching_recovers_a_permutation(fmt):
    target, order = make_shapes(fmt, 2, 5), torch.randperm(5)
    options = {"fmt": fmt, "kind": "mgiou"} | get_face_options(fmt)
    assert (optimal_match(target[:, order], target, **options) == order).all()
    assert (greedy_match(target[:, order], target, torch.rand(2, 5), 0.99, **options) == order).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int32])
def test_tensor_inputs_return_tensors_and_are_not_modified(dtype):
    originals = [torch.tensor(x, dtype=dtype) for x in ([C, A, B], [B, A], [1, 2, 3], [[0, 0], [0, 0], [0, 0]])]
    pred, target, scores, cost = copies = [x.clone() for x in originals]
    for matches in optimal_match(pred, target, cost=cost), greedy_match(pred, target, scores, 0.5):
        torch.testing.assert_close(matches, torch.tensor([-1, 1, 0]))
    torch.testing.assert_close(copies, originals)


@pytest.mark.cuda
def test_result_is_on_the_input_device():
    pred, target = torch.tensor([C, A]).cuda(), torch.tensor([A]).cuda()
    for matches in optimal_match(pred, target), greedy_match(pred, target, [1, 2], 0.5):
        torch.testing.assert_close(matches, torch.tensor([-1, 0]).cuda())


def test_greedy_match_with_lists_string_labels_padding_and_broadcast_targets():
    pred, scores = [[A, B, [math.nan] * 4], [B, A, A]], [[1, 2, -math.inf], [1, 2, 2]]
    matches = greedy_match(pred, [A, A], scores, 0.75, labels=["cat"] * 3, target_labels=["dog", "cat"])
    assert isinstance(matches, np.ndarray)
    assert matches.tolist() == [[-1, 1, -1], [-1, 1, -1]]


def test_scores_and_labels_keep_64_bit_precision():
    pred, target = torch.tensor([A, A]).float(), torch.tensor([A]).float()
    assert greedy_match(pred, target, [1, 1 + 1e-12], 0.5).tolist() == [-1, 0]
    matches = greedy_match(pred, target, [2, 1], 0.5, labels=[2**40, 2**40 + 1], target_labels=[2**40 + 1])
    assert matches.tolist() == [-1, 0]


INVALID_CALLS = {
    "NaN target": (
        lambda: optimal_match([[A, B]], [[A, [math.nan] * 4]]),
        r"pred\[0, 0\] and target\[0, 1\].*pass mask",
    ),
    "cost is -inf": (lambda: optimal_match([A, B], [A], cost=[[0], [-math.inf]]), r"pred\[1\] and target\[0\].*-inf"),
    "cost transposed": (lambda: optimal_match([A, B], [A], cost=[[0, 0]]), r"cost has shape \(1, 2\).*need \(2, 1\)"),
    "mask too short": (lambda: optimal_match([[A], [B]], [[A, B]], mask=[[1], [1]]), r"mask has shape \(2, 1\)"),
    "gain is a string": (lambda: optimal_match([A], [A], gain="2"), "gain must be a finite number"),
    "misspelled kind": (lambda: optimal_match([A], [A], "gioo"), "Did you mean 'giou'"),
    "infinite prediction": (
        lambda: greedy_match([[math.inf] * 4], [A], [1], 0.5),
        r"pred\[0\] and target\[0\].*not finite",
    ),
    "NaN score": (lambda: greedy_match([A, B], [A], [1, math.nan], 0.5), r"scores\[1\] is NaN"),
    "scores too short": (lambda: greedy_match([A, B], [A], [1], 0.5), r"scores has shape \(1,\)"),
    "score is a string": (lambda: greedy_match([A], [A], ["high"], 0.5), "scores must contain real numbers"),
    "NaN threshold": (lambda: greedy_match([A], [A], [1], math.nan), "threshold must be a finite number"),
    "target_labels missing": (lambda: greedy_match([A], [A], [1], 0.5, labels=[1]), "both labels and target_labels"),
    "mixed label types": (
        lambda: greedy_match([A], [A], [1], 0.5, labels=[1], target_labels=["1"]),
        "strings and some are numbers",
    ),
}


@pytest.mark.parametrize(("call", "message"), INVALID_CALLS.values(), ids=INVALID_CALLS)
def test_invalid_input_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
