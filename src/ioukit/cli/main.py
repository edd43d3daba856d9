"""The entry point of the `ioukit` command: argument parsing and exit codes."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from .. import BackendError
from ..utils.optional_imports import add_install_hint
from . import commands


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv[1:]`. An expected error exits with its message."""
    parser = argparse.ArgumentParser(prog="ioukit", description="Every IoU-family loss for PyTorch.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = vars(parser.parse_args(arguments))
    try:
        with add_install_hint():
            options.pop("run")(**options)
    except (OSError, ValueError, ModuleNotFoundError, BackendError) as error:
        sys.exit(f"ioukit: {error}")
    except KeyboardInterrupt:
        sys.exit(130)  # the shell's exit code for SIGINT
