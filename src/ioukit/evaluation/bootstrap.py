"""Confidence intervals by resampling images. A resample only reweights the matches, which are computed once."""

import math
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ..utils.sorting import Indices
from .precision import compute_rates
from .protocols import Protocol


class ConfidenceInterval(NamedTuple):
    """A metric, or a difference between two detectors' metrics, and the ends of its bootstrap interval."""

    estimate: float
    low: float
    high: float


def estimate_interval(
    protocol: Protocol, baseline: Protocol | None, confidence: float, resamples: int, seed: int
) -> ConfidenceInterval:
    """Return an interval for the headline metric, less that of `baseline` on the same resamples.

    Repeated images raise interpolated precision, so the resamples' median lies above the estimate, often by as much as
    their spread. The interval is therefore their percentiles, shifted to put that median at the estimate.
    """
    from tqdm.auto import trange

    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be above 0 and below 1, such as 0.95; got {confidence!r}")
    if not isinstance(resamples, Integral) or resamples < 2:
        raise ValueError(f"resamples must be an integer of at least 2; got {resamples!r}")
    if baseline:
        _check_comparable(protocol, baseline)

    def compute_statistic(weights: Indices) -> float:
        return _compute_headline(protocol, weights) - (_compute_headline(baseline, weights) if baseline else 0)

    image_count, rng = len(protocol.scene.images), np.random.default_rng(seed)
    estimate = compute_statistic(np.ones(image_count, np.int64))
    if math.isnan(estimate):
        return ConfidenceInterval(math.nan, math.nan, math.nan)
    statistics = [
        compute_statistic(np.bincount(rng.integers(image_count, size=image_count), minlength=image_count))
        for _ in trange(resamples, desc="Resampling images", delay=2, disable=None, leave=False)
    ]
    ends = (
        np.nanquantile(statistics, [(1 - confidence) / 2, (1 + confidence) / 2]) - np.nanmedian(statistics) + estimate
    )
    return ConfidenceInterval(estimate, *ends.clip(-1 if baseline else 0, 1).tolist())


def _compute_headline(protocol: Protocol, weights: Indices) -> float:
    """Return mAP, or F1 without scores. `weights` are in the order of the image ids."""
    image_weights = weights[protocol.scene.image_ranks]
    if protocol.has_scores:
        return protocol.compute_resampled_map(image_weights)
    counts = protocol.count_outcomes(protocol.matching.select_level(0), by_image=True) @ image_weights
    return float(compute_rates(counts[0], counts[1], counts[0] + counts[2])["f1"])


def _check_comparable(protocol: Protocol, baseline: Protocol) -> None:
    def describe_rules(x: Protocol) -> tuple[object, ...]:
        return x.name, x.has_scores, x.settings

    if describe_rules(protocol) != describe_rules(baseline):
        raise ValueError("baseline must be an evaluation with the same protocol and options, and likewise with scores")
    images, baseline_images = (
        [(x.scene.images[i].id, x.scene.images[i].object_count) for i in x.scene.image_ranks.argsort()]
        for x in (protocol, baseline)
    )
    if images != baseline_images:
        raise ValueError(
            "baseline must be an evaluation of the same targets, in the same order or with the same image_id"
        )
