"""Times a detector's training step with its original loss, with ioukit's loss, and with ioukit's assigner too."""

import platform
from copy import deepcopy
from functools import partial
from importlib.metadata import version

import torch

from benchmarks.report import write_report
from benchmarks.timing import benchmark_interleaved
from ioukit.integrations import use_assigner, use_loss

IMAGE_COUNT, IMAGE_SIZE, OBJECT_COUNT = 2, 320, 18
HEADER = ["Model", "Original", "`n-ciou`", "`n-ciou` and `use_assigner`"]


def make_batch():
    """Return random images and their ground-truth boxes as `cxcywh`."""
    torch.manual_seed(0)
    centers, sizes = torch.rand(2, IMAGE_COUNT, OBJECT_COUNT, 2)
    boxes = torch.cat([60 + centers * (IMAGE_SIZE - 120), 20 + sizes * 100], -1)
    return torch.rand(IMAGE_COUNT, 3, IMAGE_SIZE, IMAGE_SIZE), boxes


def measure_row(name, model, compute_loss, rounds, has_assigner=True):
    """Return the table row for `model`."""
    models = [model, use_loss(deepcopy(model), "n-ciou")]
    if has_assigner:
        models.append(use_assigner(deepcopy(models[-1])))
    baseline, *times = benchmark_interleaved(
        *(partial(_run_step, model, compute_loss) for model in models), rounds=rounds
    )
    cells = [f"{seconds * 1e3:.0f} ms ({seconds / baseline - 1:+z.0%})" for seconds in times]
    return [name, f"{baseline * 1e3:.0f} ms", *cells, ""][: len(HEADER)]


def write_step_report(table, package, page):
    """Measure `table` on one thread, and write it to `page` with the versions of torch and `package`."""
    torch.set_num_threads(1)
    machine = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    write_report(f"Measured on {machine}, torch {version('torch')}, {package} {version(package)}.", [table], page)


def _run_step(model, compute_loss):
    model.zero_grad()
    compute_loss(model).backward()
