"""Converts shapes of any format to 2-D polygons for drawing. 3-D shapes use one fixed orthographic projection."""

import math

import torch
from torch import Tensor

from ... import CUBOID_FACES, convert
from ..common.random_shapes import TRIANGLE_FACES, get_box_format, get_dimension_count, is_elliptical

_AZIMUTH, _ELEVATION = math.radians(30), math.radians(25)
_PROJECTION = torch.tensor(
    [
        [math.cos(_AZIMUTH), math.sin(_AZIMUTH) * math.sin(_ELEVATION)],
        [-math.sin(_AZIMUTH), math.cos(_AZIMUTH) * math.sin(_ELEVATION)],
        [0, math.cos(_ELEVATION)],
    ],
    dtype=torch.float64,
)
_UNIT_CIRCLE = torch.view_as_real((1j * torch.linspace(0, 2 * math.pi, 65, dtype=torch.float64)).exp())


def compute_outlines(shapes: Tensor, fmt: str) -> Tensor:
    """Return the polygons that depict `shapes` in `fmt`, as `(..., polygons, vertices, 2)`.

    They are a 2-D shape's boundary, a 3-D shape's faces, or an ellipsoid's silhouette and three principal sections.
    """
    ndim = get_dimension_count(fmt)
    source_format = get_box_format(fmt) if is_elliptical(fmt) else fmt
    corners = shapes if fmt == "polyhedron" else convert(shapes, source_format, "polygon" if ndim == 2 else "corners3d")
    if fmt == "corners3d" or is_elliptical(fmt):  # defined by the mean center and the mean half-edges of the corners
        signs = convert(shapes.new_tensor([0, 0, 0, 2, 2, 2, 0]), "box3d", "corners3d")[: 2**ndim, :ndim]
        center, half_axes = corners.mean(-2, keepdim=True), signs.T @ corners / 2**ndim
        corners = center + signs @ half_axes
    outlines: Tensor
    if fmt == "ellipse":
        outlines = (center + _UNIT_CIRCLE @ half_axes).unsqueeze(-3)
    elif fmt == "ellipsoid":
        projected_axes = half_axes.nan_to_num() @ _PROJECTION
        _, radii, directions = torch.linalg.svd(projected_axes, full_matrices=False)
        sections = (projected_axes[..., indices, :] for indices in ([0, 1], [1, 2], [2, 0]))
        ellipse_axes = torch.stack([radii[..., None] * directions, *sections], -3)
        outlines = (center @ _PROJECTION).unsqueeze(-3) + _UNIT_CIRCLE @ ellipse_axes
    elif ndim == 2:
        outlines = corners.unsqueeze(-3)
    else:
        faces = torch.tensor(TRIANGLE_FACES if fmt == "polyhedron" else CUBOID_FACES)
        outlines = (corners @ _PROJECTION)[..., faces, :]
    return outlines
