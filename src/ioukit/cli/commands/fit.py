"""Regress one shape to a target, or separate colliding shapes: snapshots, convergence curves and an animation."""

from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from ...lab.experiments import fit
from ...lab.experiments.fitting import SCENES
from ...lab.experiments.updates import UPDATES
from ..arguments import add_shared_arguments
from ..output import run_and_report


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_shared_arguments(parser, "depends on --scene")
    add(
        "--scene",
        choices=SCENES,
        help="the N-IoU paper's box pair; MGIoU on every format; MGIoU+ on a self-intersecting polygon; or MGIoU- on "
        "colliding shapes (default: pair, unless --kinds or --fmt require another)",
    )
    add("--fmt", help="a single format to run (default: depends on --scene)")
    add("--start", type=_parse_coordinates, help="coordinates of a custom initial shape, as in --start=-1,0,2,1")
    add("--target", type=_parse_coordinates, help="coordinates of the target of --start")
    add("--steps", type=int, default=200, help="number of steps (default: %(default)s)")
    add("--update", choices=UPDATES, default="gradient", help="update rule of the scene pair (default: %(default)s)")


def run(start: list[float] | None, target: list[float] | None, **arguments: Any) -> None:
    if (start is None) != (target is None):
        raise ValueError("pass both --start and --target, or neither")
    run_and_report("fit", fit, pair=None if start is None else (start, target), **arguments)


def _parse_coordinates(text: str) -> list[float]:
    try:
        return [float(number) for number in text.replace(",", " ").split()]
    except ValueError:
        raise ArgumentTypeError(f"expected comma-separated numbers; got {text!r}") from None
