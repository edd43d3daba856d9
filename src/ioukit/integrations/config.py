"""The arguments of `use_loss` and `use_assigner`, which the adapters apply to their framework's box format."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .. import IoULoss, iou, pairwise_iou
from .choice import BoxLoss

# (predictions or anchors, targets) -> similarity. Its `keywords` are the kind, the format and the options.
type OverlapFunction = partial[Tensor]


@dataclass(frozen=True)
class LossConfig:  # pickled by name: do not rename or move
    """The arguments of `use_loss`.

    The `build_*` methods raise if a kind does not support `fmt`, so call them before modifying a model.
    """

    kind: str
    options: dict[str, Any]
    gain: float
    matcher: str | None
    matcher_options: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.gain, Real) or not 0 <= self.gain < math.inf:
            raise ValueError(f"gain must be a finite, non-negative number; got {self.gain!r}")
        if self.matcher is None and self.matcher_options:
            raise ValueError("matcher_options requires matcher, such as matcher='n-iou'")
        _reject_framework_options("use_loss", self.options)

    def build_loss(self, fmt: str) -> BoxLoss:
        """Return a new loss for boxes in `fmt`."""
        return BoxLoss(IoULoss(self.kind, fmt=fmt, **self.options), float(self.gain))

    def build_overlap(self, fmt: str, aligned: bool = False) -> OverlapFunction | None:
        """Return the matcher's similarity for boxes in `fmt`, elementwise if `aligned`, or None without a matcher."""
        if self.matcher is None:
            return None
        function: Callable[..., Tensor] = iou if aligned else pairwise_iou
        overlap = partial(function, kind=self.matcher, fmt=fmt, **self.matcher_options)
        overlap(torch.empty(0), torch.empty(0))  # validates the kind and its options
        return overlap


@dataclass(frozen=True)
class AssignerConfig:  # pickled by name: do not rename or move
    """The arguments of `use_assigner`."""

    kind: str | None
    options: dict[str, Any]

    def __post_init__(self) -> None:
        _reject_framework_options("use_assigner", self.options)
        if self.kind is None and self.options:
            raise TypeError(f"use_assigner got the options {', '.join(self.options)} but no kind")

    def build_similarity(self, fmt: str, default_kind: str, matcher: Any) -> dict[str, Any]:
        """Return the keywords that select `kind`, or else the `OverlapFunction` `matcher`, or else `default_kind`."""
        self.check_matcher(matcher)
        if self.kind is None:
            return (dict(matcher.keywords) if matcher else {"kind": default_kind}) | {"fmt": fmt}
        keywords = {"kind": self.kind, "fmt": fmt, **self.options}
        pairwise_iou(torch.empty(0), torch.empty(0), **keywords)  # validates the kind and its options
        return keywords

    def check_matcher(self, matcher: object) -> None:
        """Raise `ValueError` if there is both a `kind` and a `matcher` of `use_loss`."""
        if self.kind is not None and matcher is not None:
            raise ValueError(
                f"use_assigner's kind ({self.kind!r}) and use_loss's matcher both select the assigner's similarity; "
                "pass only one of them"
            )


def check_normalized_units(config: LossConfig | None, assigner: AssignerConfig | None) -> None:
    """Raise `ValueError` for a kind whose default options are in pixels."""
    kinds = [(config.kind, config.options), (config.matcher, config.matcher_options)] if config else []
    for kind, options in [*kinds, (assigner.kind, assigner.options)] if assigner else kinds:
        if str(kind).lower() == "nwd" and "constant" not in options:
            raise ValueError("nwd's default constant is in pixels, but these boxes are in [0, 1]; try constant=0.02")


def nest_options(similarity: dict[str, Any]) -> dict[str, Any]:
    """Return `similarity` with the kind's options in `kind_options`, since their names may equal an assigner's."""
    options = dict(similarity)
    return {"kind": options.pop("kind"), "fmt": options.pop("fmt"), "kind_options": options}


def _reject_framework_options(function_name: str, options: dict[str, Any]) -> None:
    for name in options.keys() & {"fmt", "reduction"}:
        raise TypeError(f"{function_name} does not accept {name}, since the framework determines it")
