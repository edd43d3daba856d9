"""Which pairs a search with a similarity threshold may skip."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..compiler.formula import get_compute_dtype
from ..kinds.kind import DisjointSimilarity
from ..search.pairwise import PairwiseFormula
from ..search.sparse_pairs import Groups, Pairs, SparsePairsRequest, find_sparse_pairs
from .config import CallConfig
from .formulas import BoundsFormula

# The cutoff (a `CutoffDistance`) is the center distance beyond which a pair's similarity cannot exceed the threshold.
_CUTOFF_MARGIN = 2**-8  # lowers the threshold and lengthens the cutoff, to cover rounding error
# Gaussian kinds clamp sizes to a minimum, which enlarges radii. The margin covers that up to this `radius_factor`.
_MAX_RADIUS_FACTOR = 64


def select_bounds(config: CallConfig, threshold: float) -> tuple[BoundsFormula | None, Sequence[float]]:
    """Return bounds that intersect for every pair whose similarity exceeds `threshold`, or None; and their scalars."""
    if config.disjoint_similarity is not DisjointSimilarity.UNKNOWN and threshold >= 0:
        return BoundsFormula(config.fmt, nonfinite_overlaps_all=False), ()
    if config.kind.get_cutoff and threshold > _CUTOFF_MARGIN:
        cutoff = config.kind.get_cutoff(threshold - _CUTOFF_MARGIN, config.fmt, config.options)
        if cutoff and cutoff.radius_factor <= _MAX_RADIUS_FACTOR:
            bounds = BoundsFormula(config.fmt, nonfinite_overlaps_all=False, cutoff_scalar_count=2)
            return bounds, [scalar * (1 + _CUTOFF_MARGIN) for scalar in cutoff]
    return None, ()


def find_pairs_above(
    config: CallConfig,
    a: Tensor,
    b: Tensor,
    threshold: float,
    row_groups: Groups,
    column_groups: Groups,
    *,
    is_inclusive: bool = False,
    checks_targets: bool = True,
) -> Pairs:
    """Return the pairs of one group whose similarity exceeds `threshold`, or reaches it if `is_inclusive`.

    They are in no particular order, and may include pairs whose similarity is NaN. `checks_targets` is whether to apply
    `Format.is_valid_target`.
    """
    limit = np.array(threshold, np.float32 if get_compute_dtype(a) is torch.float32 else np.float64)
    threshold = float(np.nextafter(limit, -np.inf, dtype=limit.dtype) if is_inclusive else limit)
    bounds, cutoff_scalars = select_bounds(config, threshold)
    formula = config.formulas["similarity", False] if checks_targets else config.similarity_without_target_check
    operands, scalars = config.make_operands(a.detach(), b.detach()), (*config.scalars, *cutoff_scalars)
    pairwise = PairwiseFormula(formula, bounds)
    return find_sparse_pairs(SparsePairsRequest(pairwise, operands, scalars, threshold, row_groups, column_groups))
