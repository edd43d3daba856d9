"""The experiments of the N-IoU and MGIoU papers, for any kind. `ioukit.lab.plots` plots their results."""

from ...datasets.pairs_csv import read_pairs
from .correlation import correlate
from .fitting import fit
from .landscapes import curves
from .simulation import simulate

__all__ = ["correlate", "curves", "fit", "read_pairs", "simulate"]
