"""MGIoU on every format, and MGIoU+."""

import math

import mgiou as mgiou_package
import numpy as np
import pytest
import torch
from scipy.spatial import ConvexHull
from torch.testing import assert_close

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.convergence import measure_convergence_rate
from testing.generators import NONBOX_FORMATS, get_face_options, make_boxes, make_loss, make_shapes, make_star_polygons
from testing.references import projections

SQUARE = [[0, 0], [1, 0], [1, 1], [0, 1]]
DART = [[0, 0], [4, 0], [1, 1], [0, 4]]
PENTAGRAM = [[math.cos(k * 4 * math.pi / 5), math.sin(k * 4 * math.pi / 5)] for k in range(5)]


def compute_reference_mgiou(a, b, fmt, faces=(ioukit.CUBOID_FACES,) * 2):
    pairs = (
        [projections.Shape(x, fmt, table) for x, table in zip(pair, faces, strict=True)]
        for pair in zip(a.tolist(), b.tolist(), strict=True)
    )
    return torch.tensor([projections.mgiou(*pair) for pair in pairs])


def compute_convexity_term(polygon, target=SQUARE, **options):
    total_loss = ioukit.iou_loss(polygon, target, "mgiou+", fmt="polygon", convexity=1, **options)
    return total_loss - ioukit.iou_loss(polygon, target, "mgiou", fmt="polygon")


@pytest.mark.parametrize("fmt", NONBOX_FORMATS)
@pytest.mark.slow
def test_similarity_matrix_and_loss_match_reference(fmt, backend):
    a, b = make_shapes(fmt, 2, 37, dtype=torch.float64)
    expected, options = compute_reference_mgiou(a, b, fmt), {"fmt": fmt, **get_face_options(fmt)}
    assert_close(ioukit.iou(a, b, "mgiou", **options), expected)
    assert_close(ioukit.pairwise_iou(a[:5], b, "mgiou", **options).diagonal(), expected[:5])
    assert_close(ioukit.iou_loss(a, b, "mgiou", **options), (1 - expected.mean()) / 2)


def test_polyhedra_with_different_meshes_match_reference(backend):
    clouds = [torch.nn.functional.normalize(torch.randn(count, 3).double(), dim=1) for count in (5, 30)]
    faces = [ConvexHull(cloud.numpy()).simplices for cloud in clouds]
    a, b = (cloud @ (torch.eye(3) + torch.rand(9, 3, 3) / 2).double() + torch.rand(9, 1, 3) for cloud in clouds)
    expected = compute_reference_mgiou(a, b, "polyhedron", faces)
    assert_close(ioukit.iou(a, b, "mgiou", fmt="polyhedron", faces=faces), expected)
    padded = [torch.from_numpy(np.pad(table, ((0, 1), (0, 1)))[:, [0, 1, 2, 2]]) for table in faces]
    assert_close(ioukit.iou(a[:, [0, 1, 2, 3, 4, 4]], b, "mgiou", fmt="polyhedron", faces=padded), expected)


@pytest.mark.parametrize("fmt", ["polygon", "corners3d"])
def test_float32_matches_float64_at_any_aspect_ratio(fmt, kernels):
    pair = make_shapes(fmt, 2, 2000, dtype=torch.float64)
    dimension_count = pair.shape[-1]
    axis_scales = torch.ones(2000, 1, dimension_count).double()
    axis_scales[:, 0, 0] = torch.logspace(-5, 0, 2000)
    rotations = torch.linalg.qr(torch.randn(2000, dimension_count, dimension_count).double()).Q
    pair = ((pair * axis_scales) @ rotations).float()
    with ioukit.backend("eager"):
        expected = ioukit.iou(*pair.double(), "mgiou", fmt=fmt).float()
    assert_close(ioukit.iou(*pair, "mgiou", fmt=fmt), expected, rtol=0, atol=3e-6)


