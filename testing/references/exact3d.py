"""3-D references in rational arithmetic. They enumerate the intersection's vertices and sort those of each face."""

from itertools import combinations, product

import numpy as np
from gmpy2 import mpq

from testing.references import exact

CORNER_SIGNS = np.array([[x, y, z] for z in (-1, 1) for x, y in [(-1, -1), (1, -1), (1, 1), (-1, 1)]])


def compute_frame(shape, fmt):
    """Return the center and the three half-edges of `shape`."""
    values = np.vectorize(mpq, otypes=[object])(shape)
    if fmt == "corners3d":
        return values.sum(0) / 8, CORNER_SIGNS.T.astype(object) @ values / 8
    if fmt == "box3d":
        first, second, _, last = np.array(exact.compute_corners([0, 0, *shape[3:5], shape[6]], "cxcywh_rad"))
        return values[:3], np.array([[*(second - first), 0], [*(last - first), 0], [0, 0, values[5]]]) / mpq(2)
    w, vector = values[6], values[7:]
    axes = [
        e + 2 * _cross(vector, _cross(vector, e) + w * e) / (values[6:] @ values[6:]) for e in np.eye(3, dtype=object)
    ]
    return values[:3], np.array(axes) * values[3:6, None] / 2


def iou(a, b, fmt):
    frames = compute_frame(a, fmt), compute_frame(b, fmt)
    volumes = [8 * abs(edges[0] @ _cross(edges[1], edges[2])) for _, edges in frames]
    intersection = compute_intersection_volume(*frames) if all(volumes) else 0
    return float(intersection / (sum(volumes) - intersection)) if intersection else 0.0


def diou(a, b, fmt):
    frames = compute_frame(a, fmt), compute_frame(b, fmt)
    points = [center + signs @ edges for center, edges in frames for signs in CORNER_SIGNS.astype(object)]
    offset = frames[0][0] - frames[1][0]
    return iou(a, b, fmt) - float(offset @ offset / max((p - q) @ (p - q) for p, q in combinations(points, 2)))


def compute_intersection_volume(*frames):
    planes = set()  # normal · x <= limit, each listed once
    for (center, edges), k, sign in product(frames, range(3), (-1, 1)):
        normal = _cross(edges[k - 1], edges[k - 2])
        normal = normal * sign / max(map(abs, normal))
        planes.add((tuple(normal), normal @ center + abs(normal @ edges[k])))
    planes = [(np.array(normal), limit) for normal, limit in planes]
    vertices = set()
    for (a, p), (b, q), (c, r) in combinations(planes, 3):
        if determinant := a @ _cross(b, c):
            point = (p * _cross(b, c) + q * _cross(c, a) + r * _cross(a, b)) / determinant
            if all(normal @ point <= limit for normal, limit in planes):
                vertices.add(tuple(point))
    volume = 0
    for normal, limit in planes:  # one pyramid per face, with its apex at the origin
        axis = list(map(abs, normal)).index(1)  # project the face along the normal's largest component
        face = [point[:axis] + point[axis + 1 :] for point in vertices if normal @ point == limit]
        volume += limit * exact.compute_signed_area(exact.compute_convex_hull(face)) / 3
    return volume


def _cross(a, b):
    return np.array([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)])
