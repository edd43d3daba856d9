"""The configuration of a comparison, and the stored state of one training run."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ... import average_precision
from ...datasets import Dataset
from ...integrations import use_loss
from ..common.loss_spec import LossSpec
from ..common.result import check_range
from .digests import FileSnapshot
from .results import Metrics

STOCK_KIND = "stock"  # selects the framework's default loss


@dataclass(frozen=True)
class TrainingConfig:
    """The settings that all runs of a comparison share. The field names are keys of `comparison.json`."""

    model: str
    epochs: int
    batch: int  # the total batch size over all devices
    image_size: int | None  # the length of the longer side; None for the model's default
    settings: dict[str, Any]  # from --set

    def __post_init__(self) -> None:
        check_range("epochs", self.epochs, 1, 10**5)
        check_range("batch", self.batch, 1, 10**5)
        if self.image_size is not None:
            check_range("image size", self.image_size, 32, 2**14)


class Run(NamedTuple):
    """Training with one loss and one seed. Its progress is stored in `directory`."""

    config: TrainingConfig
    data: Dataset
    loss: LossSpec
    seed: int
    directory: Path
    max_detections: int | None  # for `average_precision`
    image_files: FileSnapshot

    @property
    def checkpoint_path(self) -> Path:
        """The checkpoint of the last recorded epoch. It is deleted when the run is finished."""
        return self.directory / "resume.pt"

    def read_history(self) -> list[Metrics]:
        """Return the validation metrics of each recorded epoch."""
        return list(read_json(self.directory / "history.json", []))

    def read_skipped_steps(self) -> list[int]:
        """Return each epoch's number of steps with a non-finite gradient. Only `torch_trainer` records them."""
        return list(read_json(self.directory / "skipped_steps.json", []))

    def record_skipped_steps(self, epoch: int, step_count: int) -> None:
        earlier_counts = [*self.read_skipped_steps(), *[0] * epoch][:epoch]  # format 1 has no counts
        write_json(self.directory / "skipped_steps.json", [*earlier_counts, step_count])

    def is_finished(self) -> bool:
        return len(self.read_history()) == self.config.epochs

    def record_epoch(self, epoch: int, detections: Iterable[Mapping[str, Any]]) -> None:
        """Evaluate `detections`, one dict per validation image, and store the metrics of the 0-based `epoch`.

        Call this before saving that epoch's checkpoint, so that a resumed run leaves no gap in the history.
        """
        targets = [image.objects for image in self.data.val]
        scores = average_precision(detections, targets, fmt=self.data.fmt, max_detections=self.max_detections)
        self.image_files.check_unchanged()
        write_json(self.directory / "history.json", [*self.read_history()[:epoch], scores.figures()])
        progress = f"{self.loss.name}, seed {self.seed}, epoch {epoch + 1} of {self.config.epochs}"
        print(f"{progress}: AP {scores.ap:.3f}, AP50 {scores.ap50:.3f}, AP75 {scores.ap75:.3f}", file=sys.stderr)


def install_loss(model: Any, loss: LossSpec) -> Any:
    """Return `model`, patched in place to train with `loss`. Raises `ValueError` if it does not support `loss`."""
    if loss.kind == STOCK_KIND and loss.options:
        raise ValueError(f"{STOCK_KIND!r} is the framework's default loss, and takes no options")
    try:
        return model if loss.kind == STOCK_KIND else use_loss(model, loss.kind, **loss.options)
    except TypeError as error:
        raise ValueError(str(error)) from None


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, then rename it to `path`, so that an interruption leaves the old file intact."""
    temporary_path = path.with_name(f"{path.name}.tmp")
    yield temporary_path
    temporary_path.replace(path)


def read_json(path: Path, default: Any) -> Any:
    """Return the content of the JSON file `path`, or `default` if it does not exist."""
    return json.loads(path.read_bytes()) if path.exists() else default


def write_json(path: Path, content: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=1) + "\n", "utf-8")
