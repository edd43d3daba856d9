"""A matrix of all pairs, and the CPU's choice between a dense, a transposed and a culled launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..compiler.formula import Components, Formula, ItemShape
from ..runtime.backend import Backend, LaunchRequest, SelfLaunchingFormula
from ..runtime.cpu.huge_pages import advise_huge_pages
from .cpu.culling import CulledPairwiseLauncher
from .pairwise import PairwiseFormula

_MIN_WORK_FOR_CULLING = 100_000  # pairs times the widths of their two shapes, which approximates their cost
_MIN_ROW_LENGTH = 16  # a shorter row would not fill a kernel's vector lanes


@dataclass(frozen=True, eq=False)
class MatrixFormula(SelfLaunchingFormula):
    """`dense` on operands `(..., N, 1, *item)` and `(..., 1, M, *item)`. The CPU runs `pairwise` in its place."""

    dense: Formula
    pairwise: PairwiseFormula

    def __call__(self, operands: Sequence[Components], scalars: Components) -> Components:
        return self.dense(operands, scalars)

    @property
    def name(self) -> str:
        return self.dense.name

    @property
    def key(self) -> str:
        return self.dense.key

    @property
    def item_shapes(self) -> tuple[ItemShape, ...]:
        return self.dense.item_shapes

    @property
    def scalar_count(self) -> int:
        return self.dense.scalar_count

    @property
    def is_compilable(self) -> bool:
        return self.dense.is_compilable

    @cached_property
    def _shape_dim(self) -> int:
        return self.pairwise.shape_dim  # cached, since a small matrix takes only microseconds

    def launch(self, backend: Backend, request: LaunchRequest) -> list[Tensor]:
        pairwise, (a, b, *tables) = self.pairwise, request.operands
        dim = self._shape_dim
        row_count, column_count = a.shape[dim - 1], b.shape[dim]
        if pairwise.bounds and a.numel() and b.numel() * math.prod(a.shape[dim - 1 :]) >= _MIN_WORK_FOR_CULLING:
            launcher = CulledPairwiseLauncher(pairwise, a.squeeze(dim), b.squeeze(dim - 1), request.scalars)
            return launcher.compute_gradients(request) if request.needs_grad else [launcher.compute_values()]
        if column_count >= _MIN_ROW_LENGTH or row_count < _MIN_ROW_LENGTH * column_count:
            return backend.launch(LaunchRequest(pairwise.formula, *request[1:]))

        # A tall matrix is computed transposed, so that the vector lanes run along its long side.
        operands = [a.transpose(dim - 1, dim), b.transpose(dim - 1, dim), *tables]
        grad_output = None if request.grad_output is None else request.grad_output.mT
        outputs = backend.launch(request._replace(formula=pairwise.formula, operands=operands, grad_output=grad_output))
        if request.needs_grad:
            return [gradient.transpose(dim - 1, dim) for gradient in outputs]
        values = advise_huge_pages(outputs[0].new_empty(*outputs[0].shape[:-2], row_count, column_count))
        values.mT.copy_(outputs[0])  # three times as fast as a copy from `outputs[0].mT`
        return [values]
