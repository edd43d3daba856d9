"""A merge without native routines, in a few launches per window of consecutive shapes.

All shapes of a window choose their groups at once. The choices are final up to the first shape that is near a group
that an earlier one has changed, and the next window starts there.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...compiler.formula import Formula
from ...runtime.dispatch import evaluate_stacked
from ...utils.sorting import Indices, argsort_by, mark_run_starts
from .request import MergeRequest, MergeState

_MAX_WINDOW_SIZE = 512
_ARITY = 16


def merge_in_windows(request: MergeRequest, state: MergeState) -> None:
    """Update `state` with every shape of `request`."""
    label_codes = np.unique(request.labels, return_inverse=True)[1]
    shape_bounds = _compute_bounds(request, request.shapes, label_codes)
    group_bounds, tree = shape_bounds.copy(), _BoundsTree(shape_bounds, label_codes)
    start, window_size = 0, 1
    while start < len(request.shapes):
        window = np.arange(start, min(start + window_size, len(request.shapes)))
        leaders = _choose_leaders(request, state, window, *tree.find_overlaps(shape_bounds[window]))
        updates = _add_members(request, state, window, leaders)
        bounds = group_bounds[leaders]
        if request.is_fusion:
            bounds = _compute_bounds(request, updates.merged_shapes, label_codes[window])
        is_near = _are_intersecting(np.fmin(bounds, group_bounds[leaders]), shape_bounds[window, None])
        has_conflict = np.tril(is_near, -1).any(1)
        count = int(has_conflict.argmax()) or len(window)  # the first shape has no conflict
        final_leaders = state.leaders[window[:count]] = leaders[:count]
        for array, values in zip((*state[1:], group_bounds), (*updates[1:], bounds), strict=True):
            array[final_leaders] = values[:count]
        tree.update_leaves(final_leaders, bounds[:count])
        start, window_size = start + count, min(4 * count, _MAX_WINDOW_SIZE)


def _choose_leaders(
    request: MergeRequest, state: MergeState, window: Indices, rows: Indices, candidates: Indices
) -> Indices:
    """Return the leader of each shape in `window`, given the close pairs of its `rows` and earlier leaders."""
    formula, group_shapes = request.pairwise.formula, state.merged_shapes if request.is_fusion else request.shapes
    operands = request.shapes[window[rows]], group_shapes[candidates]
    values = _evaluate(formula, operands, request.scalars[: formula.scalar_count])
    rows, candidates, values = (x[values > request.threshold] for x in (rows, candidates, values))
    order = argsort_by(rows, -values, candidates) if request.is_fusion else argsort_by(rows, candidates)
    best_pairs, leaders = order[mark_run_starts(rows[order])], window.copy()
    leaders[rows[best_pairs]] = candidates[best_pairs]
    return leaders


def _add_members(request: MergeRequest, state: MergeState, window: Indices, leaders: Indices) -> MergeState:
    """Return, for each shape in `window`, the state that its group has if only that shape joins it."""
    _, shapes, weight_sums, member_counts = updates = MergeState._make([leaders, *(x[leaders] for x in state[1:])])
    is_member = leaders != window
    weights = request.weights[window] * is_member
    weight_sums += weights
    member_counts += is_member
    fractions = np.divide(weights, weight_sums, out=1 / member_counts, where=weight_sums > 0)
    operands = [array[is_member] for array in (shapes, request.shapes[window], fractions)]
    shapes[is_member] = _evaluate(request.combine, operands, ())
    return updates


def _compute_bounds(request: MergeRequest, shapes: NDArray[Any], label_codes: Indices) -> NDArray[Any]:
    """Return the bounds that `PairwiseFormula` describes, with the label as a further axis."""
    formula, bounds_formula = request.pairwise
    bounds = np.empty((len(shapes), 0))
    if bounds_formula:
        bounds = _evaluate(bounds_formula, [shapes], request.scalars[formula.scalar_count :])
    lows, negated_highs = np.hsplit(bounds, 2)
    return np.column_stack([lows, label_codes, negated_highs, -label_codes]).astype(np.float64)


def _evaluate(formula: Formula, operands: Sequence[NDArray[Any]], scalars: Sequence[float]) -> NDArray[Any]:
    return evaluate_stacked(formula, list(map(torch.from_numpy, operands)), scalars).numpy()


def _are_intersecting(bounds: NDArray[Any], other_bounds: NDArray[Any]) -> Any:
    return (bounds <= -np.roll(other_bounds, other_bounds.shape[-1] // 2, -1)).all(-1)


class _BoundsTree:
    """A bounding-volume hierarchy with one leaf per shape, initially empty. NaN bounds intersect nothing."""

    def __init__(self, bounds: NDArray[Any], label_codes: Indices) -> None:
        from scipy.spatial import KDTree  # imported here, since that is slow

        order = KDTree(np.nan_to_num(np.hsplit(bounds, 2)[0], posinf=0, neginf=0)).indices
        self._shape_indices = order[argsort_by(label_codes[order])]
        self._leaf_indices = self._shape_indices.argsort()
        self._levels = list[NDArray[Any]]()  # from the leaves up, each `(nodes, _ARITY, bounds)`
        node_count = len(bounds)
        while node_count > 1 or not self._levels:
            node_count = -(-node_count // _ARITY)
            self._levels.append(np.full((node_count, _ARITY, bounds.shape[1]), np.nan))

    def update_leaves(self, shape_indices: Indices, bounds: NDArray[Any]) -> None:
        """Set the bounds of those leaves, and grow their ancestors to contain them."""
        nodes, children = np.divmod(self._leaf_indices[shape_indices], _ARITY)
        self._levels[0][nodes, children] = bounds
        for level in self._levels[1:]:
            nodes, children = np.divmod(nodes, _ARITY)
            np.fmin.at(level, (nodes, children), bounds)

    def find_overlaps(self, bounds: NDArray[Any]) -> tuple[Indices, Indices]:
        """Return the row of `bounds` and the leaf's shape index for each intersecting pair."""
        rows, nodes = np.arange(len(bounds)), np.zeros(len(bounds), np.int64)
        for level in reversed(self._levels):
            pairs, children = _are_intersecting(level[nodes], bounds[rows, None]).nonzero()
            rows, nodes = rows[pairs], nodes[pairs] * _ARITY + children
        return rows, self._shape_indices[nodes]
