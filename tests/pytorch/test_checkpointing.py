"""Activation checkpointing changes neither Wise-IoU's gradients nor its running mean."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ioukit
from testing.generators import make_boxes


def call_directly(function, *arguments):
    return function(*arguments)


def call_in_separate_regions(call_region, criterion, preds):
    return sum((i + 1) * call_region(criterion, pred) for i, pred in enumerate(preds))


def call_in_shared_regions(call_region, criterion, preds):
    def compute_terms(*preds):  # the square saves each loss for the backward pass
        return sum((i + 1) * criterion(pred) ** 2 for i, pred in enumerate(preds))

    return call_region(compute_terms, *preds[:2]) + criterion(preds[2]) + 3 * call_region(compute_terms, *preds[3:])


def call_in_nested_regions(call_region, criterion, preds):
    return call_region(lambda *preds: call_in_separate_regions(call_region, criterion, preds) ** 2, *preds)


def call_in_both_modes(call_region, criterion, preds):
    return call_in_separate_regions(call_region, partial(criterion, training=False), preds[:2]) + call_region(
        criterion, preds[2]
    )


def run_training(step, call_region, preds, target, device="cpu"):
    """Return the gradients and the state after two steps, each with two backward passes through one graph."""
    module, target = ioukit.IoULoss("wiou-v3", momentum=0.3).to(device), target.to(device)
    preds = [pred.clone().to(device).requires_grad_() for pred in preds]
    for _ in range(2):
        total = step(call_region, lambda pred, training=True: module.train(training)(pred * 1.1, target), preds)
        total.backward(retain_graph=True)
        total.backward()
    return [pred.grad for pred in preds[:3]], copy.deepcopy(module).state_dict()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    "step", [call_in_separate_regions, call_in_shared_regions, call_in_nested_regions, call_in_both_modes]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_several_calls_per_step_match_no_checkpointing(step, use_reentrant, device):
    *preds, target = make_boxes("xyxy", 7, 9)
    actual = run_training(step, partial(checkpoint, use_reentrant=use_reentrant), preds, target, device)
    assert_close(actual, run_training(step, call_directly, preds, target, device))


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    "step", [call_in_separate_regions, call_in_shared_regions, call_in_nested_regions, call_in_both_modes]
)
@pytest.mark.parametrize("offset", [0, 50], ids=["equal inputs", "disjoint inputs"])
def test_calls_with_equal_statistics_match_no_checkpointing(step, use_reentrant, offset, backend):
    if step is call_in_nested_regions and not use_reentrant:
        pytest.skip("nested non-reentrant checkpoints hide which call their recomputation starts from")
    pred, target = make_boxes("xyxy", 2, 9)
    preds = [pred + offset * (i + 1) for i in range(6)]
    actual = run_training(step, partial(checkpoint, use_reentrant=use_reentrant), preds, target)
    assert_close(actual, run_training(step, call_directly, preds, target))


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("compiles_step", [False, True], ids=["compiled loss", "compiled step"])
def test_compiled_checkpointing_matches_no_checkpointing(compiles_step, use_reentrant):
    def run_step(call_region, compile_function):
        module = ioukit.IoULoss("wiou-v3", momentum=0.3)
        leaves = [pred.clone().requires_grad_() for pred in preds]
        criterion = partial(module if compiles_step else compile_function(module), target=target)
        step = partial(call_in_separate_regions, call_region, lambda pred: criterion(pred))
        (compile_function(step) if compiles_step else step)(leaves).backward()
        return [leaf.grad for leaf in leaves], module.running_mean

    *preds, target = make_boxes("xyxy", 4, 9)
    torch.compiler.reset()
    compile_graph = partial(torch.compile, backend="aot_eager", fullgraph=True)
    actual = run_step(lambda *x: checkpoint(*x, use_reentrant=use_reentrant), compile_graph)
    assert_close(actual, run_step(call_directly, lambda function: function))
