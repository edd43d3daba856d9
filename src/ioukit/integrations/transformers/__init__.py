"""The adapter for the DETR family of Hugging Face transformers.

Their loss functions build a new criterion on every call, so there is no object to modify. The adapter runs a copy of
the function in which the criterion's class is rebound. The auxiliary and denoising logic remains that of transformers.
"""

from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..choice import BoxLoss, StepLoss
from ..config import AssignerConfig, LossConfig, OverlapFunction, check_normalized_units
from ..hungarian import Matches
from ..rebinding import can_rebind, rebind_global
from ..record import LossRecorder
from ..verification import check_reproduced
from .checkpoints import attach_recorder, detach_recorder
from .matcher import is_reproduced, match_in_advance

# An allowlist, since some other models, such as OWL-ViT, have one of the loss functions below but never call it.
_MODEL_PREFIXES = (
    "Detr",
    "ConditionalDetr",
    "DabDetr",
    "DeformableDetr",
    "TableTransformer",
    "Yolos",
    "RTDetr",
    "RTDetrV2",
    "DFine",
)
# For each loss function, the names of its criterion and matcher classes in its module.
_CLASS_NAMES = {
    "ForObjectDetectionLoss": ("ImageLoss", "HungarianMatcher"),
    "DeformableDetrForObjectDetectionLoss": ("DeformableDetrImageLoss", "DeformableDetrHungarianMatcher"),
    "RTDetrForObjectDetectionLoss": ("RTDetrLoss", "RTDetrHungarianMatcher"),
    "DFineForObjectDetectionLoss": ("DFineLoss", "RTDetrHungarianMatcher"),
}
_OVERLAP_NAME = "generalized_box_iou"  # the function that each matcher calls


def install_loss(model: Any, config: LossConfig) -> None:
    function = _get_loss_function(model)
    box_loss, overlap = config.build_loss("cxcywh"), config.build_overlap("xyxy")
    check_normalized_units(config, None)
    if function.assigner:
        function.assigner.check_matcher(overlap)
    if overlap and not can_rebind(getattr(_get_matcher_class(function.original), "forward", None), _OVERLAP_NAME):
        raise _make_version_error(f"its matcher does not use {_OVERLAP_NAME}")
    attach_recorder(model, LossRecorder(config, [box_loss.criterion]))
    model.loss_function = replace(function, box_loss=box_loss, overlap=overlap)


def uninstall_loss(model: Any) -> None:
    detach_recorder(model)
    _clear_fields(model, box_loss=None, overlap=None)


def install_assigner(model: Any, config: AssignerConfig) -> None:
    function = _get_loss_function(model)
    config.build_similarity("cxcywh", "giou", function.overlap)  # validates the arguments
    check_normalized_units(None, config)
    matcher_class = _get_matcher_class(function.original)
    arguments = [model.config] if matcher_class.__name__.startswith("RTDetr") else []
    check_reproduced("transformers", matcher_class.__name__, lambda: is_reproduced(matcher_class(*arguments)))
    model.loss_function = replace(function, assigner=config)


def uninstall_assigner(model: Any) -> None:
    _clear_fields(model, assigner=None)


@dataclass(repr=False, eq=False)
class LossFunction:  # pickled by name: do not rename or move
    """Replaces `model.loss_function`. An `nn.Module` would be registered as a submodule there, and never be called."""

    model: nn.Module
    original: FunctionType
    box_loss: BoxLoss | None = None
    overlap: OverlapFunction | None = None
    assigner: AssignerConfig | None = None

    # Tracing gains nothing: the function is new on every call, and SciPy's solver breaks the graph.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        criterion_name, _ = _CLASS_NAMES[self.original.__name__]
        loss = StepLoss(self.box_loss, self.model.training) if self.box_loss else None
        build_criterion = partial(self._build_criterion, self.original.__globals__[criterion_name], loss)
        result = rebind_global(self.original, criterion_name, build_criterion)(*args, **kwargs)
        if loss and not loss.was_called:
            raise _make_version_error("its criterion never called loss_boxes")
        return result

    def __setstate__(self, state: dict[str, Any]) -> None:
        # ioukit 0.1.0 pickled `original` as `stock`.
        vars(self).update({"original" if name == "stock" else name: value for name, value in state.items()})

    def _build_criterion(self, criterion_class: Any, loss: StepLoss | None, /, *args: Any, **kwargs: Any) -> Any:
        criterion = criterion_class(*args, **kwargs)
        if loss:
            criterion.loss_boxes = partial(_compute_box_terms, loss)
        if self.assigner:
            similarity = self.assigner.build_similarity("cxcywh", "giou", self.overlap)
            criterion.register_forward_pre_hook(partial(match_in_advance, similarity))
        elif self.overlap:
            matcher = criterion.matcher
            forward = rebind_global(type(matcher).forward, _OVERLAP_NAME, self.overlap)
            matcher.forward = torch.no_grad()(partial(forward, matcher))
        return criterion


def _compute_box_terms(
    loss: StepLoss, outputs: Any, targets: Any, matches: Matches, num_boxes: float
) -> dict[str, Tensor]:
    """Replace a criterion's `loss_boxes`, which is called for the last layer and then for each auxiliary output."""
    image_indices = torch.cat([torch.full_like(queries, index) for index, (queries, _) in enumerate(matches)])
    pred = outputs["pred_boxes"][image_indices, torch.cat([queries for queries, _ in matches])]
    target = torch.cat([labels["boxes"][indices] for labels, (_, indices) in zip(targets, matches, strict=True)])
    iou_term, l1_term = loss.compute_sum(pred, target), nn.functional.l1_loss(pred, target, reduction="sum")
    return {"loss_bbox": l1_term / num_boxes, "loss_giou": iou_term / num_boxes}  # the keys select the weights


def _clear_fields(model: Any, **fields: Any) -> None:
    if isinstance(installed := getattr(model, "_loss_function", None), LossFunction):
        function = replace(installed, **fields)
        model.loss_function = function if function.box_loss or function.assigner else function.original


def _get_matcher_class(original: FunctionType) -> Any:
    _, name = _CLASS_NAMES[original.__name__]
    if name not in original.__globals__:
        raise _make_version_error(f"{original.__module__} has no {name}")
    return original.__globals__[name]


def _get_loss_function(model: Any) -> LossFunction:
    """Return the installed `LossFunction` of `model`, or else a new one that replaces nothing."""
    supported = [f"{prefix}ForObjectDetection" for prefix in _MODEL_PREFIXES]
    model_name = type(model).__name__
    if not any(base.__name__ in supported for base in type(model).__mro__):
        raise TypeError(f"{model_name} is not supported: a transformers model must be one of {', '.join(supported)}")
    function = getattr(model, "loss_function", None)
    if isinstance(function, LossFunction):
        return function
    if function is None:
        raise _make_version_error("its models have no loss_function")
    if not (
        isinstance(function, FunctionType)
        and function.__name__ in _CLASS_NAMES
        and function.__globals__["__name__"].startswith("transformers.")
    ):
        raise TypeError(
            f"{model_name}.loss_function must be one of transformers' {', '.join(_CLASS_NAMES)}; got {function!r}. "
            "A subclass selects one by its class name, or by setting loss_type"
        )
    criterion_name, _ = _CLASS_NAMES[function.__name__]
    if not can_rebind(function, criterion_name):
        raise _make_version_error(f"{function.__name__} does not use {criterion_name}")
    return LossFunction(model, function)


def _make_version_error(cause: str) -> RuntimeError:
    return RuntimeError(f"transformers {transformers.__version__} is not supported: {cause}. 4.57 and 5.27 were tested")
