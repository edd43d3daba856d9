"""The loss record: a loss's arguments and running means as JSON data, so that checkpoints load without ioukit."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import IoULoss
from .config import AssignerConfig, LossConfig

RECORD_KEY = "ioukit_loss"

LossRecord = dict[str, Any]


@dataclass
class LossRecorder:  # pickled by name, with its hooks: do not rename or move
    """Writes and reads the record of the `losses` that were built from `config`."""

    config: LossConfig | None
    losses: Sequence[IoULoss] = ()
    assigner: AssignerConfig | None = None  # recorded only if it has a kind, since it otherwise changes no result

    def make_record(self) -> LossRecord:
        running_means = [mean.item() for mean in self._get_running_means()]
        return {"arguments": self._encode_arguments(), "running_means": running_means}

    def load_record(self, record: LossRecord | None, *, is_resume: bool = False) -> None:
        """Restore the running means from `record` if its arguments match `config`.

        A mismatch raises `ValueError` if `is_resume`. Otherwise it only warns, since fine-tuning may intend it.
        """
        if record is None:
            return
        arguments = self._encode_arguments()
        if record["arguments"] == arguments:
            for mean, value in zip(self._get_running_means(), record["running_means"], strict=False):
                mean.fill_(value)
            return
        message = (
            f"the checkpoint was trained with the loss ({_format_arguments(record['arguments'])}), but the model has "
            f"({_format_arguments(arguments)}). To resume, pass the checkpoint's arguments to use_loss"
        )
        if is_resume:
            raise ValueError(f"{message}. To fine-tune with another loss, start a new run from its weights")
        warnings.warn(f"{message} or IoUKitLoss. To fine-tune with another loss, ignore this warning", stacklevel=2)

    def register_hooks(self, module: nn.Module) -> list[RemovableHandle]:
        """Register and return hooks that save and load the record as metadata of `module`'s state dict."""
        return [
            module.register_state_dict_post_hook(partial(_write_metadata, self)),
            module.register_load_state_dict_pre_hook(partial(_read_metadata, self)),
        ]

    def _get_running_means(self) -> list[Tensor]:
        return [loss.running_mean for loss in self.losses if loss.running_mean is not None]

    def _encode_arguments(self) -> dict[str, Any]:
        """Return the arguments in JSON's types, which compare equal after a round trip through any checkpoint."""
        config, assigner = self.config, self.assigner
        arguments = {"kind": config.kind.lower(), "gain": float(config.gain), **config.options} if config else {}
        if config and config.matcher is not None:
            arguments |= {"matcher": config.matcher.lower(), "matcher_options": config.matcher_options}
        if assigner and assigner.kind is not None:
            arguments["use_assigner"] = {"kind": assigner.kind.lower(), **assigner.options}
        encoded: dict[str, Any] = json.loads(json.dumps(arguments, default=_encode_value))
        return encoded


def _encode_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _format_arguments(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def _write_metadata(recorder: LossRecorder, module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
    metadata[RECORD_KEY] = recorder.make_record()


def _read_metadata(recorder: LossRecorder, module: nn.Module, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    recorder.load_record(metadata.get(RECORD_KEY))
