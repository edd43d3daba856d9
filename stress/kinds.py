"""Every kind in every format and dtype: the compiled kernel matches eager on valid and on degenerate shapes."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.extreme_pairs import SIZE_INDEX_RANGES, make_extreme_box_pairs, make_extreme_shape_pairs, scale_and_shift
from testing.generators import AXIS_ALIGNED_FORMATS, NONBOX_FORMATS, ROTATED_FORMATS, make_loss, make_shapes

from .harness import CheckResult

_GROUP_SIZE, _PERTURBATION_COUNT = 100, 64
_DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32
_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-6}  # by the result's dtype


def run_checks(short: bool) -> Iterator[CheckResult]:
    for fmt in ["ltwh", "cxcywh_deg", "ellipse"] if short else AXIS_ALIGNED_FORMATS + ROTATED_FORMATS + NONBOX_FORMATS:
        kinds = ioukit.list_kinds(fmt)
        yield check_format(fmt, random.sample(kinds, 1) if short else kinds)


def check_format(fmt: str, kinds: list[str]) -> CheckResult:
    """Compare the current backend with eager for each of `kinds` in each dtype, and return the result."""
    pair, failures, unstable_count = _make_pairs(fmt), [], 0
    for kind, dtype in product(kinds, _DTYPES):
        inputs = _cast_saturating(pair, dtype)
        if fmt == "corners3d":  # after the cast, a target may no longer be a parallelepiped
            inputs[1, ioukit.iou(*inputs.double(), "mgiou", fmt=fmt).isnan()] = 0
        promoted = inputs.float() if dtype.is_floating_point and dtype.itemsize < 8 else inputs.double()
        actual, expected = _compute_results(kind, fmt, promoted), _compute_eager_results(kind, fmt, promoted)
        if not _is_consistent_with_promoted(kind, fmt, inputs, promoted):
            failures.append(f"{kind} in {dtype} differs from {promoted.dtype}")
        errors = _compute_errors(actual, expected, promoted)
        (indices,) = torch.where(~(errors <= _TOLERANCES[promoted.dtype]))
        is_unstable = errors[indices] <= 2 * _measure_instability(kind, fmt, promoted[:, indices])
        unstable_count += int(is_unstable.sum())
        for i in indices[~is_unstable]:
            failures.append(f"{kind} in {dtype} has an error of {errors[i]:.0e} at {inputs[:, i].tolist()}")
    count = len(kinds) * len(_DTYPES) * pair.shape[1]
    summary = f"{len(kinds)} kinds, {count:,} comparisons, {unstable_count:,} unstable, {len(failures)} failed"
    return CheckResult(fmt, "\n        ".join([summary, *failures[:20]]), not failures)


def _make_pairs(fmt: str) -> Tensor:
    """Return valid, identical, empty, negative-size, scaled and extreme pairs, as `(2, N, ...)` float64."""
    make_valid_pairs = partial(make_shapes, fmt, 2, _GROUP_SIZE, dtype=torch.float64)
    make_extreme_pairs = make_extreme_shape_pairs if fmt in NONBOX_FORMATS else make_extreme_box_pairs
    layout = "ellipse" if fmt in ROTATED_FORMATS else fmt
    groups = [
        make_valid_pairs(),
        make_valid_pairs()[[0, 0]],
        *(_scale_random_sizes(make_valid_pairs(), fmt, factor) for factor in (0, -1)),
        *(scale_and_shift(make_valid_pairs(), layout, factor) for factor in (1e-18, 1e-4, 5e3, 1e19)),
        make_extreme_pairs(fmt, 4 * _GROUP_SIZE),
    ]
    return torch.cat([group.double() for group in groups], 1)


def _scale_random_sizes(pair: Tensor, fmt: str, factor: float) -> Tensor:
    """Return `pair` with a random half of its sizes multiplied by `factor`. For vertices, it scales whole axes."""
    if fmt == "xyxy":
        sizes = _scale_random_sizes(pair - pair[..., :2].tile(2), "ltwh", factor)[..., 2:]
        return torch.cat([pair[..., :2], pair[..., :2] + sizes], -1)
    sizes = pair if pair.ndim == 4 else pair[..., None, slice(*SIZE_INDEX_RANGES.get(fmt, (2, 4)))]
    sizes *= torch.where(torch.rand_like(sizes[..., :1, :]) < 0.5, factor, 1)
    return pair


def _cast_saturating(pair: Tensor, dtype: torch.dtype) -> Tensor:
    maximum = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    return pair.clamp(-maximum, maximum).to(dtype)


def _compute_results(kind: str, fmt: str, pair: Tensor) -> tuple[Tensor, Tensor]:
    """Return the per-pair losses and gradients. A loss is the gradient in its weight, so one kernel gives both."""
    weight = pair.new_ones(pair.shape[1])
    _, *gradients, losses = compute_value_and_gradients(make_loss(kind, fmt, "sum"), *pair, weight)
    return losses.double(), torch.stack(gradients).double()


_compute_eager_results = ioukit.backend("eager")(_compute_results)


def _is_consistent_with_promoted(kind: str, fmt: str, inputs: Tensor, promoted: Tensor) -> bool:
    """Return whether `inputs` give the results of `promoted`, with the gradients rounded to `inputs.dtype`.

    A gradient beyond that dtype's range must overflow, so that a gradient scaler detects it.
    """
    loss, weight = make_loss(kind, fmt, "sum"), promoted.new_ones(inputs.shape[1])
    expected = compute_value_and_gradients(loss, *promoted, weight)
    if not inputs.is_floating_point():
        return compute_value_and_gradients(partial(loss, *inputs), weight)[1].allclose(expected[-1])
    actual = compute_value_and_gradients(loss, *inputs, weight)
    return all(x.equal(y.to(x.dtype)) for x, y in zip(actual, expected, strict=True))


def _compute_errors(actual: Sequence[Tensor], expected: Sequence[Tensor], pair: Tensor) -> Tensor:
    """Return each pair's error, relative to 1 plus its loss or its largest gradient, or NaN if any is not finite."""

    def compute_max_magnitude(x: Tensor) -> Tensor:
        return x.abs().movedim(0, 1).flatten(1).amax(1)

    # Each gradient is multiplied by its coordinate, to be independent of scale. A coordinate of 0 counts as the pair's
    # smallest nonzero one.
    min_magnitude = (1 / compute_max_magnitude(torch.where(pair == 0, 0, 1 / pair.double()))).nan_to_num(posinf=1)
    scales = pair.abs().maximum(min_magnitude.view(-1, *[1] * (pair.ndim - 2)))
    if pair.shape[2:] in ((5,), (7,)):  # an angle has no scale
        scales[..., -1] = 1
    errors = torch.maximum(
        (actual[0] - expected[0]).abs() / (1 + expected[0].abs()),
        compute_max_magnitude((actual[1] - expected[1]) * scales) / (1 + compute_max_magnitude(expected[1] * scales)),
    )
    return errors.nan_to_num(torch.nan, torch.nan)


def _measure_instability(kind: str, fmt: str, pair: Tensor) -> Tensor:
    """Return how much eager's results change when the coordinates change by up to 2 machine epsilons.

    The change is large at a non-differentiable point, and where rounding error dominates.
    """
    copies = pair.repeat_interleave(_PERTURBATION_COUNT, 1)
    perturbed = copies * (1 + torch.randint_like(copies, -2, 3) * torch.finfo(pair.dtype).eps)
    errors = _compute_errors(*(_compute_eager_results(kind, fmt, x) for x in (perturbed, copies)), copies)
    return errors.view(-1, _PERTURBATION_COUNT).amax(1)
