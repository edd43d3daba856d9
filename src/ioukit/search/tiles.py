"""Tiles of a pairwise matrix, on which the searches run where no native kernels exist. A tile is one launch."""

from collections.abc import Sequence

from torch import Tensor

from ..runtime.dispatch import evaluate
from .pairwise import PairwiseFormula

CPU_TILE_SIZE, GPU_TILE_SIZE = 512, 4096  # the side of a square tile


def get_tile_size(operand: Tensor) -> int:
    return CPU_TILE_SIZE if operand.is_cpu else GPU_TILE_SIZE


class TileEvaluator:
    """Evaluates `pairwise` on any two lists of shapes. `operands[2:]` are tables that all pairs share."""

    def __init__(self, pairwise: PairwiseFormula, operands: Sequence[Tensor], scalars: Sequence[float]) -> None:
        self.formula, self.dim = pairwise.formula, pairwise.shape_dim
        self._tables, self._scalars = operands[2:], scalars[: self.formula.scalar_count]
        self.tile_size = get_tile_size(operands[0])

    def compute_matrix(self, rows: Tensor, columns: Tensor) -> Tensor:
        operands = rows.unsqueeze(self.dim), columns.unsqueeze(self.dim - 1), *self._tables
        return evaluate(self.formula, operands, self._scalars)
