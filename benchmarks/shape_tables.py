"""Tables for polygons, 3-D shapes and collisions. See `benchmarks.report` for the form of a table."""

import json
import subprocess
from functools import partial

import shapely
from mgiou import MGIoU2D

import ioukit
from benchmarks.formatting import IN_OTHER_TABLE, format_loss_name, format_microseconds, format_ratio, format_size
from benchmarks.inputs import FORMATS_3D, get_required_options, make_loss, make_pairs, make_trajectories
from benchmarks.loss_tables import LARGE_COUNT, PAIR_COUNTS, SMALL_COUNT
from benchmarks.peers import LOSS_PEERS, compute_mgiou_collision_loss
from benchmarks.timing import benchmark_interleaved, make_training_step

_SHAPELY_PAIR_COUNT = 2048

# (kind, fmt, pair count) of the times that the tables with peers report.
_TIMED_WITH_PEERS = {(*loss, count) for loss in LOSS_PEERS for count in PAIR_COUNTS} | {("iou", "polygon", LARGE_COUNT)}

_PYTORCH3D_SCRIPT = """
import json, statistics, sys, timeit, torch, pytorch3d
from pytorch3d.ops import box3d_overlap
torch.set_num_threads(1)
a, b = torch.tensor(json.load(sys.stdin))
seconds = statistics.median(timeit.repeat(lambda: box3d_overlap(a, b, eps=1e-2), number=1, repeat=15))
print(pytorch3d.__version__, seconds / len(a) / len(b))
"""


def compare_with_partial_peers(pytorch3d_python=None):
    """Losses against peers that compute less, at 65,536 pairs"""
    yield "Loss", "ioukit (ns per pair)", "Peer", "Peer (ns per pair)", "Speedup"
    yield _compare_with_shapely()
    if pytorch3d_python:
        yield _compare_with_pytorch3d(pytorch3d_python)
    losses = make_loss("mgiou", "polygon"), MGIoU2D(representation="corner", fast_mode=True)
    steps = [make_training_step(loss, *make_pairs(LARGE_COUNT, "polygon")) for loss in losses]
    seconds, peer_seconds = (total / LARGE_COUNT for total in benchmark_interleaved(*steps))
    yield _format_per_pair_row("mgiou", "polygon", seconds, "`MGIoU2D`, valid for parallelograms only", peer_seconds)


def measure_collisions():
    """`collision_loss` of rotated boxes"""
    variants = "`mgiou-` (µs)", "`depth` (µs)", '`reduction="none"` (µs)'
    yield "Agents by steps", "Extent", "Colliding agents", *variants, "`mgiou` package (µs)", "Speedup"
    loss = partial(ioukit.collision_loss, fmt="cxcywh_rad", dim=0)
    losses = [loss, partial(loss, kind="depth"), lambda boxes: loss(boxes, reduction="none").sum()]
    for agent_count, step_count, extent in (64, 80, 200), (64, 80, 50), (64, 80, 10), (8, 5000, 30), (2000, 80, 1000):
        boxes = make_trajectories(agent_count, step_count, extent)
        peer_losses = [compute_mgiou_collision_loss] if agent_count == 64 else []
        times = benchmark_interleaved(*(make_training_step(function, boxes) for function in losses + peer_losses))
        last_cells = [format_ratio(times[-1] / times[0])] if peer_losses else ["", ""]
        colliding_fraction = (loss(boxes, reduction="none") > 0).float().mean()
        labels = format_size(agent_count, step_count), f"{extent:,}", f"{colliding_fraction:.0%}"
        yield *labels, *map(format_microseconds, times), *last_cells


