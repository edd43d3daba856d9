"""Integrates matches into average precision and recall, for all thresholds and classes at once.

Precision peaks only at true positives, so the work is proportional to the matches rather than to the detections.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..utils.sorting import Indices
from .scene import Ranking

type Floats = NDArray[np.float64]
type Mask = NDArray[np.bool_]

_MAX_CHUNK_MATCHES = 2**15  # so that the intermediate arrays of several levels stay in the CPU cache


class Matching(NamedTuple):
    """The matches at each IoU threshold, sorted by that threshold's index and then in the order of a `Ranking`.

    A matched detection that is no true positive is ignored.
    """

    levels: NDArray[Any]  # each match's threshold index
    rows: Indices  # its detection
    columns: Indices  # its target
    is_true_positive: Mask
    is_counted: Mask  # for each detection, whether it is a false positive if unmatched
    is_required: Mask  # for each target, whether it is a false negative if unmatched

    def select_level(self, level: int, count: int = 1) -> "Matching":
        """Return the matches at `count` thresholds from `level` on, renumbered from 0."""
        matches = slice(*self.levels.searchsorted(np.array([level, level + count], self.levels.dtype)))
        fields = (
            self.levels[matches] - np.int64(level),
            self.rows[matches],
            self.columns[matches],
            self.is_true_positive[matches],
        )
        return Matching(*fields, self.is_counted, self.is_required)

    def mark_false_positives(self) -> Mask:
        """Return a mask of the detections, for the matches of a single level."""
        is_false_positive = self.is_counted.copy()
        is_false_positive[self.rows] = False
        return is_false_positive

    def mark_false_negatives(self) -> Mask:
        """Return a mask of the targets, for the matches of a single level."""
        is_false_negative = self.is_required.copy()
        is_false_negative[self.columns[self.is_true_positive]] = False
        return is_false_negative


def compute_average_precision(
    matching: Matching,
    ranking: Ranking,
    classes: Indices,
    object_counts: NDArray[Any],
    level_count: int,
    recall_points: Floats | None,
    weights: Indices | None = None,
) -> tuple[Floats, Floats]:
    """Return the average precision and the final recall, each `(level_count, C)`. They are NaN without objects.

    Args:
        matching: The matches.
        ranking: The order of the detections.
        classes: The class index of each detection.
        object_counts: The number of required objects in each of the C classes.
        level_count: The number of IoU thresholds.
        recall_points: The recalls at which to sample the precision envelope, or None for the exact area under it.
        weights: How many times each detection counts, if not once.
    """
    counted = matching.is_counted if weights is None else matching.is_counted * weights
    counted_sums, class_count = _compute_prefix_sums(counted.take(ranking.order)), len(object_counts)
    totals = np.where(object_counts > 0, object_counts, np.nan)
    step_counts, class_offsets = _tabulate_recall_steps(object_counts.astype(np.int64), recall_points)

    def integrate_levels(matches: Matching, count: int) -> Floats:
        # A curve is one class at one level. Its matches are adjacent.
        curve_ids = matches.levels * class_count + classes.take(matches.rows)
        curve_starts = curve_ids.searchsorted(np.arange(count * class_count + 1))
        (hits,) = matches.is_true_positive.nonzero()
        hit_rows, hit_starts = matches.rows.take(hits), hits.searchsorted(curve_starts)
        hit_sums = np.arange(len(hits) + 1) if weights is None else _compute_prefix_sums(weights.take(hit_rows))
        hit_counts, matched_sums = np.diff(hit_starts), _compute_prefix_sums(counted.take(matches.rows))

        true_positives = hit_sums[1:] - hit_sums[hit_starts[:-1]].repeat(hit_counts)
        offsets = np.tile(counted_sums[ranking.class_starts[:-1]], count) - matched_sums[curve_starts[:-1]]
        false_positives = counted_sums.take(ranking.positions.take(hit_rows)) - matched_sums.take(hits)
        precision = true_positives / np.maximum(true_positives + false_positives - offsets.repeat(hit_counts), 1)
        reached = step_counts.take(true_positives + np.tile(class_offsets, count).repeat(hit_counts))
        sums = _integrate_envelope(precision, reached, hit_starts), np.diff(hit_sums[hit_starts])
        return np.reshape(sums, (2, count, class_count))

    chunk_size = max(_MAX_CHUNK_MATCHES * level_count // max(len(matching.rows), 1), 1)
    chunks = [(start, min(chunk_size, level_count - start)) for start in range(0, level_count, chunk_size)]
    areas, hit_totals = np.hstack([integrate_levels(matching.select_level(*chunk), chunk[1]) for chunk in chunks])
    return areas / (totals if recall_points is None else len(recall_points) + 0 * totals), hit_totals / totals


def _tabulate_recall_steps(object_counts: Indices, recall_points: Floats | None) -> tuple[Indices, Indices]:
    """Return how many recall steps each class reaches with 0, 1, ... true positives; and each class's offset in that.

    The steps are `recall_points`, or without those the objects.
    """
    sizes = object_counts + 1
    offsets = sizes.cumsum() - sizes
    hit_counts = np.arange(sizes.sum()) - offsets.repeat(sizes)
    if recall_points is None:
        return hit_counts, offsets
    return recall_points.searchsorted(hit_counts / object_counts.clip(1).repeat(sizes), "right"), offsets


def _integrate_envelope(precision: Floats, reached: Indices, curve_starts: Indices) -> NDArray[Any]:
    """Return, for each curve, the sum over the recall steps of the highest `precision` at that step or later.

    `reached` is the number of steps up to each true positive, and `curve_starts` has each curve's first one.
    """
    (curves,) = np.diff(curve_starts).nonzero()
    steps, first_hits = np.diff(reached, prepend=0), curve_starts[curves]
    steps[first_hits] = reached[first_hits]
    is_block_start = steps > 0  # a block is the true positives from one step to the next
    is_block_start[first_hits] = True
    (starts,) = is_block_start.nonzero()
    block_curves = curves.repeat(np.diff(starts.searchsorted(first_hits), append=len(starts)))
    # Complex numbers compare by their real part first, so the running maximum restarts with each curve.
    envelope = np.maximum.accumulate((1j * np.maximum.reduceat(precision, starts) - block_curves)[::-1])[::-1].imag
    return np.bincount(block_curves, envelope * steps.take(starts), len(curve_starts) - 1)


def _compute_prefix_sums(values: NDArray[Any]) -> Indices:
    """Return the sum of the elements before each position, and then the total."""
    sums = np.zeros(len(values) + 1, np.int64)
    sums[1:] = values
    return sums.cumsum(out=sums)


def compute_class_mean(values: Floats) -> float:
    """Return the mean over the classes whose value is not NaN, or NaN if there are none."""
    values = values[~np.isnan(values)]
    return float(values.mean()) if values.size else np.nan


def compute_rates(true_positives: Any, false_positives: Any, object_counts: Any) -> dict[str, Any]:
    """Return the precision, the recall and F1 for counts or arrays of counts. Recall is NaN without objects."""
    detection_counts = np.add(true_positives, false_positives)
    with np.errstate(invalid="ignore"):
        return {
            "precision": true_positives / np.maximum(detection_counts, 1),
            "recall": np.divide(true_positives, object_counts),
            "f1": 2 * true_positives / (detection_counts + object_counts),
        }
