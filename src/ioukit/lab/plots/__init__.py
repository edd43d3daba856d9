"""Plots of the experiments' results. Requires the `plot` extra."""

from pathlib import Path

from ...utils.optional_imports import add_install_hint

with add_install_hint():
    from matplotlib.figure import Figure

from ..common.result import Result, track_progress
from ..experiments.correlation import Correlation
from ..experiments.fitting import Fit
from ..experiments.landscapes import Curves
from ..experiments.simulation import Simulation
from ..training.results import Comparison
from . import correlation, fitting, landscapes, simulation, training
from .style import use_paper_style

__all__ = ["draw", "save_pictures"]


@use_paper_style()
def draw(result: Result) -> dict[str, Figure]:
    """Return the Matplotlib figures of an experiment's `result`, by name."""
    match result:
        case Curves():
            return landscapes.draw_figures(result)
        case Fit():
            return fitting.draw_figures(result)
        case Simulation():
            return simulation.draw_figures(result)
        case Correlation():
            return correlation.draw_figures(result)
        case Comparison():
            return training.draw_figures(result)
    raise TypeError(f"result must be the result of an experiment; got {type(result).__name__}")


@use_paper_style()
def save_pictures(result: Result, folder: str | Path, suffix: str = "png") -> None:
    """Save each figure of `result` as `NAME.SUFFIX` in the directory `folder`, and `animation.gif` for a `fit`."""
    output_directory = Path(folder)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, figure in track_progress(draw(result).items(), "plots"):
        figure.savefig(output_directory / f"{name}.{suffix}")
    if isinstance(result, Fit):
        fitting.save_animation(result, output_directory / "animation.gif")
