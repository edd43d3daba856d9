"""Tables for each call variant, from one pair to three million. See `benchmarks.report` for the form of a table."""

import math
from functools import partial

import powerboxes
import torch
from torchvision import ops

import ioukit
from benchmarks.formatting import IN_OTHER_TABLE, format_loss_name, format_microseconds, format_ratio
from benchmarks.inputs import (
    STATEFUL_KINDS,
    get_required_options,
    make_detections,
    make_loss,
    make_pairs,
    make_trajectories,
)
from benchmarks.peers import CIOU_PEERS, compute_mgiou_collision_loss, compute_ultralytics_ciou_losses
from benchmarks.timing import benchmark_interleaved, find_fastest_peer, make_training_step

COUNTS = 1, 100, 10_001, 3_000_000
_MEDIUM_COUNT = COUNTS[2]
_COUNT_TITLES = [f"{count:,}" for count in COUNTS]
_FAMILY_FORMATS = "xyxy", "cxcywh_rad", "polygon", "ellipse", "box3d", "cuboid", "ellipsoid", "polyhedron"
_FORMATS = *_FAMILY_FORMATS, "ltwh", "cxcywh", "cxcywh_deg", "cxcywh_deg_ccw", "corners3d"
_NMS_LABEL = "`nms`, scattered"


def compare_variants():
    """CIoU by call variant and pair count: µs (speedup over the same call of Ultralytics)"""
    yield "Variant", *_COUNT_TITLES
    columns = [dict(_compare_variants_at(count)) for count in COUNTS]
    for variant in columns[0]:
        yield variant, *(column[variant] for column in columns)


def compare_functions():
    """Other functions by input size: µs (speedup over the fastest peer)"""
    yield "Function", *_COUNT_TITLES
    columns = [dict(_compare_functions_at(count)) for count in COUNTS]
    for label in columns[0]:
        yield label, *(column[label] for column in columns)


def measure_formats():
    """Call variants by format: time relative to plain `iou_loss`, maximum over the pair counts"""
    for index, fmt in enumerate(_FORMATS):
        kind = "iou" if "iou" in ioukit.list_kinds(fmt) else "mgiou"
        max_ratios = {}
        for count in COUNTS:
            variants = _generate_ioukit_variants(kind, fmt, *make_pairs(count, fmt))
            times = {variant: _time_calls(count, call)[0] for variant, call in variants}
            baseline = times.pop("`iou_loss`")
            max_ratios = {variant: max(max_ratios.get(variant, 0), time / baseline) for variant, time in times.items()}
        if index == 0:
            yield "Loss", *max_ratios
        yield f"`{kind}`, `{fmt}`", *(f"{ratio:.1f}" for ratio in max_ratios.values())


def measure_kinds():
    """Every kind and shape family, in µs: the loss by pair count, and other functions at 10,001 pairs or shapes"""
    yield "Kind", *_COUNT_TITLES, "`iou`", "`pairwise_iou`", "`nms`"
    for fmt in _FAMILY_FORMATS:
        operands = {count: make_pairs(count, fmt) for count in COUNTS}
        a, b = operands[_MEDIUM_COUNT]
        for kind in ioukit.list_kinds(fmt):
            options = {"kind": kind, "fmt": fmt, **get_required_options(kind, fmt)}
            calls = [
                partial(ioukit.iou, a, b, **options),
                partial(ioukit.pairwise_iou, a[:73], b[:137], **options),  # 73 * 137 = 10,001
                partial(ioukit.nms, a, torch.rand(len(a)), 0.5, max_kept=300, **options),
            ]
            if kind == "ciou":  # `compare_variants` times its loss and `iou`
                cells, calls = [IN_OTHER_TABLE] * (len(COUNTS) + 1), calls[1:]
            else:
                steps = (make_training_step(make_loss(kind, fmt), *operands[count]) for count in COUNTS)
                cells = [format_microseconds(seconds) for (seconds,) in map(_time_calls, COUNTS, steps)]
            cells += [""] * 3 if kind in STATEFUL_KINDS else map(format_microseconds, _time_calls(len(a), *calls))
            yield format_loss_name(kind, fmt), *cells


