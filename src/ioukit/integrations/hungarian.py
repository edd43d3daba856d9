"""The matching of the DETR family: all decoder layers and images in one call, each image with only its own targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import optimal_match

type Matches = list[tuple[Tensor, Tensor]]  # for each image, the matched queries in ascending order and their targets

_EPSILON = 1e-8  # inside the logarithms of the focal cost


@dataclass(frozen=True)
class QueryMatcher:
    """Minimizes `class_gain * class cost + l1_gain * L1 distance - similarity_gain * similarity`."""

    class_gain: float
    l1_gain: float
    similarity_gain: float
    focal: tuple[float, float] | None  # alpha and gamma of the focal class cost, or None for the softmax cost
    similarity: dict[str, Any]  # the kind, the format and the options

    @torch.no_grad()
    def match_layers(
        self, logits: Sequence[Tensor], boxes: Sequence[Tensor], labels: Sequence[Tensor], targets: Sequence[Tensor]
    ) -> list[Matches]:
        """Match each layer's `logits` `(B, Q, C)` and `boxes` `(B, Q, 4)` to each image's `labels` and `targets`."""
        dtype, counts = torch.promote_types(boxes[0].dtype, torch.float32), [len(x) for x in targets]
        pred, target = torch.stack(list(boxes)).to(dtype), pad_sequence(list(targets), batch_first=True).to(dtype)
        label_indices = pad_sequence(list(labels), batch_first=True).long()

        # The costs are `(L, B, G, Q)`, so that the long dimension is the contiguous one.
        cost = torch.stack([self._select_scores(x.to(dtype), label_indices) for x in logits])
        cost = self._compute_class_cost(cost).mul_(self.class_gain)
        for pred_column, target_column in zip(pred.movedim(-1, 0).contiguous(), target.unbind(-1), strict=True):
            cost.add_((pred_column[:, :, None] - target_column[..., None]).abs_(), alpha=self.l1_gain)
        cost.nan_to_num_(nan=torch.finfo(dtype).max)  # after an overflow, the gradient scaler must get to skip the step

        mask = np.arange(target.shape[1]) < np.array(counts)[:, None]
        matches = optimal_match(pred, target, mask=mask, cost=cost.mT, gain=self.similarity_gain, **self.similarity)
        # Each image has min(Q, G) matches, so sorting extracts them without another synchronization.
        queries = (matches < 0).argsort(dim=-1, stable=True)[..., : target.shape[1]]
        return [
            [(x[:count], y[:count]) for x, y, count in zip(*layer, counts, strict=True)]
            for layer in zip(queries, matches.gather(-1, queries), strict=True)
        ]

    def _select_scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each query's probability `(B, G, Q)` of each of the `labels` `(B, G)`."""
        scores = logits if self.focal else logits.softmax(-1)
        selected = scores.mT.gather(1, labels[..., None].expand(-1, -1, logits.shape[1]))
        return selected.sigmoid_() if self.focal else selected

    def _compute_class_cost(self, scores: Tensor) -> Tensor:
        if self.focal is None:
            return scores.neg_()
        (alpha, gamma), complement = self.focal, 1 - scores
        negative = (complement + _EPSILON).log_().mul_(scores**gamma).mul_(1 - alpha)
        return negative.sub_(scores.add_(_EPSILON).log_().mul_(complement.pow_(gamma)), alpha=alpha)
