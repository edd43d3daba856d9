"""Tables of batched post-processing. See `benchmarks.report` for the form of a table."""

from functools import partial

import torch

import ioukit
from benchmarks.formatting import COMPARISON_HEADER, format_comparison, format_microseconds, format_ratio
from benchmarks.timing import benchmark_interleaved, run_with_threads

CLASS_COUNT, ANCHOR_COUNT, MAX_DETECTIONS, IOU_THRESHOLD = 80, 8400, 300, 0.7
SCENES = (7, 0.25), (7, 0.001), (300, 0.25), (300, 0.001)  # objects per image, and the score threshold


def make_raw_output(image_count, object_count, is_rotated):
    """Return a YOLO head's `(B, 4 + C, A)` output in `cxcywh`, with a last row of angles if `is_rotated`.

    About seven anchors find each object with a high score. With few objects, many more have low scores of any class.
    """
    generator, size = torch.Generator().manual_seed(0), (image_count, ANCHOR_COUNT)
    objects = torch.rand(image_count, object_count, 5, generator=generator)
    objects *= torch.tensor([640, 640, *[300 if object_count < 100 else 56] * 2, 3.14])
    objects[..., 2:4] += 8
    sources = torch.randint(object_count, size, generator=generator)
    boxes = objects.take_along_dim(sources[..., None], 1)
    is_confident = torch.rand(size, generator=generator) < 7.2 * object_count / ANCHOR_COUNT
    noise = torch.randn(*size, 5, generator=generator) * torch.where(is_confident, 0.04, 0.15)[..., None]
    boxes += noise * torch.cat([boxes[..., 2:4].tile(2), torch.ones(*size, 1)], 2)
    is_weak = torch.rand(*size, CLASS_COUNT, generator=generator) < 1550 / ANCHOR_COUNT / CLASS_COUNT
    scores = torch.rand(*size, CLASS_COUNT, generator=generator) * torch.where(is_weak, 0.05, 0.0009)
    confidence = is_confident * (0.25 + 0.75 * torch.rand(size, generator=generator))
    scores.scatter_reduce_(2, sources[..., None] % CLASS_COUNT, confidence[..., None], "amax")
    return torch.cat([boxes[..., :4], scores, boxes[..., 4 : 4 + is_rotated]], 2).mT.contiguous()


def postprocess_output(output, score_threshold, is_rotated):
    boxes = torch.cat([output[:, :4], output[:, -1:]], 1) if is_rotated else output[:, :4]
    return ioukit.postprocess_detections(
        boxes.mT,
        output[:, 4 : 4 + CLASS_COUNT].mT,
        fmt="cxcywh_rad" if is_rotated else "cxcywh",
        iou_threshold=IOU_THRESHOLD,
        score_threshold=score_threshold,
        max_detections=MAX_DETECTIONS,
    )


def compare_postprocessing(device="cpu"):
    """`postprocess_detections` of 8,400 anchors and 80 classes. Ultralytics' rotated NMS is approximate"""
    from ultralytics.utils.nms import non_max_suppression

    yield "Boxes", "Images", "Objects per image", "Candidates per image", *COMPARISON_HEADER
    for is_rotated in False, True:
        options = {"multi_label": True, "max_det": MAX_DETECTIONS, "nc": CLASS_COUNT, "rotated": is_rotated}
        for image_count, (object_count, threshold) in (1, SCENES[0]), *((16, scene) for scene in SCENES):
            output = make_raw_output(image_count, object_count, is_rotated).to(device)
            peer = partial(non_max_suppression, output, threshold, IOU_THRESHOLD, **options)
            times = benchmark_interleaved(partial(postprocess_output, output, threshold, is_rotated), peer, rounds=7)
            candidate_count = (output[:, 4 : 4 + CLASS_COUNT] > threshold).sum() // image_count
            cells = "Rotated" if is_rotated else "Axis-aligned", str(image_count), str(object_count)
            yield *cells, f"{candidate_count:,}", *format_comparison(times[0], "Ultralytics", times[1])


def measure_postprocessing_threads():
    """`postprocess_detections` of 16 images on two threads"""
    yield "Boxes", "One thread (µs)", "Two threads (µs)", "Speedup"
    for is_rotated in False, True:
        call = partial(postprocess_output, make_raw_output(16, 7, is_rotated), 0.001, is_rotated)
        times = benchmark_interleaved(*(partial(run_with_threads, count, call) for count in (1, 2)))
        name = "Rotated" if is_rotated else "Axis-aligned"
        yield name, *map(format_microseconds, times), format_ratio(times[0] / times[1])
