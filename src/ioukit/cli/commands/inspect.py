"""Show a dataset as `ioukit train` reads it: its splits, its objects by class, and sample images with their labels."""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np

from ...datasets import Dataset, load_dataset
from ...datasets.messages import escape_unprintable
from ..arguments import add_dataset_arguments, add_output_arguments
from ..output import can_plot, check_writable, create_output_directory, format_table


def add_arguments(parser: ArgumentParser) -> None:
    add_dataset_arguments(parser)
    add_output_arguments(parser)


def run(dataset: Path, out: Path | None, pictures: str, as_json: bool, **options: Any) -> None:
    has_plot = can_plot(pictures)
    if has_plot:
        check_writable(out or Path())
    data = load_dataset(dataset, **options)
    summary = _summarize_dataset(data)
    print(json.dumps(summary, indent=2) if as_json else _format_summary(summary), flush=True)
    if has_plot:
        from ...lab.plots.dataset import save_contact_sheet

        path = create_output_directory("inspect", out) / f"labels.{pictures}"
        save_contact_sheet(data, path)
        print(f"\nPlot: {path}", file=sys.stderr if as_json else sys.stdout)


def _summarize_dataset(data: Dataset) -> dict[str, Any]:
    splits = {}
    for split, images in ("train", data.train), ("val", data.val):
        labels = np.concatenate([image.objects["labels"] for image in images])
        class_counts = dict(
            zip(data.class_names, np.bincount(labels, minlength=len(data.class_names)).tolist(), strict=True)
        )
        splits[split] = {"images": len(images), "objects": len(labels), "objects_by_class": class_counts}
    return {"fmt": data.fmt, "classes": data.class_names, "notes": data.notes, "splits": splits}


def _format_summary(summary: dict[str, Any]) -> str:
    splits = summary["splits"].values()
    rows = [["Class", *summary["splits"]]]
    for name in summary["classes"]:
        rows.append([escape_unprintable(name), *(f"{split['objects_by_class'][name]:,}" for split in splits)])
    for title, key in ("All objects", "objects"), ("Images", "images"):
        rows.append([title, *(f"{split[key]:,}" for split in splits)])
    return "\n\n".join(filter(None, [f"Boxes in {summary['fmt']}", format_table(rows), "\n".join(summary["notes"])]))
