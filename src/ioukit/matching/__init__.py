"""One-to-one assignment of predictions to ground truth."""

from .greedy import greedy_match
from .optimal import optimal_match

__all__ = ["greedy_match", "optimal_match"]
