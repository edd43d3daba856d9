"""Stores the loss record in the config that a transformers model saves, and reads it back."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from ..record import RECORD_KEY, LossRecorder

_LOAD_HOOK = "_ioukit_load_hook"


def attach_recorder(model: Any, recorder: LossRecorder) -> None:
    """Make `model` save and load the record of `recorder`. Consume any that `from_pretrained` left in its config."""
    recorder.load_record(getattr(model.config, RECORD_KEY, None))
    detach_recorder(model)
    model.save_pretrained = partial(_save_pretrained, model, recorder)
    vars(model)[_LOAD_HOOK] = model.register_load_state_dict_pre_hook(partial(_load_resumed_record, recorder))


def detach_recorder(model: Any) -> None:
    vars(model.config).pop(RECORD_KEY, None)
    if hook := vars(model).pop(_LOAD_HOOK, None):
        hook.remove()
        del model.save_pretrained


def _save_pretrained(model: Any, recorder: LossRecorder, /, *args: Any, **kwargs: Any) -> Any:
    """Save `model` with the record in its config. It is removed afterwards, since models may share a config."""
    setattr(model.config, RECORD_KEY, recorder.make_record())
    try:
        return type(model).save_pretrained(model, *args, **kwargs)
    finally:
        delattr(model.config, RECORD_KEY)


def _load_resumed_record(recorder: LossRecorder, module: nn.Module, *_: Any) -> None:
    directory = _find_resumed_checkpoint()
    if directory and (path := Path(directory, "config.json")).is_file():
        config = transformers.PretrainedConfig.from_json_file(path)
        recorder.load_record(getattr(config, RECORD_KEY, None), is_resume=True)


def _find_resumed_checkpoint() -> str | None:
    """Return the directory that a `Trainer` is resuming, from its stack frame: it passes the model only weights."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != "Trainer._load_from_checkpoint":
        frame = frame.f_back
    return frame.f_locals.get("resume_from_checkpoint") if frame else None
