"""`collision_loss`, against a reference that projects each pair of agents."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial import ConvexHull
from torch.testing import assert_close

import ioukit
from ioukit import collision_loss
from testing.assertions import assert_backends_agree, compute_value_and_gradients
from testing.generators import NONBOX_FORMATS, get_face_options, make_boxes, make_shapes, make_star_polygons
from testing.processes import run_python
from testing.references import projections

FORMATS = ["xyxy", "cxcywh_rad", *NONBOX_FORMATS]
KINDS = ["mgiou-", "depth"]


def compute_reference_losses(scene, kind, fmt, faces=ioukit.CUBOID_FACES):
    agents = [projections.Shape(x, fmt, faces) for x in scene.tolist()]
    return torch.tensor(
        [sum(projections.compute_collision_loss(a, b, kind) for b in agents if b is not a) for a in agents]
    )


def compute_pair_losses(a, b, fmt, kind="mgiou-"):
    return collision_loss(torch.stack([a, b]), kind, fmt=fmt, dim=0, reduction="none", **get_face_options(fmt))[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.slow
def test_value_and_gradients_match_reference(fmt, kind, kernels):
    scene, scores = make_shapes(fmt, 13, dtype=torch.float64), torch.rand(13).double()
    expected = compute_reference_losses(scene, kind, fmt)

    def compute_total(scene, scores):
        return collision_loss(scene, kind, fmt=fmt, scores=scores, **get_face_options(fmt))

    assert_backends_agree(compute_total, scene, scores)
    value, gradient, score_gradient = compute_value_and_gradients(compute_total, scene, scores)
    assert_close((value, score_gradient), (expected @ scores, expected))
    with ioukit.backend("eager"):
        perturbation = torch.randn_like(scene) * 1e-7
        if fmt == "polyhedron":  # the faces must stay planar
            perturbation = scene @ torch.randn(13, 3, 3).double() * 1e-7
        difference = compute_total(scene + perturbation, scores) - compute_total(scene - perturbation, scores)
    assert_close((gradient * perturbation).sum(), difference / 2, rtol=1e-5, atol=1e-13)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_polyhedra_with_many_faces_match_reference(kind, backend):
    vertices = torch.nn.functional.normalize(torch.randn(12, 3).double(), dim=1)
    faces = ConvexHull(vertices.numpy()).simplices
    scene = vertices @ torch.randn(6, 3, 3).double() + torch.rand(6, 1, 3) * 2
    actual = collision_loss(scene, kind, fmt="polyhedron", faces=faces, reduction="none")
    assert_close(actual, compute_reference_losses(scene, kind, "polyhedron", faces))


@pytest.mark.parametrize("fmt", ["xyxy", "cxcywh_rad", "polygon", "box3d", "cuboid", "corners3d"])
@pytest.mark.parametrize("kind", KINDS)
def test_loss_of_convex_polytopes_is_positive_exactly_if_they_overlap(kind, fmt, eager):
    a, b = make_shapes(fmt, 2, 3000, dtype=torch.float64)
    is_overlapping = ioukit.iou(a, b, fmt=fmt) > 0
    assert (compute_pair_losses(a, b, fmt, kind) > 0).equal(is_overlapping)
    assert not is_overlapping.all()


def test_concave_polygons_have_no_false_negatives(eager):
    a, b = make_star_polygons(2, 2000)
    assert (compute_pair_losses(a, b + 2, "polygon") > 0)[ioukit.iou(a, b + 2, fmt="polygon") > 0].all()


def test_ellipses_have_no_false_negatives(eager):
    pair = make_shapes("ellipse", 2, 500, dtype=torch.float64)
    angles = torch.linspace(0, 2 * math.pi, 40)
    corners = ioukit.convert(pair, "cxcywh_rad", "polygon")
    half_edges = (corners[..., [1, 3], :] - corners[..., :1, :]) / 2
    inscribed = pair[..., None, :2] + torch.stack([angles.cos(), angles.sin()], -1).double() @ half_edges
    assert (compute_pair_losses(*pair, "ellipse") > 0)[ioukit.iou(*inscribed, fmt="polygon") > 0].all()


def test_disjoint_shapes_that_the_papers_axes_do_not_separate_have_zero_loss(backend):
    cos, sin = math.cos(math.pi / 8), math.sin(math.pi / 8)
    bars = np.array([[0, 0, 0, 10, 1, 1, cos, sin, 0, 0], [0, 0, 3, 1, 10, 1, cos, 0, sin, 0]])
    for fmt in "cuboid", "corners3d", "polyhedron":
        assert collision_loss(ioukit.convert(bars, "cuboid", fmt), fmt=fmt, **get_face_options(fmt)) == 0
    assert collision_loss([[0, 0, 2, 2, 0], [1.6, 1.6, 2, 2, 0]], fmt="ellipse") == 0
    parallelogram = np.array([[0, 0], [1, 0], [4, 1], [3, 1]])
    assert collision_loss([parallelogram, parallelogram + np.array([1.5, 0])], fmt="polygon") == 0


def test_only_depth_has_a_translation_gradient_for_a_nested_box(backend):
    nested = torch.tensor([[0, 0, 1, 1, 0], [0.2, 0.1, 4, 4, 0]])
    value, gradient = compute_value_and_gradients(lambda x: collision_loss(x, fmt="cxcywh_rad"), nested)
    assert value == 2 * 0.25
    assert not gradient[:, :2].any()
    value, gradient = compute_value_and_gradients(lambda x: collision_loss(x, "depth", fmt="cxcywh_rad"), nested)
    assert_close((value, gradient[:, :2]), (torch.tensor(2 * 2.3), torch.tensor([[2.0, 0], [-2, 0]])))


@pytest.mark.parametrize("fmt", FORMATS)
def test_depth_gradient_separates_coincident_shapes(fmt, eager):
    pairs = make_shapes(fmt, 1, 20, dtype=torch.float64).repeat_interleave(2, 0)
    if fmt == "polygon":
        boxes = make_boxes("xyxy", 1, 20).round().double().repeat(2, 1, 1) * 2 + torch.tensor([0, 0, 1, 1])
        pairs = ioukit.convert(boxes, "xyxy", fmt)

    def compute_depth(shift):
        if pairs.ndim == 4:
            moved = pairs + shift[..., None, : pairs.shape[-1]]
        else:
            axes = [0, 1, 0, 1] if fmt == "xyxy" else [0, 1] if pairs.shape[-1] == 5 else [0, 1, 2]
            moved = pairs + torch.nn.functional.pad(shift[..., axes], (0, pairs.shape[-1] - len(axes)))
        return compute_pair_losses(*moved, fmt, "depth")

    initial_depth, gradient = compute_value_and_gradients(compute_depth, torch.zeros(2, 20, 3).double())
    assert (compute_depth(-0.01 * gradient) < initial_depth - 1e-3).all()


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
@pytest.mark.parametrize("batch_shape", [(2, 3, 21), (5, 4, 3)])
@pytest.mark.slow
def test_other_dimensions_index_independent_scenes(batch_shape, dim, backend):
    scenes = make_boxes("cxcywh_rad", *batch_shape, dtype=torch.float64)
    mask, scores = torch.rand(batch_shape) < 0.8, torch.rand(batch_shape[0], 1, batch_shape[2]).double()
    expected = torch.zeros(batch_shape).double()
    for index in np.ndindex(*mask.movedim(dim, -1).shape[:-1]):
        agent_mask = mask.movedim(dim, -1)[index]
        agents = scenes.movedim(dim % 3, -2)[index][agent_mask]
        expected.movedim(dim, -1)[index][agent_mask] = compute_reference_losses(agents, "mgiou-", "cxcywh_rad").double()
    expected *= scores
    for reduction, reduced in ("none", expected), ("sum", expected.sum()), ("mean", expected[mask].mean()):
        actual = collision_loss(scenes, fmt="cxcywh_rad", dim=dim, mask=mask, scores=scores, reduction=reduction)
        assert_close(actual, reduced)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_masked_agents_with_nonfinite_values_are_ignored(reduction, backend):
    scene, scores, mask = make_boxes("cxcywh_rad", 20), torch.rand(20), torch.arange(20) % 3 > 0
    scene[::6], scene[3::6], scores[~mask] = math.nan, math.inf, math.nan

    def compute_loss(scene, scores, mask=None):
        return collision_loss(scene, fmt="cxcywh_rad", scores=scores, mask=mask, reduction=reduction).sum()

    value, *gradients = compute_value_and_gradients(lambda *x: compute_loss(*x, mask), scene, scores)
    expected = compute_value_and_gradients(compute_loss, scene[mask], scores[mask])
    assert_close((value, *(x[mask] for x in gradients)), expected)
    assert not any(x[~mask].any() for x in gradients)


def test_nan_propagates_to_distant_agents_of_its_scene_only(backend):
    scenes = make_boxes("cxcywh_rad", 3, 20)
    scenes[..., 0] += torch.arange(20) * 100
    scenes[1, 7, 4] = math.nan
    value, gradient = compute_value_and_gradients(
        lambda x: collision_loss(x, fmt="cxcywh_rad", dim=1, reduction="none"), scenes
    )
    assert value[1].isnan().all()
    assert gradient[1].isnan().all()
    assert not value[::2].any()
    assert not gradient[::2].any()


@pytest.mark.parametrize("batch_shape", [(0, 3), (1, 3), (3, 0), (1, 1)])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_fewer_than_two_agents_give_zero_loss(batch_shape, reduction, backend):
    scenes = make_boxes("xyxy", *batch_shape)
    value, gradient = compute_value_and_gradients(
        lambda x: collision_loss(x, fmt="xyxy", dim=0, reduction=reduction), scenes
    )
    assert value.equal(torch.zeros(batch_shape if reduction == "none" else ()))
    assert gradient.equal(torch.zeros_like(scenes))


@pytest.mark.parametrize("kind", KINDS)
def test_touching_and_empty_shapes_have_zero_loss(kind, eager):
    scene = torch.tensor([[0.0, 0, 2, 2], [2, 0, 4, 2], [1, 1, 1, 1], [1, 1, 1, 1], [0.5, 0, 0.5, 2], [3, 2, 1, 0]])
    for fmt in "xyxy", "cxcywh_deg", "polygon":
        value, gradient = compute_value_and_gradients(
            lambda x, fmt=fmt: collision_loss(x, kind, fmt=fmt), ioukit.convert(scene, "xyxy", fmt)
        )
        assert value == 0
        assert not gradient.any()


@pytest.mark.parametrize("fmt", ["cxcywh_rad", "polygon"])
def test_vmap_over_scenes(fmt, eager):
    scenes = make_shapes(fmt, 3, 5)
    expected = compute_value_and_gradients(lambda x: collision_loss(x, fmt=fmt, dim=1), scenes)[1]
    assert_close(torch.func.vmap(torch.func.grad(lambda x: collision_loss(x, fmt=fmt)))(scenes), expected)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_chunked_eager_matches_multithreaded_kernel(reduction, threads, kernels):
    threads(2)
    scenes, grad_output = make_boxes("cxcywh_rad", 150, 4) * torch.tensor([10, 10, 1, 1, 1]), torch.rand(150, 4)

    def compute_loss(scenes, scores):
        return collision_loss(scenes, fmt="cxcywh_rad", dim=0, scores=scores, reduction=reduction) * grad_output / 100

    assert_backends_agree(compute_loss, scenes, torch.rand(150, 1))


@pytest.mark.parametrize(("backend_name", "agent_count", "step_count"), [("numba", 2000, 80), ("eager", 1000, 2)])
@pytest.mark.slow
def test_memory_is_linear_in_the_agent_count(backend_name, agent_count, step_count):
    process = run_python(f"""
        import resource, torch, ioukit
        def measure_peak_mib(agent_count):
            cars = torch.rand(agent_count, {step_count}, 5) * torch.tensor([1000, 1000, 4, 4, 6])
            with ioukit.backend("{backend_name}"):
                ioukit.collision_loss(cars.requires_grad_(), fmt="cxcywh_rad", dim=0).backward()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        baseline = measure_peak_mib(100)
        print(measure_peak_mib({agent_count}) - baseline)
    """)
    assert float(process.stdout) < 100


def test_mean_does_not_depend_on_padding(backend):
    cars = make_boxes("cxcywh_rad", 4, 3)
    padded, mask = torch.cat([cars, cars * math.nan]), (torch.arange(8) < 4)[:, None]
    expected = compute_value_and_gradients(
        lambda x: ioukit.collision_loss(x, fmt="cxcywh_rad", dim=0, reduction="mean"), cars
    )

    def compute_mean(shapes, mask=mask):
        return ioukit.collision_loss(shapes, fmt="cxcywh_rad", dim=0, mask=mask, reduction="mean")

    value, gradient = compute_value_and_gradients(compute_mean, padded)
    assert_close((value, gradient[:4]), expected)
    assert compute_mean(padded, mask & False) == 0


def test_negative_dim_other_than_minus_one_raises(eager):
    parked_cars = torch.tensor([[0.0, 0, 4, 2, 0], [9, 0, 4, 2, 0]]).expand(10, 2, 5)
    assert ioukit.collision_loss(parked_cars, fmt="cxcywh_rad", dim=-1) == 0
    with pytest.raises(ValueError, match="or -1 for the last of those; got -2"):
        ioukit.collision_loss(parked_cars, fmt="cxcywh_rad", dim=-2)
