"""Whether eight corners form a parallelepiped in the order of `corners3d`, and the order in which they do."""

import math
from functools import cache, reduce
from itertools import combinations, permutations
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...utils.static_arguments import bypass_cache_if_compiling
from ..numerics.precision import compute_unit, promote_to_float64
from ..numerics.vectors import Vector, add, cross, dot, l1_norm, multiply, subtract, sum_components
from ..shapes.cuboid import CORNER_SIGNS, compute_mean_edges

# Limits on the root mean square distance of the corners from those of the fitted parallelepiped.
_MAX_ERROR_PER_THICKNESS, _MAX_ERROR_PER_DIAGONAL = 0.2, 0.04
_NEGLIGIBLE_ERROR_PER_DIAGONAL = 2**-14  # so that a box of zero thickness passes
_CHUNK_SIZE = 1024  # boxes, each of which takes 7 kB in `find_corner_order`


def is_parallelepiped(corners: Vector, epsilon: float) -> Tensor:
    """Return whether the 24 coordinates in `corners` are within the tolerances of their least-squares parallelepiped.

    `epsilon` is the machine epsilon of the half-precision dtype that they were cast from, or 0.
    """
    edges = compute_mean_edges(corners)
    size = sum_components([l1_norm(edge) for edge in edges])
    scale = compute_unit(size)
    # The same operations as in `CornersPair`, so that a kernel computes their products once.
    a, b, c = (multiply(edge, scale * 0.5) for edge in edges)
    # Of the eight Walsh components, the center and the three edges are the fit, and these four are the residual.
    points = [corners[i : i + 3] for i in range(0, 24, 3)]
    low, high = (add(subtract(p, q), subtract(r, s)) for p, q, r, s in (points[:4], points[4:]))
    first, second, third, fourth = (subtract(top, bottom) for bottom, top in zip(points[:4], points[4:], strict=True))
    diagonals = subtract(first, third), subtract(second, fourth)
    residual = multiply([*add(low, high), *subtract(low, high), *add(*diagonals), *subtract(*diagonals)], scale * 0.125)

    diagonal_squared = 4 * dot([*a, *b, *c], [*a, *b, *c])
    rounding = (l1_norm(points[0]) + size) * scale * max(2 * torch.finfo(scale.dtype).eps, epsilon / 2)
    error_squared = dot(residual, residual) - rounding * rounding - diagonal_squared * _NEGLIGIBLE_ERROR_PER_DIAGONAL**2
    normals = cross(b, c), cross(c, a), cross(a, b)
    # The minimum thickness is the volume divided by the largest face's area: twice that quotient for half-edges.
    volume, area_squared = dot(a, normals[0]), reduce(torch.maximum, [dot(normal, normal) for normal in normals])
    fits_thickness = error_squared * area_squared < (volume * (2 * _MAX_ERROR_PER_THICKNESS)) ** 2
    return (error_squared <= 0) | (fits_thickness & (error_squared < diagonal_squared * _MAX_ERROR_PER_DIAGONAL**2))


def find_corner_order(corners: Tensor) -> Tensor:
    """Return `(..., 8)` indices that order `(..., 8, 3)` corners with the smallest residual from a parallelepiped.

    Each axis splits the corners into two faces. The three splits with the longest mean edges minimize it.
    """
    points = promote_to_float64(corners.detach()).reshape(math.prod(corners.shape[:-2]), 8, 3)
    points = points - points[:, :1]
    points = points / points.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(points.dtype).tiny)
    orders, signs, incidence = (
        torch.as_tensor(x, device=points.device) for x in bypass_cache_if_compiling(_list_orders)()
    )
    lengths_squared = (signs.to(points.dtype) @ points).square().sum(2)
    incidence = incidence.to(points.dtype)
    best = torch.cat([(chunk @ incidence).argmax(1) for chunk in lengths_squared.split(_CHUNK_SIZE)])
    return orders[best].view(corners.shape[:-1])


@cache
def _list_orders() -> tuple[NDArray[Any], ...]:
    """Return the 840 orders that differ up to symmetry, the 35 splits as signs, and which splits each order has."""
    orders = np.array([(0, *rest) for rest in permutations(range(1, 8)) if rest[0] < rest[2] < rest[3]])
    signs = np.array([[-1 if i in (0, *face) else 1 for i in range(8)] for face in combinations(range(1, 8), 3)])
    return orders, signs, (signs[:, orders] @ np.array(CORNER_SIGNS) == 8).any(2)
