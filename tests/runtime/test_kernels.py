"""The compiled kernels agree with eager."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import ioukit
from ioukit.runtime.cpu import loader
from testing.assertions import assert_backends_agree, compute_value_and_gradients
from testing.generators import (
    AXIS_ALIGNED_FORMATS,
    KINDS_AND_FORMATS,
    ROTATED_FORMATS,
    make_boxes,
    make_loss,
    make_pairs_with_ties,
)
from testing.processes import run_python


@pytest.mark.parametrize(("kind", "fmt"), KINDS_AND_FORMATS)
def test_each_kind_matches_eager(kind, fmt, kernels):
    assert_backends_agree(make_loss(kind, fmt), *make_pairs_with_ties(fmt))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fmt", AXIS_ALIGNED_FORMATS + ROTATED_FORMATS)
def test_each_format_and_dtype_matches_eager(fmt, dtype, kernels):
    assert_backends_agree(make_loss("diou", fmt, "mean"), *make_pairs_with_ties(fmt, dtype=dtype))


@pytest.mark.parametrize(("kind", "fmt"), KINDS_AND_FORMATS)
def test_fast_path_matches_general_path(kind, fmt, kernels):
    """One degenerate pair sends its whole block to the general path."""
    pair = make_pairs_with_ties(fmt)[:, :128]
    interleaved = torch.stack([pair, torch.zeros_like(pair)], 2).flatten(1, 2)
    actual = [result[::2] for result in compute_value_and_gradients(make_loss(kind, fmt), *interleaved)]
    assert_close(actual, compute_value_and_gradients(make_loss(kind, fmt), *pair), rtol=1e-6, atol=1e-6)


def test_modifiers_match_eager(kernels):
    assert_backends_agree(
        make_loss("ciou", reduction="sum", inner=0.8, focaler=True, n=3), *make_pairs_with_ties("xyxy")
    )


def test_every_length_of_the_tail_block(kernels):
    for count in range(1, 66):
        assert_backends_agree(make_loss("iou", reduction="sum"), *make_boxes("xyxy", 2, count))


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize(
    "batch_shapes",
    [
        ((), (), ()),
        ((37,), (), (37,)),
        ((5, 1), (37,), (5, 37)),
        ((2, 1, 3), (4, 1), ()),
        ((2, 3, 1), (3, 1), (2, 1, 1)),
    ],
    ids=str,
)
def test_broadcasting(batch_shapes, reduction, kernels):
    pred, target, weight = (
        make_boxes("xyxy", *batch_shapes[0]),
        make_boxes("xyxy", *batch_shapes[1]),
        torch.rand(batch_shapes[2]),
    )
    assert_backends_agree(make_loss("iou", reduction=reduction), pred, target, weight)


def test_each_element_uses_its_own_grad_output(kernels):
    grad_output = torch.randn(40, 7).T
    assert_backends_agree(
        lambda a, b: ioukit.pairwise_iou(a, b) * grad_output, make_boxes("xyxy", 7), make_boxes("xyxy", 40)
    )
    assert_backends_agree(lambda a, b: ioukit.iou_loss(a, b, "iou") * -3, *make_boxes("xyxy", 2, 7))


def test_long_sum_keeps_full_precision(kernels):
    pair = make_boxes("xyxy", 2, 1).expand(2, 3_000_000, 4)
    assert_close(ioukit.iou_loss(*pair, "iou"), ioukit.iou_loss(*pair[:, 0], "iou"), rtol=2e-7, atol=0)


def test_context_manager_selects_the_backend():
    def get_backend_and_is_eager():
        loss = ioukit.iou_loss(make_boxes("xyxy").requires_grad_(), make_boxes("xyxy"), "iou")
        return ioukit.current_backend(), loss.grad_fn.name() == "DivBackward0"

    assert get_backend_and_is_eager() == ("numba", False)
    assert ioukit.current_backend("cuda") == ("triton" if find_spec("triton") else "eager")
    with ioukit.backend("Eager"):
        assert get_backend_and_is_eager() == ("eager", True)
        with ioukit.backend("numba"):
            assert get_backend_and_is_eager() == ("numba", False)


def test_environment_variable_selects_the_default_backend(monkeypatch):
    monkeypatch.setenv("IOUKIT_BACKEND", "eager")
    process = run_python("""
        import sys, ioukit
        print(ioukit.iou([0, 0, 1, 1], [0, 0, 1, 2]), ioukit.current_backend(), "llvmlite" in sys.modules)
    """)
    assert process.stdout.split() == ["0.5", "eager", "False"]


def test_broadcast_loss_allocates_no_memory_per_pair():
    a, b = make_boxes("xyxy", 2, 2000).requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        ioukit.iou_loss(a[:, None], b, "iou").backward()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert a.nbytes <= allocated < 2000 * 2000  # less than one byte per pair


@pytest.mark.parametrize("fmt", ["xyxy", "cxcywh_rad"])
@pytest.mark.parametrize("register_bytes", [16, 32, 64])
def test_vector_widths_of_other_cpus(register_bytes, fmt, monkeypatch, tmp_path):
    """Their lane counts and transposes, compiled to this CPU's instructions."""
    monkeypatch.setenv("IOUKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loader, "get_target", lambda: SimpleNamespace(register_bytes=register_bytes))
    ioukit.register_kind("uncompiled", overlap=lambda pair: pair.iof)
    assert_backends_agree(make_loss("uncompiled", fmt, "sum"), *make_pairs_with_ties(fmt))
