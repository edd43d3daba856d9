"""Measure each kind's correlation with the exact IoU: scatter plots and rank correlations."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from ...lab.experiments import correlate, read_pairs
from ..arguments import add_shared_arguments
from ..output import run_and_report


def add_arguments(parser: ArgumentParser) -> None:
    add_shared_arguments(parser, "every kind without a required option")
    parser.add_argument("--fmt", help="format of the pairs (default: every format that has an exact IoU)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--count", type=int, default=2000, help="random pairs per format (default: %(default)s)")
    source.add_argument(
        "--pairs", type=Path, metavar="FILE", help="CSV file with a prediction and its target on each line, in --fmt"
    )


def run(pairs: Path | None, fmt: str | None, **arguments: Any) -> None:
    if pairs and not fmt:
        raise ValueError("--pairs requires --fmt, such as xyxy, cxcywh_rad or polygon: it cannot be inferred")
    shape_pairs = read_pairs(pairs, fmt) if pairs and fmt else None
    run_and_report("correlate", correlate, group_column="fmt", pairs=shape_pairs, fmt=fmt, **arguments)
