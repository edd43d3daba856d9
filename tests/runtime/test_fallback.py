"""A backend that cannot run falls back to eager with one warning, and raises if it was chosen explicitly."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import ioukit
from ioukit.cli import checking
from ioukit.cli.main import main
from ioukit.runtime import devices
from ioukit.runtime.compiled import NUMBA, TRITON
from ioukit.runtime.cpu import jit, launcher
from ioukit.runtime.eager_backend import EAGER
from ioukit.runtime.gpu import launcher as gpu_launch
from ioukit.search.cpu import launcher as search_launcher
from ioukit.utils import torch_compat
from testing.assertions import compute_value_and_gradients
from testing.generators import make_boxes
from testing.processes import run_python

STORED = Path(__file__).parents[1] / "stored/format_1"
# Counts every warning, and exercises a loss, its gradient, NMS and the operator of exported programs.
PROGRAM = """
    import warnings, ioukit
    pred = torch.tensor([[0.0, 0, 4, 2]], requires_grad=True)
    key = repr(("pair", "dice", "xyxy", (("inner", None), ("focaler", None), ("n", None)), 0, "loss", False))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (loss,) = torch.ops.ioukit.launch(key, [pred, torch.tensor([[0.0, 0, 4, 6]])], [], [1], [], True, None)
        (loss + ioukit.iou_loss(pred, [[0, 0, 4, 8]], "iou")).backward()
        assert ioukit.nms([[0, 0, 4, 2], [0, 0, 4, 3]], [1, 2], 0.5).tolist() == [1]
    assert (loss.item(), pred.grad[0, 3].item(), ioukit.current_backend()) == (0.5, -0.3125, "eager")
    print(*(warning.message for warning in caught), sep="\\n")
"""


@pytest.fixture
def new_process(monkeypatch):
    """Forgets the probes and the loaded kernels."""
    for backend in NUMBA, TRITON:
        monkeypatch.setattr(backend, "failures", {})
        monkeypatch.setattr(backend, "has_warned", False)
    monkeypatch.setattr(jit, "_compiled", {})
    for cached in (
        launcher._get_plan,
        search_launcher._get_cached_kernels,
        search_launcher._load_routine,
        gpu_launch._get_plans,
    ):
        cached.cache_clear()


def raise_os_error(*args, **kwargs):
    raise OSError("no executable memory")


def run_every_operation(a, b):
    options = {"fmt": "cxcywh_rad"}
    return [
        compute_value_and_gradients(lambda *pair: ioukit.iou_loss(*pair, "mgiou", **options), a, b),
        compute_value_and_gradients(lambda *pair: ioukit.pairwise_iou(*pair, **options), a, b),
        compute_value_and_gradients(lambda shapes: ioukit.collision_loss(shapes, reduction="none", **options), a),
        compute_value_and_gradients(lambda shapes: ioukit.convert(shapes, "cxcywh_rad", "polygon"), a),
        ioukit.best_match(a, b, **options),
        ioukit.find_top_matches(a, b, 2, **options),
        ioukit.assign_task_aligned(a, a[:, 2:4] / 5, a[:, :2], b, [1] * len(b), max_positives=1, **options),
        ioukit.nms(a, b[:, 2], 0.3, **options),
        ioukit.soft_nms(a, b[:, 2], **options),
    ]


@pytest.mark.parametrize("probe_succeeds", [False, True])
def test_linker_failure_falls_back_with_one_warning(probe_succeeds, new_process, monkeypatch):
    """A probe that succeeds stands for one whose kernel was cached. Each operation then meets the failure itself."""
    with ioukit.backend("eager"):
        pair = make_boxes("cxcywh_rad", 2, 9)
        expected = run_every_operation(*pair)
    monkeypatch.setattr("llvmlite.binding.check_jit_execution", raise_os_error)
    if probe_succeeds:
        monkeypatch.setattr(NUMBA, "is_usable", lambda *_: True)
    with pytest.warns(RuntimeWarning, match="'numba' cannot run: OSError: no executable memory") as caught:
        assert_close(run_every_operation(*pair), expected)
    assert len(caught) == 1
    with ioukit.backend("numba"), pytest.raises(ioukit.BackendError, match="'numba' cannot run: OSError"):
        ioukit.iou(*pair, fmt="cxcywh_rad")


def test_kernel_that_disagrees_with_eager_is_not_used(new_process, monkeypatch):
    monkeypatch.setattr(NUMBA, "launch_kernel", lambda request: [x + 0.1 for x in EAGER.launch(request)])
    with pytest.warns(RuntimeWarning, match="disagrees with eager"):
        assert ioukit.iou([0, 0, 1, 1], [0, 0, 1, 2]) == 0.5


@pytest.mark.interpreted
def test_triton_failure_falls_back(new_process, monkeypatch):
    """CPU tensors stand in for CUDA's, which `auto` sends to Triton."""
    with ioukit.backend("eager"):
        pair = make_boxes("cxcywh_rad", 2, 9)
        expected = run_every_operation(*pair)
    monkeypatch.setattr(devices, "DEFAULT_CPU_BACKEND", TRITON)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", raise_os_error)
    with pytest.warns(RuntimeWarning, match="'triton' cannot run: OSError") as caught:
        assert_close(run_every_operation(*pair), expected)
    assert len(caught) == 1


