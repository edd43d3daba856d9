"""Tests that need a real GPU."""

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import NONBOX_FORMATS, make_boxes, make_loss, make_scattered_shapes, make_shapes

pytestmark = pytest.mark.cuda

CASES = [("ciou", "xyxy"), ("wiou-v3", "xyxy"), ("iou", "cxcywh_rad"), *(("mgiou", fmt) for fmt in NONBOX_FORMATS)]


@pytest.mark.parametrize("name", ["triton", "eager"])
@pytest.mark.parametrize(("kind", "fmt"), CASES)
def test_cuda_tensors_agree_with_the_cpu(kind, fmt, name):
    pair, loss = make_shapes(fmt, 2, 1001), make_loss(kind, fmt)
    expected = compute_value_and_gradients(loss, *pair)
    with ioukit.backend(name):
        actual = compute_value_and_gradients(loss.cuda(), *pair.cuda())
    assert_close([x.cpu() for x in actual], expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(("kind", "fmt"), CASES)
def test_loss_can_be_captured_in_a_cuda_graph(kind, fmt):
    loss, (pred, target) = make_loss(kind, fmt, "mean").cuda(), make_shapes(fmt, 2, 1001).cuda()

    def run_step():
        return compute_value_and_gradients(lambda pred: loss(pred, target, 0.5), pred)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = run_step()
    pred.copy_(pred.roll(1, 0))
    graph.replay()
    assert_close(captured, run_step(), rtol=0, atol=0)


def test_sums_are_deterministic():
    cars = make_boxes("cxcywh_rad", 500, 10).cuda()
    for function in (
        lambda x: ioukit.collision_loss(x, fmt="cxcywh_rad", dim=0),
        lambda x: ioukit.pairwise_iou(x[:, 0], x[:, 1], fmt="cxcywh_rad"),
    ):
        assert_close(
            compute_value_and_gradients(function, cars), compute_value_and_gradients(function, cars), rtol=0, atol=0
        )


@pytest.mark.parametrize("fmt", ["xyxy", "cxcywh_rad", "polygon", "cuboid"])
def test_searches_agree_with_the_cpu(fmt):
    inputs = (
        make_scattered_shapes(fmt, 5000, dtype=torch.float64),
        torch.rand(5000).round(decimals=2),
        torch.randint(2, (5000,)),
    )

    def run_searches(shapes, scores, labels):
        hard = ioukit.nms(shapes, scores, 0.3, fmt=fmt, labels=labels)
        soft = ioukit.soft_nms(shapes, scores, fmt=fmt, labels=labels, max_kept=50)
        return hard, soft, [side.values for side in ioukit.best_match(shapes[:2500], shapes[2500:], fmt=fmt)]

    assert_close(run_searches(*(x.cuda() for x in inputs)), run_searches(*inputs), check_device=False)


def test_loss_takes_three_launches():
    pred, target = (side.cuda() for side in make_boxes("xyxy", 2, 5000))
    pred, grad_output = pred.half().requires_grad_(), torch.ones((), device="cuda")
    torch.autograd.grad(ioukit.iou_loss(pred, target, "ciou"), pred, grad_output)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.autograd.grad(ioukit.iou_loss(pred, target, "ciou"), pred, grad_output)
        torch.cuda.synchronize()
    names = [x.name for x in profile.events() if x.device_type.name == "CUDA" and "Memset" not in x.name]
    assert len(names) == 3, names


def test_offsets_beyond_31_bits():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GB")
    a, b = make_boxes("xyxy", 2, 46_400).cuda()
    assert_close(ioukit.pairwise_iou(a, b)[-3:], ioukit.pairwise_iou(a[-3:], b))


def test_autocast_with_a_scaler_under_compile():
    layer, (features, target) = torch.nn.Linear(4, 4).cuda(), make_boxes("cxcywh", 2, 300).cuda()

    def compute_loss(features):
        with torch.autocast("cuda", torch.float16):
            return ioukit.iou_loss(layer(features).sigmoid() * 4, target, "ciou", fmt="cxcywh") * 1024

    actual = compute_value_and_gradients(torch.compile(compute_loss, fullgraph=True), features)
    with ioukit.backend("eager"):
        assert_close(actual, compute_value_and_gradients(compute_loss, features), rtol=2e-2, atol=2e-2)
