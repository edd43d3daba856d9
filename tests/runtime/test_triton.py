"""The Triton kernels agree with eager: in Triton's interpreter, or on a GPU."""

import math

import pytest
import torch
from torch.testing import assert_close

import ioukit
from ioukit.runtime.gpu import launcher, loader
from ioukit.search import tiles
from testing.assertions import assert_backends_agree, compute_value_and_gradients
from testing.generators import (
    AXIS_ALIGNED_FORMATS,
    HARD_CASES,
    KINDS_AND_FORMATS,
    NONBOX_FORMATS,
    ROTATED_FORMATS,
    make_boxes,
    make_loss,
    make_pairs_with_ties,
    make_scattered_shapes,
    make_shapes,
    make_star_polygons,
)
from testing.operations import ELEMENTWISE_OPERATIONS, register_elementwise_kind

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("triton"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# Each geometric algorithm once. The other kinds add only arithmetic, which the tests of boxes cover.
GEOMETRY_CASES = [
    (kind, fmt)
    for fmt in NONBOX_FORMATS
    for kind in ioukit.list_kinds(fmt)
    if kind in ("giou", "diou", "mgiou", "mgiou+", "gwd")
    and (kind, fmt) != ("diou", "corners3d")  # same code as for cuboid
]
# "depth" differs from "mgiou-" only in its function of each projection.
COLLISION_CASES = [("mgiou-", fmt) for fmt in ("xyxy", "cxcywh_rad", *NONBOX_FORMATS)]
COLLISION_CASES += [("depth", fmt) for fmt in ("xyxy", "cxcywh_rad", "polygon", "ellipsoid")]


def make_small_shapes(fmt, *batch_shape):
    """Return shapes and their options. The interpreter is slow per vertex, so polyhedra are tetrahedra."""
    shapes = make_shapes(fmt, *batch_shape, vertex_count=4)
    if fmt == "polyhedron":
        return shapes[..., [0, 2, 5, 7], :], {"faces": [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]]}
    return shapes, {}


@pytest.fixture
def empty_plan_cache():
    """For a test that changes how launches are planned."""
    launcher._get_plans.cache_clear()
    yield
    launcher._get_plans.cache_clear()


@pytest.mark.parametrize(("kind", "fmt"), KINDS_AND_FORMATS)
def test_each_kind_matches_eager(kind, fmt):
    """One block on the fast path, and a partial block of degenerate pairs."""
    pair = make_pairs_with_ties(fmt)
    if kind in ioukit.list_kinds("ellipse"):
        pair[:, :128, 2:4] += 1
    assert_backends_agree(make_loss(kind, fmt), *pair)


@pytest.mark.parametrize(("kind", "fmt"), GEOMETRY_CASES)
def test_each_shape_matches_eager(kind, fmt):
    pair, options = make_small_shapes(fmt, 2, 3 if fmt == "polyhedron" else 131)
    pair[:, -1] = 0
    assert_backends_agree(make_loss(kind, fmt, **options), *pair)


@pytest.mark.parametrize("fmt", AXIS_ALIGNED_FORMATS + ROTATED_FORMATS + NONBOX_FORMATS)
def test_each_format_in_float64_with_weights(fmt):
    pair, weight = make_shapes(fmt, 2, 37, dtype=torch.float64), torch.rand(37).double() * (torch.arange(37) > 0)
    loss = make_loss("iou" if "iou" in ioukit.list_kinds(fmt) else "mgiou", fmt, "mean")
    with ioukit.backend("eager"):
        expected = compute_value_and_gradients(loss, *pair, weight)
    assert_close(compute_value_and_gradients(loss, *pair, weight), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: case["name"])
def test_hard_cases(case):
    a, b = (torch.tensor(case[side], dtype=getattr(torch, case["dtype"])) for side in "ab")
    assert ioukit.iou(a, b, fmt=case["fmt"]).item() == pytest.approx(case["iou"], abs=1e-5)
    if a.is_floating_point() and case["fmt"] not in (
        *ROTATED_FORMATS,
        "box3d",
    ):  # the rounding of a sine would break their ties
        assert_backends_agree(lambda a, b: ioukit.iou(a, b, fmt=case["fmt"]), a, b)


