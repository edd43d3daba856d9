"""Each error names the invalid value and what is expected."""

from functools import partial

import pytest
import torch

import ioukit
from ioukit import collision_loss, convert, iou, iou_loss, pairwise_iou

BOXES, ROTATED = torch.ones(3, 4), torch.ones(3, 5)
POLYGONS, CORNERS, TRACKS = torch.ones(3, 4, 2), torch.ones(3, 8, 3), torch.ones(3, 7, 4)
FACES = list(ioukit.CUBOID_FACES)


def call_with_faces(faces):
    return iou(CORNERS, CORNERS, "mgiou", fmt="polyhedron", faces=faces)


VALUE_ERRORS = {
    "five columns as xyxy": (lambda: iou(ROTATED, ROTATED), r"a has shape \(3, 5\).*'cxcywh_rad', 'cxcywh_deg'"),
    "four columns as rotated": (
        lambda: iou_loss(ROTATED, BOXES, "iou", fmt="cxcywh_rad"),
        r"target has shape \(3, 4\).*'xyxy'",
    ),
    "scalar": (lambda: iou(1.0, BOXES), r"a has shape \(\)"),
    "batches do not broadcast": (lambda: iou(BOXES, BOXES[:2]), r"\(3, 4\) and \(2, 4\).*pairwise_iou"),
    "single box in a matrix": (lambda: pairwise_iou(BOXES[0], BOXES), r"\(..., N, 4\).*\(4,\)"),
    "matrix batches do not broadcast": (
        lambda: pairwise_iou(BOXES.expand(2, 3, 4), BOXES.expand(3, 3, 4)),
        "batch dimensions",
    ),
    "ragged list": (lambda: iou([[0, 0, 1, 1], [0, 0]], BOXES), "rectangular array"),
    "two devices": (lambda: iou(BOXES, BOXES.to("meta")), "a is on cpu and b is on meta"),
    "misspelled kind": (lambda: iou(BOXES, BOXES, "shapeiou"), "Did you mean 'shape-iou'"),
    "kind unsupported for format": (
        lambda: iou(ROTATED, ROTATED, "ciou", fmt="cxcywh_rad"),
        "only for 'xyxy'.*Kinds for.*diou",
    ),
    "misspelled format": (lambda: iou(BOXES, BOXES, fmt="xxyy"), "Did you mean 'xyxy'"),
    "ambiguous xywh": (lambda: iou(BOXES, BOXES, fmt="xywh"), "torchvision.*'ltwh'.*Ultralytics.*'cxcywh'"),
    **{
        f"ambiguous {fmt}": (partial(iou, ROTATED, ROTATED, fmt=fmt), "ambiguous.*'cxcywh_rad'.*'cxcywh_deg_ccw'")
        for fmt in ("xywhr", "XYWHA", "cxcywhr", "cxcywha")
    },
    "option out of range": (lambda: iou(BOXES, BOXES, "n-iou", n=-1), "above -1; got -1"),
    "option is infinite": (lambda: iou(BOXES, BOXES, "n-iou", n=float("inf")), "got inf"),
    "reversed interval": (lambda: iou(BOXES, BOXES, focaler=(0.9, 0.1)), "low < high"),
    "unknown mode": (lambda: iou(BOXES, BOXES, mode="cube"), "'linear', 'square', 'log'"),
    "stateful kind in iou_loss": (lambda: iou_loss(BOXES, BOXES, "wiou-v3"), "running mean.*IoULoss"),
    "stateful kind in pairwise_iou": (lambda: pairwise_iou(BOXES, BOXES, "wiou-v2"), "running mean.*IoULoss"),
    "weight has an extra dimension": (
        lambda: iou_loss(BOXES, BOXES, "iou", weight=torch.ones(3, 1)),
        r"\(3, 1\).*\(3,\)",
    ),
    "weight enlarges the batch": (
        lambda: iou_loss(BOXES[:1], BOXES[:1], "iou", weight=torch.ones(3)),
        "without enlarging",
    ),
    "unknown reduction": (lambda: iou_loss(BOXES, BOXES, "iou", reduction="avg"), "'mean', 'sum' or 'none'; got 'avg'"),
    "misspelled kind in IoULoss": (lambda: ioukit.IoULoss("cioo"), "Did you mean 'ciou'"),
    "reduction is None": (lambda: ioukit.IoULoss("ciou", reduction=None), "got None"),
    "convert rotated to axis-aligned": (
        lambda: convert(ROTATED, "cxcywh_rad", "xyxy"),
        "cannot represent.*'cxcywh_deg'.*'polygon'",
    ),
    "convert polygon to ellipse": (lambda: convert(POLYGONS, "polygon", "ellipse"), "convert to 'cxcywh_rad'"),
    "convert ellipse": (lambda: convert(ROTATED, "ellipse", "polygon"), "no other format"),
    "polygons as xyxy": (lambda: iou(POLYGONS, POLYGONS), r"\(3, 4, 2\).*use 'polygon'"),
    "flattened polygons": (lambda: iou(torch.ones(3, 8), POLYGONS, fmt="polygon"), r"'polygon'.*reshaped to \(4, 2\)"),
    "too few vertices": (lambda: iou(POLYGONS[:, :2], POLYGONS, fmt="polygon"), "V from 3 to 1,024"),
    "too many vertices": (lambda: iou(POLYGONS, torch.ones(1025, 2), fmt="polygon"), "V from 3 to 1,024"),
    "polygon batches do not broadcast": (
        lambda: iou(POLYGONS, POLYGONS[:2], fmt="polygon"),
        "a and b do not broadcast",
    ),
    "single polygon in a matrix": (lambda: pairwise_iou(POLYGONS[0], POLYGONS, fmt="polygon"), r"\(..., N, V, 2\)"),
    "iou of ellipses": (lambda: iou(ROTATED, ROTATED, fmt="ellipse"), "Kinds for 'ellipse': mgiou, gwd"),
    "giou of corners3d": (lambda: iou(CORNERS, CORNERS, "giou", fmt="corners3d"), "only for .*'box3d'"),
    "vertex index out of range": (lambda: call_with_faces([*FACES, [0, 1, 8]]), "index 8, but the polyhedra have 8"),
    "negative vertex index": (
        lambda: call_with_faces([*FACES, [0, 1, 2, -1]]),
        r"faces\[6\].*got \(0, 1, 2, -1\).*repeat an index",
    ),
    "face too short": (lambda: call_with_faces([*FACES, [0, 1]]), r"faces\[6\] must contain at least 3 .*got \(0, 1\)"),
    "three face lists": (lambda: call_with_faces([FACES] * 3), "one per argument; got 3 lists"),
    "too few faces": (lambda: call_with_faces(FACES[:3]), "at least 4 faces; got 3"),
    "short face in the second list": (lambda: call_with_faces([FACES, [[0], *FACES]]), r"faces\[1\]\[0\]"),
    "too many triangles": (lambda: call_with_faces(FACES * 400), "4,800 triangles.*4,096"),
    "collision kind in iou": (lambda: iou(BOXES, BOXES, "mgiou-"), "collision_loss"),
    "iou kind in collision_loss": (lambda: collision_loss(BOXES, "mgiou", fmt="xyxy"), "Did you mean 'mgiou-'"),
    "no agent dimension": (lambda: collision_loss(BOXES[0], fmt="xyxy"), "dimension of agents"),
    "dim missing": (lambda: collision_loss(TRACKS, fmt="xyxy"), r"\(3, 7\).*dim="),
    "dim out of range": (lambda: collision_loss(TRACKS, fmt="xyxy", dim=2), "0 to 1, or -1.*got 2"),
    "scores lack a dimension": (
        lambda: collision_loss(TRACKS, fmt="xyxy", dim=0, scores=torch.ones(7)),
        "scores.*2 dimensions",
    ),
    "mask transposed": (lambda: collision_loss(TRACKS, fmt="xyxy", dim=0, mask=torch.ones(7, 3)), r"mask.*\(3, 7\)"),
    "two collision face lists": (
        lambda: collision_loss(CORNERS, fmt="polyhedron", faces=[FACES, FACES[1:]]),
        "one list that all agents share",
    ),
    "unknown backend": (lambda: ioukit.backend("cuda").__enter__(), "auto, eager, numba"),
}


