"""The assigners' rules, applied in loops to dense matrices of one image, which are `(G, A)`.

Each function returns the index and the weight of every anchor. Every tie goes to the lower index.
"""

import math
import statistics


def assign_max_iou(similarities, anchor_count, low_quality="anchor", low_quality_threshold=0, promote_ties=True):
    """The thresholds are 0.5 and 0.4."""
    best_targets = [_find_best(range(len(similarities)), _get_column(similarities, a)) for a in range(anchor_count)]
    maxima = [max(_get_column(similarities, a), default=0) for a in range(anchor_count)]
    indices = [best_targets[a] if x >= 0.5 else -1 if x < 0.4 else -2 for a, x in enumerate(maxima)]
    for target, row in enumerate(similarities if low_quality else []):
        ties = [a for a, x in enumerate(row) if x == max(row) and x > 0 and x >= low_quality_threshold]
        for anchor in ties if promote_ties else ties[:1]:
            indices[anchor] = best_targets[anchor] if low_quality == "anchor" else target
    return indices, [float(index >= 0) for index in indices]


def assign_atss(similarities, distances, is_inside, level_sizes, top_k=9):
    claims = []
    for row, distance_row, inside_row in zip(similarities, distances, is_inside, strict=True):
        candidates, start = [], 0
        for size in level_sizes:
            candidates += sorted(range(start, start + size), key=distance_row.__getitem__)[:top_k]
            start += size
        values = [row[a] for a in candidates]
        threshold = statistics.mean(values) + statistics.stdev(values)
        claims.append([a for a in candidates if row[a] >= threshold and row[a] > 0 and inside_row[a]])
    indices = [_find_best(_list_claimants(claims, a), _get_column(similarities, a)) for a in range(sum(level_sizes))]
    return indices, [float(index >= 0) for index in indices]


def assign_task_aligned(
    similarities,
    scores,
    is_inside,
    anchor_count,
    top_k=13,
    candidates="inside",
    conflicts="claimants",
    max_positives=None,
):
    """The exponents are 1 and 6."""
    metrics = [[s * u**6 for s, u in zip(*rows, strict=True)] for rows in zip(scores, similarities, strict=True)]
    claims = []
    for row, inside_row in zip(metrics, is_inside, strict=True):
        pool = [a for a in range(anchor_count) if row[a] > 0 and (inside_row[a] or candidates == "all")]
        claims.append([a for a in _find_top_k(pool, row, top_k) if inside_row[a]])
    indices, weights = [], [0.0] * anchor_count
    for anchor in range(anchor_count):
        rivals = _list_claimants(claims, anchor)
        if len(rivals) > 1 and conflicts == "containing":
            rivals = [target for target, row in enumerate(is_inside) if row[anchor]]
        indices.append(_find_best(rivals, _get_column(similarities, anchor)))
    for target, row in enumerate(metrics):
        positives = _find_top_k([a for a, index in enumerate(indices) if index == target], row, anchor_count)
        kept = positives[:max_positives]
        for anchor in positives[len(kept) :]:
            indices[anchor] = -1
        for anchor in kept:
            weights[anchor] = row[anchor] and row[anchor] / row[kept[0]] * max(similarities[target][a] for a in kept)
    return indices, weights


def assign_simota(similarities, class_costs, offsets, is_inside, anchor_count, prior="center"):
    """`offsets` are the vectors from the centers to the points, in strides."""
    radius = {"center": 1.5, "inside": 2.5, "soft": 3}[prior]
    is_valid, gains = [False] * anchor_count, []
    for rows in zip(similarities, class_costs, offsets, is_inside, strict=True):
        gains.append([])
        for anchor, (similarity, class_cost, offset, inside) in enumerate(zip(*rows, strict=True)):
            central = max(map(abs, offset)) < radius
            is_valid[anchor] |= {"center": central, "inside": central or inside, "soft": inside}[prior]
            penalty = 0 if central and (inside or prior == "center") else 1e6
            penalty = 10 ** (math.hypot(*offset) - radius) if prior == "soft" else penalty
            gains[-1].append(3 * math.log(similarity + 1e-8) - class_cost - penalty)
    pool, claims = [a for a in range(anchor_count) if is_valid[a]], []
    for row, gain_row in zip(similarities, gains, strict=True):
        claims.append(_find_top_k(pool, gain_row, max(1, int(sum(row[a] for a in _find_top_k(pool, row, 10))))))
    indices = []
    for anchor in range(anchor_count):
        rivals = _list_claimants(claims, anchor)
        indices.append(_find_best(range(len(gains)) if len(rivals) > 1 else rivals, _get_column(gains, anchor)))
    return indices, [similarities[index][a] if index >= 0 else 0.0 for a, index in enumerate(indices)]


def _get_column(matrix, column):
    return [row[column] for row in matrix]


def _list_claimants(claims, anchor):
    return [target for target, anchors in enumerate(claims) if anchor in anchors]


def _find_best(indices, values):
    return max(indices, key=values.__getitem__, default=-1)


def _find_top_k(indices, values, k):
    return sorted(indices, key=lambda index: -values[index])[:k]