@pytest.mark.cuda
def test_missing_c_compiler_falls_back(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    process = run_python("""
        import ioukit
        pred, target = torch.tensor([[[0.0, 0, 4, 2]], [[0, 0, 4, 8]]], device="cuda", dtype=torch.float16)
        ioukit.iou_loss(pred.requires_grad_(), target, "iou").backward()
        loss = torch.compile(lambda x: ioukit.iou_loss(x, target, "iou"), backend="aot_eager", fullgraph=True)(pred)
        loss.backward()
        print(loss.item(), pred.grad[0, 3].item(), ioukit.current_backend("cuda"))
    """)
    assert process.stdout.split() == ["0.75", "-0.25", "eager"]
    assert process.stderr.count("'triton' cannot run") == 1


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch does not load programs of its later versions")
def test_exported_and_compiled_programs_fall_back(new_process, monkeypatch):
    stored, program = torch.load(STORED / "expected.pt"), torch.export.load(STORED / "operators.pt2").module()

    def compute_loss(pred, target):
        return ioukit.iou_loss(pred, target, "giou") + ioukit.pairwise_iou(pred, target).square().sum()

    with ioukit.backend("eager"):
        expected = compute_value_and_gradients(compute_loss, *stored["inputs"][0])
    monkeypatch.setattr("llvmlite.binding.check_jit_execution", raise_os_error)
    with pytest.warns(RuntimeWarning, match="'numba' cannot run"):
        assert_close(program(*stored["inputs"]), stored["program"])
    compiled = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    assert_close(compute_value_and_gradients(compiled, *stored["inputs"][0]), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_cached_kernel_without_executable_memory():
    ioukit.iou_loss(torch.ones(1, 4, requires_grad=True), [[0, 0, 4, 8]], "iou")
    deny = """
    import ctypes
    if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, as systemd's MemoryDenyWriteExecute sets it
        raise SystemExit"""
    if not (lines := run_python(deny + PROGRAM).stdout.splitlines()):
        pytest.skip("needs Linux 6.3")
    (warning,) = lines
    assert "executable memory" in warning


def test_missing_private_apis():
    """They are restored after the import, since PyTorch itself calls them."""
    source = Path(torch_compat.__file__).read_text("utf-8")
    paths = [line.split('"')[1] for line in source.splitlines() if '_get_function("' in line]
    remove = f"""
    import contextlib, unittest.mock, operator
    with contextlib.ExitStack() as stack:
        for owner, _, name in (path.rpartition(".") for path in {paths}):
            stack.enter_context(unittest.mock.patch.object(operator.attrgetter(owner)(torch), name))
            delattr(operator.attrgetter(owner)(torch), name)
        import ioukit"""
    (warning,) = run_python(remove + PROGRAM).stdout.splitlines()
    assert len(paths) > 5
    assert all(path in warning for path in paths)


@pytest.fixture
def two_cases(monkeypatch):
    cases = [case for case in checking.list_cases() if case.name in ("ciou, mean", "pairwise_iou")][:2]
    monkeypatch.setattr("ioukit.cli.commands.check.list_cases", lambda: cases)


@pytest.mark.slow
def test_check_command_passes(capsys):
    main(["check"])
    output = capsys.readouterr().out
    assert f"torch {torch.__version__}" in output
    assert output.count("  ok\n") == len([*checking.list_cases()])


@pytest.mark.parametrize("corrupt", [lambda x: x * 1.001, lambda x: x * torch.nan, raise_os_error])
def test_check_command_fails_on_a_wrong_kernel(corrupt, two_cases, monkeypatch, capsys):
    monkeypatch.setattr(NUMBA, "launch_kernel", lambda request: [*map(corrupt, EAGER.launch(request))])
    with pytest.raises(SystemExit, match="2 of 2 cases failed"):
        main(["check"])
    assert capsys.readouterr().out.count("FAILED") == 2


def test_check_command_fails_without_a_backend_or_device(new_process, monkeypatch):
    with pytest.raises(SystemExit, match=r"PyTorch finds here.*got 'cuda:99'"):
        main(["check", "--device", "cuda:99"])
    monkeypatch.setattr("llvmlite.binding.check_jit_execution", raise_os_error)
    with warnings.catch_warnings(action="ignore"), pytest.raises(SystemExit, match="no compiled backend runs on cpu"):
        main(["check"])
