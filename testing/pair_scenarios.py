"""Test scenarios with numerically hard pairs: coincident edges, thin shapes, extreme scales and so on.

A scenario is a function that takes a float64 batch of shapes in general position and returns two batches of that size.
"""

import math

import torch
from scipy.spatial.transform import Rotation

CUBOID_FORMATS = ["box3d", "cuboid", "corners3d"]


def sample_log_uniform(count, low, high):
    return torch.empty(count, dtype=torch.float64).uniform_(math.log(low), math.log(high)).exp()


def make_log_range(count, low, high):
    """Return `(count, 1)` factors in geometric progression from `low` to `high`."""
    return torch.logspace(math.log10(low), math.log10(high), count, dtype=torch.float64)[:, None]


def transform_boxes(boxes, shift_w=0, shift_h=0, scale_w=1, scale_h=1, rotation=0):
    """Return the `cxcywh_rad` `boxes` shifted, scaled and rotated. Shifts are fractions of the width and height."""
    x, y, w, h, angle = boxes.unbind(-1)
    u, v, cos, sin = shift_w * w, shift_h * h, angle.cos(), angle.sin()
    return torch.stack([x + u * cos - v * sin, y + u * sin + v * cos, w * scale_w, h * scale_h, angle + rotation], -1)


def transform_cuboids(cuboids, shift=(0, 0, 0), scale=(1, 1, 1), rotation=(0, 0, 0)):
    """Return `cuboids` shifted by fractions of their sizes, scaled, and rotated, all in their own frames."""
    shift, scale, rotation = (
        torch.as_tensor(x, dtype=torch.float64).expand(len(cuboids), 3).clone() for x in (shift, scale, rotation)
    )
    pose = Rotation.from_quat(cuboids[:, [7, 8, 9, 6]].numpy())
    centers = cuboids[:, :3] + torch.from_numpy(pose.apply((shift * cuboids[:, 3:6]).numpy()))
    quaternions = torch.from_numpy((pose * Rotation.from_rotvec(rotation.numpy())).as_quat())[:, [3, 0, 1, 2]]
    return torch.cat([centers, cuboids[:, 3:6] * scale, quaternions if rotation.any() else cuboids[:, 6:]], -1)


def convert_cuboids_to_box3d(cuboids):
    """Return `cuboids` as `box3d`, which is exact if they rotate only about z."""
    return torch.cat([cuboids[..., :6], 2 * torch.atan2(cuboids[..., 9:], cuboids[..., 6:7])], -1)


def _sample_signs(count):
    return torch.randint(2, (count,)) * 2 - 1


def _make_nearly_parallel_boxes(a):
    shift = torch.rand(len(a))
    return a, transform_boxes(a, shift, rotation=_sample_signs(len(a)) * sample_log_uniform(len(a), 1e-17, 1e-3))


def _make_quarter_turn_boxes(a):
    return a, transform_boxes(a, rotation=_sample_signs(len(a)).double() * math.pi / 2)[:, [0, 1, 3, 2, 4]]


def _make_nested_boxes(a):
    fraction = torch.rand(len(a)).double()
    return a, transform_boxes(a, (1 - fraction) / 2, _sample_signs(len(a)) / 4, fraction, 0.5)


def _make_thin_boxes(a):
    count = len(a)
    factor = sample_log_uniform(count, 1e-7, 1e-2)
    a = transform_boxes(a, scale_h=factor)
    return a, transform_boxes(a, torch.rand(count) / 2, torch.rand(count), rotation=factor * torch.randn(count))


def _make_thin_crossing_boxes(a):
    scale_w, scale_h = sample_log_uniform(len(a), 1, 1e4), sample_log_uniform(len(a), 1e-8, 1e-2)
    return a, transform_boxes(a.roll(1, 0), scale_w=scale_w, scale_h=scale_h)


def _make_tiny_inner_boxes(a):
    scale_w, scale_h = sample_log_uniform(len(a), 1e-8, 1), sample_log_uniform(len(a), 1e-8, 1)
    return a, transform_boxes(a, 0.2, 0.1, scale_w, scale_h, rotation=1)


def _make_scaled_boxes(a, low, high):
    factors = torch.cat([sample_log_uniform(len(a), low, high)[:, None].expand(-1, 4), torch.ones(len(a), 1)], 1)
    return a * factors, a.roll(1, 0) * factors


