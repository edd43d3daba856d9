"""Replaces the Hungarian matcher of transformers' criteria."""

from itertools import chain
from typing import Any

from torch import Tensor

from ..hungarian import Matches, QueryMatcher
from ..verification import are_results_close, make_query_scene

_DEFAULT_FOCAL = 0.25, 2.0  # constants in Deformable DETR's matcher


def match_in_advance(similarity: dict[str, Any], criterion: Any, arguments: tuple[Any, ...]) -> None:
    """Forward pre-hook of `criterion` that matches all its layers at once, and makes its matcher look them up."""
    outputs, targets = arguments
    layers = [outputs, *outputs.get("auxiliary_outputs", ())]
    matches = match_layers(criterion.matcher, similarity, layers, targets)
    matches_by_id = dict(zip(map(id, _select(layers, "pred_boxes")), matches, strict=True))
    criterion.matcher.forward = lambda layer, _: matches_by_id[id(layer["pred_boxes"])]


def match_layers(original: Any, similarity: dict[str, Any], layers: list[Any], targets: list[Any]) -> list[Matches]:
    """Return what the matcher `original` would return for each of `layers`, with `similarity` in place of GIoU."""
    focal = _DEFAULT_FOCAL if type(original).__name__.startswith("Deformable") else None
    if getattr(original, "use_focal_loss", False):
        focal = original.alpha, original.gamma
    matcher = QueryMatcher(original.class_cost, original.bbox_cost, original.giou_cost, focal, similarity)
    predictions = _select(layers, "logits"), _select(layers, "pred_boxes")
    return matcher.match_layers(*predictions, _select(targets, "class_labels"), _select(targets, "boxes"))


def is_reproduced(original: Any) -> bool:
    """Return whether `match_layers` agrees with the matcher `original` on a test scene."""
    logits, boxes, labels, target_boxes = make_query_scene()
    layer = {"logits": logits[0], "pred_boxes": boxes[0]}
    targets = [{"class_labels": x, "boxes": y} for x, y in zip(labels, target_boxes, strict=True)]
    (actual,) = match_layers(original, {"kind": "giou", "fmt": "cxcywh"}, [layer], targets)
    return are_results_close([*chain(*actual)], [*chain(*original(layer, targets))])


def _select(mappings: list[Any], key: str) -> list[Tensor]:
    return [mapping[key] for mapping in mappings]
