"""The exact intersection area of two rectangles.

No vertex is collected or sorted, so coincident edges are not a special case.
"""

from itertools import pairwise

import torch
from torch import Tensor

from ..numerics.custom_gradients import define_custom_gradient
from ..numerics.safe_math import clamp, get_underflow_threshold, ratio
from ..numerics.vectors import sum_components
from ..shapes.relative_pose import RelativePose


def _compute_area(*components: Tensor) -> Tensor:
    pose = RelativePose(*components)
    area = _integrate_clamped_outline(pose)
    # The bound makes the area of disjoint boxes exactly 0, and limits the rounding error for a long, very thin box.
    upper_bound = torch.minimum(_compute_upper_bound(pose), _compute_upper_bound(pose.invert()))
    return torch.minimum(area, upper_bound).relu()


def _compute_partials(*components: Tensor) -> RelativePose:
    """Return the area's partial derivatives: each edge's normal velocity, integrated over its part in the other box."""
    pose = RelativePose(*components)
    (right, left, top, bottom), rotation_partial = _clip_edges(pose)
    other_lengths, _ = _clip_edges(pose.invert())
    x_partial, y_partial = right - left, top - bottom  # for a translation of the reference
    # Rotating the other rectangle is equivalent to rotating the reference the opposite way about the other's center.
    angle_partial = pose.x * y_partial - pose.y * x_partial - rotation_partial
    return RelativePose(
        half_w=right + left,
        half_h=top + bottom,
        x=-x_partial,
        y=-y_partial,
        cos=-pose.sin * angle_partial,
        sin=pose.cos * angle_partial,
        other_half_w=other_lengths[0] + other_lengths[1],
        other_half_h=other_lengths[2] + other_lengths[3],
    )


# Takes the eight fields of a `RelativePose`.
compute_intersection_area = define_custom_gradient(_compute_area, _compute_partials)


def _integrate_clamped_outline(pose: RelativePose) -> Tensor:
    """Return the integral of x dy along the other's outline clamped into the reference: the intersection area."""
    corners = pose.compute_other_corners()
    slopes = ratio(pose.cos, pose.sin), ratio(-pose.sin, pose.cos)  # dx / dy along the other's width and height
    terms = []
    for index, ((x0, y0), (x1, y1)) in enumerate(pairwise([corners[-1], *corners])):
        start_y, end_y = _clamp_magnitude(y0, pose.half_h), _clamp_magnitude(y1, pose.half_h)
        start_x, end_x = x0 + (start_y - y0) * slopes[index % 2], x1 + (end_y - y1) * slopes[index % 2]
        clamped_start, clamped_end = _clamp_magnitude(start_x, pose.half_w), _clamp_magnitude(end_x, pose.half_w)
        inside_fraction = ratio(clamped_end - clamped_start, end_x - start_x)
        mean_x = clamped_end - inside_fraction * ((clamped_start + clamped_end) * 0.5 - start_x)
        terms.append(mean_x * (end_y - start_y))
    return sum_components(terms)


def _compute_upper_bound(pose: RelativePose) -> Tensor:
    """Return the area of the reference's intersection with the axis-aligned bounding box of the other rectangle."""
    w, h = (
        _clamp_magnitude(center + other_radius, radius) - _clamp_magnitude(center - other_radius, radius)
        for radius, center, other_radius in pose.project_on_axes()
    )
    return w * h


def _clip_edges(pose: RelativePose) -> tuple[list[Tensor], Tensor]:
    """Return the lengths inside the other rectangle of the reference's right, left, top and bottom edges.

    Also return the area's derivative in a rotation of the reference about its center.
    """
    half_w, half_h, _, _, cos, sin, other_half_w, other_half_h = pose
    inverse_pose = pose.invert()
    lengths, moments = [], []
    # Midpoints and directions are in the other's frame. Each edge runs counterclockwise, or its mirror image does.
    for distance, half_length, (nx, ny) in (half_w, half_h, (cos, -sin)), (half_h, half_w, (sin, cos)):
        for offset in distance, -distance:
            low_x, high_x, weight_x = _clip_line_to_slab(inverse_pose.x + offset * nx, -ny, other_half_w)
            low_y, high_y, weight_y = _clip_line_to_slab(inverse_pose.y + offset * ny, nx, other_half_h)
            low = _clamp_magnitude(torch.maximum(low_x, low_y), half_length)
            high = _clamp_magnitude(torch.minimum(high_x, high_y), half_length)
            lengths.append((high - low).relu() * weight_x * weight_y)
            moments.append(lengths[-1] * (low + high))
    return lengths, (moments[1] - moments[0] + moments[3] - moments[2]) * 0.5


def _clip_line_to_slab(start: Tensor, step: Tensor, half_width: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the endpoints of the range of t in which `|start + t * step| < half_width`, and a weight for that range.

    A line parallel to the slab has an infinite range, with a weight of 1 inside and 0 outside. On the boundary the
    weight is 0.5, which gives the mean of the one-sided derivatives.
    """
    is_parallel = step.abs() <= get_underflow_threshold(step)
    inverse = ratio(1, step)
    center, radius = -start * inverse, torch.where(is_parallel, torch.inf, half_width * inverse.abs())
    return center - radius, center + radius, torch.where(is_parallel, (1 + (half_width - start.abs()).sign()) * 0.5, 1)


def _clamp_magnitude(x: Tensor, limit: Tensor) -> Tensor:
    return clamp(x, -limit, limit)
