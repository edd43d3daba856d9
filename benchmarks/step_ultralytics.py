"""Times an Ultralytics training step with and without ioukit's loss and assigner, and writes the result to the docs."""

import copy
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.report import write_report
from benchmarks.timing import benchmark_interleaved
from ioukit.integrations import use_assigner, use_loss
from testing.fixtures.ultralytics_models import import_ultralytics_offline, make_batch, make_network

CASES = ("yolo11n", "ciou"), ("yolo26n", "ciou"), ("yolo11n-obb", "probiou")


def detach_outputs(outputs):
    if isinstance(outputs, dict):
        return {name: detach_outputs(value) for name, value in outputs.items()}
    return list(map(detach_outputs, outputs)) if isinstance(outputs, list) else outputs.detach().requires_grad_()


def run_step(network, batch, outputs=None):
    network.loss(batch, outputs)[0].sum().backward()


def measure_steps(ultralytics):
    """Forward and backward, in ms: 2 images of 256 px with 18 objects each"""
    yield "Model", "Kind", "Part", "Original", "With the loss", "With the assigner too"
    for name, kind in CASES:
        original = make_network(ultralytics.YOLO(f"{name}.yaml"))
        with_loss = use_loss(copy.deepcopy(original), kind)
        networks = original, with_loss, use_assigner(copy.deepcopy(with_loss))
        batch = make_batch(original, object_count=18, image_size=256)
        for label, outputs in ("Whole step", None), ("Criterion", detach_outputs(original(batch["img"]))):
            seconds = benchmark_interleaved(
                *(partial(run_step, network, batch, outputs) for network in networks), rounds=5
            )
            yield name, f"`{kind}`", label, *(f"{1000 * x:.1f}" for x in seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, import_ultralytics_offline(Path(directory)) as ultralytics:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        versions = f"torch {torch.__version__}, ultralytics {ultralytics.__version__}"
        introduction = f"Measured on one thread of {ultralytics.utils.torch_utils.get_cpu_info()}, {versions}."
        write_report(introduction, [partial(measure_steps, ultralytics)], "frameworks/ultralytics.md")
