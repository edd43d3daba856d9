"""What the false positives and false negatives are: confusions between classes, and TIDE's six types of error."""

from typing import Any, NamedTuple

import numpy as np

from ..search.greedy_matching import match_greedily
from ..search.sparse_pairs import Pairs
from ..utils.sorting import Indices, argsort_by, mark_run_starts
from .precision import Mask, Matching, compute_average_precision, compute_class_mean
from .protocols import Protocol
from .scene import Ranking

_BACKGROUND_THRESHOLD = 0.1
_ERROR_TYPES = "classification", "localization", "both", "duplicate", "background", "missed"
_CLASSIFICATION, _LOCALIZATION, _BOTH, _DUPLICATE, _BACKGROUND, _MISSED = range(len(_ERROR_TYPES))
_NO_ERROR = -1


class ConfusionMatrix(NamedTuple):
    """How often each true class was detected as each class.

    Attributes:
        labels: The C classes.
        counts: `(C + 1, C + 1)` integers, with a row per true class and a column per predicted class. The last row has
            the false positives on the background, and the last column the objects that were not detected at all.
    """

    labels: list[Any]
    counts: Indices


class ErrorBreakdown(NamedTuple):
    """TIDE's analysis (Bolya et al., 2020), by the type of error.

    The types are `"classification"`, `"localization"`, `"both"`, `"duplicate"`, `"background"` and `"missed"`.

    Attributes:
        map_gains: How much mAP at that IoU threshold would rise if only the errors of one type were fixed.
        counts: The number of errors.
    """

    map_gains: dict[str, float]
    counts: dict[str, int]


def compute_confusion_matrix(protocol: Protocol, level: int, matching: Matching) -> ConfusionMatrix:
    """Keep the true positives of `matching`, and match its false positives to the missed objects of other classes."""
    is_false_positive, is_missed = matching.mark_false_positives(), matching.mark_false_negatives()
    predicted, actual = protocol.detections.classes, protocol.ground_truth.classes
    pairs = _find_image_pairs(protocol, is_false_positive, is_missed)
    pairs = pairs.select(_passes_threshold(protocol, level, pairs) & (predicted[pairs.rows] != actual[pairs.columns]))
    order = argsort_by(-protocol.detections.table.scores[pairs.rows], pairs.rows, -pairs.values, pairs.columns)
    rows, columns, _ = pairs.select(match_greedily(pairs, order)[1])
    is_false_positive[rows] = is_missed[columns] = False
    indices, background = protocol.is_evaluated.cumsum() - 1, int(protocol.is_evaluated.sum())
    hits = indices[predicted[matching.rows[matching.is_true_positive]]]
    counts = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(counts, (hits, hits), 1)
    np.add.at(counts, (indices[actual[columns]], indices[predicted[rows]]), 1)
    np.add.at(counts[-1], indices[predicted[is_false_positive]], 1)
    np.add.at(counts[:, -1], indices[actual[is_missed]], 1)
    return ConfusionMatrix([*protocol.label_indices], counts)


def analyze_errors(protocol: Protocol, level: int) -> ErrorBreakdown:
    matching = protocol.matching.select_level(level)
    error_types, columns = _classify_false_positives(protocol, level, matching)
    # Of the errors on one undetected object, the highest-scoring one can become its true positive.
    is_missed, rows = matching.mark_false_negatives(), protocol.scene.score_order
    rows = rows[np.isin(error_types[rows], [_CLASSIFICATION, _LOCALIZATION])]
    rows = rows[is_missed[columns[rows]]]
    rows = rows[np.unique(columns[rows], return_index=True)[1]]
    is_missed[columns[rows]] = False

    def compute_fixed_map(error_type: int | None) -> float:
        fixed_rows, classes = rows[error_types[rows] == error_type], protocol.detections.classes.copy()
        classes[fixed_rows] = protocol.ground_truth.classes[columns[fixed_rows]]
        is_counted = matching.mark_false_positives() & (error_types != error_type)
        is_required = matching.is_required & ~(is_missed & (error_type == _MISSED))
        return _compute_map(protocol, classes, np.append(hits, fixed_rows), is_counted, is_required)

    hits = matching.rows[matching.is_true_positive]
    baseline = compute_fixed_map(None)
    # A class that was missed entirely leaves the mean with its objects. Sampling the curve can give a negative gain.
    gains = [compute_fixed_map(error_type) - baseline for error_type in range(len(_ERROR_TYPES))]
    counts = [*np.bincount(error_types[error_types != _NO_ERROR], minlength=_MISSED).tolist(), int(is_missed.sum())]
    return ErrorBreakdown(*(dict(zip(_ERROR_TYPES, x, strict=True)) for x in (np.maximum(gains, 0).tolist(), counts)))


