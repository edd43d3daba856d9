"""Perturb ground-truth boxes, and regress them back with several losses."""

from argparse import ArgumentParser
from importlib.util import find_spec
from itertools import compress
from pathlib import Path

from ...lab.demo import STEP_COUNT, create_default_scene, fit_boxes, read_ground_truth
from ...utils.optional_imports import get_install_hint

# Each row is printed when its loss finishes, so the column widths are fixed.
_ROW_TEMPLATE = "{:<19}{:<12}{:>10}{:>11}{:>9}{:>9}  {}"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", type=Path, metavar="PATH", help="ground truth, as for eval (default: a built-in scene)")
    add("--fmt", help="format of each bbox (default: ltwh for four numbers, cxcywh_rad for five)")
    add("--picture", type=Path, default="ioukit-demo.png", metavar="FILE", help="plot file (default: %(default)s)")


def run(labels: Path | None, fmt: str | None, picture: Path) -> None:
    boxes, image_ids, fmt, notes = read_ground_truth(labels, fmt) if labels else create_default_scene()
    has_area = (boxes[:, 2:4] > 0).all(1)
    if not has_area.any():
        raise ValueError(f"{labels}: read as {fmt}, no box has a positive area")
    skipped = "" if has_area.all() else f" ({int((~has_area).sum())} with zero area skipped)"
    source = f"{labels}, read as {fmt}" if labels else "a built-in scene"
    print(f"{int(has_area.sum()):,} boxes{skipped} from {source}; {STEP_COUNT} steps of Adam", *notes, "", sep="\n")
    print(_ROW_TEMPLATE.format("Loss", "Format", "Start IoU", "Final IoU", "Min IoU", "Time", "Backend"), flush=True)
    results = []
    for result in fit_boxes(boxes[has_area]):
        ious = (f"{iou:.5f}" for iou in (result.mean_ious[0], result.mean_ious[-1], result.min_iou))
        duration = f"{result.seconds:.2f} s"
        print(_ROW_TEMPLATE.format(result.name, result.fmt, *ious, duration, result.backend), flush=True)
        results.append(result)
    if find_spec("matplotlib") is None:
        print(f"\nSkipping the plot: {get_install_hint('matplotlib')}")
        return
    from ...lab.plots.demo import save_plot

    save_plot(results, list(compress(image_ids, has_area.tolist())), picture)
    print(f"\nPlot: {picture}")
