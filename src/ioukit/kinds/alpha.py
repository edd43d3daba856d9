"""Alpha-IoU: each term of a kind raised to the same power."""

from torch import Tensor

from ..geometry.formats import AXIS_ALIGNED_FAMILIES
from ..geometry.numerics.safe_math import power
from ..geometry.numerics.vectors import sum_components
from ..geometry.shapes.pair import Pair
from .distance import compute_aspect_penalty, compute_diou_penalty
from .kind import Kind, KindFunction
from .options import Positive
from .overlap import compute_giou_penalty


def apply_power_curve(iou: Tensor, *, alpha: Positive = 3) -> Tensor:
    return power(iou, alpha)


def _make_kind(name: str, *penalty_terms: KindFunction) -> Kind:
    def compute_penalty(pair: Pair, *, alpha: Positive = 3, penalty_alpha: Positive = None) -> Tensor:
        """`penalty_alpha=1` raises only the IoU to `alpha`, as the simulation in the N-IoU paper does."""
        exponent = alpha if penalty_alpha is None else penalty_alpha
        return sum_components([power(compute_term(pair), exponent) for compute_term in penalty_terms])

    return Kind(name, AXIS_ALIGNED_FAMILIES, curve=apply_power_curve, penalty=compute_penalty)


KINDS = (
    Kind("alpha-iou", curve=apply_power_curve),
    _make_kind("alpha-giou", compute_giou_penalty),
    _make_kind("alpha-diou", compute_diou_penalty),
    _make_kind("alpha-ciou", compute_diou_penalty, compute_aspect_penalty),
)
