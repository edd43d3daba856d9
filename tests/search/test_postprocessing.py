"""`postprocess_detections`, against a loop over images and classes with torchvision's IoU."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import box_iou

from ioukit import backend as use_backend
from ioukit import nms, postprocess_detections
from ioukit.runtime.compiled import TRITON
from ioukit.runtime.gpu.formula_kernel import FormulaKernel
from ioukit.runtime.gpu.triton_function import TritonFunction
from ioukit.search import postprocessing
from ioukit.search.cpu import score_selection
from testing.generators import get_face_options, make_shapes

DEFAULTS = {"iou_threshold": 0.4, "score_threshold": 0.5, "max_detections": 20}
LAYOUTS = {
    "contiguous": lambda x: x,
    "class-major": lambda x: x.mT.contiguous().mT,
    "slice of columns": lambda x: torch.cat([x + 1, x], 2)[..., x.shape[2] :],
    "slice of anchors": lambda x: torch.cat([x + 1, x], 1).mT.contiguous().mT[:, x.shape[1] :],
    "strided": lambda x: torch.stack([x, x + 1], 3)[..., 0],
}


def make_batch(image_count, anchor_count, class_count, has_class_boxes=False):
    """Return boxes and scores on coarse grids, so that both tie. Some scores are not finite."""
    corners = torch.randint(12, (image_count, anchor_count, *[class_count] * has_class_boxes, 2))
    boxes = torch.cat([corners, corners + torch.randint_like(corners, 2, 6)], -1).float()
    scores = (torch.rand(image_count, anchor_count, class_count) ** class_count * 16).round() / 16
    for value in math.nan, math.inf, -math.inf:
        scores[torch.rand_like(scores) < 0.01] = value
    scores[1:2] = 0
    return boxes, scores


def list_expected(
    boxes,
    scores,
    iou_threshold,
    score_threshold,
    max_detections,
    max_candidates=10**6,
    multi_label=True,
    class_agnostic=False,
):
    """Return one image's `(anchor, class)` pairs."""
    iou_limits, score_limits = (np.broadcast_to(x, scores.shape[1]) for x in (iou_threshold, score_threshold))
    values, candidates, kept = scores.double().nan_to_num(-math.inf, math.inf, -math.inf).tolist(), [], []
    for anchor, row in enumerate(values):
        labels = range(len(row)) if multi_label else [row.index(max(row))]
        candidates += [(anchor, label) for label in labels if row[label] > score_limits[label]]
    candidates = sorted(candidates, key=lambda x: -values[x[0]][x[1]])[:max_candidates]
    shapes = torch.stack([boxes[x if boxes.ndim == 3 else x[0]] for x in candidates] or [boxes.new_zeros(4)])
    matrix = box_iou(shapes, shapes).tolist()
    for i, (_, label) in enumerate(candidates):
        if not any(matrix[i][j] > iou_limits[label] for j in kept if class_agnostic or candidates[j][1] == label):
            kept.append(i)
    return [candidates[i] for i in kept[:max_detections]]


def assert_expected(boxes, scores, **options):
    options = DEFAULTS | options
    result = postprocess_detections(boxes, scores, **options)
    for image, count in enumerate(result.counts.tolist()):
        expected = list_expected(boxes[image], scores[image], **options)
        anchors, labels = result.indices[image], result.labels[image]
        padding = [(-1, -1)] * (options["max_detections"] - count)
        assert [*zip(anchors.tolist(), labels.tolist(), strict=True)] == expected + padding
        index = image, anchors[:count], labels[:count]
        assert result.scores[image].tolist() == scores[index].tolist() + [-math.inf] * len(padding)
        assert result.shapes[image].tolist() == boxes[index[: boxes.ndim - 1]].tolist() + [[0] * 4] * len(padding)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("anchor_count", "class_count"), [(1, 1), (150, 1), (1, 70), (70, 3), (33, 67)])
@pytest.mark.parametrize("multi_label", [True, False])
def test_every_memory_layout(backend, layout, anchor_count, class_count, multi_label):
    boxes, scores = make_batch(3, anchor_count, class_count)
    assert_expected(boxes, LAYOUTS[layout](scores), multi_label=multi_label)