def measure_dataset_losses(data_directory):
    """Losses on real detections and ground truth: µs (time relative to as many generated pairs)"""
    from examples import real_data

    yield "Dataset", "Pairs", "`iou`", "`diou`", "`mgiou`"
    for dataset_name, (pairs, fmt) in real_data.read_available_pairs(data_directory, real_data.PAIR_DATASETS).items():
        pred, target = pairs.float().transpose(0, 1).contiguous()
        cells = []
        for kind in "iou", "diou", "mgiou":
            step = make_training_step(make_loss(kind, fmt), pred, target)
            generated_step = make_training_step(make_loss(kind, fmt), *make_pairs(len(pred), fmt))
            seconds, generated_seconds = benchmark_interleaved(step, generated_step)
            cells.append(f"{format_microseconds(seconds)} ({format_ratio(seconds / generated_seconds)})")
        yield dataset_name, f"{len(pred):,}", *cells


def _compare_variants_at(count):
    """Yield the name and the cell of each CIoU call variant at `count` pairs."""

    def compare_calls(call, peer_call):
        seconds, peer_seconds = _time_calls(count, call, peer_call)
        return f"{format_microseconds(seconds)} ({format_ratio(peer_seconds / seconds)})"

    variants = _generate_ioukit_variants("ciou", "xyxy", *make_pairs(count))
    peer_variants = _generate_ultralytics_variants(*make_pairs(count))
    for (variant, call), (_, peer_call) in zip(variants, peer_variants, strict=True):
        yield variant, compare_calls(call, peer_call)
    losses = make_loss("ciou"), CIOU_PEERS["Ultralytics"]
    compiled_losses = (torch.compile(loss, fullgraph=True, dynamic=count > 1) for loss in losses)
    steps = (make_training_step(loss, *make_pairs(count)) for loss in compiled_losses)
    yield "Both under `torch.compile`", compare_calls(*steps)


def _generate_variants(loss, unreduced_loss, module, similarity, pred, target):
    """Yield the name and the call of each variant, lazily, since each holds hundreds of MB at the largest size."""
    weight = torch.rand(len(pred))
    is_valid = weight < 0.5
    strided_target = torch.cat([target, target], -1)[..., : target.shape[-1]]
    yield "`iou_loss`", make_training_step(loss, pred, target)
    yield "`IoULoss`", make_training_step(module, pred, target)
    yield "Scaled loss", make_training_step(lambda pred, target: 7.5 * loss(pred, target), pred, target)
    yield '`"sum"`', make_training_step(partial(loss, reduction="sum"), pred, target)
    yield '`"none"`', make_training_step(lambda pred, target: unreduced_loss(pred, target).sum(), pred, target)
    yield "`weight`", make_training_step(partial(loss, weight=weight), pred, target)
    padded_target = (target.movedim(0, -1) * is_valid).movedim(-1, 0).contiguous()
    yield "50% padding with weight 0", make_training_step(partial(loss, weight=weight * is_valid), pred, padded_target)
    yield "Both gradients", make_training_step(loss, pred, target.clone().requires_grad_())
    yield "Broadcast target", make_training_step(loss, pred, target[0])
    yield "Non-contiguous target", make_training_step(loss, pred, strided_target)
    yield "float64", make_training_step(loss, pred.double(), target.double())
    yield "float16", make_training_step(loss, pred.half(), target.half())
    yield "`iou`", partial(similarity, pred, target)
    yield "`iou`, NumPy", partial(similarity, pred.numpy(), target.numpy())


def _generate_ioukit_variants(kind, fmt, pred, target):
    options = {"kind": kind, "fmt": fmt, **get_required_options(kind, fmt)}
    loss, similarity = partial(ioukit.iou_loss, **options), partial(ioukit.iou, **options)
    unreduced_loss = partial(loss, reduction="none")
    return _generate_variants(loss, unreduced_loss, ioukit.IoULoss(**options), similarity, pred, target)


def _generate_ultralytics_variants(pred, target):
    def compute_loss(pred, target, weight=None, reduction="mean"):
        losses = compute_ultralytics_ciou_losses(pred, target)
        return getattr(losses if weight is None else losses * weight, reduction)()

    def compute_from_arrays(pred, target):
        return compute_ultralytics_ciou_losses(torch.as_tensor(pred), torch.as_tensor(target))

    unreduced_loss = compute_ultralytics_ciou_losses
    return _generate_variants(compute_loss, unreduced_loss, compute_loss, compute_from_arrays, pred, target)


