"""The assigners against their rules on dense matrices, on every backend, with ties, padding and non-finite input."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy, one_hot
from torch.testing import assert_close

import ioukit
from ioukit.search import tiles
from testing.fixtures.assignment_scenes import convert_scene, make_scene, map_tensors, run_assigner
from testing.generators import REQUIRED_OPTIONS, get_face_options
from testing.references import assignment as reference

ASSIGNERS = "max_iou", "atss", "task_aligned", "simota"
VARIANTS = [
    ("max_iou", {}),
    ("max_iou", {"low_quality": None}),
    ("max_iou", {"low_quality": "target", "low_quality_threshold": 0.2}),
    ("max_iou", {"low_quality": "target", "promote_ties": False}),
    ("max_iou", {"promote_ties": False}),
    ("atss", {}),
    ("task_aligned", {}),
    ("task_aligned", {"conflicts": "containing", "max_positives": 2, "top_k": 7}),
    ("task_aligned", {"candidates": "all"}),
    ("simota", {}),
    ("simota", {"prior": "inside"}),
    ("simota", {"prior": "soft", "class_cost": "quality_focal"}),
]


def make_float64_scene(*arguments, fmt="xyxy", has_ties=False, **options):
    """With ties, coordinates are multiples of 4, scores have two values, and each image has a duplicate target."""
    scene = map_tensors(make_scene(*arguments, **options), lambda x: x.double() if x.is_floating_point() else x)
    if has_ties:
        scene.pred, scene.targets = ((x / 4).round() * 4 for x in (scene.pred, scene.targets))
        scene.targets[:, 1:2], scene.labels[:, 1:2] = scene.targets[:, :1], scene.labels[:, :1]
        scene.class_scores = torch.where(scene.logits > -3, 0.5, 0.25).double()
    return convert_scene(scene, fmt)


def compute_centers(shapes, fmt):
    if fmt in ("xyxy", "ltwh"):
        return ioukit.convert(shapes, fmt, "cxcywh")[:, :2]
    return (shapes.amin(1) + shapes.amax(1)) / 2 if shapes.ndim == 3 else shapes[:, : 3 if shapes.shape[1] > 5 else 2]


@ioukit.backend("eager")
def assign_densely(name, scene, kind="iou", kind_options=None, class_cost="bce", **options):
    fmt, anchor_count, results = scene.fmt, len(scene.points), []
    for image, mask in enumerate(scene.mask):
        targets, labels, scores = scene.targets[image, mask], scene.labels[image, mask], scene.class_scores[image]
        shapes = scene.anchors if name in ("max_iou", "atss") else scene.pred[image]
        points = compute_centers(shapes, fmt) if name == "atss" else scene.points
        matrix = ioukit.pairwise_iou(shapes, targets, kind, fmt=fmt, **kind_options or {}).T.nan_to_num(0).relu()
        is_inside = ioukit.contains_points(targets[:, None], points, fmt=fmt, **get_face_options(fmt)).tolist()
        offsets = points - compute_centers(targets, fmt)[:, None]
        if name == "max_iou":
            inputs = (anchor_count,)
        elif name == "atss":
            inputs = offsets.square().sum(-1).tolist(), is_inside, scene.level_sizes
        elif name == "task_aligned":
            inputs = scores.T[labels].tolist(), is_inside, anchor_count
        else:
            soft_labels = matrix if class_cost == "quality_focal" else torch.ones_like(matrix)
            soft_labels = one_hot(labels, scores.shape[1])[:, None] * soft_labels[..., None]
            costs = binary_cross_entropy(scores.expand_as(soft_labels), soft_labels, reduction="none")
            costs *= (scores - soft_labels) ** 2 if class_cost == "quality_focal" else 1
            inputs = costs.sum(-1).tolist(), (offsets / scene.strides[:, None]).tolist(), is_inside, anchor_count
        indices, weights = getattr(reference, f"assign_{name}")(matrix.tolist(), *inputs, **options)
        target_indices = [*mask.nonzero()[:, 0].tolist(), -2, -1]
        results.append((torch.tensor(target_indices)[indices], torch.tensor(weights, dtype=torch.float64)))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def assert_follows_rules(name, scene, device="cpu", **options):
    actual = run_assigner(name, map_tensors(scene, lambda x: x.to(device)), **options)
    assert_close(actual[::2], assign_densely(name, scene, **options), check_device=False)
    return actual


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.interpreted), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def triton_device(request):
    with ioukit.backend("triton"):
        yield request.param


@pytest.mark.parametrize("backend_name", ["eager", pytest.param("numba", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**31), object_count=st.integers(0, 12), has_ties=st.booleans())
def test_random_scenes(backend_name, name, options, seed, object_count, has_ties):
    torch.manual_seed(seed)
    # SimOTA's costs of tied pairs differ by rounding.
    scene = make_float64_scene(3, object_count, 64, (4, 50), has_ties=has_ties and name != "simota")
    scene.mask[0, 2:3] = False
    scene.targets[~scene.mask], scene.labels[~scene.mask] = math.nan, -1
    scene.pred[:, ::17, 0] = math.inf
    with ioukit.backend(backend_name), pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "CPU_TILE_SIZE", 40)
        assert_follows_rules(name, scene, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [VARIANTS[7], *(pytest.param(*VARIANTS[i], marks=pytest.mark.slow) for i in (0, 3, 5, 8, 10))],
    ids=str,
)
def test_triton_kernels(name, options, triton_device):
    scene = make_float64_scene(2, 4, 48, (8, 40), has_ties=name != "simota", is_padded=False)
    scene.mask[1, 2], scene.targets[1, 2], scene.labels[1, 2], scene.pred[:, 9] = False, 0, 99, math.nan
    scene.class_scores = scene.class_scores.mT.contiguous().mT
    assert (assert_follows_rules(name, scene, triton_device, **options).indices >= 0).any()


@pytest.mark.parametrize("fmt", ioukit.list_formats())
@pytest.mark.parametrize("name", ASSIGNERS)
def test_every_format(name, fmt, eager):
    kind = "iou" if "iou" in ioukit.list_kinds(fmt) else "mgiou"
    scene = make_float64_scene(1, 4, 48, fmt=fmt)
    assert (assert_follows_rules(name, scene, kind=kind, kind_options=get_face_options(fmt)).indices >= 0).any()


@pytest.mark.parametrize("fmt", ["xyxy", "cxcywh_rad"])
def test_every_kind(fmt, eager):
    scene = make_float64_scene(1, 3, 32, fmt=fmt)
    for kind in set(ioukit.list_kinds(fmt)) - {"wiou-v2", "wiou-v3"}:
        assert_follows_rules("task_aligned", scene, kind=kind, kind_options=REQUIRED_OPTIONS.get(kind))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "fmt"),
    [("max_iou", "probiou", "cxcywh_rad"), ("task_aligned", "mgiou", "polyhedron"), ("atss", "iou", "box3d")],
)
def test_native_kernels_of_other_formats(name, kind, fmt):
    scene = make_float64_scene(2, 6, 64, fmt=fmt)
    assert_follows_rules(name, scene, kind=kind, kind_options=get_face_options(fmt))


@pytest.mark.parametrize("name", ASSIGNERS)
def test_native_search_equals_eager_on_several_threads(name, threads, monkeypatch):
    monkeypatch.setattr("ioukit.search.cpu.ranking._MIN_PAIRS_PER_THREAD", 1)
    threads(3)
    for batch_size in 1, 4:
        scene = make_scene(batch_size, 20, 192, (6, 190))  # more candidates than one chunk holds
        scene.class_scores = scene.class_scores.mT.contiguous().mT
        with ioukit.backend("eager"):
            expected = run_assigner(name, scene)
        assert_close(run_assigner(name, scene), expected)
