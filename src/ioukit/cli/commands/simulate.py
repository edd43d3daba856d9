"""Run the N-IoU paper's box regression simulation: 343 cases from each of K starting points."""

from argparse import ArgumentParser
from typing import Any

from ...lab.experiments import simulate
from ...lab.experiments.updates import UPDATES
from ..arguments import add_shared_arguments
from ..output import run_and_report


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_shared_arguments(parser, "IoU, GIoU, DIoU, CIoU, Alpha-CIoU and N-CIoU; or kinds that support --fmt")
    add("--points", type=int, default=10, metavar="K", help="number of starting points (default: %(default)s)")
    add("--fmt", default="cxcywh", help="format, such as cxcywh_rad, box3d or cuboid (default: %(default)s)")
    add(
        "--update",
        choices=UPDATES,
        default="gradient",
        help="the true gradient, or the hand-derived update that reproduces the paper's results (default: %(default)s)",
    )
    add(
        "--sweep-points",
        type=int,
        default=10,
        metavar="K",
        help="number of starting points in the sweep of n; 0 skips the sweep (default: %(default)s)",
    )


def run(**arguments: Any) -> None:
    run_and_report("simulate", simulate, **arguments)