def _classify_false_positives(protocol: Protocol, level: int, matching: Matching) -> tuple[Indices, Indices]:
    """Return each detection's type of error, and the object that an error of classification or localization is on."""
    is_false_positive = matching.mark_false_positives()
    lowest_threshold = min(_BACKGROUND_THRESHOLD, protocol.thresholds.min(initial=1))
    pairs = _find_image_pairs(protocol, is_false_positive, matching.is_required, lowest_threshold)
    pairs = pairs.select(argsort_by(pairs.rows, -pairs.values, pairs.columns))
    is_same_class = protocol.detections.classes[pairs.rows] == protocol.ground_truth.classes[pairs.columns]
    own, other = (x.select(mark_run_starts(x.rows)) for x in map(pairs.select, (is_same_class, ~is_same_class)))
    is_close, is_other_close = (_passes_threshold(protocol, level, x) for x in (own, other))
    error_types, columns = (
        np.where(is_false_positive, _BACKGROUND, _NO_ERROR),
        np.zeros(len(is_false_positive), np.int64),
    )
    # In ascending order of precedence.
    for error_type, selected in (
        (_BOTH, other.select(other.values > _BACKGROUND_THRESHOLD)),
        (_DUPLICATE, own.select(is_close)),
        (_CLASSIFICATION, other.select(is_other_close)),
        (_LOCALIZATION, own.select(~is_close)),
    ):
        error_types[selected.rows], columns[selected.rows] = error_type, selected.columns
    return error_types, columns


def _compute_map(
    protocol: Protocol, classes: Indices, hits: Indices, is_false_positive: Mask, is_required: Mask
) -> float:
    """Return the mAP of detections in `classes`, of which those at `hits` are the true positives."""
    ranking = Ranking.from_classes(classes, protocol.class_count, protocol.scene.score_order)
    hits, zeros = ranking.order[np.sort(ranking.positions[hits])], np.zeros(len(hits), np.int64)
    matching = Matching(zeros, hits, zeros, zeros == 0, is_false_positive, is_required)
    object_counts = protocol.count_objects(is_required)
    (values,), _ = compute_average_precision(matching, ranking, classes, object_counts, 1, protocol.recall_points)
    # A class that has lost all its objects to a fix stays in the mean if it has false positives.
    is_emptied = (object_counts == 0) & (protocol.count_objects(protocol.matching.is_required) > 0)
    values[is_emptied & (np.bincount(classes, is_false_positive, protocol.class_count) > 0)] = 0
    return compute_class_mean(values)


def _find_image_pairs(protocol: Protocol, row_mask: Mask, column_mask: Mask, threshold: float | None = None) -> Pairs:
    rows, columns = protocol.scene.image_groups
    return protocol.find_similar_pairs(rows.select(row_mask), columns.select(column_mask), threshold)


def _passes_threshold(protocol: Protocol, level: int, pairs: Pairs) -> Mask:
    """Return whether each pair would match if its detection had the object's class."""
    passes: Mask = protocol.count_levels(pairs.values, protocol.ground_truth.classes[pairs.columns]) > level
    return passes
