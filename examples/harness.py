"""Argument parsing, a small network and result tables, shared by the example scripts."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import tqdm


def run_script(main: Callable[..., None], description: str | None, **defaults: int) -> None:
    """Parse the command line and call `main`. `description` is the help text.

    `main` receives `data_directory` and each count in `defaults`. The flag for `seed_count` is `--seeds`, and so on.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, help="the dataset's directory, or its parent")
    for name, default in defaults.items():
        flag = f"--{name.removesuffix('_count').replace('_', '-')}s"
        parser.add_argument(flag, dest=name, type=_parse_count, default=default, help="default: %(default)s")
    try:
        main(**vars(parser.parse_args()))
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


def create_mlp(input_size: int, output_size: int) -> nn.Module:
    """Return an MLP with two hidden layers. Its output layer is initialized to zero."""
    output_layer = nn.Linear(128, output_size)
    for parameter in output_layer.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Linear(input_size, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), output_layer)


def print_comparison(
    title: str, names: Iterable[str], run_trial: Callable[[str], dict[str, float]], seed_count: int
) -> None:
    """Print a Markdown table of the metrics of `run_trial(name)` for each of `names`.

    Each cell is the mean and standard deviation over `seed_count` seeds. Every row uses the same seeds.
    """
    results: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for seed, name in tqdm(list(product(range(seed_count), results)), title[:40], delay=1, leave=False):
        torch.manual_seed(seed)
        results[name].append(run_trial(name))
    print(f"\n{title}; mean ± standard deviation over {seed_count} seeds")
    columns = {
        metric: [format_mean_and_std([trial[metric] for trial in trials]) for trials in results.values()]
        for metric in results[name][0]
    }
    print_table(results, columns)


def print_table(names: Iterable[str], columns: dict[str, list[str]]) -> None:
    """Print a Markdown table with a row for each of `names`. `columns` maps each header to its cells."""
    print(f"\n| Loss | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for row in zip(names, *columns.values(), strict=True):
        print(f"| {' | '.join(row)} |", flush=True)


def format_mean_and_std(values: Sequence[float]) -> str:
    mean = statistics.fmean(values)
    decimals = 0 if abs(mean) >= 100 else 1 if abs(mean) >= 10 else 3
    return f"{mean:,.{decimals}f}" + (f" ± {np.std(values, ddof=1):,.{decimals}f}" if len(values) > 1 else "")


def _parse_count(text: str) -> int:
    with suppress(ValueError):
        if int(text) >= 1:
            return int(text)
    raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
