"""Trains with Ultralytics' trainer. Implements `Trainer`."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import yaml_model_load
from ultralytics.utils import YAML
from ultralytics.utils.checks import check_yaml

from ...datasets import Dataset
from ...datasets.yolo_export import write_data_yaml, write_split
from ..common.loss_spec import LossSpec
from .digests import hash_content, hash_file
from .runs import Run, TrainingConfig, install_loss, write_atomically

_TASKS = {"xyxy": "detect", "polygon": "obb"}
_RESERVED_SETTINGS = "model data seed epochs batch imgsz device project name exist_ok save_dir resume patience"
# Passed explicitly, since a `cfg` file or the training arguments in a `.pt` file would otherwise set them.
_FIXED_SETTINGS = {"classes": None, "single_cls": False, "time": None, "save": True}
_WEIGHTS_SETTINGS = "pretrained", "distill_model"
_MIN_SCORE = 0.001  # as in Ultralytics' validation


def validate_inputs(config: TrainingConfig, data: Dataset, losses: Sequence[LossSpec]) -> None:
    if reserved_keys := config.settings.keys() & {*_RESERVED_SETTINGS.split(), *_FIXED_SETTINGS}:
        raise ValueError(f"the comparison controls {reserved_keys.pop()}, so --set cannot; see ioukit train --help")
    if config.settings.keys() & {"lr0", "momentum"} and config.settings.get("optimizer", "auto") == "auto":
        raise ValueError("Ultralytics ignores lr0 and momentum unless the optimizer is set, as in optimizer=AdamW")
    try:
        get_cfg(overrides=config.settings)
    except (SyntaxError, TypeError) as error:
        raise ValueError(str(error).strip().partition("\n")[0]) from None
    model, task = YOLO(config.model), _TASKS[data.fmt]
    if model.task != task:
        orientation = "axis-aligned" if data.fmt == "xyxy" else "rotated"
        raise ValueError(f"{orientation} boxes need a model for {task!r}; {config.model} is for {model.task!r}")
    for loss in losses:
        install_loss(model, loss)


def hash_inputs(config: TrainingConfig) -> dict[str, str]:
    digests, settings = {"model": _hash_model(config.model)}, config.settings
    if settings.get("cfg"):
        file_settings = YAML.load(check_yaml(settings["cfg"]))
        digests["cfg"], settings = hash_content(file_settings), file_settings | settings
    return digests | {
        key: _hash_model(settings[key]) for key in _WEIGHTS_SETTINGS if isinstance(settings.get(key), str)
    }


def _hash_model(name: str) -> str:
    """Ultralytics resolves `name`: it may download a file, or read `yolov8.yaml` at scale n for `yolov8n.yaml`."""
    if name.endswith((".yaml", ".yml")):
        return hash_content(yaml_model_load(name) | {"yaml_file": None})
    return hash_file(Path(YOLO(name).ckpt_path))


def train_model(run: Run, device: str | None) -> None:
    config, resume = run.config, run.checkpoint_path.exists()
    model = install_loss(YOLO(run.checkpoint_path if resume else config.model), run.loss)
    model.add_callback("on_model_save", partial(_finish_epoch, run))
    settings = {"val": False, "plots": False} | _FIXED_SETTINGS | config.settings
    settings |= {"imgsz": config.image_size} if config.image_size else {}
    model.train(
        data=str(_export_dataset(run, run.directory.parents[1] / "yolo-data")),
        save_dir=str(run.directory),
        epochs=config.epochs,
        batch=config.batch,
        seed=run.seed,
        device=device,
        resume=resume,
        patience=0,  # disables early stopping, so that every loss trains for the same number of epochs
        **settings,
    )


def _finish_epoch(run: Run, trainer: Any) -> None:
    if trainer.batch_size != run.config.batch:  # Ultralytics halves it after an out-of-memory error
        raise ValueError(
            f"Ultralytics reduced --batch from {run.config.batch} to {trainer.batch_size}, so this run is not "
            "comparable with the others. Free the device's memory, or pass a smaller --batch"
        )
    run.record_epoch(trainer.epoch, _predict_detections(trainer, run.data))
    with write_atomically(run.checkpoint_path) as temporary_path:
        shutil.copyfile(trainer.last, temporary_path)


def _predict_detections(trainer: Any, data: Dataset) -> Iterator[dict[str, Any]]:
    model, options = YOLO(trainer.last), {name: getattr(trainer.args, name) for name in ("imgsz", "iou", "max_det")}
    for image in data.val:  # not batched: Ultralytics' NMS drops the rest of a batch when it times out
        (result,) = model.predict(image.load_pixels(), conf=_MIN_SCORE, device=trainer.device, verbose=False, **options)
        detections = (result.boxes if data.fmt == "xyxy" else result.obb).cpu()
        boxes = detections.xyxy if data.fmt == "xyxy" else detections.xyxyxyxy
        yield {"boxes": boxes, "scores": detections.conf, "labels": detections.cls.long()}


def _export_dataset(run: Run, dataset_root: Path) -> Path:
    """Write `run.data` to `dataset_root` in YOLO's layout unless it is there, and return the path of its `data.yaml`.

    The images are copied, not linked, since Ultralytics overwrites a JPEG that it considers corrupt.
    """
    config_path = dataset_root / "data.yaml"
    with FileLock(dataset_root.with_suffix(".lock")):
        if not config_path.exists():
            write_split(dataset_root, "train", run.data.train)
            write_split(dataset_root, "val", run.data.val)
            run.image_files.check_unchanged()
            with write_atomically(config_path) as temporary_path:
                write_data_yaml(temporary_path, run.data.class_names)
    return config_path
