"""A contact sheet of a dataset's images with their labels. Requires the `plot` extra."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from ... import convert
from ...datasets import AnnotatedImage, Dataset
from ...datasets.messages import escape_unprintable

_COLUMN_COUNT = 4
_IMAGES_PER_SPLIT = 8
_THUMBNAIL_SIZE = 640, 640
_MAX_NAME_LENGTH = 40


def save_contact_sheet(data: Dataset, path: Path) -> None:
    """Save to `path` evenly spaced images of each split of `data` that have objects."""
    samples = [(split, image) for split in ("train", "val") for image in _sample_images(getattr(data, split))]
    row_count = -(-len(samples) // _COLUMN_COUNT)
    figure = Figure(figsize=(4 * _COLUMN_COUNT, 3.4 * row_count), layout="constrained")
    for index, (split, image) in enumerate(samples, 1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, index)
        axes.set_title(f"{split}: {_format_name(image.path.name)}", fontsize=9, parse_math=False)
        _draw_image(axes, image, data)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the printed table has the names in full
        figure.savefig(path, dpi=110)


def _sample_images(images: Sequence[AnnotatedImage]) -> list[AnnotatedImage]:
    annotated = [image for image in images if len(image.objects["boxes"])]
    return [annotated[index] for index in np.unique(np.linspace(0, len(annotated) - 1, _IMAGES_PER_SPLIT).astype(int))]


def _draw_image(axes: Axes, image: AnnotatedImage, data: Dataset) -> None:
    pixels, (width, height) = image.load_pixels(), image.size
    pixels.thumbnail(_THUMBNAIL_SIZE)
    axes.imshow(pixels, extent=(0, width, height, 0))
    axes.set_axis_off()
    polygons, labels = convert(image.objects["boxes"], data.fmt, "polygon"), image.objects["labels"]
    outlines = PolyCollection(list(polygons), facecolors="none", edgecolors=[f"C{label}" for label in labels])
    axes.add_collection(outlines, autolim=False)
    for label, index in zip(*np.unique(labels, return_index=True), strict=True):  # more names would hide a dense image
        x, y = polygons[index].min(0).clip(0, image.size)
        box = {"facecolor": f"C{label}", "edgecolor": "none", "pad": 1}
        name = _format_name(data.class_names[label])
        axes.text(
            x,
            max(y - height / 100, height / 20),
            name,
            color="white",
            fontsize=7,
            va="bottom",
            bbox=box,
            clip_on=True,
            parse_math=False,
        )


def _format_name(name: str) -> str:
    return escape_unprintable(name)[:_MAX_NAME_LENGTH]
