"""The exact volume of a parallelepiped inside the cube [-1, 1]³, without collecting or sorting vertices.

By the divergence theorem, it is the flux through the parallelepiped's six faces of the field (clamp(x), 0, 0),
restricted to |y| < 1 and |z| < 1. Each face is a square in its own coordinates (u, v), in which x, y and z are linear,
so the cube clips it by three slabs.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..numerics.custom_gradients import define_custom_gradient
from ..numerics.safe_math import clamp, ratio
from ..numerics.vectors import Vector, add, cross, dot, multiply, sum_components
from ..numerics.vertex_ops import make_indices

Point = tuple[Tensor, Tensor]


class _Slab(NamedTuple):
    """The strip `low <= s <= high` of a face's plane, in which one of x, y and z is inside the cube.

    That coordinate is `origin + slope * s`. The s axis is (`cos`, `sin`) in (u, v), and the w axis is orthogonal to it.
    """

    origin: Tensor
    slope: Tensor
    cos: Tensor
    sin: Tensor
    low: Tensor
    high: Tensor
    is_coplanar: Tensor  # whether the face lies in one of the cube's two planes for this coordinate

    @classmethod
    def from_linear_function(cls, origin: Tensor, u_slope: Tensor, v_slope: Tensor) -> Self:
        tolerance = torch.finfo(origin.dtype).eps ** 0.75
        slope_squared = u_slope * u_slope + v_slope * v_slope
        is_constant = slope_squared < tolerance * tolerance
        slope = torch.where(is_constant, tolerance * tolerance, slope_squared).sqrt()
        inverse, is_coplanar = 1 / slope, is_constant & ((origin.abs() - 1).abs() < 10 * tolerance)
        low, high = (torch.where(is_coplanar, 2 * sign, clamp((sign - origin) * inverse, -2, 2)) for sign in (-1, 1))
        cos, sin = torch.where(is_constant, 1, u_slope * inverse), torch.where(is_constant, 0, v_slope * inverse)
        return cls(origin, torch.where(is_constant, 0, slope), cos, sin, low, high, is_coplanar)

    def clip_edges(self, outline: Sequence[Point]) -> Iterator[tuple[Point, Point, Tensor, Tensor]]:
        """Yield, for each edge of `outline`, its endpoints clamped to the slab and their parameters t in [0, 1]."""
        for (s0, w0), (s1, w1) in _iterate_edges(outline):
            inverse, clamped = ratio(1, s1 - s0), [clamp(s, self.low, self.high) for s in (s0, s1)]
            t0, t1 = (clamp((s - s0) * inverse, 0, 1) for s in clamped)
            yield (clamped[0], w0 + t0 * (w1 - w0)), (clamped[1], w0 + t1 * (w1 - w0)), t0, t1


class _ClippedFaces(NamedTuple):
    """The six faces, along a leading axis. Integrals are in (u, v)."""

    axis_masks: Sequence[Tensor]  # whether the first, second or third half-edge leads to the face
    sign: Tensor  # of that half-edge
    normal: Vector  # outward; its length is the area of a unit square in (u, v)
    x_integral: Tensor  # of clamp(x), over the part where |y| < 1 and |z| < 1
    area: Tensor  # of the part inside the cube
    moments: Point  # the integrals of u and of v over that part


def _compute_volume(*components: Tensor) -> Tensor:
    faces = _clip_faces(*components)
    volume, error_scale = (faces.normal[0] * faces.x_integral).sum(0), faces.normal[0].abs().sum(0)
    return torch.where(volume > 16 * torch.finfo(volume.dtype).eps * error_scale, volume, 0)


def _compute_partials(*components: Tensor) -> Sequence[Tensor]:
    """Return the volume's partial derivatives: each face's normal velocity, integrated over its part in the cube."""
    faces = _clip_faces(*components)
    integrals = faces.sign * faces.area, *faces.moments
    edge_weights = [_select_by_axis(faces.axis_masks, [integrals[(k - i) % 3] for i in range(3)]) for k in range(3)]
    return [(weight * x).sum(0) for weight in (faces.area, *edge_weights) for x in faces.normal]


# Takes 12 tensors: the x, y and z of the center, and then those of each half-edge.
compute_volume_in_cube = define_custom_gradient(_compute_volume, _compute_partials)


def _clip_faces(*components: Tensor) -> _ClippedFaces:
    center, *edges = (components[i : i + 3] for i in range(0, 12, 3))
    index = make_indices(6, center[0])
    axis_masks, sign = [(index == k) | (index == k + 3) for k in range(3)], 2 * (index < 3).to(index.dtype) - 1
    outward, u, v = (
        [_select_by_axis(axis_masks, [edges[(k + shift) % 3][i] for k in range(3)]) for i in range(3)]
        for shift in range(3)
    )
    x, y, z = map(_Slab.from_linear_function, add(center, multiply(outward, sign)), u, v)

    diagonals = (z.cos + z.sin, z.cos - z.sin), (z.sin - z.cos, z.cos + z.sin)
    outline = [*diagonals, *((-s, -w) for s, w in diagonals)]  # the square, counterclockwise, in the (s, w) of `z`
    for slab, next_slab in (z, y), (y, x):  # 4 points become 8 and then 16, still in order
        cos = next_slab.cos * slab.cos + next_slab.sin * slab.sin
        sin = next_slab.sin * slab.cos - next_slab.cos * slab.sin
        outline = [(s * cos + w * sin, w * cos - s * sin) for edge in slab.clip_edges(outline) for s, w in edge[:2]]
    area, s_moment, w_moment, outside_area = _integrate_outline(x, outline)

    handedness = dot(edges[0], cross(edges[1], edges[2])).sign()
    # A face in a plane of the cube has half weight in the gradient, which gives the mean of the one-sided derivatives.
    weight = torch.where(x.is_coplanar | y.is_coplanar | z.is_coplanar, 0.5, torch.ones_like(area))
    moments = (s_moment * x.cos - w_moment * x.sin) * weight, (s_moment * x.sin + w_moment * x.cos) * weight
    x_integral = x.origin * area + x.slope * s_moment + outside_area
    return _ClippedFaces(axis_masks, sign, multiply(cross(u, v), sign * handedness), x_integral, area * weight, moments)


def _integrate_outline(slab: _Slab, outline: Sequence[Point]) -> Sequence[Tensor]:
    """Return the area of `outline` in `slab`, its moments in s and w, and the area above `slab` minus that below it.

    By Green's theorem, each is a sum over the edges.
    """
    edge_terms = []
    for edge, clipped_edge in zip(_iterate_edges(outline), slab.clip_edges(outline), strict=True):
        ((s0, w0), (s1, w1)), ((sa, wa), (sb, wb), t0, t1) = edge, clipped_edge
        width, w_sum = sa - sb, wa + wb
        outside = (s0 - sa).sign() * t0 * (w0 + wa) + (s1 - sb).sign() * (1 - t1) * (wb + w1)
        moments = width * (sa * (w_sum + wa) + sb * (w_sum + wb)), width * (w_sum * w_sum - wa * wb)
        edge_terms.append((width * w_sum, *moments, outside * (s0 - s1)))
    factors = 1 / 2, 1 / 6, 1 / 6, 1 / 2
    return [sum_components(terms) * factor for *terms, factor in zip(*edge_terms, factors, strict=True)]


def _iterate_edges(outline: Sequence[Point]) -> Iterator[tuple[Point, Point]]:
    return pairwise([*outline, outline[0]])


def _select_by_axis(axis_masks: Sequence[Tensor], choices: Vector) -> Tensor:
    return torch.where(axis_masks[0], choices[0], torch.where(axis_masks[1], choices[1], choices[2]))
