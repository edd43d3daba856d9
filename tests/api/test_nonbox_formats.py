"""The guarantees that hold for 2-D boxes also hold for polygons, ellipses and the 3-D formats."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.assertions import (
    assert_all_finite,
    assert_backends_agree,
    assert_matches_finite_differences,
    compute_value_and_gradients,
)
from testing.extreme_pairs import SIZE_INDEX_RANGES, make_extreme_shape_pairs, make_grid_shapes, scale_and_shift
from testing.generators import NONBOX_FORMATS, get_face_options, make_loss, make_shapes

pytestmark = pytest.mark.slow

CASES = [(kind, fmt) for fmt in NONBOX_FORMATS for kind in ioukit.list_kinds(fmt)]
# These cover each geometric algorithm. The other kinds add only arithmetic that the tests of boxes compile.
COMPILED_CASES = [(kind, fmt) for kind, fmt in CASES if kind in ("giou", "diou", "mgiou", "mgiou+", "probiou")]


@pytest.mark.parametrize(("kind", "fmt"), CASES)
def test_finite_input_gives_finite_value_and_gradients(kind, fmt, eager):
    assert_all_finite(make_loss(kind, fmt), make_extreme_shape_pairs(fmt))


@pytest.mark.parametrize("kind", ["mgiou-", "depth"])
@pytest.mark.parametrize("fmt", ["xyxy", "ltwh", "cxcywh_rad", *NONBOX_FORMATS])
def test_collision_loss_is_finite(fmt, kind, eager):
    loss = partial(ioukit.collision_loss, kind=kind, fmt=fmt, dim=0, reduction="none", **get_face_options(fmt))
    assert_all_finite(lambda a, b: loss(torch.stack([a, b]))[0], make_extreme_shape_pairs(fmt, 1000))


@pytest.mark.parametrize(("kind", "fmt"), COMPILED_CASES)
def test_kernels_match_eager_and_are_finite(kind, fmt, kernels):
    """A degenerate pair moves its block off the fast path, which must not change its neighbors' results."""
    loss, pair = make_loss(kind, fmt), make_shapes(fmt, 2, 77)
    pair[:, 48:64] = scale_and_shift(pair[:, 48:64], fmt, 2**30)
    assert_backends_agree(loss, *pair)
    assert_all_finite(loss, make_extreme_shape_pairs(fmt))
    interleaved = torch.stack([pair, torch.zeros_like(pair)], 2).flatten(1, 2)
    assert_close(
        [x[::2] for x in compute_value_and_gradients(loss, *interleaved)],
        compute_value_and_gradients(loss, *pair),
        rtol=1e-6,
        atol=1e-6,
    )


