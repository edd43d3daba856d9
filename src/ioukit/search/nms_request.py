"""The arguments of non-maximum suppression, which its implementations share."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .pairwise import PairwiseFormula


class NmsRequest(NamedTuple):
    """Greedy NMS of one list of shapes, which is both the first operand and the second.

    The formula takes a candidate and then a kept shape. In hard NMS, a value above `threshold` suppresses the
    candidate. If `is_soft`, the value multiplies the candidate's score, which must stay above `threshold`.
    """

    pairwise: PairwiseFormula
    operands: Sequence[Tensor]
    scalars: Sequence[float]
    scores: Tensor
    labels: Tensor | None  # int64. Shapes with different labels do not interact
    is_soft: bool
    threshold: float
    max_kept: int
