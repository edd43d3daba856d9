"""`convert`, between all supported pairs of formats."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.spatial import ConvexHull
from torch.testing import assert_close

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import AXIS_ALIGNED_FORMATS, ROTATED_FORMATS, make_shapes, make_star_polygons
from testing.references import projections

AXIS_ALIGNED_BOXES = {"xyxy": [1, 2, 5, 8], "ltwh": [1, 2, 4, 6], "cxcywh": [3, 5, 4, 6]}
ANGLES = {"cxcywh_rad": math.pi / 6, "cxcywh_deg": 30, "cxcywh_deg_ccw": -30}


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(AXIS_ALIGNED_FORMATS, AXIS_ALIGNED_FORMATS + ROTATED_FORMATS))
)
def test_axis_aligned_box_converts_to_each_box_format(source, target):
    expected = AXIS_ALIGNED_BOXES.get(target, [3, 5, 4, 6, 0])
    assert ioukit.convert(AXIS_ALIGNED_BOXES[source], source, target).tolist() == expected


@pytest.mark.parametrize(("source", "target"), list(itertools.product(ROTATED_FORMATS, ROTATED_FORMATS)))
def test_rotated_box_converts_between_angle_conventions(source, target):
    assert ioukit.convert([3, 5, 4, 6, ANGLES[source]], source, target) == pytest.approx([3, 5, 4, 6, ANGLES[target]])


def test_result_is_a_differentiable_copy():
    box = torch.tensor([1.0, 2, 5, 8], requires_grad=True)
    assert ioukit.convert(box, "xyxy", "xyxy").data_ptr() != box.data_ptr()
    ioukit.convert(box, "xyxy", "cxcywh").sum().backward()
    assert_close(box.grad, torch.tensor([-0.5, -0.5, 1.5, 1.5]))


def test_integers_neither_overflow_nor_round():
    assert ioukit.convert(np.array([201, 0, 100, 1], np.uint8), "ltwh", "cxcywh").tolist() == [251, 0.5, 100, 1]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("xyxy", "polygon"),
        ("cxcywh_rad", "polygon"),
        *itertools.product(["box3d", "cuboid"], ["corners3d", "polyhedron"]),
    ],
)
def test_corner_order_matches_reference(source, target):
    shapes = make_shapes(source, 20, dtype=torch.float64)
    expected = np.array([projections.Shape(x, source).vertices for x in shapes.tolist()])
    assert_close(ioukit.convert(shapes.numpy(), source, target), expected)


@pytest.mark.parametrize("fmt", AXIS_ALIGNED_FORMATS + ROTATED_FORMATS)
def test_negative_size_converts_to_an_empty_polygon(fmt):
    polygon = ioukit.convert(ioukit.convert([3, 5, -4, 6], "cxcywh", fmt), fmt, "polygon")
    assert polygon.tolist() == [[3, 2], [3, 2], [3, 8], [3, 8]]


def test_cuboids_round_trip_through_corners():
    cuboids = make_shapes("cuboid", 200, dtype=torch.float64)
    cuboids[:40, 3:6] *= torch.randint(2, (40, 3))  # rectangles, segments and points
    cuboids[40:80, 6:] = cuboids[40:80, 6:].round()  # includes rotations by 180°
    corners = ioukit.convert(cuboids, "cuboid", "corners3d")
    for order in range(8), [4, 5, 6, 7, 0, 1, 2, 3]:  # either handedness
        actual = ioukit.convert(corners[:, order], "corners3d", "cuboid")
        assert_close(actual[:, :6], cuboids[:, :6])
        assert_close(ioukit.convert(actual, "cuboid", "corners3d").sort(1).values, corners.sort(1).values)


def test_yaw_converts_to_a_quaternion():
    actual = ioukit.convert([1, 2, 3, 4, 5, 6, math.pi / 3], "box3d", "cuboid")
    assert actual == pytest.approx([1, 2, 3, 4, 5, 6, 0.75**0.5, 0, 0, 0.5])


@pytest.mark.parametrize("vertex_count", [4, 30])
def test_enclosing_rectangle_has_minimum_area(vertex_count, backend):
    polygons = make_star_polygons(60, vertex_count=vertex_count)
    polygons[:20] = (polygons[:20] * 2).round()
    actual = ioukit.convert(polygons, "polygon", "cxcywh_rad")
    for polygon, box in zip(polygons.numpy(), actual, strict=True):
        normals = ConvexHull(polygon).equations[:, :2]
        tangents = normals[:, ::-1] * [1, -1]
        min_area = (np.ptp(polygon @ normals.T, axis=0) * np.ptp(polygon @ tangents.T, axis=0)).min()
        assert box[2] * box[3] == pytest.approx(min_area)
    rectangles = ioukit.convert(actual[20:], "cxcywh_rad", "polygon")
    covered_fraction = ioukit.iou(polygons[20:], rectangles, "iof", fmt="polygon")
    assert_close(covered_fraction, torch.ones_like(covered_fraction))
    assert (actual[:, 2] >= actual[:, 3]).all()
    assert ((actual[:, 4] >= -math.pi / 2) & (actual[:, 4] < math.pi / 2)).all()


@pytest.mark.parametrize(
    ("polygon", "expected"),
    [
        ([[0, 0], [2, 0], [2, 6], [0, 6]], [1, 3, 6, 2, -90]),
        ([[0, 0], [3, 4], [6, 8], [6, 8]], [3, 4, 10, 0, math.degrees(math.atan2(4, 3))]),
        ([[7, 9]] * 4, [7, 9, 0, 0, 0]),
    ],
    ids=["tall rectangle", "segment", "point"],
)
def test_min_area_rectangle_of_edge_cases(polygon, expected, backend):
    box, gradient = compute_value_and_gradients(
        lambda x: ioukit.convert(x, "polygon", "cxcywh_deg"), torch.tensor(polygon).double()
    )
    assert box.tolist() == pytest.approx(expected)
    assert gradient.isfinite().all()


def test_min_area_rectangle_is_differentiable_and_propagates_nan():
    polygons = make_shapes("polygon", 5, dtype=torch.float64, vertex_count=7)
    assert torch.autograd.gradcheck(lambda x: ioukit.convert(x, "polygon", "cxcywh_rad"), polygons.requires_grad_())
    polygons.detach()[2, 3, 0] = math.nan
    assert ioukit.convert(polygons, "polygon", "cxcywh_rad")[:, :4].isnan().all(1).tolist() == [0, 0, 1, 0, 0]


KERNEL_CONVERSIONS = [
    ("xyxy", "cxcywh"),
    ("ltwh", "polygon"),
    ("cxcywh_deg", "polygon"),
    ("box3d", "cuboid"),
    ("corners3d", "cuboid"),
]


@pytest.mark.parametrize(("source", "target"), KERNEL_CONVERSIONS)
def test_kernel_values_and_gradients_match_eager(source, target):
    shapes = make_shapes(source, 42, dtype=torch.float64).unflatten(0, (2, 21)).transpose(0, 1).requires_grad_()
    actual = ioukit.convert(shapes, source, target)
    with ioukit.backend("eager"):
        expected = ioukit.convert(shapes, source, target)
    assert_close(actual, expected)
    dense = torch.randn_like(expected)
    for grad_output in dense, dense[0, 0].expand_as(dense), dense[..., :1].expand_as(dense):
        assert_close(*(torch.autograd.grad(x, shapes, grad_output, retain_graph=True) for x in (actual, expected)))
    assert ioukit.convert(shapes[:0], source, target).shape == (0, *expected.shape[1:])


def test_result_supports_in_place_operations_under_transforms():
    def compute_corners(boxes):
        return ioukit.convert(boxes, "cxcywh_rad", "polygon").mul_(2)

    boxes = make_shapes("cxcywh_rad", 3, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(compute_corners, boxes, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(compute_corners, boxes)
    for transformed in torch.vmap(compute_corners), torch.compile(compute_corners, backend="aot_eager", fullgraph=True):
        assert_close(transformed(boxes), compute_corners(boxes))


@pytest.mark.parametrize(("source", "target"), [*KERNEL_CONVERSIONS, ("cuboid", "corners3d"), ("box3d", "corners3d")])
@pytest.mark.parametrize("nonfinite_value", [math.nan, math.inf, -math.inf])
def test_nonfinite_coordinate_affects_only_its_shape(source, target, nonfinite_value, backend):
    shapes = make_shapes(source, 40, dtype=torch.float64)
    coordinate_count = shapes[0].numel()
    shapes.view(40, -1).diagonal().fill_(nonfinite_value)
    is_finite = ioukit.convert(shapes, source, target).flatten(1).isfinite().all(1)
    assert is_finite.tolist() == [False] * coordinate_count + [True] * (40 - coordinate_count)


def test_large_result_is_correct_and_resizable():
    converted = ioukit.convert(torch.tensor([1.0, 2, 5, 8]).expand(2**21 + 1, 4), "xyxy", "cxcywh")
    assert (converted == torch.tensor([3.0, 5, 4, 6])).all()
    assert converted.resize_(2**21 + 2, 4)[0].tolist() == [3, 5, 4, 6]