@pytest.mark.parametrize(("kind", "fmt"), COMPILED_CASES)
def test_nonfinite_coordinate_affects_only_its_pair(kind, fmt, backend):
    component_count = make_shapes(fmt).numel()
    finite_pair = make_shapes(fmt, 2, 6 * component_count + 5)
    pair = finite_pair.clone()
    for row in range(6 * component_count):
        pair[row % 2, row].view(-1)[row // 6] = (math.nan, math.inf, -math.inf)[row % 3]
    results = (compute_value_and_gradients(make_loss(kind, fmt), *x) for x in (pair, finite_pair))
    for actual, expected in zip(*results, strict=True):
        assert actual[:-5].isnan().all()
        assert_close(actual[-5:], expected[-5:], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("fmt", NONBOX_FORMATS)
def test_zero_weight_padding_does_not_contribute(fmt, backend):
    pair, weight = make_shapes(fmt, 2, 20), torch.rand(20) * (torch.arange(20) > 2)
    padded = pair.clone()
    padded[0, 0], padded[1, 1], padded[:, 2] = math.nan, math.inf, 0
    loss = make_loss("mgiou", fmt, "sum")
    assert_close(
        compute_value_and_gradients(loss, *padded, weight)[:3], compute_value_and_gradients(loss, *pair, weight)[:3]
    )


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize(("kind", "fmt"), [("focal-eiou", "xyxy"), ("probiou", "cxcywh_rad"), ("iou", "polygon")])
def test_scattered_and_contiguous_padding_match_eager(kind, fmt, reduction, kernels):
    """Kernels skip the guards for padding, and skip blocks of only padding, unless `weight` needs a gradient."""
    pair, weight = make_shapes(fmt, 2, 600), torch.rand(600) * (torch.rand(600) < 0.5) * (torch.arange(600) < 300)
    pair[1, weight == 0] = 0
    pair[0, (weight == 0) & (torch.rand(600) < 0.2)] = math.nan
    pair[0, 200], weight[200] = 0, 1
    loss = make_loss(kind, fmt, reduction)

    def compute_results():
        constant_weight_results = compute_value_and_gradients(lambda *x: loss(*x, weight), *pair)
        return constant_weight_results, compute_value_and_gradients(loss, *pair, weight)

    actual = compute_results()
    with ioukit.backend("eager"):
        assert_close(actual, compute_results(), atol=1e-4, rtol=1e-4)
    assert not actual[0][1][weight == 0].any()


@pytest.mark.parametrize(("kind", "fmt"), CASES)
def test_gradients_in_general_position(kind, fmt, eager):
    pair = make_shapes(fmt, 2, 20, dtype=torch.float64)
    assert_matches_finite_differences(make_loss(kind, fmt), *pair + torch.randn_like(pair) * 0.01)


@pytest.mark.parametrize(("kind", "fmt"), [case for case in CASES if case[0] != "iof"])
def test_perfect_prediction_has_minimum_loss_and_zero_gradient(kind, fmt, eager):
    shape = make_shapes(fmt, 50, dtype=torch.float64)
    loss, gradient, _ = compute_value_and_gradients(make_loss(kind, fmt), shape, shape)
    assert_close(loss, torch.full_like(loss, 2 / 3 if kind == "kfiou" else 0))
    assert_close(gradient, torch.zeros_like(gradient))


@pytest.mark.parametrize(("kind", "fmt"), CASES)
def test_loss_is_invariant_to_scale_and_translation(kind, fmt, eager):
    pair, loss = make_grid_shapes(fmt, 2, 50), make_loss(kind, fmt)
    expected = loss(*pair)
    assert_close(loss(*scale_and_shift(pair, fmt, shift=4e6)), expected)
    for factor in 2.0**-63, 3, 2.0**63:
        assert_close(loss(*scale_and_shift(pair, fmt, factor)), expected)
    for factor in 2.0**-900, 2.0**900:  # where areas would underflow or overflow
        assert_close(loss(*scale_and_shift(pair.double(), fmt, factor)).float(), expected)


@pytest.mark.parametrize("fmt", ["polygon", "box3d", "cuboid", "corners3d"])
def test_inner_scales_each_shape_about_its_center(fmt, eager):
    source = "cxcywh_rad" if fmt == "polygon" else "box3d"
    pair = make_shapes(source, 2, 50, dtype=torch.float64)
    scaled_pair = pair.clone()
    scaled_pair[..., pair.shape[-1] // 2 : -1] *= 1.25
    actual = ioukit.iou(*ioukit.convert(pair, source, fmt), fmt=fmt, inner=1.25)
    assert_close(actual, ioukit.iou(*scaled_pair, fmt=source))


@pytest.mark.parametrize(("kind", "fmt"), [case for case in COMPILED_CASES if case[1] in SIZE_INDEX_RANGES])
def test_gradient_increases_negative_sizes(kind, fmt, eager):
    target = make_shapes(fmt, 10)
    pred, sizes = target.clone(), slice(*SIZE_INDEX_RANGES[fmt])
    pred[:, sizes] *= -0.5
    assert (compute_value_and_gradients(make_loss(kind, fmt), pred, target)[1][:, sizes] < 0).all()


@pytest.mark.parametrize("fmt", ["polygon", "box3d", "cuboid", "corners3d"])
def test_shape_with_zero_size_has_zero_iou(fmt, eager):
    source = "cxcywh_rad" if fmt == "polygon" else "box3d"
    valid = make_shapes(source, 30)
    empty = valid.clone()
    empty[:, 3] = 0
    valid, empty = (ioukit.convert(x, source, fmt) for x in (valid, empty))
    assert not ioukit.iou(torch.stack([empty, empty, valid]), torch.stack([empty, valid, empty]), fmt=fmt).any()


@pytest.mark.parametrize("fmt", NONBOX_FORMATS)
def test_dtypes_lists_and_empty_batches(fmt, eager):
    loss, pair = make_loss("mgiou", fmt, "mean"), (make_shapes(fmt, 2, 6) * 8).round()
    expected = loss(*pair)
    assert_close(loss(*pair.half()), expected)
    assert_close(loss(*pair.short()), expected.double())
    assert loss(*pair.tolist()) == pytest.approx(expected.item())
    assert loss([], []) == 0


@pytest.mark.parametrize("fmt", NONBOX_FORMATS)
def test_empty_batch_is_differentiable(fmt, backend):
    value, gradient, _ = compute_value_and_gradients(make_loss("mgiou", fmt, "mean"), *make_shapes(fmt, 2, 0))
    assert value == 0
    assert gradient.shape == make_shapes(fmt, 0).shape


@pytest.mark.parametrize(("kind", "fmt"), [("giou", "polygon"), ("iou", "cuboid"), ("mgiou", "polyhedron")])
def test_higher_derivatives_and_vmap(kind, fmt):
    loss, pair = make_loss(kind, fmt), make_shapes(fmt, 2, 3, dtype=torch.float64)
    leaves = [(x + torch.randn_like(x) * 0.01).requires_grad_() for x in pair]
    assert torch.autograd.gradcheck(loss, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, leaves, fast_mode=True)
    assert_close(torch.func.vmap(torch.func.grad(loss))(*leaves), compute_value_and_gradients(loss, *leaves)[1])
