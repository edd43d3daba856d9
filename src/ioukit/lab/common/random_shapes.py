"""Random shapes in every format.

Each shape is generated from a box: a center, sizes and, unless it is axis-aligned, a rotation. A format's *box format*
is the format of that box: `cxcywh`, `cxcywh_rad`, `box3d` or `cuboid`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ... import CUBOID_FACES, convert, get_format_info

# A generated polyhedron is a triangulated cuboid, so its faces stay planar however its vertices move.
TRIANGLE_FACES = [triangle for a, b, c, d in CUBOID_FACES for triangle in ((a, b, c), (a, c, d))]


def get_box_format(fmt: str) -> str:
    """Return the format of the boxes from which shapes in `fmt` are generated."""
    info = get_format_info(fmt)
    if info.dimensions == 2:
        return "cxcywh" if info.family == "upright" else "cxcywh_rad"
    return "box3d" if info.family == "box3d" else "cuboid"


def get_dimension_count(fmt: str) -> int:
    """Return the number of spatial dimensions of `fmt`: 2 or 3."""
    return get_format_info(fmt).dimensions


def is_axis_aligned(fmt: str) -> bool:
    """Return whether `fmt` describes boxes without a rotation."""
    return get_format_info(fmt).family == "upright"


def is_elliptical(fmt: str) -> bool:
    """Return whether `fmt` describes ellipses or ellipsoids."""
    return get_format_info(fmt).family in ("ellipse", "ellipsoid")


def has_vertices(fmt: str) -> bool:
    """Return whether `fmt` stores a shape as a list of vertices."""
    return len(get_format_info(fmt).item_shape) == 2


def get_format_options(fmt: str) -> dict[str, Any]:
    """Return the keyword arguments that ioukit's functions require for generated shapes in `fmt`."""
    return {"faces": TRIANGLE_FACES} if get_format_info(fmt).has_faces else {}


def get_item_shape(fmt: str, value_count: int) -> torch.Size:
    """Return the trailing shape of one shape in `fmt`.

    A polygon has `value_count // 2` vertices, and at least 3. A polyhedron has the 8 vertices of a cuboid.
    """
    vertex_count = max(3, value_count // 2) if fmt == "polygon" else 8
    return torch.Size([size or vertex_count for size in get_format_info(fmt).item_shape])


def convert_boxes(boxes: Tensor, fmt: str) -> Tensor:
    """Return `boxes`, given in the box format of `fmt`, in `fmt`. An ellipse or ellipsoid is inscribed in its box."""
    box_format = get_box_format(fmt)
    return boxes if fmt == box_format or is_elliptical(fmt) else convert(boxes, box_format, fmt)


def convert_rotated_boxes(boxes: Tensor, fmt: str) -> Tensor:
    """Return `cxcywh_rad` `boxes` in `fmt`. An axis-aligned format drops the angle; a 3-D one adds a height of 1."""
    if is_axis_aligned(fmt):
        boxes = boxes[..., :4]
    elif get_dimension_count(fmt) == 3:
        centers, sizes = pad(boxes[..., :2], (0, 1)), pad(boxes[..., 2:4], (0, 1), value=1)
        boxes = convert(torch.cat([centers, sizes, boxes[..., 4:]], -1), "box3d", get_box_format(fmt))
    return convert_boxes(boxes, fmt)


def sample_rotations(fmt: str, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` uniform rotations for the box format of `fmt`: no columns, an angle, or a unit quaternion."""
    if get_box_format(fmt) == "cuboid":
        return normalize(torch.randn(count, 4, generator=generator), dim=-1)
    return (torch.rand(count, 0 if is_axis_aligned(fmt) else 1, generator=generator) - 0.5) * math.pi


def sample_boxes(fmt: str, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` float64 boxes in the box format of `fmt`, centered at the origin, with sizes from 0.5 to 2."""
    sizes = 2 ** (torch.rand(count, get_dimension_count(fmt), generator=generator) * 2 - 1)
    return torch.cat([torch.zeros_like(sizes), sizes, sample_rotations(fmt, count, generator)], -1).double()


def sample_box_pairs(fmt: str, noise_std: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return noisy predictions and their random targets, in the box format of `fmt`.

    `noise_std` is each pair's standard deviation of the noise in the center, the log sizes and the angle in radians.
    """
    target, ndim = sample_boxes(fmt, len(noise_std), generator), get_dimension_count(fmt)
    noise = torch.randn(target.shape, generator=generator) * noise_std[:, None]
    sizes = target[:, ndim : 2 * ndim] * noise[:, ndim : 2 * ndim].exp()
    rotation_scale = 0.5 if get_box_format(fmt) == "cuboid" else 1  # a quaternion encodes half the angle
    rotations = target[:, 2 * ndim :] + noise[:, 2 * ndim :] * rotation_scale
    return torch.cat([noise[:, :ndim], sizes, rotations], -1), target


def sample_shape_pairs(fmt: str, noise_std: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the pairs of `sample_box_pairs` as shapes in `fmt`. Polygons are convex quadrilaterals."""
    pred, target = sample_box_pairs(fmt, noise_std, generator)
    if fmt != "polygon":
        return convert_boxes(pred, fmt), convert_boxes(target, fmt)
    target_jitter, other_jitter = torch.rand(2, len(noise_std), 4, generator=generator).double()
    pred_jitter = target_jitter.lerp(other_jitter, noise_std[:, None].double())
    return create_polygons(pred, pred_jitter), create_polygons(target, target_jitter)


def create_polygons(boxes: Tensor, jitter: Tensor) -> Tensor:
    """Return convex polygons on the ellipses through the corners of the `cxcywh_rad` `boxes`.

    Each ellipse is divided into `jitter.shape[-1]` equal sectors with one vertex each. `jitter`, from 0 to 1, offsets
    the vertex within its sector.
    """
    vertex_count = jitter.shape[-1]
    vertex_angles = (torch.arange(vertex_count) + jitter * 0.6) * (2 * math.pi / vertex_count)
    x, y, w, h, angle = boxes[..., None].unbind(-2)
    local_vertices = torch.complex(w * vertex_angles.cos(), h * vertex_angles.sin()) * math.sqrt(0.5)
    return torch.view_as_real(torch.complex(x, y) + local_vertices * (1j * angle).exp())
