"""`contains_points` against shapely, Delaunay triangulations and the equation of an ellipsoid."""

import math

import numpy as np
import pytest
import shapely
import torch
from scipy.spatial import Delaunay
from scipy.spatial.transform import Rotation

import ioukit
from testing.generators import (
    AXIS_ALIGNED_FORMATS,
    ROTATED_FORMATS,
    get_face_options,
    make_shapes,
    make_star_polygons,
)


def find_inside(shape, points, fmt):
    if fmt in ("ellipse", "ellipsoid"):
        ndim = points.shape[1]
        rotation = Rotation.from_euler("z", shape[4]) if ndim == 2 else Rotation.from_quat(shape[6:], scalar_first=True)
        coordinates = (points - shape[:ndim]) @ rotation.as_matrix()[:ndim, :ndim]
        return np.linalg.norm(coordinates / shape[ndim : 2 * ndim], axis=1) < 0.5
    if points.shape[1] == 2:
        return shapely.contains_xy(shapely.Polygon(ioukit.convert(shape, fmt, "polygon")), points)
    return Delaunay(shape if shape.ndim == 2 else ioukit.convert(shape, fmt, "corners3d")).find_simplex(points) >= 0


def assert_equals_reference(fmt):
    shapes = make_star_polygons(6) if fmt == "polygon" else make_shapes(fmt, 6, dtype=torch.float64)
    points = torch.rand(150, ioukit.get_format_info(fmt).dimensions, dtype=torch.float64) * 5 - 1
    actual = ioukit.contains_points(shapes[:, None], points, fmt=fmt, **get_face_options(fmt))
    with ioukit.backend("eager"):
        expected = np.stack([find_inside(shape, points.numpy(), fmt) for shape in shapes.numpy()])
    assert 10 < expected.sum() < 800
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("fmt", ioukit.list_formats())
def test_every_format(fmt, eager):
    assert_equals_reference(fmt)


@pytest.mark.parametrize("fmt", ["cxcywh_deg", "polygon", pytest.param("polyhedron", marks=pytest.mark.slow)])
def test_kernels(fmt, kernels):
    assert_equals_reference(fmt)


def test_triton_kernel(triton):
    assert_equals_reference("polygon")


@pytest.mark.parametrize("fmt", [*AXIS_ALIGNED_FORMATS, *ROTATED_FORMATS, "polygon"])
def test_boundary(fmt, eager):
    box = ioukit.convert([1, 1, 5, 3], "xyxy", fmt)
    points = [[2, 2], [1, 2], [3, 3], [5, 1], [6, 1], [0, 3]]
    assert ioukit.contains_points(box, points, fmt=fmt).tolist() == [1, 0, 0, 0, 0, 0]
    assert ioukit.contains_points(box, points, fmt=fmt, include_boundary=True).tolist() == [1, 1, 1, 1, 0, 0]


def test_polygon_with_repeated_vertices_and_either_winding(eager):
    polygon = torch.tensor([[0.0, 0], [4, 0], [4, 0], [4, 4], [2, 2], [0, 4], [0, 4]])
    points = torch.tensor([[1.0, 2], [2, 3], [3, 3], [2, 1], [5, 2]])
    for vertices in polygon, polygon.flip(0):
        assert ioukit.contains_points(vertices, points, fmt="polygon").tolist() == [1, 0, 0, 1, 0]


@pytest.mark.parametrize("fmt", ioukit.list_formats())
def test_nonfinite_and_empty_shapes_contain_nothing(fmt, eager):
    shapes, points = make_shapes(fmt, 3), torch.rand(99, ioukit.get_format_info(fmt).dimensions) * 4
    shapes[0], shapes[1].view(-1)[-1], shapes[2].view(-1)[2] = 0, math.nan, math.inf
    options = {"fmt": fmt, "include_boundary": True, **get_face_options(fmt)}
    assert not ioukit.contains_points(shapes[:, None], points, **options).any()
    assert not ioukit.contains_points(make_shapes(fmt, 99), points * math.nan, **options).any()


def test_compiles_to_one_graph():
    boxes, points = make_shapes("xyxy", 50), torch.rand(50, 2) * 4
    compiled = torch.compile(ioukit.contains_points, backend="eager", fullgraph=True)
    assert compiled(boxes, points).equal(((boxes[:, :2] < points) & (points < boxes[:, 2:])).all(1))


def test_invalid_arguments_are_named():
    with pytest.raises(ValueError, match=r"points has shape \(5, 3\), but 'xyxy' needs \(\.\.\., 2\)"):
        ioukit.contains_points(torch.rand(5, 4), torch.rand(5, 3))
    with pytest.raises(ValueError, match="do not broadcast"):
        ioukit.contains_points(torch.rand(5, 4), torch.rand(6, 2))
    with pytest.raises(TypeError, match="faces is an option of 'polyhedron'"):
        ioukit.contains_points(torch.rand(5, 4), torch.rand(5, 2), faces=ioukit.CUBOID_FACES)
