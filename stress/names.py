"""Names of classes, files and kinds appear as literal text in tables, JSON, CSV files and plots."""

import csv
import io
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import matplotlib

import ioukit
from ioukit.cli.main import main
from testing.fixtures.annotation_files import SQUARE, TextDirectory, save_annotations

from .harness import CheckResult

# Each is special syntax for a spreadsheet, Matplotlib, XML, a format string or a terminal.
_NAMES = ["=1+1", "+a", "-a", "@a", r"$\oops$", r"\$a$", "_a", "<b>&--", "{0}%s", '"a";b', "\u732b", "a\x1b[2j", "a\nb"]


def run_checks(short: bool) -> Iterator[CheckResult]:
    yield _check_names("classes and images", _find_mangled_class_names, [*_NAMES, "a\u202eb", "0"])
    yield _check_names("files", _find_mangled_file_names, [*_NAMES, "\udcff"])
    commands = ["correlate --fmt xyxy --count 9", "curves", "fit --steps 2", "simulate --points 1 --sweep-points 0"]
    for command in commands[: 1 if short else None]:
        with ioukit.backend("eager"):
            yield _check_names(f"kinds in {command.split()[0]}", partial(_find_mangled_kind_names, command), _NAMES)


def _check_names(subject: str, find_mangled_names: Callable[[list[str]], list[str]], names: list[str]) -> CheckResult:
    mangled = find_mangled_names(names)
    return CheckResult(subject, f"{len(names)} names, {len(mangled)} mangled {mangled or ''}".strip(), not mangled)


def _find_mangled_class_names(names: list[str]) -> list[str]:
    """Return those of `names` that the table or the JSON of `ioukit eval` does not show."""
    entries = [{"image_id": name, "category_id": name, "bbox": [0, 0, 1, 1], "score": 1} for name in names]
    arguments = "eval", save_annotations("labels", entries), save_annotations("results", entries)
    table = _run_command(*arguments)
    json_names = [entry["name"] for entry in json.loads(_run_command(*arguments, "--json"))["classes"]]
    return [name for name in names if name not in json_names or not _contains_name(table, name)]


def _find_mangled_file_names(names: list[str]) -> list[str]:
    """Return those of `names` that the error for an invalid file of that name does not show."""
    mangled = []
    for index, name in enumerate(names):
        directory = save_annotations(f"directory {index}", TextDirectory({f"{name}.txt": f"{SQUARE} ship 0.9"}))
        if not _contains_name(_run_command("eval", directory, directory), name):
            mangled.append(name)
    return mangled


def _find_mangled_kind_names(command: str, names: list[str]) -> list[str]:
    """Return those of `names` that the table, the CSV files or the plots of `command` do not show as literal text."""
    kinds = []
    for name in names:
        try:
            ioukit.register_kind(name, curve=lambda iou: iou)
            kinds.append(name)
        except ValueError:  # expected for a name that cannot be displayed
            assert not name.isprintable()
    output_directory = Path(command.split()[0])
    options = f"--kinds={','.join(kinds)}", "--pictures=svg", f"--out={output_directory}"
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        table = _run_command(*command.split(), *options)
    csv_texts = (path.read_text("utf-8") for path in output_directory.glob("*.csv"))
    cells = {cell for text in csv_texts for row in csv.reader(io.StringIO(text)) for cell in row}
    svg_roots = (ElementTree.parse(path).getroot() for path in output_directory.glob("*.svg"))
    plot_texts = {text.lower() for root in svg_roots for text in root.itertext()}

    def is_intact(name: str) -> bool:
        is_formula = name.startswith(tuple("=+-@"))
        if is_formula and any(cell.startswith(name) for cell in cells):  # a spreadsheet would evaluate it
            return False
        return _contains_name(table, name) and name in plot_texts and (f"'{name}" if is_formula else name) in cells

    return [name for name in kinds if not is_intact(name)]


def _run_command(*arguments: str) -> str:
    """Return the standard output of `ioukit` with `arguments`, or its error message if it exits."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()):
        try:
            main(arguments)
        except SystemExit as error:
            return str(error)
    return stdout.getvalue()


def _contains_name(text: str, name: str) -> bool:
    """Return whether `text` contains `name`, escaped if it has characters that a terminal would interpret."""
    return (name if name.isprintable() else repr(name)[1:-1]) in text
