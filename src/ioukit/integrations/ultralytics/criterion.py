"""The criterion that holds a network's loss and assigner."""

import sys
from copy import deepcopy
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any, Self

from ...utils.graph_breaks import run_uncompiled
from ..choice import BoxLoss, StepLoss
from ..config import AssignerConfig, LossConfig, OverlapFunction, check_normalized_units
from ..rebinding import copy_with
from . import rtdetr, yolo

# For each criterion class, its box format and the module that defines `check_assigner` and `build_attributes` for it.
_CRITERIA: dict[str, tuple[str, ModuleType]] = {
    "v8DetectionLoss": ("xyxy", yolo),
    "v8OBBLoss": ("cxcywh_rad", yolo),
    "v8SegmentationLoss": ("xyxy", yolo),
    "SegmentLoss26": ("xyxy", yolo),
    "v8PoseLoss": ("xyxy", yolo),
    "PoseLoss26": ("xyxy", yolo),
    "RTDETRDetectionLoss": ("cxcywh", rtdetr),
}
_DEFAULT_KINDS = {"xyxy": "ciou", "cxcywh_rad": "probiou", "cxcywh": "giou"}  # of each format's assigner
_BRANCH_NAMES = "one2many", "one2one"


@dataclass(eq=False, repr=False)
class Criterion:
    """Replaces `network.criterion`. Each call runs a modified shallow copy, so the original is never mutated."""

    network: Any
    original: Any  # None until the first step, since it depends on the network's device and hyperparameters
    config: LossConfig | None
    assigner: AssignerConfig | None
    losses: list[BoxLoss]  # one per branch, or none without `config`
    overlap: OverlapFunction | None
    similarity: dict[str, Any] | None  # the assigner's kind, format and options

    @classmethod
    def from_configs(cls, network: Any, config: LossConfig | None, assigner: AssignerConfig | None) -> Self:
        """Build the criterion of `network`. It keeps the installed losses, and their state, if they have `config`."""
        installed = getattr(network, "criterion", None)
        original = installed.original if isinstance(installed, Criterion) else installed
        branches = _get_branches(original or _build_default_criterion(network))
        (fmt, family), *_ = map(_get_family, branches)
        if family is rtdetr:
            check_normalized_units(config, assigner)
        losses = [config.build_loss(fmt) for _ in branches] if config else []
        if isinstance(installed, Criterion) and installed.config is config:
            losses = installed.losses
        overlap = config.build_overlap(fmt, aligned=True) if config else None
        similarity = assigner.build_similarity(fmt, _DEFAULT_KINDS[fmt], overlap) if assigner else None
        for branch in branches if assigner else ():
            family.check_assigner(branch, {"kind": _DEFAULT_KINDS[fmt], "fmt": fmt})
        return cls(network, original, config, assigner, losses, overlap, similarity)

    # Tracing gains nothing: the copies are new on every call, and their shapes depend on the data.
    @run_uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = self._get_or_build_original()
        losses = [StepLoss(loss, self.network.training) for loss in self.losses]
        branches = [
            self._adapt_branch(branch, losses[index] if losses else None)
            for index, branch in enumerate(_get_branches(original))
        ]
        criterion = (
            copy_with(original, **dict(zip(_BRANCH_NAMES, branches, strict=True))) if branches[1:] else branches[0]
        )
        result = criterion(*args, **kwargs)
        for loss in losses:
            loss.synchronize_if_skipped(branches[0].device)
        return result

    def update(self) -> None:
        """Forward the trainer's call after each epoch, which shifts loss weight between the two branches."""
        if hasattr(self._get_or_build_original(), "update"):
            self.original.update()

    def _adapt_branch(self, branch: Any, loss: StepLoss | None) -> Any:
        _, family = _get_family(branch)
        return copy_with(branch, **family.build_attributes(branch, loss, self.overlap, self.similarity))

    def _get_or_build_original(self) -> Any:
        self.original = self.original or self.network.init_criterion()
        return self.original

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as None, so that checkpoints, which pickle the whole network, load without ioukit."""
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = replace(self)
        vars(clone).update(deepcopy(vars(self), memo))
        return clone


# A network that is sent to another process trains there, so `multiprocessing` pickles the criterion in full.
ForkingPickler.register(Criterion, lambda criterion: object.__reduce_ex__(criterion, 2))


def _build_default_criterion(network: Any) -> Any:
    """Return a criterion to inspect. Some need the `args` and `nc` that the trainer sets on `network`."""
    return copy_with(network, args=sys.modules["ultralytics.cfg"].get_cfg(), nc=network.yaml["nc"]).init_criterion()


def _get_branches(criterion: Any) -> list[Any]:
    return [getattr(criterion, name) for name in _BRANCH_NAMES] if hasattr(criterion, "one2one") else [criterion]


def _get_family(branch: Any) -> tuple[str, ModuleType]:
    name = type(branch).__name__
    if name not in _CRITERIA:
        raise TypeError(f"the network's criterion must be one of {', '.join(_CRITERIA)}; got {name}")
    return _CRITERIA[name]
