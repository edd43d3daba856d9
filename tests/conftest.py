import gc
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():  # before Triton is imported
    os.environ["TRITON_INTERPRET"] = "1"

import ioukit
from ioukit.kinds.registry import KINDS
from ioukit.runtime import devices, preference
from ioukit.runtime.compiled import TRITON
from ioukit.runtime.gpu import launcher as gpu_launcher
from ioukit.runtime.gpu.formula_kernel import FormulaKernel

_LAUNCH_FORMULA_KERNEL = FormulaKernel.launch

torch.set_num_threads(1)  # several test processes share the cores
gc.set_threshold(100_000)  # the compilers make so many objects that collecting them took a tenth of the time
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _use_empty_cache(tmp_path_factory):
    """Every run compiles new kernels, which its workers share, and leaves the user's cache alone."""
    base_directory = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
        patch.setenv("IOUKIT_CACHE_DIR", str(shared_directory / "cache"))
        ioukit.current_backend()  # probes it, before any test patches a launcher or counts the cache's files
        yield


@pytest.fixture(scope="session")
def ultralytics_directory(tmp_path_factory):
    """For its settings. A process has only one, since Ultralytics reads the location at its first import."""
    return tmp_path_factory.mktemp("settings")


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _restore_kind_registry():
    with mock.patch.dict(KINDS):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreted") and not (preference.HAS_TRITON and devices.IS_TRITON_INTERPRETED):
        pytest.skip("needs Triton's interpreter")


def _use_backend(name, monkeypatch):
    """For "cuda", each launch copies its operands to the GPU and back, so that a test can use CPU tensors."""

    def launch_on_gpu(request):
        grad_output = None if request.grad_output is None else request.grad_output.cuda()
        request = request._replace(operands=[x.cuda() for x in request.operands], grad_output=grad_output)
        return [output.cpu() for output in gpu_launcher.launch(request)]

    def launch_formula_kernel_on_gpu(kernel, count, formula, operands, scalars, tensors, *arguments):
        copies = [x.cuda() for x in tensors]
        _LAUNCH_FORMULA_KERNEL(kernel, count, formula, [x.cuda() for x in operands], scalars, copies, *arguments)
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)

    if name == "cuda":
        from ioukit.search.gpu import nms_kernels, ranking_kernels

        def merge_splits_on_gpu(count, tensors, integers, launch=ranking_kernels.MERGE_SPLITS.launch):
            launch(count, copies := [x.cuda() for x in tensors], integers)
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.copy_(copy)

        def suppress_tile_on_gpu(*arguments, suppress_tile=nms_kernels.suppress_tile):
            return suppress_tile(*(x.cuda() if torch.is_tensor(x) else x for x in arguments)).cpu()

        monkeypatch.setattr(nms_kernels, "suppress_tile", suppress_tile_on_gpu)
        monkeypatch.setattr(ranking_kernels.MERGE_SPLITS, "launch", merge_splits_on_gpu)
        monkeypatch.setattr(FormulaKernel, "launch", launch_formula_kernel_on_gpu)
        monkeypatch.setattr(devices, "IS_TRITON_INTERPRETED", True)
        monkeypatch.setattr(TRITON, "launch_kernel", launch_on_gpu)
    with ioukit.backend("triton" if name == "cuda" else name):
        yield name


CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=["eager", "numba", CUDA])
def backend(request, monkeypatch):
    yield from _use_backend(request.param, monkeypatch)


@pytest.fixture(params=["numba", CUDA])
def kernels(request, monkeypatch):
    """The compiled backends that are fast enough for many pairs: not Triton's interpreter."""
    yield from _use_backend(request.param, monkeypatch)


@pytest.fixture(params=[pytest.param("triton", marks=pytest.mark.interpreted), CUDA])
def triton(request, monkeypatch):
    if request.param == "triton":  # outside its debug mode, it checks integers for overflow and drops the result
        from triton.runtime.interpreter import interpreter_builder as builder

        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    yield from _use_backend(request.param, monkeypatch)


@pytest.fixture
def eager():
    """For tests of the formulas, where a kernel for each case would only add compile time."""
    with ioukit.backend("eager"):
        yield


@pytest.fixture
def threads():
    """Sets PyTorch's thread count for one test."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)