@pytest.mark.parametrize(("call", "message"), VALUE_ERRORS.values(), ids=VALUE_ERRORS)
def test_invalid_value_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


TYPE_ERRORS = {
    "None": (lambda: iou(None, BOXES), "real numbers; got NoneType"),
    "bool dtype": (lambda: iou(BOXES.bool(), BOXES), "booleans"),
    "complex dtype": (lambda: iou(BOXES.cfloat(), BOXES), "complex"),
    "sparse layout": (lambda: iou(BOXES.to_sparse(), BOXES), "dense"),
    "kind is None": (lambda: iou(BOXES, BOXES, None), "must be a name"),
    "kind is a list": (lambda: iou(BOXES, BOXES, ["iou"]), "must be a name"),
    "misspelled option": (lambda: iou(BOXES, BOXES, "siou", teta=4), "Did you mean 'theta'"),
    "option of another kind": (lambda: iou(BOXES, BOXES, "mgiou", n=9), "unknown option 'n'"),
    "option is a string": (lambda: iou(BOXES, BOXES, "n-iou", n="9"), "got '9'"),
    "option is a tensor": (lambda: iou(BOXES, BOXES, "n-iou", n=torch.tensor(9)), "got a tensor"),
    "option is a bool": (lambda: iou(BOXES, BOXES, inner=False), "got False"),
    "flag is a string": (lambda: iou(BOXES, BOXES, "ciou", journal="no"), "must be a bool"),
    "missing option": (lambda: iou(BOXES, BOXES, "mpdiou"), r"needs the option image_size: \(width, height\)"),
    "option is not a tuple": (lambda: iou(BOXES, BOXES, "mpdiou", image_size=640), r"\(width, height\)"),
    "faces for corners3d": (lambda: iou(CORNERS, CORNERS, fmt="corners3d", faces=FACES), "unknown option 'faces'"),
    "faces missing": (lambda: call_with_faces(None), "needs the option faces"),
    "faces not nested": (lambda: call_with_faces([0, 1, 2]), "lists of integers"),
    "fractional vertex index": (lambda: call_with_faces([[0, 1, 2.5]] * 4), "lists of integers"),
    "dim is a float": (lambda: collision_loss(TRACKS, fmt="xyxy", dim=0.0), "must be an integer"),
    "collision faces for xyxy": (lambda: collision_loss(BOXES, fmt="xyxy", faces=FACES), "only 'polyhedron'"),
}


