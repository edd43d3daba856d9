"""The intersection of 2-D boxes is exact on numerically hard input."""

import pytest
import torch

import ioukit
from testing.assertions import assert_matches_reference
from testing.generators import AXIS_ALIGNED_FORMATS, HARD_CASES, make_boxes
from testing.pair_scenarios import RECTANGLE_SCENARIOS
from testing.references import exact


def make_pairs(scenario, fmt, dtype):
    boxes = make_boxes("cxcywh_rad", 60, dtype=torch.float64)
    if fmt in AXIS_ALIGNED_FORMATS:
        boxes[:, 4] = 0
        return [ioukit.convert(x[:, :4], "cxcywh", fmt).to(dtype) for x in RECTANGLE_SCENARIOS[scenario](boxes)]
    return [ioukit.convert(x, "cxcywh_rad", fmt).to(dtype) for x in RECTANGLE_SCENARIOS[scenario](boxes)]


@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: case["name"])
def test_iou_matches_stored_hard_cases(case, backend):
    a, b = (torch.tensor(case[key], dtype=getattr(torch, case["dtype"])) for key in "ab")
    assert ioukit.iou(a, b, fmt=case["fmt"]).item() == pytest.approx(case["iou"], abs=1e-5)
    assert ioukit.iou(b, a, fmt=case["fmt"]).item() == pytest.approx(case["iou"], abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fmt", [*AXIS_ALIGNED_FORMATS, "cxcywh_rad", "cxcywh_deg_ccw"])
@pytest.mark.parametrize("scenario", RECTANGLE_SCENARIOS)
def test_iou_matches_reference(scenario, fmt, dtype, kernels):
    assert_matches_reference("iou", exact.iou, *make_pairs(scenario, fmt, dtype), fmt)


@pytest.mark.parametrize(
    ("kind", "reference"), [("giou", exact.hull_giou), ("diou", exact.diou), ("mgiou", exact.mgiou)]
)
@pytest.mark.parametrize("scenario", RECTANGLE_SCENARIOS)
def test_rotated_kinds_match_reference(scenario, kind, reference, kernels):
    assert_matches_reference(kind, reference, *make_pairs(scenario, "cxcywh_rad", torch.float32), "cxcywh_rad")


@pytest.mark.parametrize(("fmt", "expected"), [("cxcywh_deg", 0.367971), ("cxcywh_deg_ccw", 0.168211)])
def test_format_sets_rotation_direction(fmt, expected):
    assert ioukit.iou([10, 20, 4, 2, 30], [11, 21, 4, 2, 30], fmt=fmt) == pytest.approx(expected, abs=1e-6)
