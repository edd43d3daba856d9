"""Plot each loss and its gradient against the IoU, and heatmaps of the loss over position, size and angle."""

from argparse import ArgumentParser
from typing import Any

from ...lab.experiments import curves
from ..arguments import add_shared_arguments
from ..output import run_and_report


def add_arguments(parser: ArgumentParser) -> None:
    add_shared_arguments(parser, "the N-IoU family, IoU, Dice, Alpha-IoU and RIoU")
    parser.add_argument("--fmt", help="format of the shapes (default: the simplest that supports each kind and plot)")


def run(seed: int, **arguments: Any) -> None:
    run_and_report("curves", curves, **arguments)  # deterministic, so `seed` is unused
