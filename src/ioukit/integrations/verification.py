"""Fixed scenes on which `use_assigner` compares its result with the installed framework's, before replacing it."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backend

IMAGE_SIZE = 640
_TARGET_COUNT = 40
_CANDIDATE_MARGIN = 24  # pixels around a target in which anchors predict it


class GridScene(NamedTuple):
    """One image for a dense detector. The boxes are `cxcywh` in pixels, followed by an angle."""

    points: Tensor  # (A, 2)
    strides: Tensor  # (A,)
    pred: Tensor  # (A, 5)
    scores: Tensor  # (A, C)
    targets: Tensor  # (G, 5)
    labels: Tensor  # (G,)


def check_reproduced(package: str, name: str, is_reproduced: Callable[[], bool]) -> None:
    """Raise `RuntimeError` unless `is_reproduced()`, which compares ioukit with the assigner `name` of `package`."""
    error = RuntimeError(
        f"use_assigner does not reproduce this {name} of {package} {sys.modules[package].__version__}: "
        "that version has other rules, or the assigner was modified"
    )
    try:
        with backend("eager"), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
            if not is_reproduced():
                raise error
    except (AttributeError, TypeError, ValueError) as cause:  # another signature, or a missing method
        raise error from cause


def make_grid_scene(level_strides: Sequence[float], class_count: int) -> GridScene:
    """Return overlapping targets, from tiny to long and thin, and predictions that approximate nearby targets."""
    generator = torch.Generator().manual_seed(0)

    def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32).uniform_(low, high, generator=generator)

    axes = [torch.arange(stride / 2, IMAGE_SIZE, stride, dtype=torch.float32) for stride in level_strides]
    levels = [torch.cartesian_prod(axis, axis).flip(1) for axis in axes]
    points = torch.cat(levels)
    strides = torch.cat([x.new_full([len(x)], stride) for x, stride in zip(levels, level_strides, strict=True)])

    centers = sample_uniform(0.4 * IMAGE_SIZE, 0.6 * IMAGE_SIZE, _TARGET_COUNT, 2)
    sizes = sample_uniform(math.log(3), math.log(IMAGE_SIZE), _TARGET_COUNT, 2).exp()
    sizes[:4] = torch.tensor(
        [[300, 6], [7, 400], [500, 14], [24, 490]]
    )  # some frameworks assign these to coarse levels
    centers[-10:] = centers[-20:-10] + 2  # near duplicates, which compete for their anchors
    sizes[-10:] = sizes[-20:-10] * sample_uniform(0.8, 1.2, 10, 2)
    targets = torch.cat([centers, sizes, sample_uniform(0, 0.1, _TARGET_COUNT, 1)], 1)

    is_near = ((points[:, None] - centers).abs() < sizes / 2 + _CANDIDATE_MARGIN).all(-1)
    pred = targets[(is_near + sample_uniform(0, 1, *is_near.shape)).argmax(1)]
    pred[:, :2] += pred[:, 2:4] * sample_uniform(-0.2, 0.2, len(pred), 2)
    pred[:, 2:] *= sample_uniform(0.7, 1.4, len(pred), 3)
    scores = sample_uniform(0.01, 0.99, len(pred), class_count)
    return GridScene(points, strides, pred, scores, targets, torch.arange(_TARGET_COUNT) % class_count)


def make_query_scene() -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
    """Return the logits and boxes of two DETR layers, and each image's labels and target boxes."""
    generator, counts = torch.Generator().manual_seed(0), [24, 0, 9]
    logits = 2 * torch.randn(2, len(counts), 32, 4, generator=generator)
    boxes = 0.1 + 0.4 * torch.rand(2, len(counts), 32, 4, generator=generator)
    labels = [torch.randint(3, (count,), generator=generator) for count in counts]
    return logits, boxes, labels, [0.1 + 0.4 * torch.rand(count, 4, generator=generator) for count in counts]


def are_results_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Return whether the tensors have the same shapes, and equal integers or close floats."""
    return len(actual) == len(expected) and all(
        x.shape == y.shape and (torch.allclose(x, y.to(x.dtype), 1e-3, 1e-5) if x.is_floating_point() else x.equal(y))
        for x, y in zip(actual, expected, strict=True)
    )
