"""An input beyond a size limit raises before it is copied: a copy of any of these would not fit in memory."""

import numpy as np
import pytest
import torch

import ioukit

HUGE_COUNT = 10**13


@pytest.mark.parametrize("scalar", [np.float32(0), np.int64(0)], ids=repr)
def test_too_many_vertices_raise(scalar):
    polygons = np.broadcast_to(scalar, (HUGE_COUNT, 1025, 2))
    with pytest.raises(ValueError, match="V from 3 to 1,024"):
        ioukit.iou(polygons, polygons, fmt="polygon")


@pytest.mark.parametrize(
    "agents",
    [np.broadcast_to(0, (HUGE_COUNT, 4)), torch.zeros(4).half().expand(HUGE_COUNT, 4)],
    ids=["NumPy", "float16"],
)
def test_too_many_agents_raise(agents):
    with pytest.raises(ValueError, match="the limit is 16,777,216"):
        ioukit.collision_loss(agents, fmt="xyxy")


@pytest.mark.parametrize("leading_shape", [(), (2,)], ids=["shared", "per argument"])
def test_too_many_faces_raise(leading_shape):
    cubes = torch.zeros(2, 8, 3)
    options = {"fmt": "polyhedron", "faces": np.broadcast_to(0, (*leading_shape, HUGE_COUNT, 3))}
    with pytest.raises(ValueError, match="the limit is 4,096 triangles"):
        ioukit.iou(*cubes, "mgiou", **options)
    with pytest.raises(ValueError, match="the limit is 4,096 triangles"):
        ioukit.collision_loss(cubes, **options)
