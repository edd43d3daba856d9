"""Each construct of the Triton kernels compiles for a real GPU. benchmarks/registers.py compiles more, for two."""

import json

import pytest

from testing.processes import run_python

pytestmark = pytest.mark.slow

pytest.importorskip("triton")

SPILL_FREE_CASES = ["`ciou`", "`ciou`, bfloat16", "`iou`, rotated", "Matrix, axis-aligned", "Matrix, rotated"]
OTHER_CASES = [
    "`ciou`, float64",
    "`probiou`, ellipses",  # exponentials and logarithms
    "`iou`, quadrilaterals",  # unrolled vertex loops
    "`iou`, 20 vertices",  # loops and scratch
    "`mgiou`, `polyhedron`",  # indices
    "Collisions, rotated",
    "64-bit offsets",
]


def test_kernels_compile_and_common_ones_do_not_spill(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    targets = [(SPILL_FREE_CASES[0], 80), *((name, 90) for name in SPILL_FREE_CASES + OTHER_CASES)]
    process = run_python(f"""
        import json, sys
        from benchmarks.registers import compile_kernels, describe_register_usage, make_kernel_cases
        from benchmarks.registers import route_cpu_tensors_to_triton
        route_cpu_tensors_to_triton()
        for name, architecture in {targets}:
            for kernel in compile_kernels(architecture, *make_kernel_cases()[name])[:2]:
                print(json.dumps([name, 32 * kernel.metadata.num_warps, describe_register_usage(kernel)]))
    """)
    rows = list(map(json.loads, process.stdout.splitlines()))
    assert len(rows) == 2 * len(targets)
    for name, block, cell in rows:
        registers, *spilled = cell.split()
        assert block * int(registers) <= 2**16 // 2, "two blocks must fit in a multiprocessor's registers"
        assert not (spilled and name in SPILL_FREE_CASES), name


def test_direct_launch_passes_the_same_arguments_as_triton(tmp_path, monkeypatch):
    """Uses a mock driver, for a loss and for NMS."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    run_python("""
        import sys, triton, ioukit
        from benchmarks.registers import StubDriver, route_cpu_tensors_to_triton
        launches, dispatches, dispatch = [], [], triton.JITFunction.run

        def record_launch(kernel, *arguments):
            summary = [x.zero_().dtype if torch.is_tensor(x) else x for x in arguments]
            launches.append([kernel, *summary[:6], *summary[9:]])  # without the profiler's hooks

        route_cpu_tensors_to_triton()
        triton.runtime.driver.set_active(StubDriver(90))
        triton.compiler.CompiledKernel._init_handles, triton.compiler.CompiledKernel.run = lambda _: None, record_launch
        triton.JITFunction.run = lambda *arguments, **options: dispatches.append(1) or dispatch(*arguments, **options)
        torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: -1, lambda device: 0
        for dtype in torch.float32, torch.float16, torch.float32:
            with ioukit.backend("triton"):
                ioukit.iou_loss(*torch.rand(2, 300, 4, dtype=dtype), "n-iou", n=3)
                ioukit.nms(torch.rand(300, 4), torch.rand(300), 0.5)
        assert (len(launches), len(dispatches)) == (12, 5)
        assert launches[8:] == launches[:4] and launches[4][0] is not launches[0][0]
    """)


def test_blocks_have_one_element_per_thread_on_amd(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    process = run_python("""
        import re, sys
        from benchmarks.registers import make_kernel_cases, compile_kernels, route_cpu_tensors_to_triton
        route_cpu_tensors_to_triton()
        for name in "Matrix, axis-aligned", "Matrix, rotated":
            kernel, *_ = compile_kernels("gfx942", *make_kernel_cases()[name])
            block_size = re.search(r"make_range {end = (\\d+)", kernel.asm["ttir"])[1]
            print(block_size, kernel.metadata.num_warps * kernel.metadata.warp_size)
    """)
    assert process.stdout.splitlines() == ["256 256", "64 64"]


def test_batched_nms_compiles_with_its_formula(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    process = run_python("""
        import torch, ioukit
        from benchmarks.registers import compile_kernels, describe_register_usage, route_cpu_tensors_to_triton
        route_cpu_tensors_to_triton()
        options = {"iou_threshold": 0.5, "score_threshold": 0.5, "max_detections": 5}
        for fmt, item_shape in ("xyxy", [4]), ("cxcywh_rad", [5]), ("polygon", [9, 2]):
            def postprocess(shapes):
                return ioukit.postprocess_detections(shapes, torch.rand(2, 9, 3), fmt=fmt, **options).shapes
            (kernel,) = compile_kernels(90, postprocess, torch.rand(2, 9, *item_shape))
            print(describe_register_usage(kernel))
    """)
    axis_aligned, rotated, _ = process.stdout.splitlines()
    assert (axis_aligned + rotated).isdigit(), "the kernels for boxes must not spill registers"


def test_assignment_compiles_with_its_formulas(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    process = run_python("""
        import torch, ioukit
        from benchmarks.registers import compile_kernels, describe_register_usage, route_cpu_tensors_to_triton
        from testing.fixtures.assignment_scenes import make_scene, run_assigner
        route_cpu_tensors_to_triton()
        scene = make_scene(2, 5, 32)
        scene.pred, scene.class_scores = scene.pred.half(), scene.class_scores.half()
        def assign(x):
            run_assigner("task_aligned", scene, kind="ciou", conflicts="containing", max_positives=1)
            polygons = torch.rand(20_000, 9, 2).double()  # which need scratch memory, and split rows
            ioukit.best_match(polygons[:3], polygons, "mgiou", fmt="polygon")
            return x
        for kernel in compile_kernels(90, assign, torch.ones(1)):
            if kernel.name != "_resolve_claims":  # whose atomics do not depend on their order
                print(describe_register_usage(kernel))
    """)
    cells = process.stdout.splitlines()
    assert len(cells) == 9
    assert "".join(cells[:6]).isdigit(), "the kernels for boxes must not spill registers"