def measure_formats():
    """Polygons, ellipses and 3-D shapes"""
    matrix_title = f"Matrix of {format_size(SMALL_COUNT, SMALL_COUNT)}, no gradient (µs)"
    yield "Loss", *(f"{count:,} pairs (µs)" for count in PAIR_COUNTS), matrix_title
    for fmt in "polygon", "ellipse", *FORMATS_3D:
        for kind in (kind for kind in ioukit.list_kinds(fmt) if kind in ("iou", "giou", "diou", "mgiou", "mgiou+")):
            counts = [count for count in PAIR_COUNTS if (kind, fmt, count) not in _TIMED_WITH_PEERS]
            steps = [make_training_step(make_loss(kind, fmt), *make_pairs(count, fmt)) for count in counts]
            options = get_required_options(kind, fmt)
            compute_matrix = partial(ioukit.pairwise_iou, *make_pairs(SMALL_COUNT, fmt), kind, fmt=fmt, **options)
            *loss_cells, matrix_cell = map(format_microseconds, benchmark_interleaved(*steps, compute_matrix))
            cells = dict.fromkeys(PAIR_COUNTS, IN_OTHER_TABLE) | dict(zip(counts, loss_cells, strict=True))
            yield format_loss_name(kind, fmt), *cells.values(), matrix_cell


def measure_vertex_scaling():
    """Polygon losses by vertex count V: ns per pair, divided by V²"""
    vertex_counts = 3, 8, 9, 32, 128, 1024
    yield "Loss", *(f"{vertex_count:,}" for vertex_count in vertex_counts)
    for kind in "iou", "giou", "mgiou", "mgiou+":
        cells = []
        for vertex_count in vertex_counts:
            pair_count = max(8, 2**19 // vertex_count**2)
            step = make_training_step(make_loss(kind, "polygon"), *make_pairs(pair_count, "polygon", vertex_count))
            (seconds,) = benchmark_interleaved(step)
            cells.append(f"{seconds * 1e9 / pair_count / vertex_count**2:.1f}")
        yield f"`{kind}`", *cells


def _compare_with_shapely():
    operands = make_pairs(LARGE_COUNT, "polygon")
    a, b = (shapely.polygons(operand[:_SHAPELY_PAIR_COUNT].numpy()) for operand in operands)

    def compute_shapely_iou():
        intersection = shapely.area(shapely.intersection(a, b))
        return intersection / (shapely.area(a) + shapely.area(b) - intersection)

    step = make_training_step(make_loss("iou", "polygon"), *operands)
    seconds, peer_seconds = benchmark_interleaved(step, compute_shapely_iou)
    return _format_per_pair_row("iou", "polygon", seconds / LARGE_COUNT, "shapely, no gradient", peer_seconds / len(a))


def _compare_with_pytorch3d(python):
    # PyTorch3D computes only matrices, so both libraries get all pairs of two sets of 16 cuboids. All pairs overlap.
    a, b = make_pairs(16, "cuboid")
    a[:, :3], b[:, :3] = a[:, :3] / 100, b[:, :3] / 100
    a, b = (ioukit.convert(cuboids, "cuboid", "corners3d") / 30 for cuboids in (a, b))
    assert ioukit.pairwise_iou(a, b, fmt="corners3d").all()
    stdin = json.dumps([a.tolist(), b.tolist()])
    version, peer_seconds = subprocess.check_output([python, "-c", _PYTORCH3D_SCRIPT], input=stdin, text=True).split()
    operands = a.repeat_interleave(LARGE_COUNT // 16, 0), b.repeat(LARGE_COUNT // 16, 1, 1)
    (seconds,) = benchmark_interleaved(make_training_step(make_loss("iou", "corners3d"), *operands))
    peer_name = f"PyTorch3D {version}, no gradient"
    return _format_per_pair_row("iou", "corners3d", seconds / LARGE_COUNT, peer_name, float(peer_seconds))


def _format_per_pair_row(kind, fmt, seconds, peer_name, peer_seconds):
    cell = IN_OTHER_TABLE if (kind, fmt) in LOSS_PEERS else f"{seconds * 1e9:,.0f}"
    speedup = format_ratio(peer_seconds / seconds)
    return format_loss_name(kind, fmt), cell, peer_name, f"{peer_seconds * 1e9:,.0f}", speedup