@pytest.mark.parametrize("name", ELEMENTWISE_OPERATIONS)
def test_operations_of_custom_kinds(name):
    register_elementwise_kind(ELEMENTWISE_OPERATIONS[name])
    assert_backends_agree(make_loss("custom"), *make_boxes("xyxy", 2, 100))


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize(
    "batch_shape",
    [((), (), ()), ((0,), (), (0,)), ((37,), (), (37,)), ((5, 1), (37,), (5, 37)), ((2, 1, 3), (4, 1), ())],
    ids=str,
)
def test_broadcasting(batch_shape, reduction):
    pred, target, weight = (
        make_boxes("xyxy", *batch_shape[0]),
        make_boxes("xyxy", *batch_shape[1]),
        torch.rand(batch_shape[2]),
    )
    assert_backends_agree(make_loss("iou", reduction=reduction), pred, target, weight)


@pytest.mark.parametrize(("fmt", "vertices"), [("xyxy", 0), ("cxcywh_rad", 0), ("polygon", 3), ("polygon", 5)])
def test_matrices_with_looping_threads_and_several_blocks_per_program(fmt, vertices, monkeypatch, empty_plan_cache):
    monkeypatch.setattr(launcher, "_THREAD_COUNT", 40)
    monkeypatch.setattr(loader, "_MAX_SCRATCH_BYTES", 1)
    a, b, grad_output = (
        make_shapes(fmt, 2, 3, vertex_count=vertices),
        make_shapes(fmt, 7, vertex_count=3),
        torch.randn(2, 3, 7),
    )
    assert_backends_agree(lambda a, b: ioukit.pairwise_iou(a, b, fmt=fmt) * grad_output, a, b)
    assert_backends_agree(make_loss("iou", fmt, "mean"), a[0, :, None], b)


def test_matrix_with_skipped_disjoint_blocks():
    a, b = make_scattered_shapes("cxcywh_rad", 3, offset_range=300), make_boxes("cxcywh_rad", 40)
    a[0] = b[0] + 0.1
    assert_backends_agree(lambda a, b: ioukit.pairwise_iou(a, b, fmt="cxcywh_rad"), a, b)


