"""Exported similarities and conversions give eager's results in ONNX Runtime, at any size."""

from functools import cache, partial

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.generators import (
    HARD_CASES,
    REQUIRED_OPTIONS,
    get_face_options,
    make_pairs_with_ties,
    make_scattered_shapes,
    make_shapes,
)
from testing.onnx_models import OnnxModel, assert_matches_eager, corrupt_shapes

FORMATS = ["xyxy", "cxcywh_rad", pytest.param("box3d", marks=pytest.mark.slow)]


@cache
def export_iou(fmt):
    def compute_ious(a, b, rows, columns):
        return ioukit.iou(a, b, fmt=fmt), ioukit.pairwise_iou(rows, columns, fmt=fmt)

    return OnnxModel(compute_ious, *(make_shapes(fmt, count) for count in (3, 3, 4, 4)))


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize(("row_count", "column_count"), [(0, 0), (0, 3), (3, 0), (1, 1), (150, 70)])
def test_iou_matches_eager_at_any_size(fmt, row_count, column_count):
    a, b, columns = (make_shapes(fmt, count) for count in (row_count, row_count, column_count))
    assert_matches_eager(export_iou(fmt), a, b, a, columns)
    assert_matches_eager(export_iou(fmt), a, a, a, make_scattered_shapes(fmt, column_count))
    assert_matches_eager(export_iou(fmt), *map(corrupt_shapes, (a, b, a, columns)))


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("exponent", [-66, -30, -13, 17, 40, 63])
def test_iou_is_scale_invariant(fmt, exponent):
    a, b = make_shapes(fmt, 2, 40)
    scale = torch.full(a.shape[-1:], 2.0**exponent)
    scale[-1] = scale[-1] if fmt == "xyxy" else 1
    assert_close(export_iou(fmt)(*[a * scale, b * scale] * 2), export_iou(fmt)(a, b, a, b), rtol=0, atol=1e-6)


@pytest.mark.parametrize("fmt", FORMATS[:2])
def test_coincident_edges_and_empty_boxes_match_eager(fmt):
    a, b = make_pairs_with_ties(fmt)
    assert_matches_eager(export_iou(fmt), a, b, a, b)


@pytest.mark.slow
def test_iou_matches_stored_hard_cases():
    """The cases are cast as ioukit would cast them, so that those of one format share a subgraph."""
    groups = {}
    for case in HARD_CASES:
        a, b = (torch.tensor(case[key], dtype=getattr(torch, case["dtype"])) for key in "ab")
        dtype = torch.float32 if a.is_floating_point() and a.itemsize <= 4 else torch.float64
        groups.setdefault((case["fmt"], dtype, a.shape, b.shape), []).append((a.to(dtype), b.to(dtype), case["iou"]))
    columns = [list(zip(*cases, strict=True)) for cases in groups.values()]
    inputs = [torch.stack(shapes) for column in columns for shapes in column[:2]]

    def compute_ious(*inputs):
        return [ioukit.iou(a, b, fmt=key[0]) for key, a, b in zip(groups, inputs[::2], inputs[1::2], strict=True)]

    outputs = OnnxModel(compute_ious, *inputs, dynamic_rank=0, optimize=False)(*inputs)
    for output, (_, _, expected) in zip(outputs, columns, strict=True):
        assert output.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fmt", "kinds", "dtype"),
    [
        ("cxcywh", ["ciou", "siou", "nwd", "mpdiou"], torch.float64),
        ("cxcywh_deg", ["giou", "probiou", "mgiou"], torch.float32),
        ("polygon", ["iou"], torch.float64),
        ("polyhedron", ["mgiou"], torch.float32),
    ],
)
def test_other_kinds_and_formats_broadcast(fmt, kinds, dtype):
    def compute_matrices(a, b):
        options = [REQUIRED_OPTIONS.get(kind, {}) | get_face_options(fmt) for kind in kinds]
        matrices = [ioukit.pairwise_iou(a, b[0], kind, fmt=fmt, **x) for kind, x in zip(kinds, options, strict=True)]
        return torch.stack(matrices)

    make_inputs = partial(make_shapes, fmt, dtype=dtype)
    model = OnnxModel(compute_matrices, make_inputs(1, 1, vertex_count=11), make_inputs(2, 4), dynamic_rank=2)
    assert all(isinstance(size, str) for size in model.session.get_outputs()[0].shape[1:])  # even for an example of 1
    tolerances = {"rtol": 0, "atol": 1e-12 if dtype is torch.float64 else 5e-6}
    for image_count, row_count in (3, 20), (1, 0), (0, 2):
        a, b = make_inputs(image_count, row_count, vertex_count=11), make_inputs(1, 9)
        assert_matches_eager(model, a, b, **tolerances)
        assert_matches_eager(model, corrupt_shapes(a), corrupt_shapes(b), **tolerances)


@pytest.mark.parametrize(
    ("conversions", "dtype"),
    [
        ([("xyxy", "cxcywh"), ("ltwh", "cxcywh_rad"), ("cxcywh_deg", "polygon"), ("box3d", "cuboid")], torch.float32),
        pytest.param(
            [("cxcywh_rad", "cxcywh_deg_ccw"), ("box3d", "corners3d"), ("polygon", "cxcywh_rad"), ("xyxy", "xyxy")],
            torch.float64,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_convert_matches_eager(conversions, dtype):
    def convert_all(*inputs):
        return [ioukit.convert(x, *formats) for x, formats in zip(inputs, conversions, strict=True)]

    def make_inputs(*batch_shape):
        return [make_shapes(source, *batch_shape, dtype=dtype) for source, _ in conversions]

    model = OnnxModel(convert_all, *make_inputs(2, 3), dynamic_rank=2)
    tolerances = {"rtol": 0, "atol": 1e-12} if dtype is torch.float64 else {}
    for batch_shape in (1, 1), (3, 0), (4, 30):
        assert_matches_eager(model, *make_inputs(*batch_shape), **tolerances)
        assert_matches_eager(model, *map(corrupt_shapes, make_inputs(*batch_shape)), **tolerances)
    inputs = make_inputs(2, 3)  # `verify=True` runs the traced operators in PyTorch
    assert_close(model.program.exported_program.module()(*inputs), convert_all(*inputs))


@pytest.mark.slow
def test_single_half_precision_pair_and_custom_kind():
    ioukit.register_kind("squared-iou", similarity=lambda pair: pair.iou**2)
    a, b = torch.tensor([[0.0, 0, 400, 400], [0, 0, 400, 800]], dtype=torch.float16)
    with ioukit.backend("eager"):
        model = OnnxModel(partial(ioukit.iou, kind="squared-iou"), b, b.clone(), dynamic_rank=0, opset_version=18)
    assert_close(model(a, b), torch.tensor(0.25))
