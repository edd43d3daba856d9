"""Packs per-image dicts into two flat int64 tensors, which a TorchMetrics state can concatenate.

A state of one tensor per image would block unless all ranks had equally many images. The values are the bits of
float64 numbers, so that casting the module to another floating-point dtype does not round them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Images = list[dict[str, NDArray[Any]]]

PREDICTION_KEYS = "boxes", "labels", "scores"
TARGET_KEYS = "boxes", "labels", "iscrowd", "area"

_MAX_NDIM = 3  # of an image's polygons
_NO_DIMENSION = -1  # pads a shape to `_MAX_NDIM`. An absent key has no dimensions


def pack_images(
    predictions: Sequence[Mapping[str, Tensor]], targets: Sequence[Mapping[str, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return the shapes and the values of the tensors in `predictions` and `targets`, on the CPU."""
    shapes, values = [], [torch.empty(0, dtype=torch.float64)]
    for pair in zip(predictions, targets, strict=True):
        for image, keys in zip(pair, (PREDICTION_KEYS, TARGET_KEYS), strict=True):
            for key in keys:
                shape = image[key].shape if key in image else ()
                shapes += [*shape, *[_NO_DIMENSION] * (_MAX_NDIM - len(shape))]
                if shape:
                    values.append(image[key].as_subclass(Tensor).detach().cpu().flatten().double())
    return torch.tensor(shapes, dtype=torch.int64), torch.cat(values).view(torch.int64)


def unpack_images(shapes: Tensor, values: Tensor) -> tuple[Images, Images]:
    """Return the predictions and the targets from the concatenated results of `pack_images`."""
    sides: tuple[Images, Images] = [], []
    numbers, start = values.numpy().view(np.float64), 0
    for image_shapes in shapes.view(-1, len(PREDICTION_KEYS) + len(TARGET_KEYS), _MAX_NDIM).tolist():
        padded_shapes = iter(image_shapes)
        for images, keys in zip(sides, (PREDICTION_KEYS, TARGET_KEYS), strict=True):
            image = {}
            for key in keys:
                if shape := [size for size in next(padded_shapes) if size != _NO_DIMENSION]:
                    image[key] = numbers[start : start + math.prod(shape)].reshape(shape)
                    start += image[key].size
            images.append(image | {"labels": image["labels"].astype(np.int64)})
    return sides
