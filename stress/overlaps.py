"""The exact IoU of hard pairs: finite, in [0, 1], symmetric, and equal to the reference on a sample."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

import ioukit
from testing.pair_scenarios import CUBOID_FORMATS
from testing.references import exact, exact3d

from .hard_pairs import SOURCES, iterate_batches
from .harness import CheckResult

TOLERANCE = 1e-5


def run_checks(short: bool) -> Iterator[CheckResult]:
    for name, source in SOURCES.items():
        is_3d = source.fmt in CUBOID_FORMATS  # its reference is much slower
        if short:
            yield check_source(name, batch_count=14, batch_size=2000, sample_count=0 if is_3d else 2)
        else:
            yield check_source(name, batch_count=200, batch_size=50_000, sample_count=1 if is_3d else 9)


def check_source(source_name: str, batch_count: int, batch_size: int, sample_count: int) -> CheckResult:
    """Check the range of every IoU, and return the result.

    Each batch's most asymmetric pair, and `sample_count` random ones, are also compared with the reference.
    """
    fmt, out_of_range_count, max_asymmetry, errors = SOURCES[source_name].fmt, 0, 0.0, []
    for scenario, a, b in islice(iterate_batches(source_name, batch_size), batch_count):
        actual = torch.stack([ioukit.iou(a, b, fmt=fmt), ioukit.iou(b, a, fmt=fmt)]).double()
        out_of_range_count += int((actual != actual.clamp(0, 1)).any(0).sum())  # includes NaN
        asymmetries = (actual[0] - actual[1]).abs()
        max_asymmetry = max(max_asymmetry, asymmetries.max().item())
        for i in int(asymmetries.argmax()), *torch.randint(batch_size, (sample_count,)).tolist():
            description = f"{scenario}, {a.dtype}, {a[i].tolist()}, {b[i].tolist()}"
            errors.append((_compute_error(actual[:, i], a[i], b[i], fmt), description))
    max_error, worst_pair = max(errors)
    summary = (
        f"{batch_count * batch_size:,} pairs, {out_of_range_count} not in [0, 1], max asymmetry {max_asymmetry:.0e}, "
        f"max error {max_error:.0e} in {len(errors):,} samples"
    )
    if max_error > TOLERANCE:
        summary += f" ({worst_pair})"
    return CheckResult(source_name, summary, not out_of_range_count and max_error <= TOLERANCE)


def _compute_error(actual: Tensor, a: Tensor, b: Tensor, fmt: str) -> float:
    """The reference receives the same rounded coordinates, so the tolerance need not cover their rounding."""
    reference = exact3d if fmt in CUBOID_FORMATS else exact
    return (actual - reference.iou(a.tolist(), b.tolist(), fmt)).abs().max().item()
