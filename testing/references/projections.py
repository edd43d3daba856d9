"""References for MGIoU and the collision losses, one pair at a time in NumPy, from vertices and matrices."""

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from testing.references.exact3d import CORNER_SIGNS


class Shape:
    """One shape, with its normals and its projection on any direction."""

    def __init__(self, coordinates, fmt, faces=None):
        x, self.is_curved = np.array(coordinates, float), fmt in ("ellipse", "ellipsoid")
        self.edges = []  # only for 3-D shapes
        if fmt == "polygon":
            self.vertices, edges = x, np.roll(x, -1, 0) - x
            self.normals = [(y, -x) for x, y in edges if x or y]
        elif fmt == "polyhedron":
            self.vertices = x
            self.normals = [np.cross(x[b] - x[a], x[c] - x[a]) for a, b, c, *_ in faces]
            self.edges = [x[face[i]] - x[face[i - 1]] for face in faces for i in range(len(face))]
        else:
            self.center, size, self.normals = _compute_pose(x, fmt)
            self.half_edges = self.normals * size[:, None] / 2
            self.edges = self.normals if len(size) == 3 else []
            self.vertices = self.center + CORNER_SIGNS[: 2 ** len(size), : len(size)] @ self.half_edges

    def project_on(self, directions):
        """Return one row (low, high) for each of `directions`."""
        if self.is_curved:
            radii = np.linalg.norm(directions @ self.half_edges.T, axis=1)
            return (directions @ self.center)[:, None] + np.outer(radii, [-1, 1])
        return np.sort(directions @ self.vertices.T)[:, [0, -1]]


def compute_gious(a, b, directions):
    intervals = np.hstack([shape.project_on(np.array(directions)) for shape in (a, b)])
    return (intervals[:, 1::2].min(1) - intervals[:, ::2].max(1)) / (intervals.max(1) - intervals.min(1))


def mgiou(a, b):
    return compute_gious(a, b, [*a.normals, *b.normals]).mean()


def compute_collision_loss(a, b, kind):
    """Return the collision loss `kind` of the shapes `a` and `b`.

    For polytopes, the depth is the distance from the origin to the boundary of their Minkowski difference.
    """
    if a.is_curved:
        directions = np.array([*a.normals, *b.normals, a.center - b.center])
    else:
        differences = a.vertices[:, None] - b.vertices
        hull = ConvexHull(differences.reshape(-1, differences.shape[-1])).equations
        if kind == "depth":
            return max(0, -hull[:, -1].max())
        edge_axes = np.cross(np.reshape(a.edges, (-1, 1, 3)), np.reshape(b.edges, (-1, 3))).reshape(-1, 3)
        directions = [*a.normals, *b.normals, *edge_axes[(edge_axes**2).sum(1) > 1e-16]]
    if kind == "depth":
        norms = np.linalg.norm(directions, axis=1, keepdims=True)
        intervals = np.hstack([a.project_on(directions), b.project_on(directions)]) / norms
        return max(0, np.minimum(intervals[:, 1] - intervals[:, 2], intervals[:, 3] - intervals[:, 0]).min())
    return max(0, compute_gious(a, b, directions).min())


def _compute_pose(x, fmt):
    if fmt == "xyxy":
        return (x[:2] + x[2:]) / 2, x[2:] - x[:2], np.eye(2)
    if fmt in ("cxcywh_rad", "ellipse"):
        return x[:2], x[2:4], Rotation.from_euler("z", x[4]).as_matrix().T[:2, :2]
    if fmt == "corners3d":
        edges = x[[1, 3, 4]] - x[0]
        size = np.linalg.norm(edges, axis=1)
        return x.mean(0), size, edges / size[:, None]
    rotation = Rotation.from_euler("z", x[6]) if fmt == "box3d" else Rotation.from_quat(x[[7, 8, 9, 6]])
    return x[:3], x[3:6], rotation.as_matrix().T
