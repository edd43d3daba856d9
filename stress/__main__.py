"""python -m stress [--short] [--seed N] [--only SUITE]"""

import os
import random
import sys
from argparse import ArgumentParser
from contextlib import chdir
from functools import partial
from tempfile import TemporaryDirectory
from types import ModuleType

import torch

from . import cache, growth, kinds, limits, names, overlaps, readers, threads, training
from .harness import CheckResult, ForkedCall, ProcessError

# A suite is a module whose `run(short)` yields the results of its checks. Its docstring is printed as a heading.
SUITES = {
    module.__name__.removeprefix("stress."): module
    for module in (overlaps, kinds, training, threads, cache, growth, limits, readers, names)
}


def main() -> None:
    parser = ArgumentParser(prog="python -m stress", description="Prints one line per check. Fails if any does.")
    parser.add_argument("--short", action="store_true", help="run a small subset of each suite")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--only", choices=SUITES, action="append", help="run only this suite; may be repeated")
    options = parser.parse_args()
    torch.set_num_threads(1)
    failed_suites = [name for name in options.only or SUITES if not run_suite(name, options.short, options.seed)]
    sys.exit(f"Failed with seed {options.seed}: {', '.join(failed_suites)}" if failed_suites else 0)


def run_suite(name: str, short: bool, seed: int) -> bool:
    """Run the suite `name` with `seed`, and return whether all its checks passed. `short` selects a subset of them.

    Each suite has its own process and temporary working directory, so its results do not depend on the other suites.
    """
    print(f"\n{name}: {SUITES[name].__doc__}", flush=True)
    start_seconds = _get_child_cpu_seconds()
    with TemporaryDirectory() as directory, chdir(directory):
        try:
            passed = ForkedCall(partial(_run_seeded, SUITES[name], short, seed)).get_result()
        except ProcessError as error:
            _print_result(CheckResult(name, str(error), False))
            passed = False
    print(f"      {_get_child_cpu_seconds() - start_seconds:.0f} s of CPU time", flush=True)
    return passed


def _run_seeded(suite: ModuleType, short: bool, seed: int) -> bool:
    torch.manual_seed(seed)
    random.seed(seed)
    outcomes = []
    for result in suite.run_checks(short):
        _print_result(result)
        outcomes.append(result.passed)
    return min(outcomes)  # unlike `all`, raises if the suite ran no check


def _print_result(result: CheckResult) -> None:
    print(f"{'ok' if result.passed else 'FAIL':6}{result.name}: {result.details}", flush=True)


def _get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


if __name__ == "__main__":
    main()
