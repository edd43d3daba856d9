"""The sparse similarity matrix of detections against ground truth."""

from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..frontend.config import get_call_config
from ..frontend.culling import find_pairs_above
from ..search.sparse_pairs import Groups, Pairs
from ..utils.sorting import Indices
from .objects import split_by_vertex_count
from .settings import ROUNDING_DECIMALS


class ShapePair(NamedTuple):
    """The shapes of all detections and of all targets, in the format `fmt`."""

    detections: NDArray[Any]
    targets: NDArray[Any]
    fmt: str

    def find_overlaps(
        self, rows: Groups, columns: Groups, threshold: float, kind: str = "iou", options: Mapping[str, Any] = {}
    ) -> Pairs:
        """Return the pairs within the groups of `rows` and `columns` whose similarity reaches `threshold`."""
        if not (len(rows.ids) and len(columns.ids)):
            return Pairs.concatenate([])
        config, parts = get_call_config(kind, self.fmt, options), []
        for row_part, column_part in product(
            _split_shapes(self.detections, rows), _split_shapes(self.targets, columns)
        ):
            (a, row_groups, row_indices), (b, column_groups, column_indices) = row_part, column_part
            # The reader has validated the targets, with the tolerance of their original dtype.
            i, j, values = find_pairs_above(
                config, a, b, threshold - 10.0**-ROUNDING_DECIMALS / 2, row_groups, column_groups, checks_targets=False
            )
            i, j = (x if indices is None else indices[x] for x, indices in ((i, row_indices), (j, column_indices)))
            parts.append(Pairs(i, j, values.round(ROUNDING_DECIMALS)))
        pairs = Pairs.concatenate(parts)
        if np.isnan(pairs.values).any():
            raise ValueError(f"the kind {kind!r} gives NaN for a detection and a target that are both finite")
        return pairs


def _split_shapes(shapes: NDArray[Any], groups: Groups) -> list[tuple[torch.Tensor, Groups, Indices | None]]:
    """Return rectangular parts of `shapes`, each with its share of `groups` and its indices, or None for all."""
    if shapes.dtype != object:
        return [(torch.from_numpy(shapes), groups, None)]
    parts: list[tuple[torch.Tensor, Groups, Indices | None]] = []
    for mask, part in split_by_vertex_count(shapes):
        indices, ids = groups.select(mask)
        parts.append((torch.from_numpy(part), Groups((mask.cumsum() - 1)[indices], ids), np.flatnonzero(mask)))
    return parts
