"""Random shapes, and the lists of kinds and formats, that the tests, benchmarks and stress checks share."""

import json
from pathlib import Path

import torch

import ioukit

AXIS_ALIGNED_FORMATS = ["xyxy", "ltwh", "cxcywh"]
ROTATED_FORMATS = ["cxcywh_rad", "cxcywh_deg", "cxcywh_deg_ccw"]
NONBOX_FORMATS = ["polygon", "ellipse", "box3d", "cuboid", "corners3d", "ellipsoid", "polyhedron"]
AXIS_ALIGNED_KINDS = ioukit.list_kinds("xyxy")
GAUSSIAN_KINDS = ["gwd", "kld", "kfiou", "probiou"]
KINDS_AND_FORMATS = [(kind, fmt) for fmt in ("xyxy", "cxcywh_rad") for kind in ioukit.list_kinds(fmt)]
REQUIRED_OPTIONS = {"mpdiou": {"image_size": (10, 10)}, "ggiou": {"alpha": 0.3, "beta": 0.8}}
HARD_CASES = json.loads((Path(__file__).parent / "data/hard_cases.json").read_text())


def make_boxes(fmt, *batch_shape, dtype=torch.float32):
    """Return axis-aligned or rotated boxes in general position, most of which overlap."""
    center, size = torch.rand(*batch_shape, 2) * 4, torch.rand(*batch_shape, 2) * 4 + 0.5
    if fmt in AXIS_ALIGNED_FORMATS:
        return ioukit.convert(torch.cat([center, size], -1), "cxcywh", fmt).to(dtype)
    return ioukit.convert(torch.cat([center, size, torch.randn(*batch_shape, 1) * 3], -1), "cxcywh_rad", fmt).to(dtype)


def make_shapes(fmt, *batch_shape, dtype=torch.float32, vertex_count=5):
    """Return shapes like those of `make_boxes` in any format. A polygon is convex, with `vertex_count` vertices."""
    if fmt in AXIS_ALIGNED_FORMATS + ROTATED_FORMATS + ["ellipse"]:
        return make_boxes("cxcywh_rad" if fmt == "ellipse" else fmt, *batch_shape, dtype=dtype)
    if fmt == "polygon":
        angles = (torch.arange(vertex_count) + torch.rand(*batch_shape, vertex_count) * 0.7) * (
            2 * torch.pi / vertex_count
        )
        matrix = torch.eye(2) * 2 + torch.rand(*batch_shape, 2, 2) - 0.5
        return (torch.stack([angles.cos(), angles.sin()], -1) @ matrix + torch.rand(*batch_shape, 1, 2) * 4).to(dtype)
    rotation = torch.randn(*batch_shape, 1) * 3 if fmt == "box3d" else torch.randn(*batch_shape, 4)
    shapes = torch.cat([torch.rand(*batch_shape, 3) * 3, torch.rand(*batch_shape, 3) * 4 + 0.5, rotation], -1).to(dtype)
    return ioukit.convert(shapes, "cuboid", fmt) if fmt in ("corners3d", "polyhedron") else shapes


def make_scattered_shapes(fmt, *batch_shape, offset_range=30, **options):
    """Return the shapes of `make_shapes`, translated within a range of `offset_range` per axis so that few overlap."""
    shapes = make_shapes(fmt, *batch_shape, **options)
    if shapes.ndim == len(batch_shape) + 2:
        return shapes + torch.rand(*batch_shape, 1, shapes.shape[-1]) * offset_range
    offsets = (
        torch.rand(*batch_shape, 3 if fmt in ("box3d", "cuboid", "ellipsoid") else 2) * offset_range - offset_range / 2
    )
    offsets = offsets.tile(2) if fmt == "xyxy" else offsets
    shapes[..., : offsets.shape[-1]] += offsets
    return shapes


def make_star_polygons(*batch_shape, vertex_count=7):
    """Return simple float64 polygons, most of them concave."""
    angles = (torch.arange(vertex_count) + torch.rand(*batch_shape, vertex_count).double() * 0.4) * (
        2 * torch.pi / vertex_count
    )
    radius = torch.rand(*batch_shape, vertex_count, 1) * 2.5 + 0.5
    return torch.stack([angles.cos(), angles.sin()], -1) * radius + torch.rand(*batch_shape, 1, 2) * 3


def get_face_options(fmt):
    return {"faces": ioukit.CUBOID_FACES} if fmt == "polyhedron" else {}


def make_loss(kind, fmt="xyxy", reduction="none", **options):
    """Return an `IoULoss` with any required options, in eval mode so that a running mean stays at 1."""
    options = REQUIRED_OPTIONS.get(kind, {}) | get_face_options(fmt) | options
    return ioukit.IoULoss(kind, fmt=fmt, reduction=reduction, **options).eval()


def make_pairs_with_ties(fmt, dtype=torch.float32):
    """Return 229 pairs in blocks of 64: in general position, with coincident edges, often empty, and very large."""
    pair = make_boxes(fmt, 2, 229, dtype=dtype)
    pair[:, 64:] = (pair[:, 64:] * 2).round()
    pair[:, 128:] = (pair[:, 128:] / 4).round()
    pair[:, 192::2] *= 2**40
    pair[:, 64:, 4:] = 0  # at other angles, the rounding of a sine would break the ties
    return pair
