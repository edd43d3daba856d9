"""Schedules one run per loss and seed, and resumes the unfinished ones."""

import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Protocol, cast

from filelock import FileLock, Timeout

from ...datasets import Dataset
from ...datasets.dataset import RawDataset, prepare_dataset
from ..common.loss_spec import KindsArgument, LossSpec, parse_losses
from ..common.result import check_range
from . import format_1
from .digests import FileSnapshot
from .results import Comparison, Trial
from .runs import Run, TrainingConfig
from .storage import ComparisonRequest, claim_directory


class Trainer(Protocol):
    """The interface of the modules `torch_trainer` and `ultralytics_trainer`."""

    def validate_inputs(self, config: TrainingConfig, data: Dataset, losses: Sequence[LossSpec]) -> None:
        """Raise `ValueError` if the model of `config` cannot be trained on `data` with each of `losses`."""

    def hash_inputs(self, config: TrainingConfig) -> dict[str, str]:
        """Return the identity of the model under the key `"model"`, and the digest of each setting that names files."""

    def train_model(self, run: Run, device: str | None) -> None:
        """Train the remaining epochs of `run` on `device`, the value of `--device`."""


def run_comparison(
    config: TrainingConfig,
    setting_texts: Sequence[str],
    raw_data: RawDataset,
    classes: Sequence[str],
    kinds: KindsArgument,
    seeds: Sequence[int],
    output_directory: Path | None,
    device: str | None = None,
) -> Comparison:
    """Return the results of training on the `classes` of `raw_data` with each of `kinds` and `seeds`.

    Only the runs that are unfinished in `output_directory` are trained. Several processes may share that directory:
    each trains the runs that no other has locked. `setting_texts` are the unparsed arguments of `--set`.
    """
    losses, trainer = parse_losses(kinds), _import_trainer(config.model)
    for seed in seeds:
        check_range("seed", seed, 0, 2**31 - 1)
    data = prepare_dataset(raw_data, classes)
    trainer.validate_inputs(config, data, losses)
    input_digests = trainer.hash_inputs(config)
    image_files = FileSnapshot(image.path for image in data.train + data.val)
    list_format_1_data = cache(partial(format_1.list_datasets, raw_data, classes))
    request = ComparisonRequest(
        config, setting_texts, data, losses, seeds, input_digests, image_files, list_format_1_data
    )
    directory, runs, notes = claim_directory(request, output_directory)
    data = runs[0][0].data
    notes = data.notes + notes
    print(*notes, f"The runs are stored in {directory}", sep="\n", file=sys.stderr)
    for blocking in False, True:  # the second pass waits for the runs of other processes
        for run in chain(*zip(*runs, strict=True)):  # every loss of one seed, then the next seed
            _finish_run(run, trainer, input_digests, device, blocking)
    notes += [
        f"{run.loss.name}, seed {run.seed}: steps skipped because the gradient was not finite: {step_count:,}."
        for run in chain(*runs)
        if (step_count := sum(run.read_skipped_steps()))
    ]
    trials = [Trial(loss_runs[0].loss, {run.seed: run.read_history() for run in loss_runs}) for loss_runs in runs]
    return Comparison(config.model, config.epochs, len(data.train), len(data.val), notes, trials, directory)


def _finish_run(run: Run, trainer: Trainer, input_digests: dict[str, str], device: str | None, blocking: bool) -> None:
    try:
        lock = FileLock(run.directory / "run.lock").acquire(blocking=blocking)
    except Timeout:
        return
    with lock:
        if not run.is_finished():
            if trainer.hash_inputs(run.config) != input_digests:  # each run reads the files again
                raise ValueError(
                    f"the files of the model {run.config.model} or of --set changed during the comparison. "
                    "Restore them to resume, or run the command again"
                )
            trainer.train_model(run, device)
        if not run.is_finished():
            epoch_count = len(run.read_history())
            raise ValueError(f"the run in {run.directory} ended after {epoch_count} epochs; see the log above")
        run.checkpoint_path.unlink(missing_ok=True)


def _import_trainer(model: str) -> Trainer:
    is_ultralytics = model.endswith((".pt", ".yaml", ".yml"))
    return cast(Trainer, import_module(".ultralytics_trainer" if is_ultralytics else ".torch_trainer", __package__))
