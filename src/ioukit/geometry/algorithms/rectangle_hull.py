"""The area of the convex hull of two rectangles, without sorting."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from ..numerics.vectors import sum_components
from ..shapes.relative_pose import RelativePose

Point = tuple[Tensor, Tensor]


def compute_hull_area(pose: RelativePose) -> Tensor:
    """Return the area of the convex hull of the two rectangles in `pose`."""
    pose = _reflect_into_first_quadrant(pose)
    # Either of two collinear edges can be the hull's. The mean of both choices has an unbiased gradient.
    return (_compute_outline_area(pose, torch.gt) + _compute_outline_area(pose, torch.ge)) * 0.5


def _compute_outline_area(pose: RelativePose, compare: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return the hull's area by the shoelace formula. `compare` decides ties.

    In angular order, the eight edge normals alternate between the rectangles. For each normal, the hull's vertices come
    from the rectangle that extends further along it.
    """
    w, h = pose.half_w, pose.half_h
    corners, other_corners = [(w, -h), (w, h), (-w, h), (-w, -h)], pose.compute_other_corners()
    margins, other_margins = _compute_support_margins(pose), _compute_support_margins(pose.invert())
    outline = []
    for index, (margin, other_margin) in enumerate(zip(margins, other_margins, strict=True)):
        next_index, zero = (index + 1) % 4, torch.zeros_like(margin)
        # Whether the reference extends further: along its own normal, and along the other rectangle's.
        is_outer, is_outer_on_other_normal = compare(margin, zero), compare(-other_margin, zero)
        outline += [
            _select_point(is_outer, corners[index], other_corners[index]),
            _select_point(is_outer, corners[next_index], other_corners[index]),
            _select_point(is_outer_on_other_normal, corners[next_index], other_corners[index]),
            _select_point(is_outer_on_other_normal, corners[next_index], other_corners[next_index]),
        ]
    return sum_components([(x0 + x1) * (y1 - y0) for (x0, y0), (x1, y1) in pairwise([outline[-1], *outline])]) * 0.5


def _compute_support_margins(pose: RelativePose) -> list[Tensor]:
    """Return how much further than the other rectangle the reference extends along +x, +y, -x and -y."""
    projections = pose.project_on_axes()
    positive = [radius - other_radius - center for radius, center, other_radius in projections]
    negative = [radius - other_radius + center for radius, center, other_radius in projections]
    return positive + negative


def _reflect_into_first_quadrant(pose: RelativePose) -> RelativePose:
    """Return a pose with `cos, sin >= 0` and the same hull area, by a 180° rotation of the other box or a mirroring."""
    cos_sign, sin_sign = (torch.where(x < 0, -1, torch.ones_like(x)) for x in (pose.cos, pose.sin))
    return pose._replace(y=pose.y * cos_sign * sin_sign, cos=pose.cos * cos_sign, sin=pose.sin * sin_sign)


def _select_point(condition: Tensor, if_true: Point, if_false: Point) -> Point:
    return torch.where(condition, if_true[0], if_false[0]), torch.where(condition, if_true[1], if_false[1])
