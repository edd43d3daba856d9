"""The functions in docs/dataset-conversions.md, against corners constructed by each dataset's own convention."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import ioukit
from testing.generators import make_shapes
from testing.processes import run_doc_examples


@pytest.fixture(scope="module")
def converters():
    return run_doc_examples("docs/dataset-conversions.md")


def parse_corner_signs(corner_bits):
    """Return an `(8, 3)` array of -1 and 1, from eight groups of three bits such as `"000 100 ..."`."""
    return np.array([[2 * int(bit) - 1 for bit in corner] for corner in corner_bits.split()])


def compute_all_corners(compute_corners, annotations):
    """Return `(2, N, 8, 3)` corners, by calling `compute_corners` on each row of the `(2, N, K)` `annotations`."""
    return torch.tensor(np.array([[compute_corners(*row) for row in rows] for rows in annotations.tolist()]))


def test_kitti_conversion_preserves_iou(converters):
    def compute_camera_corners(h, w, length, x, y, z, ry):
        signs = parse_corner_signs("000 100 110 010 001 101 111 011")
        offsets_from_bottom_center = signs * [length / 2, h / 2, w / 2] - [0, h / 2, 0]
        return Rotation.from_euler("y", ry).apply(offsets_from_bottom_center) + np.array([x, y, z])

    labels = torch.rand(2, 30, 7).double() * 2 + torch.tensor([1, 1, 3, 0, 0, 20, -4])
    corners = compute_all_corners(compute_camera_corners, labels)
    assert_close(ioukit.iou(*converters["from_kitti"](labels), fmt="box3d"), ioukit.iou(*corners, fmt="corners3d"))


@pytest.mark.parametrize(
    "corner_bits",
    ["111 101 100 110 011 001 000 010", "000 001 011 010 100 101 111 110"],
    ids=["nuScenes", "MMDetection3D"],
)
def test_nuscenes_conversion_matches_dataset_corner_order(corner_bits, converters):
    def compute_corners(x, y, z, w, length, h, *quaternion):
        rotation = Rotation.from_quat([*quaternion[1:], quaternion[0]])
        return rotation.apply(parse_corner_signs(corner_bits) * [length / 2, w / 2, h / 2]) + np.array([x, y, z])

    annotations = make_shapes("cuboid", 2, 30, dtype=torch.float64)
    corners = compute_all_corners(compute_corners, annotations)
    cuboids = converters["from_nuscenes"](*annotations.split([3, 3, 4], -1))
    assert_close(ioukit.iou(*cuboids, fmt="cuboid"), ioukit.iou(*corners, fmt="corners3d"))


def test_rotated_rect_matches_opencv_box_points(converters):
    box_points = [7.76795, 19.866026, 8.76795, 18.133974, 12.23205, 20.133974, 11.23205, 21.866026]  # from OpenCV 5.1
    rect = converters["from_rotated_rects"]([((10.0, 20.0), (4.0, 2.0), 30.0)])
    quadrilateral = converters["from_dota"](torch.tensor([box_points]))
    assert_close(ioukit.convert(rect, "cxcywh_deg", "polygon"), quadrilateral.roll(-1, 1))
    assert_close(ioukit.convert(quadrilateral, "polygon", "cxcywh_deg"), rect, atol=1e-4, rtol=0)


def test_contours_are_padded_to_a_common_vertex_count(converters):
    square = np.array([[[0, 0]], [[0, 4]], [[4, 4]], [[4, 0]]], np.int32)
    polygons = converters["from_contours"]([square, square[:3], square[:1]])
    assert ioukit.iou(polygons, polygons[0], fmt="polygon").tolist() == [1, 0.5, 0]
