"""Counts what the assigners would launch on a GPU. They run on meta tensors, where reading a value raises an error."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ioukit.runtime import autograd, dispatch
from ioukit.runtime.compiled import TRITON
from ioukit.runtime.gpu import formula_kernel, launcher
from ioukit.runtime.gpu.triton_function import TritonFunction
from testing.fixtures.assignment_scenes import convert_scene, make_scene, map_tensors, run_assigner

pytest.importorskip("triton")


class LaunchRecorder(TorchDispatchMode):
    """Records every operator on the device, except for views and allocations."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [x for x in (*args, result) if torch.is_tensor(x)]
        is_on_device, is_on_host = any(x.is_meta for x in tensors), any(x.is_cpu and x.ndim for x in tensors)
        assert not (is_on_device and is_on_host), f"{operator} copies between the host and the device"
        if is_on_device and not operator.is_view and "empty" not in operator.name():
            self.launches.append(operator.name())
        return result


@pytest.fixture
def record_launches(monkeypatch):
    recorder = LaunchRecorder()
    monkeypatch.setattr(dispatch, "get_compiled_backend", lambda _: TRITON)
    monkeypatch.setattr(TRITON, "is_usable", lambda _: True)
    monkeypatch.setattr(TritonFunction, "launch", lambda *_: recorder.launches.append("Triton"))
    for module in dispatch, autograd:
        monkeypatch.setattr(module, "can_read_memory", lambda _: True)
    for module in launcher, formula_kernel:
        monkeypatch.setattr(module, "get_warp_size", lambda _: 32)

    def record(name, scene, **options):
        scene = map_tensors(scene, lambda x: x.to("meta"))
        options = {key: x.to("meta") if torch.is_tensor(x) else x for key, x in options.items()}
        recorder.launches = []
        with recorder:
            run_assigner(name, scene, **options)
        return recorder.launches

    return record


@pytest.mark.parametrize("fmt", ["xyxy", pytest.param("cxcywh_rad", marks=pytest.mark.slow)])
def test_task_aligned_assignment_takes_at_most_12_launches(fmt, record_launches):
    """The inputs are as under autocast: half-precision predictions, transposed scores and float labels."""
    scene = convert_scene(make_scene(3, 9), fmt)
    scene.pred, scene.labels = scene.pred.half(), scene.labels.float()
    scene.class_scores = scene.class_scores.half().mT.contiguous().mT
    options = {"regions": scene.targets, "strides": scene.strides, "min_strides": scene.labels}
    options |= {"conflicts": "containing", "max_positives": 1}
    assert record_launches("task_aligned", scene) == ["Triton"] * 8
    assert len(record_launches("task_aligned", scene, **options)) == 10
    large_scene = convert_scene(make_scene(1, 1, 1024, class_count=1), fmt)  # its rows are split, and then merged
    assert len(record_launches("task_aligned", large_scene, conflicts="containing", max_positives=1)) == 11


@pytest.mark.parametrize("name", ["max_iou", "atss", "task_aligned", "simota"])
def test_launches_do_not_grow_with_the_batch_or_the_targets(name, record_launches):
    launches = record_launches(name, make_scene(2, 3))
    assert "Triton" in launches
    assert record_launches(name, make_scene(9, 200)) == launches


def test_reading_a_value_would_fail_these_tests():
    for read_value in torch.Tensor.item, torch.Tensor.nonzero, torch.Tensor.cpu:
        with pytest.raises((RuntimeError, NotImplementedError)):
            read_value(torch.ones(1, device="meta"))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["max_iou", "atss", "task_aligned", "simota"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gpu_equals_cpu_without_synchronizing(name, dtype):
    scene = make_scene(4, 50, 320)
    scene.pred, scene.class_scores = scene.pred.to(dtype), scene.class_scores.to(dtype)
    gpu_scene = map_tensors(scene, torch.Tensor.cuda)
    run_assigner(name, gpu_scene)  # probes the backend
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run_assigner(name, gpu_scene)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, run_assigner(name, scene), check_device=False)
