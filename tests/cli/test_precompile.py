"""`ioukit precompile`."""

import llvmlite.binding as llvm
import pytest

from ioukit.cli.main import main
from ioukit.cli.precompiling import CALLS
from testing.processes import run_python

pytestmark = pytest.mark.slow


def test_precompiled_cache_covers_all_input_sizes(capsys):
    main(["precompile", "n-iou:n=3", "--fmt", "ltwh", "--calls", *CALLS])
    assert "now in the cache" in capsys.readouterr().out
    process = run_python("""
        import sys, ioukit
        from testing.fixtures.assignment_scenes import convert_scene, make_scene, run_assigner
        options, sizes = {"kind": "n-iou", "fmt": "ltwh", "n": 5}, (0, 1, 7, 70, 3000)
        for count in (*sizes, 100_001):
            pred, target = torch.rand(2, count, 4).half()
            for reduction in "mean", "sum", "none":
                for weight in None, torch.rand(count):
                    loss = ioukit.IoULoss(reduction=reduction, **options)
                    loss(pred, target, weight)
                    loss(pred.clone().requires_grad_(), target, weight).sum().backward()
                    (loss(pred.clone().requires_grad_(), target, weight) * 2).mean().backward()
            ioukit.iou(pred, target, **options)
        for rows in (torch.rand(count, 4) for count in sizes):
            ioukit.nms(rows, rows[:, 0], 0.3, labels=rows[:, 1] > 0.5, **options)
            ioukit.soft_nms(rows, rows[:, 0], **options)
            for columns in (torch.rand(count, 4) for count in sizes):
                ioukit.pairwise_iou(rows, columns, **options)
                ioukit.best_match(rows, columns, **options)
                ioukit.find_top_matches(rows, columns, 3, **options)
                ioukit.contains_points(rows[:, None], columns[:, :2], fmt="ltwh")
        for batch_size, object_count in (1, 1), (3, 20):
            with ioukit.backend("eager"):
                scene = convert_scene(make_scene(batch_size, object_count), "ltwh")
            for name in "max_iou", "atss", "task_aligned", "simota":
                run_assigner(name, scene, **options)
        print("numba" in sys.modules)
    """)
    assert process.stdout.strip() == "False"


@pytest.mark.skipif(not llvm.get_host_cpu_features().get("avx2"), reason="needs x86-64-v3")
def test_cache_for_isa_level_is_reused_by_cpus_that_support_it(monkeypatch):
    def is_recompiled_with(**features):
        process = run_python(f"""
            import sys, ioukit, llvmlite.binding as llvm
            features = llvm.get_host_cpu_features()
            features.update({features})
            llvm.get_host_cpu_features, llvm.get_host_cpu_name = lambda: features, lambda: "haswell"
            print(ioukit.iou(*torch.tensor([[0.0, 0, 1, 1], [0, 0, 1, 4]])).item(), "numba" in sys.modules)
        """)
        value, has_compiled = process.stdout.split()
        assert value == "0.25"
        return has_compiled == "True"

    monkeypatch.setenv("IOUKIT_CPU", "x86-64-v3")
    main(["precompile", "iou", "--calls", "iou"])
    assert not is_recompiled_with(sha=False, avx512f=False)
    assert is_recompiled_with(bmi2=False)


def test_unwritable_cache_exits_with_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("IOUKIT_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(SystemExit, match="were not cached"):
        main(["precompile", "iou", "--calls", "iou"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("ciuo", "Did you mean 'ciou'"), ("ciou --fmt polygon", "not defined"), ("iou --vertices 2", "from 3 to 1,024")],
)
def test_invalid_arguments_exit_with_cause(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["precompile", *arguments.split()])
