"""Draws the README's images: a pair of each shape family, and a chart of the speedups in the benchmark tables."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib import rc_context
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

import ioukit
from ioukit.lab.common.random_shapes import get_format_options
from ioukit.lab.plots.outlines import compute_outlines
from ioukit.lab.plots.style import COLORS

DOCS = Path(__file__).parent
TABLES_PAGE = DOCS / "benchmark-tables.md"
BLUE, ORANGE = COLORS[:2]
STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "ioukit"}  # text elements and reproducible ids
TIMES = "\N{MULTIPLICATION SIGN}"

# The name of each bar, and the leading cells of its table row.
LOSS_ROWS = {
    "CIoU, 256 pairs": "`ciou` | 256",
    "CIoU": "`ciou` | 65,536",
    "ProbIoU, OBB": "`probiou`, rotated | 65,536",
    "MGIoU, OBB, 256 pairs": "`mgiou`, rotated | 256",
    "MGIoU, OBB": "`mgiou`, rotated | 65,536",
    "MGIoU, cuboids": "`mgiou`, `corners3d` | 65,536",
    "Exact IoU, quadrilaterals": "`iou`, quadrilaterals",
    "Exact IoU, cuboids": "`iou`, `corners3d`",
}
DETECTION_ROWS = {
    "IoU matrix, axis-aligned": f"`iou`, axis-aligned | 1,000 {TIMES} 1,000",
    "IoU matrix, OBB": f"`iou`, rotated | 1,000 {TIMES} 1,000",
    "NMS, scattered": "Scattered, axis-aligned | 10,000",
    "NMS, crowded": "Crowded, axis-aligned | 10,000",
    "NMS, crowded, OBB": "Crowded, rotated | 10,000",
}
# The title of each panel, the benchmark suite that measures it, and its rows.
PANELS = {
    "Losses, forward and backward, 65,536 pairs unless noted": ("losses", LOSS_ROWS),
    f"Matrices of 1,000 {TIMES} 1,000 and NMS of 10,000 boxes": ("detection", DETECTION_ROWS),
}

PYRAMID = torch.tensor([[-2.0, -2, 0], [2, -2, 0], [2, 2, 0], [-2, 2, 0], *[[0, 0, 4]] * 4])
EXAMPLE_PAIRS = {
    "xyxy": ([0, 0, 4, 3], [1, 0.8, 5.2, 3.6]),
    "cxcywh_rad": ([0, 0, 5, 2.2, 0.6], [0.4, -0.1, 4.6, 2.4, -0.1]),
    "polygon": ([[0, 0], [4, 0], [4.5, 3], [2.2, 1.8], [0.4, 3.6]], [[1, -0.6], [5, 0.8], [3.6, 3.6], [0.8, 2.2]]),
    "ellipse": ([0, 0, 5, 2.6, 0.6], [0.6, -0.2, 4.6, 3, -0.2]),
    "box3d": ([0, 0, 0, 4.5, 2, 1.6, 0], [0.6, 0.2, 0.3, 4.5, 2, 1.8, -0.3]),
    "cuboid": ([0, 0, 0, 3, 2, 2, 1, 0, 0, 0], [0.5, 0, 0.3, 3, 2, 2, 1, 0.15, -0.2, 0.1]),
    "ellipsoid": ([0, 0, 0, 5, 3, 3, 1, 0, 0, 0], [0.8, 0, 0.4, 5, 3, 2.5, 1, 0, -0.3, 0.1]),
    "polyhedron": (PYRAMID.tolist(), (PYRAMID * 0.85 + torch.tensor([1.2, 0, 0.6])).tolist()),
}


class Bar(NamedTuple):
    name: str
    speedup: str  # as formatted in the table
    peer: str

    @property
    def value(self):
        return float(self.speedup.removesuffix(TIMES).replace(",", ""))

    @property
    def label(self):
        return f"{self.speedup} {self.peer}"


def read_section(suite):
    """Return the generated Markdown of the benchmark suite named `suite`."""
    pattern = f"<!-- begin {suite} -->(.*)<!-- end {suite} -->"
    return re.search(pattern, TABLES_PAGE.read_text("utf-8"), re.DOTALL)[1]


def read_bar(suite, name, leading_cells):
    """Return the bar `name`, from the first row of `suite` that starts with `leading_cells` and has a peer.

    If the row has several peers, the bar shows the speedup over the fastest.
    """
    for table in re.findall(r"(?:^\|.*\n)+", read_section(suite), re.MULTILINE):
        header, _, *rows = table.splitlines()
        for row in (row for row in rows if row.startswith(f"| {leading_cells} |")):
            cells = dict(zip(split_cells(header), split_cells(row), strict=True))
            if cells.keys() >= {"Peer", "Speedup"}:
                return Bar(name, cells["Speedup"], cells["Peer"])
            prefix = "Speedup over "
            if bars := [Bar(name, cells[key], key.removeprefix(prefix)) for key in cells if key.startswith(prefix)]:
                return min(bars, key=lambda bar: bar.value)
    raise SystemExit(f"the {suite} section of {TABLES_PAGE.name} has no speedup for the row {leading_cells!r}")


def split_cells(row):
    return row.replace("`", "")[2:-2].split(" | ")


def read_panels():
    """Return the bars of each panel of the chart, by title."""
    return {title: [read_bar(suite, *row) for row in rows.items()] for title, (suite, rows) in PANELS.items()}


def draw_speedups(panels):
    """Return a figure with one horizontal bar chart for each of `panels`."""
    (processor,) = re.findall(r"^Measured on ([^,]+)", read_section("losses"), re.MULTILINE)
    figure = Figure(figsize=(6, 4.1), layout="constrained")
    subplots = figure.subplots(len(panels), sharex=True, height_ratios=[len(bars) for bars in panels.values()])
    for axes, (title, bars) in zip(subplots, panels.items(), strict=True):
        axes.barh([bar.name for bar in bars], [bar.value - 1 for bar in bars], 0.7, left=1, color=BLUE)
        for index, bar in enumerate(bars):
            is_label_inside = bar.value > 150  # a longer bar leaves no space beside it
            style = {"ha": "right", "color": "white", "xytext": (-4, 0)} if is_label_inside else {"xytext": (4, 0)}
            axes.annotate(bar.label, (bar.value, index), textcoords="offset points", va="center_baseline", **style)
        axes.set(xscale="log", xlim=(1, 1500), ylim=(len(bars) - 0.4, -0.6))
        axes.set_title(title, loc="left", size=9, weight="bold")
        axes.set_xticks([1, 10, 100, 1000], ["1", "10", "100", "1,000"])
        axes.tick_params(which="both", length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Speedup over the peer (log scale). One thread of {processor}", size=9)
    return figure


def draw_shapes():
    """Return a figure with one subplot for each of `EXAMPLE_PAIRS`."""
    figure = Figure(figsize=(5.4, 2.8), layout="constrained")
    for axes, (fmt, pair) in zip(figure.subplots(2, 4).flat, EXAMPLE_PAIRS.items(), strict=True):
        shapes = [torch.tensor(shape, dtype=torch.float64) for shape in pair]
        for shape, color in zip(shapes, (BLUE, ORANGE), strict=True):
            outlines = compute_outlines(shape, fmt).numpy()
            alpha = 0.25 if len(outlines) == 1 else 0.09
            axes.add_collection(PolyCollection(outlines, facecolor=(color, alpha), edgecolor=color, joinstyle="round"))
        kind = "IoU" if "iou" in ioukit.list_kinds(fmt) else "MGIoU"
        value = ioukit.iou(*shapes, kind, fmt=fmt, **get_format_options(fmt))
        axes.set_title(f"{fmt}\n{kind} {value:.2f}", size=9)
        axes.set_aspect("equal", "datalim")
        axes.autoscale()
        axes.set_axis_off()
    return figure


def update_alt_text(panels):
    """Write the bars of `panels` into the alt text of the README's chart."""
    alt_text = ". ".join(f"{bar.name}: {bar.label}" for bars in panels.values() for bar in bars)
    readme = DOCS.parent / "README.md"
    image = f"![Speedup over peers. {alt_text}](docs/ratios.svg)"
    readme.write_text(re.sub(r"!\[.*\]\(docs/ratios.svg\)", image, readme.read_text("utf-8")), "utf-8")


def main():
    panels = read_panels()
    with rc_context(STYLE), ioukit.backend("eager"):
        for name, figure in {"ratios": draw_speedups(panels), "overview": draw_shapes()}.items():
            figure.savefig(DOCS / f"{name}.svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    update_alt_text(panels)


if __name__ == "__main__":
    main()