@pytest.mark.parametrize(("kind", "fmt"), [("iou", "xyxy"), ("diou", "cxcywh_rad"), ("iou", "box3d")])
def test_suppression_and_best_matches(kind, fmt, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_SIZE", 11)
    shapes, scores, labels = make_shapes(fmt, 24), torch.rand(24).round(decimals=1), torch.randint(2, (24,))

    def run_searches():
        hard = ioukit.nms(shapes, scores, 0.15, fmt=fmt, kind=kind, labels=labels)
        soft = ioukit.soft_nms(shapes, scores, fmt=fmt, kind=kind, max_kept=4)
        return hard, soft, ioukit.best_match(shapes[:9], shapes[9:], kind, fmt=fmt)

    with ioukit.backend("eager"):
        expected = run_searches()
    assert_close(run_searches(), expected)


def test_dynamic_vertex_axes_of_different_lengths():
    assert_backends_agree(
        make_loss("mgiou+", "polygon", "sum"),
        make_star_polygons(5, vertex_count=9),
        make_star_polygons(5, vertex_count=4),
    )
    assert_backends_agree(lambda x: ioukit.convert(x, "polygon", "cxcywh_rad"), make_star_polygons(5, vertex_count=9))


@pytest.mark.parametrize(("kind", "fmt"), COLLISION_CASES)
def test_collisions(kind, fmt):
    scene, options = make_small_shapes(fmt, 3 if fmt == "polyhedron" else 4)
    assert_backends_agree(lambda x: ioukit.collision_loss(x, kind, fmt=fmt, **options), scene)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_collisions_with_masks_scores_and_skipped_blocks(reduction):
    scenes, mask = make_boxes("cxcywh_rad", 7, 9), torch.rand(7, 9) < 0.8
    scenes[4:, :, 0] += torch.tensor([[100], [200], [300]])
    scenes[~mask] = math.nan

    def compute_loss(scenes, scores):
        return ioukit.collision_loss(scenes, fmt="cxcywh_rad", dim=0, mask=mask, scores=scores, reduction=reduction)

    assert_backends_agree(compute_loss, scenes, torch.rand(7, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_read_directly_and_its_gradient_scaled_before_rounding(dtype, monkeypatch):
    (pred, target), weight, launched_inputs = make_boxes("xyxy", 2, 50), torch.rand(50) < 0.8, []
    monkeypatch.setattr(
        launcher.LaunchPlan, "run", lambda *x, run=launcher.LaunchPlan.run: launched_inputs.append(x[1]) or run(*x)
    )

    def compute_loss(pred):
        return ioukit.iou_loss(pred, target, "ciou", weight=weight) * 1024

    actual = compute_value_and_gradients(compute_loss, pred.to(dtype))
    assert [[x.dtype for x in operands[:3]] for operands in launched_inputs] == [[dtype, torch.float32, torch.bool]] * 2
    with ioukit.backend("eager"):
        assert_close(actual, compute_value_and_gradients(compute_loss, pred.to(dtype)))


def test_options_keep_float64_precision():
    pair = make_boxes("xyxy", 2, 9, dtype=torch.float64)
    u = ioukit.iou(*pair)
    assert_close(ioukit.iou(*pair, n=0.1), 1.1 * u / (1 + 0.1 * u), rtol=1e-14, atol=0)
    assert_close(ioukit.iou(*pair, n=0), u)


def test_running_mean_in_bfloat16():
    pair, module = make_boxes("xyxy", 2, 200), ioukit.IoULoss("wiou-v3", momentum=1)
    pair[0, 0, 0] = math.nan
    module(*pair.bfloat16())
    assert_close(module.running_mean, 1 - ioukit.iou(*pair.bfloat16()).nanmean())


def test_offsets_beyond_31_bits(triton, monkeypatch):
    """The interpreter runs only the last programs. Untouched pages of the output are never allocated."""
    if triton == "cuda":
        pytest.skip("test_cuda.py fills the whole matrix")
    from triton.runtime.interpreter import interpreter_builder

    a, b = make_boxes("xyxy", 46_400), make_boxes("xyxy", 46_400)
    ioukit.pairwise_iou(a[:2], b[:2])
    skipped_program_count, set_grid_index = len(a) * len(b) // 128 - 2, interpreter_builder.set_grid_idx
    monkeypatch.setattr(
        interpreter_builder,
        "set_grid_idx",
        lambda *x: (set_grid_index(*x), setattr(interpreter_builder, "grid_idx", (x[0] + skipped_program_count, 0, 0))),
    )
    monkeypatch.setattr(
        launcher.LaunchPlan,
        "run",
        lambda plan, *x, run=launcher.LaunchPlan.run: (setattr(plan, "program_count", 2), run(plan, *x))[1],
    )
    actual = ioukit.pairwise_iou(a, b)[-1, -256:]
    with ioukit.backend("eager"):
        assert_close(actual, ioukit.iou(a[-1], b[-256:]))


@pytest.mark.parametrize("count", [1, 32, 33, 300])
def test_nms_of_a_dependency_chain(count):
    """Each box suppresses the next, so whether it is kept depends on all earlier ones."""
    left = torch.arange(count)[:, None] * torch.tensor([1.0, 0, 1, 0])
    chain, scores = left + torch.tensor([0, 0, 4, 1]), -left[:, 0]
    assert ioukit.nms(chain, scores, 0.5).tolist() == [*range(0, count, 2)]
    assert ioukit.nms(chain, scores, 0.3, labels=torch.arange(count) % 2).tolist() == [
        i for i in range(count) if i % 4 < 2
    ]


def test_nms_resolves_the_whole_largest_tile():
    """Starts from the bitmask, which the interpreter would take minutes to pack. Shape i suppresses shape i + 1000."""
    from ioukit.search.gpu import nms_kernels

    size, device = tiles.GPU_TILE_SIZE, "cuda" if torch.cuda.is_available() else "cpu"
    rows, kept = torch.arange(size, device=device), torch.empty(size + 1, dtype=torch.int64, device=device)
    suppression_mask = torch.zeros(size // 32, size, dtype=torch.int32, device=device)
    suppression_mask[rows[:-1000] // 32, rows[1000:]] = (1 << rows[:-1000] % 32).int()
    nms_kernels.SELECT_KEPT.launch(1, (suppression_mask, rows, kept), (size,))
    assert kept[: kept[-1]].tolist() == [i for i in range(size) if i // 1000 % 2 == 0]
