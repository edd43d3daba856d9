"""ioukit inside a training loop."""

import copy
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ioukit
from ioukit.compiler import formula
from testing.assertions import compute_value_and_gradients
from testing.generators import KINDS_AND_FORMATS, NONBOX_FORMATS, get_face_options, make_boxes, make_loss, make_shapes
from testing.processes import run_python


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fmt", ["cxcywh", "cxcywh_rad"])
def test_autocast_with_gradient_scaler(fmt, dtype, backend):
    target = make_boxes(fmt, 20)
    layer = torch.nn.Linear(target.shape[1], target.shape[1])
    optimizer, scaler = torch.optim.SGD(layer.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=256)

    def run_step(features):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            pred = layer(features).exp()
            loss = ioukit.iou_loss(pred, target, "diou", fmt=fmt)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return pred, loss

    features = torch.randn_like(target)
    pred, initial_loss = run_step(features)
    assert pred.dtype == dtype
    assert_close(initial_loss, ioukit.iou_loss(pred.float(), target, "diou", fmt=fmt))
    assert run_step(features)[1] < initial_loss
    weight_before = layer.weight.clone()
    assert run_step(features * 1e4)[1].isnan()  # an overflow, which the scaler must detect
    assert layer.weight.equal(weight_before)
    assert scaler.get_scale() == 128


@pytest.mark.parametrize("fmt", ["xyxy", "polygon", "polyhedron"])
@pytest.mark.slow
def test_training_works_after_a_call_in_inference_mode(fmt, backend):
    options = {"faces": ioukit.CUBOID_FACES[::-1]} if get_face_options(fmt) else {}  # faces that are not cached yet
    loss, pair = make_loss("mgiou", fmt, **options), make_shapes(fmt, 2, 9)
    with torch.inference_mode():
        inference_loss = loss(*pair.clone())
    assert_close(compute_value_and_gradients(loss, *pair)[0], inference_loss)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["ciou", "wiou-v3"])
def test_activation_checkpointing(kind, reentrant, backend):
    module = ioukit.IoULoss(kind, **{"momentum": 0.5} if kind == "wiou-v3" else {})
    module_copy, (pred, target) = copy.deepcopy(module), make_boxes("xyxy", 2, 9)
    expected = compute_value_and_gradients(lambda x: module_copy(x * 2, target), pred)[1]
    checkpoint(lambda x: module(x * 2, target), pred.requires_grad_(), use_reentrant=reentrant).backward()
    assert_close((pred.grad, module.state_dict()), (expected, module_copy.state_dict()))


def _train_on_rank(rank, directory):
    boxes = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 2], [0, 0, 1, 4.0]])
    distributed.init_process_group("gloo", (directory / "store").as_uri(), timedelta(seconds=120), 2, rank)
    synchronized, local = (ioukit.IoULoss("wiou-v3", momentum=1, synchronize=x) for x in (True, False))
    model, means = torch.nn.parallel.DistributedDataParallel(torch.nn.PReLU()), []
    for split in 1, 0:  # in the second step, rank 0 has no boxes
        pred = model((boxes[:split], boxes[split : 2 + split])[rank])
        (synchronized(pred, boxes[2]) + local(pred, boxes[2])).backward()
        means += round(synchronized.running_mean.item(), 4), round(local.running_mean.item(), 4)
    torch.save(means, directory / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_running_mean_is_synchronized_across_ranks(tmp_path):
    torch.multiprocessing.spawn(_train_on_rank, (tmp_path,), nprocs=2)
    actual = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    assert actual == [[0.4167, 0.75, 0.625, 0.75], [0.4167, 0.25, 0.625, 0.625]]


@pytest.mark.slow
def test_pickled_loss_runs_in_spawned_workers():
    process = run_python("""
        import functools, torch, ioukit
        loss = functools.partial(ioukit.IoULoss("n-iou", n=1), target=[0, 0, 1, 4])
        print(*torch.utils.data.DataLoader(
            [[0, 0, 1, 1], [0, 0, 1, 4]], num_workers=2, collate_fn=loss, multiprocessing_context="spawn", timeout=200
        ))
    """)
    assert list(map(float, process.stdout.split())) == pytest.approx([0.6, 0])


@pytest.mark.parametrize("fmt", ["xyxy", *NONBOX_FORMATS])
def test_meta_tensors_give_the_right_shapes(fmt):
    a, b = make_shapes(fmt, 2, 5).to("meta")
    value, gradient, _ = compute_value_and_gradients(make_loss("mgiou", fmt), a, b)
    assert (value.shape, gradient.shape) == ((5,), a.shape)
    assert ioukit.collision_loss(a, fmt=fmt, reduction="none", **get_face_options(fmt)).is_meta


class ForbidFloat64Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64, func
        return result


@pytest.mark.parametrize(
    ("kind", "fmt"), KINDS_AND_FORMATS + [(k, fmt) for fmt in NONBOX_FORMATS for k in ioukit.list_kinds(fmt)]
)
@pytest.mark.slow
def test_device_without_float64_computes_in_float32(kind, fmt, monkeypatch, eager):
    """The CPU simulates such a device. Some pairs are empty, identical or axis-aligned."""
    pair = make_shapes(fmt, 2, 60)
    pair[0, 0], pair[1, 1], pair[:, 2], pair[0, 3] = 0, 0, 0, pair[1, 3]
    pair[:, 20:] += torch.randn_like(pair[:, 20:]) * 0.01  # avoids ties, which would depend on rounding
    if fmt == "polygon":
        pair[:, 4:20] = (pair[:, 4:20] * 4).round()

    def compute_loss(a, b):
        agents = torch.stack([a, b])
        collisions = ioukit.collision_loss(agents, fmt=fmt, dim=0, reduction="none", **get_face_options(fmt))
        return make_loss(kind, fmt)(a, b) + collisions[0]

    expected = compute_value_and_gradients(compute_loss, *pair)
    monkeypatch.setattr(formula, "_DEVICE_TYPES_WITHOUT_FLOAT64", {"cpu"})
    with ForbidFloat64Mode():
        actual = compute_value_and_gradients(compute_loss, *pair)
        integer_result = ioukit.iou(pair[0].long(), pair[1].long(), "mgiou", fmt=fmt, **get_face_options(fmt))
    assert integer_result.dtype == torch.float32
    assert all(x.isfinite().all() for x in actual)
    assert_close(actual[0][2:], expected[0][2:], rtol=1e-4, atol=1e-4)
    assert_close([x[20:] for x in actual], [x[20:] for x in expected], rtol=1e-3, atol=1e-3)
