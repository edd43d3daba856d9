"""Pairs whose coordinates mix zero, very small, ordinary and very large values of either sign."""

import torch

import ioukit
from testing.generators import AXIS_ALIGNED_FORMATS, make_shapes

# The indices at which a shape's sizes start and stop. Its center comes before them.
SIZE_INDEX_RANGES = {"ellipse": (2, 4), "box3d": (3, 6), "cuboid": (3, 6), "ellipsoid": (3, 6)}
_MAGNITUDES = torch.tensor([0, 0, 1e-20, 1.0000001e-20, 3e-20, 1e-10, 3e-4, 1, 1.0000001, 2, 6e4, 1e10, 3e19, 1e20])


def make_extreme_box_pairs(fmt, count=20_000):
    """Return `(2, count, 4 or 5)` boxes in the axis-aligned or rotated format `fmt`."""
    return _sample_extreme_values((2, count, 4 if fmt in AXIS_ALIGNED_FORMATS else 5))


def make_extreme_shape_pairs(fmt, count=4000):
    """Return `(2, count, ...)` shapes in any format `fmt`."""
    pair = _sample_extreme_values(make_shapes(fmt, 2, count).shape)
    if pair.ndim == 4:  # half of the vertex lists are ordinary shapes, scaled to be very small, thin or large
        scale = _MAGNITUDES[torch.randint(len(_MAGNITUDES), (2, count // 2, 1, pair.shape[-1]))]
        pair[:, ::2] = make_grid_shapes(fmt, 2, count // 2) * scale / 8
    if fmt == "corners3d":  # a target must be a parallelepiped
        pair[1, 1::2] = _make_parallelepipeds(pair[1, 1::2, 0], pair[1, 1::2, 1:4] / 4)
    return pair


def make_grid_shapes(fmt, *batch_shape):
    """Return shapes whose coordinates are multiples of 0.25."""
    rounded = (make_shapes(fmt, *batch_shape) * 4).round() / 4
    if fmt != "corners3d":
        return rounded
    return _make_parallelepipeds(rounded[..., 0, :], rounded[..., [1, 3, 4], :] - rounded[..., :1, :])


def scale_and_shift(shapes, fmt, factor=1, shift=0):
    """Return a copy of `shapes` with all lengths multiplied by `factor`, and then `shift` added to the positions."""
    shapes = shapes.clone()
    size_start, size_stop = SIZE_INDEX_RANGES.get(fmt, (None, None))
    shapes[..., :size_stop] *= factor
    shapes[..., :size_start] += shift
    return shapes


def _sample_extreme_values(shape):
    return _MAGNITUDES[torch.randint(len(_MAGNITUDES), shape)] * torch.where(torch.rand(shape) < 0.25, -1, 1)


def _make_parallelepipeds(first_corners, edges):
    unit_cube = ioukit.convert(torch.tensor([0.5] * 3 + [1] * 3 + [0]), "box3d", "corners3d")
    return first_corners[..., None, :] + unit_cube @ edges
