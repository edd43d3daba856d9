"""The area or volume of one shape."""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from .algorithms.polygon_intersection import compute_signed_area
from .numerics.vectors import Vector, cross, dot
from .shapes.cuboid import compute_mean_edges


def multiply_sizes(sizes: Iterable[Tensor]) -> Tensor:
    """Return the product of `sizes`, or 0 if one is negative."""
    return reduce(torch.mul, map(torch.relu, sizes))


def compute_rotated_area(box: Vector) -> Tensor:
    return multiply_sizes(box[2:4])


def compute_box_volume(box: Vector) -> Tensor:
    """Return the volume of a `box` whose components start with three coordinates and three sizes."""
    return multiply_sizes(box[3:6])


def compute_polygon_area(vertices: Vector) -> Tensor:
    return compute_signed_area(vertices).abs()


def compute_corners_volume(corners: Vector) -> Tensor:
    a, b, c = compute_mean_edges(corners)
    return dot(a, cross(b, c)).abs()