@pytest.mark.parametrize(("call", "message"), TYPE_ERRORS.values(), ids=TYPE_ERRORS)
def test_invalid_type_raises_type_error(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize("fmt", [None, "box3d", "cuboid"])
@pytest.mark.parametrize(
    "boxes", [torch.ones(3, 9), torch.ones(3, 9).numpy(), [[1] * 9]], ids=["tensor", "array", "list"]
)
def test_nine_columns_suggest_slicing_to_box3d(boxes, fmt):
    with pytest.raises(ValueError, match=r"\[\.\.\., :7\].*'box3d'"):
        iou(boxes, boxes, fmt=fmt)


TENSOR_LISTS = {
    "one box each with grad": [*BOXES.clone().requires_grad_()],
    "one image each with grad": [BOXES.clone().requires_grad_()] * 2,
    "one coordinate each with grad": [[*BOXES[0].clone().requires_grad_()]],
    "tuple": (*BOXES.clone().requires_grad_(),),
    "different lengths": [BOXES, BOXES[:2]],
    "bfloat16": [*BOXES.bfloat16()],
    "another device": [*BOXES.to("meta")],
}


@pytest.mark.parametrize("tensors", TENSOR_LISTS.values(), ids=TENSOR_LISTS)
def test_list_of_tensors_suggests_torch_stack(tensors):
    with pytest.raises(ValueError, match=r"pred must be one tensor.*torch\.stack") as error:
        iou_loss(tensors, BOXES, "iou")
    assert "numpy" not in str(error.value)


def test_list_of_cpu_tensors_without_grad_is_accepted(eager):
    boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 1]])
    assert iou([*boxes], boxes[0]).tolist() == [1, 0.5]
