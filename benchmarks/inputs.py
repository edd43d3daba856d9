"""Seeded inputs of the benchmarks, and ioukit's losses on them."""

import math

import torch

import ioukit

FORMATS_3D = "box3d", "cuboid", "corners3d", "ellipsoid", "polyhedron"
STATEFUL_KINDS = "wiou-v2", "wiou-v3"
_REQUIRED_OPTIONS = {"mpdiou": {"image_size": (640, 640)}, "ggiou": {"alpha": 0.3, "beta": 1}}
_EXTENT = 600  # side of the square or cube that contains the targets' centers


def make_pairs(count, fmt="xyxy", vertex_count=4):
    """Return `count` predictions and their targets in `fmt`. Polygons have `vertex_count` vertices.

    Targets have sides of 10 to 110. Predictions are noisy copies, as early in training: some are disjoint from theirs.
    """
    generator = torch.Generator().manual_seed(0)
    if fmt in FORMATS_3D:
        return _make_3d_pairs(count, fmt, generator)
    pairs = _make_box_pairs(count, 2, generator)
    if fmt.startswith("cxcywh_deg"):
        return ioukit.convert(pairs, "cxcywh_rad", fmt).unbind()
    if fmt == "polygon":
        return _make_inscribed_polygons(pairs, vertex_count, generator).unbind()
    return (pairs if fmt in ("cxcywh_rad", "ellipse") else ioukit.convert(pairs[..., :4], "cxcywh", fmt)).unbind()


def make_trajectories(agent_count, step_count, extent):
    """Return `(agent_count, step_count, 5)` boxes of 4.5 by 2 on straight paths from a square of side `extent`."""
    generator = torch.Generator().manual_seed(0)
    start_x, start_y, heading, speed = torch.rand(4, agent_count, 1, generator=generator)
    heading, distance = heading * 2 * math.pi, speed * torch.linspace(0, extent / 4, step_count)
    x, y = start_x * extent + distance * heading.cos(), start_y * extent + distance * heading.sin()
    return torch.stack(torch.broadcast_tensors(x, y, torch.tensor(4.5), torch.tensor(2.0), heading), -1)


def make_detections(count, scene, fmt, seed=0):
    """Return `count` boxes in `fmt` and their scores. docs/performance.md describes the values of `scene`."""
    generator = torch.Generator().manual_seed(seed)
    boxes, scores = _make_box_pairs(count, 2, generator)[1], torch.rand(count, generator=generator)
    if scene == "clustered":
        boxes = boxes[torch.randint(count // 50, (count,), generator=generator)]
        noise = torch.randn(count, 5, generator=generator) * 0.1
        boxes += noise * torch.cat([boxes[:, 2:4].tile(2), torch.ones(count, 1)], 1)
    elif scene == "identical":
        boxes = boxes[:1].repeat(count, 1)
    elif scene != "crowded":
        extent = 150 * math.sqrt(count)
        boxes[:, :2] *= extent / _EXTENT
        if scene == "one huge":
            boxes[0, :4] = torch.tensor([0.5, 0.5, 1, 1]) * extent
    if fmt == "xyxy":
        return ioukit.convert(boxes[:, :4], "cxcywh", fmt), scores
    return ioukit.convert(boxes, "cxcywh_rad", fmt), scores


def get_required_options(kind, fmt):
    """Return values for the options of `kind` and `fmt` that have no default."""
    return _REQUIRED_OPTIONS.get(kind, {}) | ({"faces": ioukit.CUBOID_FACES} if fmt == "polyhedron" else {})


def make_loss(kind, fmt="xyxy"):
    """Return ioukit's mean loss of `kind` in `fmt`, as a function of `pred` and `target`."""
    if kind in STATEFUL_KINDS:
        return ioukit.IoULoss(kind, fmt=fmt)
    options = get_required_options(kind, fmt)
    return lambda pred, target: ioukit.iou_loss(pred, target, kind, fmt=fmt, **options)


def _make_box_pairs(count, dimension_count, generator):
    """Return stacked predictions and targets. Each box is a center, a size and an angle in radians."""
    scales = torch.tensor([_EXTENT] * dimension_count + [100] * dimension_count + [3.14])
    sizes = slice(dimension_count, 2 * dimension_count)
    target = torch.rand(count, len(scales), generator=generator) * scales
    target[:, sizes] += 10
    noise = torch.randn(count, len(scales), generator=generator)
    pred = target + noise * torch.tensor([15] * dimension_count + [0] * dimension_count + [0.3])
    pred[:, sizes] *= (noise[:, sizes] * 0.3).exp()
    return torch.stack([pred, target])


def _make_inscribed_polygons(boxes, vertex_count, generator):
    """Return polygons whose vertices lie at irregular angles on the ellipse inscribed in each of `boxes`."""
    x, y, w, h, angle = boxes[..., None].unbind(-2)
    jitter = torch.rand(*x.shape[:2], vertex_count, generator=generator) / 2
    vertex_angles = (torch.arange(vertex_count) + jitter) * 2 * math.pi / vertex_count
    u, v = w / 2 * vertex_angles.cos(), h / 2 * vertex_angles.sin()
    return torch.stack([x + u * angle.cos() - v * angle.sin(), y + u * angle.sin() + v * angle.cos()], -1)


def _make_3d_pairs(count, fmt, generator):
    pairs = _make_box_pairs(count, 3, generator)
    if fmt == "box3d":
        return pairs.unbind()
    quaternions, noise = torch.randn(2, count, 4, generator=generator)
    pairs = torch.cat([pairs[..., :6], torch.stack([quaternions + 0.3 * noise, quaternions])], -1)
    return (pairs if fmt == "ellipsoid" else ioukit.convert(pairs, "cuboid", fmt)).unbind()
