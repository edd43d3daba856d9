"""Assertions on values and gradients."""

import torch
from torch.testing import assert_close

import ioukit


def compute_value_and_gradients(function, *tensors):
    """Return `function(*tensors)`, followed by the gradient of its sum in each of `tensors`."""
    leaves = [tensor.detach().clone().requires_grad_() for tensor in tensors]
    value = function(*leaves)
    return value.detach(), *torch.autograd.grad(value.sum(), leaves)


def compute_one_sided_differences(function, tensors, index, step):
    """Return the difference quotient of each pair's value in each coordinate of `tensors[index]`."""
    item_shape = tensors[index].shape[1:]
    steps = torch.eye(item_shape.numel(), dtype=torch.float64).view(-1, 1, *item_shape) * step
    perturbed = [x + steps if i == index else x.expand(len(steps), *x.shape) for i, x in enumerate(tensors)]
    return ((function(*perturbed) - function(*tensors)) / step).T.reshape_as(tensors[index])


def assert_matches_finite_differences(function, *tensors):
    """At a non-differentiable point, any gradient between the two one-sided derivatives passes."""
    for index, gradient in enumerate(compute_value_and_gradients(function, *tensors)[1:]):
        left, right = (compute_one_sided_differences(function, tensors, index, step) for step in (-1e-7, 1e-7))
        assert_close(gradient, gradient.clamp(left.minimum(right), left.maximum(right)), atol=1e-5, rtol=1e-5)


def assert_backends_agree(function, *tensors):
    """Assert that the current backend gives the value and gradients of eager."""
    with ioukit.backend("eager"):
        expected = compute_value_and_gradients(function, *tensors)
    assert_close(compute_value_and_gradients(function, *tensors), expected, rtol=2e-5, atol=2e-5)


def assert_all_finite(function, pair):
    """Assert that `function(*pair)` and its gradients are finite. A failure shows the first offending pair."""
    for result in compute_value_and_gradients(function, *pair):
        is_nonfinite = ~result.reshape(len(result), -1).isfinite().all(1)
        assert not is_nonfinite.any(), pair[:, is_nonfinite][:, 0].tolist()


def assert_matches_reference(kind, reference, a, b, fmt, atol=1e-6):
    """Assert that `kind` is in range and equals `reference(a[i], b[i], fmt)`, in both argument orders.

    It checks eager and the current backend. `atol` applies to float32; the tolerance for float64 is 1e-7.
    """
    expected = torch.tensor([reference(p, q, fmt) for p, q in zip(a.tolist(), b.tolist(), strict=True)], dtype=a.dtype)
    for backend in "eager", ioukit.current_backend():
        with ioukit.backend(backend):
            actual = ioukit.iou(torch.stack([a, b]), torch.stack([b, a]), kind, fmt=fmt)
        assert_close(actual, expected.expand(2, -1), rtol=0, atol=atol if a.dtype == torch.float32 else 1e-7)
        assert actual.max() <= 1
        assert actual.min() >= (0 if kind == "iou" else -1)
