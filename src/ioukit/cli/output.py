"""The arguments and the output that the experiment commands share: text tables, JSON, CSV and plots."""

import csv
import json
import math
import os
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..lab.common.directories import iterate_output_directories
from ..lab.common.result import Result, Summary, Table
from ..utils.optional_imports import get_install_hint

_CSV_CHUNK_ROWS = 10_000  # which are Python objects at one time


def format_table(rows: Sequence[Sequence[str]], left_aligned_count: int = 1) -> str:
    """Return `rows`, header first, as lines of aligned columns with two spaces between them.

    The first `left_aligned_count` columns are left-aligned and the others right-aligned. No line ends in a space.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'<' if index < left_aligned_count else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows)


def run_and_report(
    name: str,
    experiment: Callable[..., Result],
    *,
    modules: Sequence[str],
    out: Path | None,
    pictures: str,
    as_json: bool,
    get_default_directory: Callable[[Any], Path] | None = None,
    group_column: str | None = None,
    **arguments: Any,
) -> None:
    """Run `experiment(**arguments)`, print its summary, and save its summary, tables and plots.

    Args:
        name: The command's name, which names a new output directory.
        experiment: Returns the result.
        modules: Modules or `.py` files to import first.
        out: The output directory. The default is `get_default_directory(result)`, or else a new directory.
        pictures: The file format of the plots, or `"none"`.
        as_json: Whether to print the summary as JSON, and everything else to stderr.
        get_default_directory: Returns the output directory that a result has already chosen.
        group_column: For a summary with several groups of metrics per kind, the header of the groups' keys.
    """
    check_writable(out or Path())
    has_plots = can_plot(pictures)
    with redirect_stdout(sys.stderr):  # a user's module may print
        for module in modules:
            _import_user_module(module)
        result = experiment(**arguments)
    summary, log_stream = result.summary(), sys.stderr if as_json else sys.stdout
    summary_json = format_json(summary, indent=1)
    print(result.describe() + "\n", file=log_stream)
    print(summary_json if as_json else _format_summary(summary, group_column), flush=True)
    output_directory = create_output_directory(
        name, out or (get_default_directory(result) if get_default_directory else None)
    )
    save_summary(output_directory, summary_json, result.tables())
    if has_plots:
        from ..lab.plots import save_pictures

        save_pictures(result, output_directory, pictures)
    print(f"\nWritten to {output_directory}", file=log_stream)


def format_json(content: Any, indent: int) -> str:
    """Return `content` as JSON, with null for NaN and infinity."""
    return json.dumps(_replace_nonfinite(content), indent=indent)


def save_summary(output_directory: Path, summary_json: str, tables: Mapping[str, Table]) -> None:
    """Write `summary.json`, and each of `tables` as a CSV file that is named after its key."""
    (output_directory / "summary.json").write_text(summary_json + "\n", "utf-8")
    for stem, table in tables.items():
        _write_csv(output_directory / f"{stem}.csv", table)


def can_plot(pictures: str) -> bool:
    """Return whether to save plots for the value `pictures` of `--pictures`. Prints why if Matplotlib is missing."""
    if pictures != "none" and find_spec("matplotlib") is None:
        print(f"Skipping the plots: {get_install_hint('matplotlib')}", file=sys.stderr)
        return False
    return pictures != "none"


def check_writable(directory: Path) -> None:
    ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise ValueError(f"cannot write to {directory}: {ancestor} is not a writable directory")


def create_output_directory(name: str, out: Path | None) -> Path:
    """Return `out`, or else a new directory for the command `name`. Concurrent commands never get the same one."""
    if out:
        out.mkdir(parents=True, exist_ok=True)
        return out
    candidates = iterate_output_directories(name)
    while True:
        with suppress(FileExistsError):
            (directory := next(candidates)).mkdir()
            return directory


def _import_user_module(module: str) -> None:
    sys.path.append(str(Path(module).parent.absolute()))  # the file's directory, or the current one for a module name
    try:
        runpy.run_path(module) if module.endswith(".py") else import_module(module)
    except (ImportError, SyntaxError, TypeError) as error:
        raise ValueError(f"cannot import {module!r}: {error}") from None


def _replace_nonfinite(value: Any) -> Any:
    """Return `value` with None for NaN and infinity, which JSON cannot represent."""
    if isinstance(value, Mapping):
        return {key: _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_nonfinite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_csv(path: Path, table: Table) -> None:
    columns = [np.asarray(column) for column in table.values()]
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escape_csv_cell, table))
        for start in range(0, max(map(len, columns)), _CSV_CHUNK_ROWS):
            chunks = (column[start : start + _CSV_CHUNK_ROWS] for column in columns)
            cells = (map(_escape_csv_cell, x.tolist()) if x.dtype.kind in "OU" else x.tolist() for x in chunks)
            writer.writerows(zip(*cells, strict=True))


def _escape_csv_cell(cell: Any) -> Any:
    """Prevent a spreadsheet from evaluating `cell` as a formula. A name of a kind, class or image is arbitrary text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _format_summary(summary: Summary, group_column: str | None) -> str:
    """Return a table with a row per kind, or per kind and group. Lists, such as a sweep, are omitted."""
    rows: list[dict[str, Any]] = []
    for kind, entry in summary.items():
        if group_column:
            rows += [{"kind": kind, group_column: group, **metrics} for group, metrics in entry.items()]
        else:
            rows.append({"kind": kind} | {key: value for key, value in entry.items() if not isinstance(value, list)})
    cells = [[_format_cell(column, value) for column, value in row.items()] for row in rows]
    return format_table([list(rows[0]), *cells], left_aligned_count=2 if group_column else 1)


def _format_cell(column: str, value: Any) -> str:
    if column == "options":
        return ", ".join(f"{name}={option}" for name, option in value.items())
    if isinstance(value, Mapping):  # a metric's statistics over seeds
        mean = "-" if math.isnan(value["mean"]) else f"{value['mean']:.1f}"
        return mean if math.isnan(value["spread"]) else f"{mean} ± {value['spread']:.1f}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)