# Each takes `cxcywh_rad` boxes.
RECTANGLE_SCENARIOS = {
    "general": lambda a: (a, a.roll(1, 0)),
    "identical": lambda a: (a, a),
    "nearly identical": lambda a: (a, a * (1 + torch.randn_like(a) * sample_log_uniform(len(a), 1e-16, 1e-4)[:, None])),
    "nearly parallel": _make_nearly_parallel_boxes,
    "half turns": lambda a: (a, transform_boxes(a, rotation=torch.randint(-9, 9, (len(a),)).double() * math.pi)),
    "quarter turns": _make_quarter_turn_boxes,
    "shifted along an edge": lambda a: (a, transform_boxes(a, torch.rand(len(a)))),
    "touching": lambda a: (a, transform_boxes(a, _sample_signs(len(a)), torch.randint(-2, 3, (len(a),)) / 2)),
    "nested in a corner": _make_nested_boxes,
    "thin": _make_thin_boxes,
    "thin and crossing": _make_thin_crossing_boxes,
    "tiny inside": _make_tiny_inner_boxes,
    "very small": lambda a: _make_scaled_boxes(a, 1e-20, 1e-3),
    "very large": lambda a: _make_scaled_boxes(a, 1e3, 1e19),
    "far from the origin": lambda a: tuple(x + torch.tensor([5e5, 4e6, 0, 0, 0]) for x in (a, a.roll(1, 0))),
    "large angles": lambda a: (transform_boxes(a, rotation=sample_log_uniform(len(a), 10, 1e4)), a.roll(1, 0)),
    "on a grid": lambda a: [(x * 1.3).round() * torch.tensor([1, 1, 1, 1, math.pi / 4]) for x in (a, a.roll(1, 0))],
}

# Each takes the 7-vertex polygons of `make_star_polygons`.
CONCAVE_POLYGON_SCENARIOS = {
    "general": lambda a: (a, a.roll(1, 0)),
    "identical": lambda a: (a, a.flip(1).roll(2, 1)),
    "nearly identical": lambda a: (a, a + torch.randn_like(a) * sample_log_uniform(len(a), 1e-16, 1e-4)[:, None, None]),
    "shifted along an edge": lambda a: (a, a + (a[:, 1:2] - a[:, :1]) / 2),
    "reflected in a vertex": lambda a: (a, 2 * a[:, :1] - a),
    "on a grid": lambda a: ((a * 4).round(), (a.roll(1, 0) * 4).round()),
    "padded": lambda a: (a[:, [0, 0, 2, 3, 3, 3, 5]], a.roll(1, 0)[:, [0, 2, 4, 5, 6, 0, 0]]),
    "far apart in y": lambda a: (a, a + sample_log_uniform(len(a), 10, 1e6)[:, None, None] * torch.tensor([0, 1])),
}


def _make_nearly_parallel_cuboids(a):
    rotation = torch.randn(len(a), 3) * make_log_range(len(a), 1e-16, 1e-3)
    return a, transform_cuboids(a, (0.3, 0, 0), rotation=rotation)


def _make_quarter_turn_cuboids(a):
    return a, transform_cuboids(a, rotation=(0, 0, math.pi / 2))[:, [0, 1, 2, 4, 3, 5, 6, 7, 8, 9]]


def _make_thin_cuboids(a, axis_mask):
    factor = make_log_range(len(a), 1e-6, 1e-2)
    a = transform_cuboids(a, scale=factor ** torch.tensor(axis_mask))
    return a, transform_cuboids(a, torch.rand(len(a), 3) / 2, rotation=factor * torch.randn(len(a), 3))


def _make_scaled_cuboids(a, low, high):
    return [torch.cat([x[:, :6] * make_log_range(len(a), low, high), x[:, 6:]], -1) for x in (a, a.roll(1, 0))]


# Each takes shapes in the format `cuboid`.
CUBOID_SCENARIOS = {
    "general": lambda a: (a, a.roll(1, 0)),
    "identical": lambda a: (a, a),
    "nearly identical": lambda a: (a, a * (1 + torch.randn_like(a) * make_log_range(len(a), 1e-16, 1e-4))),
    "nearly parallel": _make_nearly_parallel_cuboids,
    "quarter turns": _make_quarter_turn_cuboids,
    "sharing an axis": lambda a: (a, transform_cuboids(a, (0.2, 0.1, 0), rotation=(0, 0, 0.7))),
    "shifted": lambda a: (a, transform_cuboids(a, torch.rand(len(a), 3) * torch.randint(2, (len(a), 3)))),
    "touching": lambda a: (a, transform_cuboids(a, torch.eye(3)[torch.arange(len(a)) % 3])),
    "nested in a corner": lambda a: (a, transform_cuboids(a, (0.25, -0.25, 0.25), (0.5, 0.5, 0.5))),
    "thin along one axis": lambda a: _make_thin_cuboids(a, (0, 1, 0)),
    "thin along two axes": lambda a: _make_thin_cuboids(a, (0, 1, 1)),
    "tiny inside": lambda a: (a, transform_cuboids(a, (0.1, 0.2, 0), make_log_range(len(a), 1e-6, 0.1), (1, 2, 3))),
    "very small": lambda a: _make_scaled_cuboids(a, 1e-20, 1e-3),
    "very large": lambda a: _make_scaled_cuboids(a, 1e3, 1e19),
    "far from the origin": lambda a: [x + torch.tensor([5e5, 4e6, 250, *[0] * 7]) for x in (a, a.roll(1, 0))],
    "on a grid": lambda a: [torch.cat([x[:, :6].ceil(), x[:, 6:].sign()], -1) for x in (a, a.roll(1, 0))],
}
