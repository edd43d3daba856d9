"""The intersection over the smaller shape."""

import pytest
import torch
from torch.testing import assert_close

import ioukit
from ioukit.frontend.config import get_call_config
from ioukit.frontend.culling import select_bounds
from testing.generators import make_shapes


@pytest.mark.parametrize("fmt", [fmt for fmt in ioukit.list_formats() if "iou" in ioukit.list_kinds(fmt)])
def test_ios_is_the_larger_iof_and_is_culled(fmt, eager):
    a, b = make_shapes(fmt, 2, 50, dtype=torch.float64)
    expected = torch.maximum(ioukit.iou(a, b, "iof", fmt=fmt), ioukit.iou(b, a, "iof", fmt=fmt))
    assert_close(ioukit.iou(a, b, "ios", fmt=fmt), expected)
    assert select_bounds(get_call_config("ios", fmt, {}), 0)[0] is not None


def test_ios_of_boxes_is_exact_at_extreme_size_ratios(backend):
    small, large = torch.tensor([[-1e-20, 0, 1e-20, 1e-20], [0, 0, 3, 4]]), torch.tensor([0, 0, 1e20, 1e20])
    assert ioukit.iou(small, large, "ios").tolist() == ioukit.iou(large, small, "ios").tolist() == [0.5, 1]
