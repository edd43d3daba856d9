"""The arguments and the result of a merge, which its implementations share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...compiler.formula import Formula
from ...utils.sorting import Indices
from ..pairwise import PairwiseFormula


class MergeRequest(NamedTuple):
    """Each shape in turn joins an earlier group whose value exceeds `threshold`, or else becomes a new group's leader.

    Attributes:
        pairwise: Takes a shape, and then the shape that represents a group.
        scalars: Those of `pairwise`.
        combine: Takes a group's merged shape, a new member and its fraction of the group's weight, and returns the new
            merged shape.
        shapes: `(N, width)`, contiguous and by descending priority.
        weights: `(N,)`. In a group whose weights are all 0, the members have equal fractions.
        labels: `(N,)`. Shapes with different labels do not interact.
        is_fusion: If True, the merged shape represents a group, and a shape joins the group of highest value. If False,
            the leader represents it, and a shape joins the earliest group.
    """

    pairwise: PairwiseFormula
    scalars: Sequence[float]
    combine: Formula
    shapes: NDArray[np.float64]
    weights: NDArray[np.float64]
    labels: Indices
    threshold: float
    is_fusion: bool


class MergeState(NamedTuple):
    """Arrays with one row per shape. The last three hold a group's values in the row of its leader."""

    leaders: Indices
    merged_shapes: NDArray[np.float64]
    weight_sums: NDArray[np.float64]
    member_counts: Indices
