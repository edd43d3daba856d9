"""Compiles the Triton kernels without a GPU, and writes the register usage that ptxas reports into docs/gpu.md."""

import argparse
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

import ioukit
from benchmarks.inputs import make_loss, make_pairs, make_trajectories
from benchmarks.report import write_report
from ioukit.runtime import devices
from ioukit.runtime.compiled import TRITON

ARCHITECTURES = 80, 90


class StubDriver:
    """The subset of a Triton driver that compilation needs. `architecture` is a compute capability or an AMD name."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        is_amd = isinstance(self.architecture, str)  # such as "gfx942"
        return GPUTarget("hip" if is_amd else "cuda", self.architecture, 64 if is_amd else 32)


def route_cpu_tensors_to_triton():
    """Make the Triton backend accept CPU tensors, and skip its probe, which needs a GPU."""
    devices.IS_TRITON_INTERPRETED = True
    TRITON.failures[-1] = None


def make_kernel_cases():
    """Return, by row label, a function of one tensor and the tensor to call it with."""

    def make_loss_case(kind, fmt, dtype=torch.float32, vertex_count=4):
        pred, target = (operand.to(dtype) for operand in make_pairs(1000, fmt, vertex_count))
        return partial(make_loss(kind, fmt), target=target), pred

    def make_matrix_case(fmt):
        a, b = make_pairs(100, fmt)
        return lambda a: ioukit.pairwise_iou(a, b, fmt=fmt), a

    def compute_large_broadcast_loss(box):
        return make_loss("iou")(box.expand(2**16, 4)[:, None], box.expand(2**16, 4))

    return {
        "`ciou`": make_loss_case("ciou", "xyxy"),
        "`ciou`, bfloat16": make_loss_case("ciou", "xyxy", torch.bfloat16),
        "`ciou`, float64": make_loss_case("ciou", "xyxy", torch.float64),
        "`iou`, rotated": make_loss_case("iou", "cxcywh_rad"),
        "`probiou`, ellipses": make_loss_case("probiou", "ellipse"),
        "`iou`, quadrilaterals": make_loss_case("iou", "polygon"),
        "`iou`, 20 vertices": make_loss_case("iou", "polygon", vertex_count=20),
        "`iou`, `box3d`": make_loss_case("iou", "box3d"),
        "`iou`, `cuboid`": make_loss_case("iou", "cuboid"),
        "`mgiou`, `corners3d`": make_loss_case("mgiou", "corners3d"),
        "`mgiou`, `ellipsoid`": make_loss_case("mgiou", "ellipsoid"),
        "`mgiou`, `polyhedron`": make_loss_case("mgiou", "polyhedron"),
        "Matrix, axis-aligned": make_matrix_case("xyxy"),
        "Matrix, rotated": make_matrix_case("cxcywh_rad"),
        "Collisions, rotated": (partial(ioukit.collision_loss, fmt="cxcywh_rad", dim=0), make_trajectories(8, 10, 50)),
        "64-bit offsets": (compute_large_broadcast_loss, torch.ones(4)),
    }


def measure_registers():
    """Registers per thread (spilled bytes)"""
    titles = (f"{name}, `sm_{architecture}`" for architecture in ARCHITECTURES for name in ("Forward", "Backward"))
    yield "Kernel", "Block size", *titles
    for label, (function, shapes) in make_kernel_cases().items():
        cells = []
        for architecture in ARCHITECTURES:
            forward, backward, *_ = compile_kernels(architecture, function, shapes)
            cells += describe_register_usage(forward), describe_register_usage(backward)
        yield label, str(32 * forward.metadata.num_warps), *cells


def compile_kernels(architecture, function, shapes):
    """Return the kernels of the forward and backward pass of `function(shapes)`, compiled for `architecture`.

    Each goes through Triton's launcher in warm-up mode, which stops before the launch.
    """
    kernels, original_run = [], triton.JITFunction.run

    def compile_kernel(*arguments, **options):
        kernels.append(original_run(*arguments, **options | {"warmup": True}))

    triton.runtime.driver.set_active(StubDriver(architecture))
    triton.JITFunction.run = compile_kernel
    try:
        with ioukit.backend("triton"):
            function(shapes.clone().requires_grad_()).sum().backward()
    finally:
        triton.JITFunction.run = original_run
    return kernels


def describe_register_usage(kernel):
    """Return the registers per thread of `kernel` as text, followed by any spilled bytes in parentheses."""
    ptx = kernel.asm["ptx"]
    assert not re.search(r"\b(atom|red)\.", ptx), "the PTX has an atomic instruction, which is nondeterministic"
    assert not re.search(r"\.(approx|full)\.\S*f32", ptx), "the PTX has an approximate instruction, unlike eager"
    target = re.search(r"\.target (\w+)", ptx)[1]
    command = [get_ptxas(kernel.metadata.target.arch).path, "-v", "--fmad=false", f"--gpu-name={target}", "kernel.ptx"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(ptx)
        log = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    register_count = re.search(r"Used (\d+) registers", log)[1]
    spilled_bytes = int(re.search(r"(\d+) bytes spill stores", log)[1])
    return f"{register_count} ({spilled_bytes:,})" if spilled_bytes else register_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--print", action="store_true", help="print the table and write nothing")
    page = None if parser.parse_args().print else "gpu.md"
    route_cpu_tensors_to_triton()
    write_report(f"Compiled by Triton {triton.__version__}.", [measure_registers], page)


if __name__ == "__main__":
    main()
