"""Autograd features and function transforms work on any backend: what a kernel does not support runs eager."""

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import make_boxes, make_loss

pytestmark = pytest.mark.parametrize(("fmt", "reduction"), [("xyxy", "sum"), ("xyxy", "none"), ("cxcywh_rad", "sum")])


@pytest.fixture
def pair(fmt):
    return make_boxes(fmt, 2, 5, dtype=torch.float64)


@pytest.fixture
def criterion(fmt, reduction):
    return make_loss("diou", fmt, reduction)


def test_first_and_second_derivatives_pass_gradcheck(criterion, pair):
    leaves = [boxes.clone().requires_grad_() for boxes in pair]
    assert torch.autograd.gradcheck(criterion, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(criterion, leaves)


def test_repeated_backward_accumulates_gradients(criterion, pair):
    pred = pair[0].clone().requires_grad_()
    total = criterion(pred, pair[1]).sum() * 3
    total.backward(retain_graph=True)
    total.backward()
    assert_close(pred.grad, 6 * compute_value_and_gradients(criterion, *pair)[1])


def test_loss_can_be_scaled_in_place(criterion, pair):
    assert_close(
        compute_value_and_gradients(lambda *x: criterion(*x).mul_(3), *pair),
        [3 * x for x in compute_value_and_gradients(criterion, *pair)],
    )


def test_vmap_of_grad_matches_autograd(criterion, pair):
    assert_close(torch.func.vmap(torch.func.grad(criterion))(*pair), compute_value_and_gradients(criterion, *pair)[1])


def test_device_without_kernels_runs_eager(criterion, pair):
    assert criterion(*pair.to("meta")).shape == criterion(*pair).shape
    assert ioukit.current_backend("meta") == "eager"
