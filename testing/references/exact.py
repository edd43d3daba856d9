"""2-D references in rational arithmetic. They clip polygons and sort vertices, which ioukit does not do."""

import mpmath
from gmpy2 import mpq


def compute_corners(box, fmt):
    """Return the vertices of `box` counterclockwise. Only a sine or cosine is rounded, to 60 decimal places."""
    if fmt == "polygon":
        points = [tuple(map(mpq, point)) for point in box]
        return points if compute_signed_area(points) >= 0 else points[::-1]
    if fmt == "xyxy":
        left, top, right, bottom = map(mpq, box)
        x, y, w, h = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    else:
        x, y, w, h = map(mpq, box[:4])
        if fmt == "ltwh":
            x, y = x + w / 2, y + h / 2
    with mpmath.workdps(70):
        half_turn = {"cxcywh_rad": mpmath.pi, "cxcywh_deg": 180, "cxcywh_deg_ccw": -180}.get(fmt)
        angle = mpmath.mpf(box[4]) / half_turn if half_turn else 0
        cos, sin = (mpq(int(f(angle) * 10**60), 10**60) for f in (mpmath.cospi, mpmath.sinpi))
    offsets = [(i * max(w, 0) / 2, j * max(h, 0) / 2) for i, j in [(-1, -1), (1, -1), (1, 1), (-1, 1)]]
    return [(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in offsets]


def iou(a, b, fmt):
    a, b = compute_corners(a, fmt), compute_corners(b, fmt)
    a_area, b_area = compute_signed_area(a), compute_signed_area(b)
    # The clamp has an effect only for a self-intersecting polygon.
    intersection = max(0, min(compute_intersection_area(a, b), a_area, b_area))
    return float(intersection / (a_area + b_area - intersection)) if intersection else 0.0


def hull_giou(a, b, fmt):
    a, b = compute_corners(a, fmt), compute_corners(b, fmt)
    intersection = compute_intersection_area(a, b)
    union = compute_signed_area(a) + compute_signed_area(b) - intersection
    return float(intersection / union - 1 + union / compute_signed_area(compute_convex_hull(a + b)))


def diou(a, b, fmt):
    points = compute_corners(a, fmt) + compute_corners(b, fmt)
    centers = [compute_centroid(compute_corners(shape, fmt)) for shape in (a, b)]
    diameter = max((p[0] - q[0]) ** 2 + (p[1] - q[1]) ** 2 for p in points for q in points)
    return iou(a, b, fmt) - float(sum((x - y) ** 2 for x, y in zip(*centers, strict=True)) / diameter)


def mgiou(a, b, fmt):
    a, b = compute_corners(a, fmt), compute_corners(b, fmt)
    giou_sum, edges = 0, [(p, q) for p, q in list_edges(a) + list_edges(b) if p != q]
    for p, q in edges:
        first, second = ([_compute_orientation(p, q, point) for point in shape] for shape in (a, b))
        intersection = min(max(first), max(second)) - max(min(first), min(second))
        giou_sum += intersection / (max(first + second) - min(first + second))
    return float(giou_sum / len(edges))


def compute_intersection_area(a, b):
    """Return the signed sum over a triangle fan of `b`, so that both `a` and `b` may be concave."""
    fan = [[b[0], p, q] for p, q in list_edges(b)[1:-1]]
    areas = map(compute_signed_area, fan)
    return sum(
        _compute_clipped_area(a, triangle) if triangle_area > 0 else -_compute_clipped_area(a, triangle[::-1])
        for triangle, triangle_area in zip(fan, areas, strict=True)
        if triangle_area
    )


def _compute_clipped_area(a, b):
    """Return the area of `a` clipped to the convex polygon `b`, by the Sutherland-Hodgman algorithm."""
    for p, q in list_edges(b):
        clipped = []
        for start, end in list_edges(a):
            start_side, end_side = _compute_orientation(p, q, start), _compute_orientation(p, q, end)
            if start_side >= 0:
                clipped.append(start)
            if start_side * end_side < 0:
                t = start_side / (start_side - end_side)
                clipped.append(tuple(s + (e - s) * t for s, e in zip(start, end, strict=True)))
        a = clipped
    return compute_signed_area(a)


def compute_convex_hull(points):
    """Return the hull of `points` counterclockwise, by Andrew's monotone chain."""
    outline = []
    for ordered in sorted(points), sorted(points, reverse=True):
        chain = []
        for point in ordered:
            while len(chain) > 1 and _compute_orientation(chain[-2], chain[-1], point) <= 0:
                chain.pop()
            chain.append(point)
        outline += chain[:-1]
    return outline


def compute_signed_area(polygon):
    return sum((p[0] * q[1] - p[1] * q[0] for p, q in list_edges(polygon)), mpq()) / 2


def compute_centroid(polygon):
    edges, total_area = list_edges(polygon), compute_signed_area(polygon)
    return [
        sum((p[i] + q[i]) * compute_signed_area([(0, 0), p, q]) for p, q in edges) / (3 * total_area) for i in (0, 1)
    ]


def list_edges(polygon):
    return list(zip(polygon, polygon[1:] + polygon[:1], strict=True))


def _compute_orientation(p, q, point):
    """Return a cross product that is positive if `point` is to the left of the line from `p` to `q`."""
    return (q[0] - p[0]) * (point[1] - p[1]) - (q[1] - p[1]) * (point[0] - p[0])
