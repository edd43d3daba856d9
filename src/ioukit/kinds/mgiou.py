"""Marginalized GIoU (MGIoU): the mean 1-D GIoU of the projections on both shapes' normals."""

import torch
from torch import Tensor

from ..geometry.formats import FAMILIES, Format
from ..geometry.numerics.safe_math import saturating
from ..geometry.shapes.polygon import PolygonPair
from ..geometry.shapes.projection import ProjectionPair
from .kind import CutoffDistance, Kind, OptionValues
from .options import NonNegative

_MAX_AREA = 1e30  # so that a float32 sum over the batch does not overflow


def compute_mgiou_plus(pair: PolygonPair, *, convexity: NonNegative = 0.3, published: bool = False) -> Tensor:
    """Return MGIoU minus a penalty for a concave prediction, weighted by `convexity`.

    The `published` penalty is an area in the input's units. It takes the smaller side for each edge separately, so it
    is 0 for some non-convex polygons.
    """
    left_sums, right_sums, edge_count = pair.concavity_terms
    if published:
        mean_sum = torch.minimum(left_sums, right_sums).sum(0) / edge_count.clamp(min=1)
        concavity = (mean_sum / pair.unit / pair.unit).clamp(max=_MAX_AREA)
    else:
        concavity = saturating(torch.minimum(left_sums.sum(0), right_sums.sum(0)), edge_count * pair.polygon_areas[1])
    similarity: Tensor = pair.mgiou - 2 * convexity * concavity
    return similarity


def _get_mgiou_cutoff(threshold: float, fmt: Format, options: OptionValues) -> CutoffDistance | None:
    """With orthogonal normals, MGIoU is largest if the whole offset lies along one. Other normals give no bound."""
    if not fmt.has_orthogonal_normals:
        return None
    fraction = (1 - threshold) * fmt.dimensions / 2  # distance / (distance + both radii)
    return CutoffDistance(fraction / (1 - fraction)) if fraction < 1 else None


def _get_loss_weight(pair: ProjectionPair) -> float:
    return 0.5  # maps an MGIoU in [-1, 1] to a loss in [0, 1]


KINDS = (
    Kind(
        "mgiou",
        FAMILIES,
        similarity=lambda pair: pair.mgiou,
        weight=_get_loss_weight,
        float32_formats=("polygon", "corners3d"),
        get_cutoff=_get_mgiou_cutoff,
    ),
    Kind("mgiou+", ("polygon",), similarity=compute_mgiou_plus, weight=_get_loss_weight, float32_formats=("polygon",)),
)
