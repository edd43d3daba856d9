"""Tables of exported models in ONNX Runtime. See `benchmarks.report` for the form of a table.

`python -m benchmarks.onnx_tables` writes them into docs/onnx.md.
"""

from functools import partial

import torch
import torchvision

import ioukit
from benchmarks.formatting import format_microseconds, format_size
from benchmarks.postprocessing_tables import SCENES, make_raw_output, postprocess_output
from benchmarks.report import write_report
from benchmarks.run import describe_environment
from benchmarks.timing import benchmark_interleaved
from testing.generators import make_scattered_shapes
from testing.onnx_models import OnnxModel

SHAPE_COUNT = 1000


def compare_exported_functions():
    """Functions on 1,000 scattered shapes"""
    yield "Call", "Format", "ONNX Runtime (µs)", "ioukit in PyTorch (µs)", "torchvision in ONNX Runtime (µs)"
    torch.manual_seed(0)
    scores = torch.rand(SHAPE_COUNT)
    for fmt in "xyxy", "cxcywh_rad", "box3d":
        a, b = make_scattered_shapes(fmt, 2, SHAPE_COUNT, offset_range=15 if fmt == "box3d" else 40)
        matrix_name = f"`pairwise_iou`, {format_size(SHAPE_COUNT, SHAPE_COUNT)}"
        calls = {
            "`iou`": (ioukit.iou, None, (a, b)),
            matrix_name: (ioukit.pairwise_iou, torchvision.ops.box_iou, (a, b)),
            "`nms`": (partial(ioukit.nms, threshold=0.3), partial(torchvision.ops.nms, iou_threshold=0.3), (a, scores)),
        }
        for name, (function, peer, inputs) in calls.items():
            function = partial(function, fmt=fmt)
            models = [OnnxModel(function, *inputs), function]
            models += [OnnxModel(peer, *inputs)] if peer and fmt == "xyxy" else []
            times = benchmark_interleaved(*(partial(model, *inputs) for model in models), rounds=5)
            yield name, f"`{fmt}`", *map(format_microseconds, times), *[""] * (3 - len(times))


def compare_exported_postprocessing():
    """`postprocess_detections` of one image with 8,400 anchors and 80 classes"""
    yield "Boxes", "Objects", "Score threshold", "ONNX Runtime (µs)", "ioukit in PyTorch (µs)"
    for is_rotated in False, True:
        for object_count, threshold in SCENES[0], SCENES[1], SCENES[3]:
            output = make_raw_output(1, object_count, is_rotated)
            function = partial(postprocess_output, score_threshold=threshold, is_rotated=is_rotated)
            models = OnnxModel(function, output, dynamic_rank=0), function
            times = benchmark_interleaved(*(partial(model, output) for model in models), rounds=5)
            name = "Rotated" if is_rotated else "Axis-aligned"
            yield name, str(object_count), str(threshold), *map(format_microseconds, times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    environment = describe_environment("cpu", ["onnxruntime", "torchvision"])
    write_report(environment, [compare_exported_functions, compare_exported_postprocessing], "onnx.md", "onnx")
