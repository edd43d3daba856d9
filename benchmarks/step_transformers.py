"""Times a training step of transformers' detectors with and without N-CIoU, and writes the result to the docs."""

import copy
import platform
from unittest.mock import Mock

import torch
import transformers
from torch.utils._pytree import tree_map_only

from benchmarks.report import write_report
from benchmarks.timing import benchmark_interleaved
from ioukit.integrations import use_assigner, use_loss
from testing.fixtures.detr_models import make_batch, make_detector

# Each model's class prefix, and the number of queries in its published configuration.
MODELS = {"DETR": ("Detr", 100), "Deformable DETR": ("DeformableDetr", 300)}
MODELS |= {"RT-DETR": ("RTDetr", 300), "D-FINE": ("DFine", 300)}
INPUTS = make_batch(18, 18, image_size=128)


def make_training_step(model):
    def run_step():
        model.zero_grad()
        model(**INPUTS).loss.backward()

    return run_step


def make_loss_step(model):
    """Return a callable that runs the loss function of `model`, forward and backward, on detached model outputs."""
    function = model.loss_function
    model.loss_function = recorder = Mock(wraps=function)
    model(**INPUTS)
    model.loss_function = function
    call_args = tuple(recorder.call_args)
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), call_args)
    return lambda: function(*args, **kwargs)[0].backward()


def measure_steps():
    """Forward and backward, in milliseconds"""
    yield "Model", "Loss: original", "N-CIoU", "With assigner", "Step: original", "N-CIoU", "With assigner"
    for title, (name, query_count) in MODELS.items():
        model = make_detector(name, layer_count=6, query_count=query_count, denoising_count=100, class_count=80)
        with_loss = use_loss(copy.deepcopy(model), "n-ciou")
        models = model, with_loss, use_assigner(copy.deepcopy(with_loss))
        times = benchmark_interleaved(*map(make_loss_step, models), rounds=5) + benchmark_interleaved(
            *map(make_training_step, models), rounds=5
        )
        yield title, *(f"{1000 * seconds:.1f}" for seconds in times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    machine = f"one thread of {platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    versions = f"torch {torch.__version__} and transformers {transformers.__version__}"
    write_report(f"Measured on {machine}, with {versions}.", [measure_steps], "frameworks/transformers.md")
