"""Arguments that several commands share."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path


def add_shared_arguments(parser: ArgumentParser, default_kinds: str, has_seed: bool = True) -> None:
    """Add the experiment commands' arguments to `parser`, with `--seed` if `has_seed`. `default_kinds` is help text."""
    add = parser.add_argument
    add("--kinds", help=f"comma-separated kinds, with options as in n-ciou:n=5 (default: {default_kinds})")
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers custom kinds; may be repeated",
    )
    if has_seed:
        add("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    add_output_arguments(parser)


def add_output_arguments(parser: ArgumentParser, default_output: str = "a new one in the current directory") -> None:
    add = parser.add_argument
    add("--out", type=Path, metavar="DIRECTORY", help=f"output directory (default: {default_output})")
    add("--pictures", choices=["png", "pdf", "svg", "none"], default="png", help="plot format (default: %(default)s)")
    add("--json", dest="as_json", action="store_true", help="print only the JSON summary to stdout")


def add_dataset_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `load_dataset` to `parser`."""
    add, add_list = parser.add_argument, partial(parser.add_argument, nargs="+", action="extend", default=[])
    add(
        "dataset",
        type=Path,
        metavar="DATASET",
        help="a COCO, YOLO, VOC, DOTA, KITTI or ICDAR directory, or a data.yaml",
    )
    add_list("--train", metavar="SPLIT", help="training splits, as names or paths in DATASET (default: train)")
    add_list("--val", metavar="SPLIT", help="validation splits, as names or paths in DATASET (default: val)")
    add_list("--classes", metavar="NAME", help="keep only these classes")
    add("--fmt", help="the format of a JSON bbox (default: ltwh for four numbers, cxcywh_rad for five)")
