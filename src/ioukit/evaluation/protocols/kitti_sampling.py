"""KITTI's precision curve. A first matching selects score thresholds, and the objects are matched anew at each."""

import numpy as np

from ...search.greedy_matching import match_greedily
from ...search.sparse_pairs import Pairs
from ...utils.sorting import Indices, argsort_by
from ..precision import Floats, Mask
from ..scene import Scene


class Case:
    """One class in one view, at one difficulty and one IoU threshold.

    Args:
        scene: All images.
        pairs: The pairs above the threshold, including those of ignored detections and ignored objects.
        region_pairs: The pairs of a detection and a DontCare region that covers it.
        is_counted: Whether each detection is of the class and not ignored.
        is_required: Whether each target is of the class and not ignored.

    Attributes:
        first_matches: The result when each object, in input order, takes the highest-scoring free detection.
    """

    def __init__(self, scene: Scene, pairs: Pairs, region_pairs: Pairs, is_counted: Mask, is_required: Mask) -> None:
        self.scene, self.pairs, self.is_counted, self.is_required = scene, pairs, is_counted, is_required
        self.region_pairs = region_pairs.select(np.unique(region_pairs.rows, return_index=True)[1])
        order = argsort_by(pairs.columns, -scene.detections.table.scores[pairs.rows], pairs.rows)
        self.first_matches = pairs.select(match_greedily(pairs, order)[1])
        # Afterwards an object takes the most similar counted detection, or else the first ignored one.
        self._order = argsort_by(pairs.columns, np.where(is_counted[pairs.rows], -pairs.values, np.inf), pairs.rows)

    def sample_precision(self, step_count: int, image_weights: Indices, alphas: tuple[Floats, Floats] | None) -> Floats:
        """Return the precision and the orientation similarity at `step_count + 1` recalls, or NaN without objects."""
        scores, weights = self.scene.detections.table.scores, image_weights[self.scene.detections.images]
        object_count = int(image_weights[self.scene.ground_truth.images[self.is_required]].sum())
        if not object_count:
            return np.full((2, step_count + 1), np.nan)
        hits = self.first_matches.rows[self._mark_hits(self.first_matches)]
        thresholds = _select_thresholds(np.sort(scores[hits].repeat(weights[hits]))[::-1], object_count, step_count)
        # The lowest score threshold is level 0, so a detection takes part in the first levels.
        level_counts, size = thresholds[::-1].searchsorted(scores, "right"), len(thresholds)
        levels, indices = match_greedily(self.pairs, self._order, level_counts[self.pairs.rows])
        matches = self.pairs.select(indices)
        hit_weights, penalties = weights[matches.rows] * self._mark_hits(matches), weights * self.is_counted
        penalties[self.region_pairs.rows] = 0
        true_positives = np.bincount(levels, hit_weights, size)
        penalty_sums = np.bincount(level_counts, penalties, size + 1)[:0:-1].cumsum()[::-1]
        false_positives = penalty_sums - np.bincount(levels, penalties[matches.rows], size)
        similarities = (1 + np.cos(alphas[0][matches.rows] - alphas[1][matches.columns])) / 2 if alphas else 0
        numerators = np.stack([true_positives, np.bincount(levels, hit_weights * similarities, size)])
        curves = np.zeros((2, step_count + 1))
        curves[:, :size] = np.maximum.accumulate(numerators / np.maximum(true_positives + false_positives, 1), 1)[
            :, ::-1
        ]
        return curves

    def _mark_hits(self, matches: Pairs) -> Mask:
        is_hit: Mask = self.is_counted[matches.rows] & self.is_required[matches.columns]
        return is_hit


def _select_thresholds(scores: Floats, object_count: int, step_count: int) -> Floats:
    """Return those of the true positives' descending `scores` whose recall is nearest to each step. None repeats."""
    indices, recall, last = [-1], 0.0, len(scores) - 1
    while indices[-1] < last:
        index = min(max(indices[-1] + 1, int(recall * object_count) - 3), last)
        while index < last and (index + 2) / object_count - recall < recall - (index + 1) / object_count:
            index += 1
        indices.append(index)
        recall += 1 / step_count  # summed as in the reference tool, whose rounding decides ties
    return scores[indices[1 : step_count + 2]]