def _compare_functions_at(count):
    """Yield the label and the cell of each function at `count` pairs or shapes."""
    for generate_cases in _generate_pairwise_cases, _generate_per_shape_cases:
        for label, call, peers in generate_cases(count):
            seconds, *peer_times = _time_calls(count, call, *peers.values())
            cell = IN_OTHER_TABLE if (label, count) == (_NMS_LABEL, _MEDIUM_COUNT) else format_microseconds(seconds)
            if peers:
                peer_name, peer_seconds = find_fastest_peer(peers, peer_times)
                cell += f" ({format_ratio(peer_seconds / seconds)} {peer_name})"
            yield label, cell


def _generate_pairwise_cases(pair_count):
    """Yield the label, ioukit's call and the peers' calls of each function that computes about `pair_count` pairs."""
    from ultralytics.utils import metrics

    shape_count = math.isqrt(pair_count)
    a, b = make_pairs(shape_count)
    peers = {
        "torchvision": partial(ops.box_iou, a, b),
        "Ultralytics": partial(metrics.box_iou, a, b),
        "powerboxes": partial(powerboxes.iou_distance, a.numpy(), b.numpy()),
    }
    yield "`pairwise_iou`", partial(ioukit.pairwise_iou, a, b), peers
    peers = {"Ultralytics": _make_sum_step(metrics.box_iou, a, b)}
    yield "`pairwise_iou`, with gradient", _make_sum_step(ioukit.pairwise_iou, a, b), peers

    a, b = make_pairs(shape_count, "cxcywh_deg")
    peers = {"powerboxes": partial(powerboxes.rotated_iou_distance, a.double().numpy(), b.double().numpy())}
    yield "`pairwise_iou`, rotated", partial(ioukit.pairwise_iou, a, b, fmt="cxcywh_deg"), peers

    boxes = make_trajectories(max(shape_count, 2), 1, 6 * shape_count)
    peers = {"`mgiou`": make_training_step(compute_mgiou_collision_loss, boxes)} if pair_count < 10**6 else {}
    yield "`collision_loss`", make_training_step(partial(ioukit.collision_loss, fmt="cxcywh_rad", dim=0), boxes), peers


def _generate_per_shape_cases(count):
    """Yield the label, ioukit's call and the peers' calls of NMS and of each conversion of `count` shapes."""
    from ultralytics.utils import ops as ultralytics_ops

    boxes, scores = make_detections(count, "scattered", "xyxy")
    peers = {"torchvision": partial(ops.nms, boxes, scores, 0.5)} if count < 10**6 else {}
    yield _NMS_LABEL, partial(ioukit.nms, boxes, scores, 0.5), peers

    convert = partial(ioukit.convert, source="xyxy", target="cxcywh")
    peer_functions = {
        "torchvision": partial(ops.box_convert, in_fmt="xyxy", out_fmt="cxcywh"),
        "Ultralytics": ultralytics_ops.xyxy2xywh,
    }
    peers = {name: partial(function, boxes) for name, function in peer_functions.items()}
    yield "`convert`, axis-aligned", partial(convert, boxes), peers
    peers = {name: _make_sum_step(function, boxes) for name, function in peer_functions.items()}
    yield "`convert`, axis-aligned, with gradient", _make_sum_step(convert, boxes), peers
    peers = {
        "Ultralytics": partial(ultralytics_ops.xyxy2xywh, boxes.numpy()),
        "powerboxes": partial(powerboxes.box_convert, boxes.numpy(), "xyxy", "cxcywh"),
    }
    yield "`convert`, axis-aligned, NumPy", partial(convert, boxes.numpy()), peers

    rotated_boxes, _ = make_pairs(count, "cxcywh_rad")
    peers = {
        "torchvision": partial(ops.box_convert, rotated_boxes, "cxcywhr", "xyxyxyxy"),
        "Ultralytics": partial(ultralytics_ops.xywhr2xyxyxyxy, rotated_boxes),
    }
    yield "`convert`, rotated to polygon", partial(ioukit.convert, rotated_boxes, "cxcywh_rad", "polygon"), peers
    polygons, _ = make_pairs(count, "polygon")
    peers = {"Ultralytics": partial(ultralytics_ops.xyxyxyxy2xywhr, polygons.flatten(1))} if count < 10**6 else {}
    yield "`convert`, polygon to rotated", partial(ioukit.convert, polygons, "polygon", "cxcywh_rad"), peers


def _make_sum_step(function, *operands):
    return make_training_step(lambda *operands: function(*operands).sum(), *operands)


def _time_calls(count, *calls):
    return benchmark_interleaved(*calls, rounds=3 if count > 10**6 else 5)
