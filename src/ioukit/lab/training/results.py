"""The results of a comparison, with statistics over seeds. Importing this does not need the `train` extra."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..common.loss_spec import LossSpec
from ..common.result import Summary, Table

METRIC_LABELS = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "small",
    "ap_medium": "medium",
    "ap_large": "large",
}

Metrics = dict[str, float]


class Trial(NamedTuple):
    """The runs of one loss."""

    loss: LossSpec
    histories: dict[int, list[Metrics]]  # by seed, then by epoch

    def get_curves(self, metric: str) -> NDArray[np.float64]:
        """Return `metric` in percent, with the shape `(seeds, epochs)`."""
        return np.array([[100 * metrics[metric] for metrics in history] for history in self.histories.values()])

    def summarize_last_epoch(self, metric: str) -> dict[str, float]:
        """Return the mean of `metric` over the seeds, and its sample standard deviation as `"spread"`."""
        values = self.get_curves(metric)[:, -1]
        return {"mean": float(values.mean()), "spread": float(values.std(ddof=1)) if len(values) > 1 else math.nan}


class Comparison(NamedTuple):
    """The `Result` of `ioukit train`. The first of `trials` is the baseline."""

    model: str
    epoch_count: int
    train_image_count: int
    val_image_count: int
    notes: list[str]
    trials: list[Trial]
    output_directory: Path

    def describe(self) -> str:
        seed_count = len(self.trials[0].histories)
        statistics = f"the mean and standard deviation of {seed_count} seeds" if seed_count > 1 else "one seed"
        title = (
            f"{self.model}, trained on {self.train_image_count:,} images and evaluated on {self.val_image_count:,} "
            f"after epoch {self.epoch_count}. In percent: {statistics}."
        )
        differences = [self._describe_difference(trial) for trial in self.trials[1:] if seed_count > 1]
        return "\n".join([title, *self.notes, *differences])

    def summary(self) -> Summary:
        return {
            trial.loss.name: {label: trial.summarize_last_epoch(metric) for metric, label in METRIC_LABELS.items()}
            for trial in self.trials
        }

    def tables(self) -> dict[str, Table]:
        rows = [
            {"kind": trial.loss.name, "seed": seed, "epoch": epoch} | metrics
            for trial in self.trials
            for seed, history in trial.histories.items()
            for epoch, metrics in enumerate(history, 1)
        ]
        return {"epochs": {key: [row[key] for row in rows] for key in rows[0]}}

    def _describe_difference(self, trial: Trial) -> str:
        """Return a sentence with the difference in AP between `trial` and the baseline.

        The t-interval is paired, since the runs of one seed share their initial weights and their batches.
        """
        from scipy import stats

        baseline = self.trials[0]
        differences = trial.get_curves("ap")[:, -1] - baseline.get_curves("ap")[:, -1]
        mean, margin = differences.mean(), stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
        significance = "significant" if abs(mean) > margin else "not significant"
        interval = f"95% interval {mean - margin:+.1f} to {mean + margin:+.1f}"
        return f"{trial.loss.name} against {baseline.loss.name}: {mean:+.1f} AP ({interval}), {significance}."
