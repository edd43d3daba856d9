"""The minimum-area rotated box that encloses a polygon. One of its sides lies along an edge of the convex hull."""

import math

import torch
from torch import Tensor

from ...compiler.formula import Components
from ..formats import MAX_VERTICES
from ..numerics.precision import promote_to_float64
from ..numerics.safe_math import ratio, root
from ..numerics.vectors import subtract
from ..numerics.vertex_ops import expand_outer, make_indices, reduce_max, reduce_min
from ..shapes.polygon import PolygonPair
from .polygon_hull import PairwiseSlopes, find_max_slope


def compute_box_on_edge(polygon: Components, edge_code: Tensor, quarter_turn: Tensor) -> Components:
    """Return the rotated box that encloses `polygon` along the edge `edge_code`, from `find_min_area_edge`.

    Its width is the longer side. `quarter_turn` is the output format's angle for the rotation from +x to +y: π/2, 90
    or -90. The box's angle divided by `quarter_turn` is in [-1, 1).
    """
    vertices = [*map(promote_to_float64, polygon)]
    indices, start_index = make_indices(len(vertices[0]), edge_code), (edge_code / MAX_VERTICES).floor()
    start, end = (
        [torch.where(indices == index, x, 0).sum(0) for x in vertices]
        for index in (start_index, edge_code - start_index * MAX_VERTICES)
    )
    (x, y), (dx, dy) = subtract(vertices, start), subtract(end, start)
    length = root(dx * dx + dy * dy)
    cos, sin = torch.where(length > 0, ratio(dx, length), 1), ratio(dy, length)
    intervals = [(reduce_min(s), reduce_max(s)) for s in (x * cos + y * sin, y * cos - x * sin)]
    (u, w), (v, h) = (((low + high) * 0.5, high - low) for low, high in intervals)
    angle = torch.atan2(sin, cos) + (h > w).to(w.dtype) * (math.pi / 2)
    angle = torch.where(angle >= math.pi / 2, angle - math.pi, angle) * (quarter_turn / (math.pi / 2))
    center = start[0] + u * cos - v * sin, start[1] + u * sin + v * cos
    sizes = torch.where(h > w, h, w), torch.where(h > w, w, h)
    zero_or_nan = (x + y).detach().sum(0) * 0  # propagates NaN, which a kernel's minimum and maximum ignore
    return [(component + zero_or_nan).to(edge_code.dtype) for component in (*center, *sizes, angle)]


def find_min_area_edge(vertices: Components) -> Tensor:
    """Return `i * MAX_VERTICES + j` for the hull edge along which the enclosing box has the minimum area.

    The edge runs from vertex i to vertex j, where j has the greater x, or the greater y if the edge is vertical.
    """
    promoted = [*map(promote_to_float64, vertices)]
    polygon = PolygonPair(promoted, promoted).shapes[0]
    slopes = PairwiseSlopes.from_points(polygon.vertices, polygon.vertices)
    indices = make_indices(len(promoted[0]), polygon.unit)
    areas, codes = [], []
    for sign in 1, -1:  # each hull edge has the maximum or the minimum slope from its left endpoint
        slope, one = sign * find_max_slope([slopes], is_right=True, sign=sign), torch.ones_like(indices)
        end_indices = torch.where(slopes.is_right & (slopes.slope == slope), expand_outer([indices])[0], -1).amax(0)
        w, h = (high - low for low, high in map(polygon.project_on, ((one, slope), (-slope, one))))
        areas.append(torch.where(end_indices >= 0, w * h / (1 + slope * slope), math.inf))
        codes.append(torch.where(end_indices >= 0, indices * MAX_VERTICES + end_indices, 0))
    min_area = torch.minimum(*areas).amin(0)
    upper_code, lower_code = (torch.where(area == min_area, code, 0) for area, code in zip(areas, codes, strict=True))
    return torch.maximum(upper_code, lower_code).amax(0).to(vertices[0].dtype)
