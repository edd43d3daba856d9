"""Evaluate detections against ground truth by a benchmark's protocol, with the exact IoU."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import Any

from ...evaluation.protocols import PROTOCOLS
from ...lab.common.result import check_range
from ..arguments import add_output_arguments
from ..eval_output import save_report
from ..eval_summary import format_summary, summarize_report
from ..output import check_writable, create_output_directory, format_json
from ..scoring import score_files

_DEFAULT_RESAMPLE_COUNT = 1000


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("labels", type=Path, metavar="LABELS", help="COCO JSON, a directory of labels, an image list or a data.yaml")
    add("detections", type=Path, metavar="DETECTIONS", help="COCO JSON, or a directory of text files")
    add_output_arguments(parser, "write no files")

    add = parser.add_argument_group("metrics").add_argument
    add("--protocol", type=str.lower, choices=PROTOCOLS, help="the benchmark whose rules apply (default: COCO's)")
    add(
        "--iou-thresholds",
        nargs="+",
        action="extend",
        metavar="[CLASS=]IOU",
        help="such as 0.5 0.75, or 0.5 car=0.7 (default: the protocol's)",
    )
    add("--classes", nargs="+", action="extend", metavar="NAME", help="evaluate only these classes")
    add("--kind", default="iou", help="the similarity, with options as in nwd:constant=12.8 (default: %(default)s)")
    add("--recall-points", type=float, metavar="N", help="the recalls that AP samples, or inf for the exact area")
    add(
        "--max-detections",
        type=float,
        metavar="N",
        help="the limit per image and class (for lvis, per image), or inf (default: the protocol's. Without "
        "--protocol, 100 for axis-aligned boxes unless the ground truth exceeds that, otherwise inf)",
    )

    add = parser.add_argument_group("confidence intervals").add_argument
    add(
        "--bootstrap",
        type=int,
        nargs="?",
        const=_DEFAULT_RESAMPLE_COUNT,
        metavar="RESAMPLES",
        help="estimate the 95%% interval of mAP by resampling the images, by default %(const)s times",
    )
    add("--baseline", type=Path, metavar="DETECTIONS", help="other detections, for the interval of the difference")
    add("--seed", type=int, default=0, help="random seed (default: %(default)s)")

    add = parser.add_argument_group("coordinates").add_argument
    add("--fmt", help="the format of a JSON bbox (default: ltwh or cxcywh_rad), or for 3-D boxes box3d or corners3d")
    add("--detection-fmt", metavar="FMT", help="the format of the detections' JSON bbox (default: as for --fmt)")
    add("--columns", nargs="+", metavar="NAME", help="the detections' fields, such as class score cx cy w h")
    add("--normalized", choices=["labels", "detections", "both", "none"], help="which JSON boxes are from 0 to 1")
    add("--image-size", type=float, nargs=2, metavar=("WIDTH", "HEIGHT"), help="the size of all images")
    add("--images", type=Path, metavar="DIRECTORY", help="the images, for their sizes (default: beside LABELS)")
    add("--bounding-boxes", action="store_true", help="evaluate the axis-aligned bounding boxes of rotated boxes")

    add = parser.add_argument_group("images and classes").add_argument
    add("--image-key", choices=["id", "name"], help="what identifies a detection's image")
    add("--class-key", choices=["id", "name", "index"], help="what identifies its class; index is into the sorted ids")
    add("--class-offset", type=int, metavar="N", help="add N to the detections' class ids")
    add("--case-sensitive", action=BooleanOptionalAction, help="whether class names that differ in case are distinct")
    add("--allow-unknown", action="store_true", help="ignore detections of images and classes that LABELS lacks")


def run(
    labels: Path,
    detections: Path,
    out: Path | None,
    pictures: str,
    as_json: bool,
    columns: list[str] | None,
    bootstrap: int | None,
    seed: int,
    **options: Any,
) -> None:
    if out:
        check_writable(out)
    if bootstrap is None and options["baseline"]:
        bootstrap = _DEFAULT_RESAMPLE_COUNT
    if bootstrap is not None:
        check_range("--bootstrap", bootstrap, 2, 1_000_000)
        check_range("--seed", seed, 0, 2**32 - 1)
    column_names = tuple(" ".join(columns).replace(",", " ").split()) if columns else None
    report = score_files(labels, detections, columns=column_names, keeps_rows=out is not None, **options)
    summary = summarize_report(report, bootstrap, seed)
    summary_json = format_json(summary, indent=2)
    has_coco_columns = (
        report.evaluation.protocol == "coco" and report.headline == "map" and not options["iou_thresholds"]
    )
    print(summary_json if as_json else format_summary(report, summary, has_coco_columns), flush=True)
    for note in report.notes:
        print(note, file=sys.stderr)
    if out:
        save_report(report, summary_json, create_output_directory("eval", out), pictures)
        print(f"\nWritten to {out}", file=sys.stderr if as_json else sys.stdout)
