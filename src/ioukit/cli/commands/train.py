"""Compare losses on your dataset by training one detector with each. Repeat the command to resume it."""

from argparse import ArgumentParser
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from ...datasets.dataset import read_raw_dataset
from ...lab.common.loss_spec import parse_options
from ..arguments import add_dataset_arguments, add_shared_arguments
from ..output import run_and_report

_DEFAULT_KINDS = "stock,giou,n-giou,mgiou"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_list = partial(add, nargs="+", action="extend", default=[])
    add("model", metavar="MODEL", help="such as yolo11n.pt, ssdlite320_mobilenet_v3_large or facebook/detr-resnet-50")
    add_dataset_arguments(parser)
    add_shared_arguments(parser, f"{_DEFAULT_KINDS}; stock is the framework's default loss", has_seed=False)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    add("--epochs", type=int, default=30, help="default: %(default)s")
    add("--batch", type=int, default=8, help="the total batch size over all devices (default: %(default)s)")
    add("--image-size", type=int, metavar="PIXELS", help="the length of the longer side (default: the model's)")
    add("--device", help="such as cpu, mps, 0, or 0,1 for two GPUs (default: a GPU if there is one)")
    add_list("--set", dest="settings", metavar="NAME=VALUE", help="framework settings, such as optimizer=SGD lr0=0.01")


def run(dataset: Path, kinds: str | None, settings: list[str], out: Path | None, **arguments: Any) -> None:
    from ...lab.training.comparison import run_comparison
    from ...lab.training.runs import TrainingConfig

    def pop_arguments(*names: str) -> dict[str, Any]:
        return {name: arguments.pop(name) for name in names}

    config = TrainingConfig(**pop_arguments("model", "epochs", "batch", "image_size"), settings=parse_options(settings))
    data = read_raw_dataset(dataset, **pop_arguments("train", "val", "fmt"))
    experiment = partial(
        run_comparison, config, settings, data, arguments.pop("classes"), kinds or _DEFAULT_KINDS, output_directory=out
    )
    run_and_report("train", experiment, out=out, get_default_directory=attrgetter("output_directory"), **arguments)
