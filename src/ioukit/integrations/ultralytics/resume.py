"""Makes an Ultralytics run resume only with the loss that it was started with.

The record is an extra key in the trainer's arguments, which a checkpoint stores and only a resume reads back.
Ultralytics then rejects the unknown key by name, even without ioukit, unless `build_trainer` has removed it.
"""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..record import LossRecorder

_RECORD_KEY = "resume_requires_ioukit_use_loss"  # an identifier, since experiment trackers validate parameter names


def record_loss(trainer: Any, recorder: LossRecorder) -> None:
    """Make `trainer` store the record in checkpoints. The key is set only while saving, as a validator rejects it."""
    if (record := recorder.make_record())["arguments"]:
        trainer.save_model = partial(_save_with_record, trainer, trainer.save_model, record)


def _save_with_record(trainer: Any, save_model: Callable[[], Any], record: Any) -> Any:
    setattr(trainer.args, _RECORD_KEY, record)
    try:
        return save_model()
    finally:
        delattr(trainer.args, _RECORD_KEY)


def build_trainer(
    trainer_class: Callable[..., Any], recorder: LossRecorder, temporary_directory: Path, **kwargs: Any
) -> Any:
    """Return `trainer_class(**kwargs)`. If it resumes a checkpoint, check its record with `recorder` and remove it."""
    trainer = trainer_class(**kwargs)
    record = vars(trainer.args).pop(_RECORD_KEY, None)
    # Users pass `args.yaml` to new runs as `cfg`, where the key would be rejected.
    if record is not None and (path := trainer.save_dir / "args.yaml").is_file():
        yaml = sys.modules["ultralytics.utils"].YAML
        yaml.save(path, {name: value for name, value in yaml.load(path).items() if name != _RECORD_KEY})
    recorder.load_record(record, is_resume=True)
    if record is None and trainer.resume and recorder.make_record()["arguments"]:
        logging.getLogger("ultralytics").warning(
            "ioukit: %s records no loss, so use_loss cannot verify that the loss is the same", trainer.args.resume
        )
    if record is not None and trainer.ddp:
        # The workers read their arguments from the checkpoint again, and only rank 0 has a callback early enough.
        trainer.args.resume = _copy_without_record(Path(trainer.args.resume), temporary_directory)
    return trainer


def _copy_without_record(path: Path, output_directory: Path) -> str:
    checkpoint = sys.modules["ultralytics"].YOLO(path).ckpt
    del checkpoint["train_args"][_RECORD_KEY]
    torch.save(checkpoint, output_directory / path.name)
    return str(output_directory / path.name)