def test_matches_mgiou_package(eager):
    quads = make_shapes("polygon", 2, 50, dtype=torch.float64, vertex_count=4)
    corners = make_shapes("corners3d", 2, 50, dtype=torch.float64)
    assert_close(make_loss("mgiou", "polygon")(*quads), mgiou_package.MGIoU2DPlus(reduction="none")(*quads))
    assert_close(make_loss("mgiou", "corners3d")(*corners), mgiou_package.MGIoU3D(reduction="none")(*corners))
    boxes = make_boxes("cxcywh_rad", 12)
    expected = mgiou_package.MGIoU2DMinus(reduction="none")(boxes * torch.tensor([1, 1, 1, 1, -1])).sum(1)
    assert_close(ioukit.collision_loss(boxes, fmt="cxcywh_rad", reduction="none"), expected)


def test_triangles_violate_triangle_inequality(eager):
    p, q, r = [[1, 0], [0, 0], [4, 1]], [[2, 3], [0, 0], [4, 2]], [[0, 2], [2, 3], [4, 3]]
    assert make_loss("mgiou", "polygon")([p, p, q], [r, q, r]) == pytest.approx([0.75663, 0.34306, 0.29722], abs=1e-5)


def test_parallel_normals_are_not_deduplicated(eager):
    cubes = np.array([[0, 0, 0, 1, 1, 1, 0], [0, 0, 3, 1, 1, 1, math.pi / 4]])
    for fmt in "box3d", "cuboid", "corners3d", "polyhedron":
        assert make_loss("mgiou", fmt)(*ioukit.convert(cubes, "box3d", fmt)) == pytest.approx(0.347631, abs=1e-6)
    trapezoid = np.array([[0, 0], [4, 0], [3, 1], [1, 1]])
    assert make_loss("mgiou", "polygon")(trapezoid, trapezoid + np.array([0, 2])) == pytest.approx(0.5)


@pytest.mark.parametrize(("angle", "expected"), [(0, 0.1667), (math.pi / 4, 0.2612)])
def test_circle_loss_depends_on_its_angle(angle, expected, eager):
    assert make_loss("mgiou", "ellipse")([0, 0, 2, 2, angle], [1, 0, 2, 2, angle]) == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(
    ("polygon", "expected"),
    [(DART, 2), (DART[2:] + DART[:2], 2), ([[1, 0], [2, 0], [2, 2], [0, 2], [0, 0]], 0), (PENTAGRAM, 1.314)],
)
def test_published_convexity_term_values(polygon, expected, eager):
    assert compute_convexity_term(polygon, published=True) == pytest.approx(expected, abs=5e-4)


def test_default_convexity_term_values(backend):
    # Two edges of the dart each have one vertex on their right, with a cross product of 8.
    assert compute_convexity_term(DART) == pytest.approx(16 / 4)
    assert compute_convexity_term(np.array(DART) * 1e9, np.array(SQUARE) * 2e9) == pytest.approx(1)


def test_only_published_loss_is_zero_for_degenerate_polygon(eager):
    degenerate = [[0, 0], [1, 0], [0, 0], [0, 1]]
    assert ioukit.iou_loss(degenerate, SQUARE, "mgiou+", fmt="polygon", published=True) == 0
    assert ioukit.iou_loss(degenerate, SQUARE, "mgiou+", fmt="polygon") == pytest.approx(0.3 * 2 / 4)


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.slow
def test_convex_prediction_has_no_convexity_penalty(published, backend):
    pair = make_shapes("polygon", 50), make_star_polygons(50).float()
    actual = compute_value_and_gradients(make_loss("mgiou+", "polygon", published=published), *pair)
    assert_close(actual, compute_value_and_gradients(make_loss("mgiou", "polygon"), *pair), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("start", ["bow-tie", "dart"])
def test_nonconvex_polygons_converge_to_target(start):
    assert measure_convergence_rate(start, learning_rate=0.05) >= 0.8