OPTIONS = {
    "class-agnostic": {"class_agnostic": True},
    "few candidates": {"max_candidates": 17},
    "few best classes": {"max_candidates": 9, "multi_label": False},
    "thresholds by class": {"iou_threshold": [0.3, 0.7, 0.3], "score_threshold": torch.tensor([0.75, 0.25, 0.5])},
    "best class by class": {"score_threshold": [0.9, 0.125, 0.5], "multi_label": False},
    "no thresholds": {"iou_threshold": 1, "score_threshold": -math.inf, "max_detections": 400},
    "best candidates suffice": {"max_detections": 3},
    "best candidates are too few": {"max_detections": 12, "iou_threshold": 0, "class_agnostic": True},
    "no detections": {"max_detections": 0},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("has_class_boxes", [False, True])
def test_options(backend, options, has_class_boxes):
    boxes, scores = make_batch(3, 100, 3, has_class_boxes)
    assert_expected(boxes, LAYOUTS["class-major"](scores), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_scores_keep_their_dtype(backend, dtype):
    boxes, scores = make_batch(2, 70, 3)
    assert_expected(boxes, scores.to(dtype))
    assert postprocess_detections(boxes, scores.to(dtype), **DEFAULTS).scores.dtype is dtype


def test_threads_and_a_full_buffer_change_nothing(monkeypatch, threads):
    threads(2)
    monkeypatch.setattr(postprocessing, "_MIN_SCORES_PER_THREAD", 1)
    monkeypatch.setattr(score_selection, "_SPARE_CAPACITY", 80)
    with torch.inference_mode():
        assert_expected(*make_batch(7, 100, 3), max_candidates=50)


@pytest.mark.parametrize(("fmt", "kind"), [("cxcywh_rad", "iou"), ("polygon", "diou"), ("polyhedron", "mgiou")])
def test_other_formats_equal_nms(eager, fmt, kind):
    shapes, scores, options = (
        make_shapes(fmt, 2, 30),
        torch.rand(2, 30, 1),
        {"fmt": fmt, "kind": kind} | get_face_options(fmt),
    )
    result = postprocess_detections(shapes, scores, iou_threshold=0.1, score_threshold=0, max_detections=30, **options)
    for image, count in enumerate(result.counts):
        assert (
            result.indices[image, :count].tolist() == nms(shapes[image], scores[image, :, 0], 0.1, **options).tolist()
        )


@pytest.mark.parametrize("size", [(0, 5, 2), (2, 0, 2), (2, 5, 0)])
def test_empty_batches_give_padding(size):
    result = postprocess_detections(np.zeros((*size[:2], 4)), np.zeros(size), **DEFAULTS)
    assert (type(result.shapes), result.shapes.shape, result.counts.tolist()) == (
        np.ndarray,
        (size[0], 20, 4),
        [0] * size[0],
    )


def test_gradients_reach_the_kept_predictions():
    boxes, scores = torch.tensor([[[0.0, 0, 4, 4], [0, 0, 4, 3]]]), torch.tensor([[[0.8], [0.9]]])
    result = postprocess_detections(boxes.requires_grad_(), scores.requires_grad_(), **DEFAULTS)
    (result.shapes.sum() + result.scores.exp().sum()).backward()
    assert (boxes.grad.sum(2).tolist(), (scores.grad != 0).tolist()) == ([[0, 4]], [[[False], [True]]])


@pytest.mark.slow
def test_compiled_and_exported_programs_equal_eager():
    class Head(torch.nn.Module):
        def forward(self, boxes, scores):
            return tuple(postprocess_detections(boxes, scores, **DEFAULTS | {"iou_threshold": [0.3, 0.7, 0.3]}))

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Head(), make_batch(2, 9, 3), dynamic_shapes=(sizes, sizes)).module()
    for program in exported, torch.compile(Head(), fullgraph=True, dynamic=True, backend="aot_eager"):
        for batch in make_batch(3, 50, 3), make_batch(4, 70, 3):
            torch.testing.assert_close(program(*batch), Head()(*batch))


@pytest.mark.parametrize("name", ["class-agnostic", "thresholds by class", "few best classes"])
def test_triton_kernel_across_blocks(triton, monkeypatch, name):
    from ioukit.search.gpu import postprocessing_kernels as kernels

    monkeypatch.setattr(kernels, "SUPPRESS", FormulaKernel(kernels._suppress, warp_count=1))
    boxes, scores = make_batch(2, 60, 3, has_class_boxes=name == "thresholds by class")
    assert_expected(boxes % 4 + torch.tensor([0, 0, 4, 4]), scores.sqrt(), **OPTIONS[name] | {"max_detections": 12})


@pytest.mark.slow
@pytest.mark.parametrize(("fmt", "kind"), [("cxcywh_rad", "n-iou"), ("polyhedron", "mgiou")])
def test_triton_kernel_with_scalars_tables_and_scratch(triton, fmt, kind):
    inputs = make_shapes(fmt, 1, 9), torch.rand(1, 9, 1)
    options = DEFAULTS | {"fmt": fmt, "kind": kind, "iou_threshold": 0.05, "max_detections": 3} | get_face_options(fmt)
    with use_backend("eager"):
        expected = postprocess_detections(*inputs, **options)
    torch.testing.assert_close(postprocess_detections(*inputs, **options), expected)


@pytest.mark.interpreted
def test_gpu_operations_do_not_depend_on_the_batch_and_read_no_value(monkeypatch):
    """Meta tensors have no values, so an operation that would wait for a GPU raises."""
    operations, counts = [], []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.extend([function] * (not function.is_view))
            return function(*args, **kwargs or {})

    monkeypatch.setattr(postprocessing, "select_backend", lambda *_: TRITON)
    monkeypatch.setattr(TritonFunction, "launch", lambda *_: operations.append("kernel"))
    for image_count in 2, 2, 64:  # the first call copies the thresholds to the device
        boxes, scores = (torch.empty(image_count, size, 8400, device="meta").mT for size in (4, 80))
        operations.clear()
        with Recorder():
            postprocess_detections(boxes, scores, **DEFAULTS)
        counts.append(len(operations))
    assert operations.count("kernel") == 1
    assert counts[1] == counts[2] <= 24


@pytest.mark.cuda
def test_cuda_graph_replays_on_new_inputs():
    inputs, graph = [x.cuda() for x in make_batch(3, 700, 3)], torch.cuda.CUDAGraph()
    postprocess_detections(*inputs, **DEFAULTS)
    with torch.cuda.graph(graph):
        result = postprocess_detections(*inputs, **DEFAULTS)
    batch = make_batch(3, 700, 3)
    for static, new in zip(inputs, batch, strict=True):
        static.copy_(new)
    graph.replay()
    torch.testing.assert_close(result, postprocess_detections(*batch, **DEFAULTS), check_device=False)


def test_nms_never_keeps_padding(backend):
    boxes = torch.tensor([[0.0, 0, 1, 1], [0, 0, 1, 1], [5, 5, 6, 6], [0, 0, 0, 0]])
    assert nms(boxes, torch.tensor([-math.inf, -9, -math.inf, -math.inf]), 0.5).tolist() == [1]


@pytest.mark.parametrize(
    ("score_shape", "options", "message"),
    [
        ((2, 3, 5), {}, r"Transpose \(B, C, A\)"),
        ((5, 3), {}, "batch dimension"),
        ((2, 5, 3), {"iou_threshold": 45}, "from -1 to 1"),
        ((2, 5, 3), {"score_threshold": math.nan}, "score_threshold must be from"),
        ((2, 5, 3), {"score_threshold": [0.1, 0.2]}, "each of the 3 classes"),
        ((2, 5, 3), {"iou_threshold": [0.1, 0.2, 0.3], "class_agnostic": True}, "must be one number"),
        ((2, 5, 3), {"max_detections": None}, "max_detections must be an integer"),
    ],
)
def test_invalid_input_raises(score_shape, options, message):
    with pytest.raises(ValueError, match=message):
        postprocess_detections(torch.zeros(2, 5, 4), torch.zeros(score_shape), **DEFAULTS | options)
