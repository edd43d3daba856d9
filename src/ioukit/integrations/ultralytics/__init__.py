"""The adapter for Ultralytics' models. It uses the objects it is passed, and never imports them.

Here `model` is a `YOLO` or `RTDETR` object or a network, and `network` is the module that such an object wraps.
"""

import logging
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from torch import Tensor

from ..config import AssignerConfig, LossConfig
from ..dispatch import unwrap_model
from ..record import LossRecorder
from .criterion import Criterion
from .resume import build_trainer, record_loss

_MIN_VERSION = 8, 4, 140  # older versions start their multi-GPU workers without the callbacks
_MAX_VERSION_EXCLUSIVE = 8, 5
_NETWORK_CLASS_NAMES = "DetectionModel", "OBBModel", "SegmentationModel", "PoseModel", "RTDETRDetectionModel"
_START_EVENT = "on_pretrain_routine_end"
_RUNNING_MEANS_KEY = "ioukit_running_means"  # stored in checkpoints


def install_loss(model: Any, config: LossConfig) -> None:
    _check_model(model, "use_loss")
    _configure_model(model, config, _get_configs(model)[1])


def uninstall_loss(model: Any) -> None:
    _configure_model(model, None, _get_configs(model)[1])


def install_assigner(model: Any, config: AssignerConfig) -> None:
    _check_model(model, "use_assigner")
    _configure_model(model, _get_configs(model)[0], config)


def uninstall_assigner(model: Any) -> None:
    _configure_model(model, _get_configs(model)[0], None)


def _get_configs(model: Any) -> tuple[LossConfig | None, AssignerConfig | None]:
    """Return what is installed. Training and pickling drop the criterion, so a wrapper's functions come first."""
    if _is_yolo_wrapper(model):
        for function in vars(model).get("train"), *model.callbacks[_START_EVENT]:
            if getattr(function, "func", None) in (_train_model, _start_training):
                return function.args[-1], function.keywords.get("assigner")
    criterion = getattr(_get_network(model), "criterion", None)
    return (criterion.config, criterion.assigner) if isinstance(criterion, Criterion) else (None, None)


def _configure_model(model: Any, config: LossConfig | None, assigner: AssignerConfig | None) -> None:
    """Make `model` use `config` and `assigner`, where None stands for the original."""
    network = _get_network(model)
    if config or assigner:
        _set_criterion(network, Criterion.from_configs(network, config, assigner))
    elif isinstance(getattr(network, "criterion", None), Criterion):
        _set_criterion(network, network.criterion.original)
    if not _is_yolo_wrapper(model):
        return
    vars(model).pop("train", None)
    vars(model).pop("tune", None)
    for callbacks in model.callbacks.values():
        callbacks[:] = [callback for callback in callbacks if not _is_adapter_callback(callback)]
    if config or assigner:
        _add_callbacks(model, config, assigner)
        model.train, model.tune = partial(_train_model, model, config, assigner=assigner), _refuse_tuning


def _set_criterion(network: Any, criterion: Any) -> None:
    if hasattr(network, "criterion"):
        del network.criterion  # RT-DETR's is a submodule, which only a module can replace
    network.criterion = criterion


# Pickled by name: do not rename or move.
def _train_model(
    model: Any, config: LossConfig | None, trainer: Any = None, *, assigner: AssignerConfig | None = None, **kwargs: Any
) -> Any:
    """Call the original `train` with a trainer that can resume the checkpoints of `config` and `assigner`."""
    _add_callbacks(model, config, assigner)  # the user may have called `reset_callbacks`
    trainer_class, recorder = trainer or model.task_map[model.task]["trainer"], LossRecorder(config, (), assigner)
    with TemporaryDirectory() as directory:
        factory = partial(build_trainer, trainer_class, recorder, Path(directory))
        return type(model).train(model, trainer=factory, **kwargs)


def _add_callbacks(model: Any, config: LossConfig | None, assigner: AssignerConfig | None) -> None:
    callbacks: dict[str, Callable[[Any], None]] = {
        _START_EVENT: partial(_start_training, config, assigner=assigner),
        "on_train_epoch_end": _keep_means,
    }
    for event, callback in callbacks.items():
        if not any(map(_is_adapter_callback, model.callbacks[event])):
            model.add_callback(event, callback)


def _is_adapter_callback(callback: Any) -> bool:
    return getattr(callback, "func", callback) in (_start_training, _keep_means)


# Pickled by name: do not rename or move.
def _start_training(config: LossConfig | None, trainer: Any, assigner: AssignerConfig | None = None) -> None:
    """Install the criterion on each rank, after `trainer` has rebuilt the network and loaded any checkpoint."""
    network, ema_network = _get_network(unwrap_model(trainer.model)), _get_network(trainer.ema.ema)
    _check_network(network)
    criterion = Criterion.from_configs(network, config, assigner)
    _set_criterion(network, criterion)
    _set_criterion(ema_network, replace(criterion, network=ema_network, original=None))  # for the validation loss
    saved_means = trainer.optimizer.param_groups[0].get(_RUNNING_MEANS_KEY, ())
    for mean, saved_mean in zip(_get_running_means(trainer), saved_means, strict=False):
        mean.fill_(saved_mean)
    record_loss(trainer, LossRecorder(config, (), assigner))
    description = " and ".join(str(x) for x in (config, assigner) if x)
    logging.getLogger("ultralytics").info("ioukit: training with %s", description)


def _keep_means(trainer: Any) -> None:  # pickled by name: do not rename or move
    """Store the means as floats in the optimizer's first parameter group, which every resumable checkpoint holds."""
    trainer.optimizer.param_groups[0][_RUNNING_MEANS_KEY] = [mean.item() for mean in _get_running_means(trainer)]


def _get_running_means(trainer: Any) -> list[Tensor]:
    losses = _get_network(unwrap_model(trainer.model)).criterion.losses
    return [loss.criterion.running_mean for loss in losses if loss.criterion.running_mean is not None]


def _refuse_tuning(*args: Any, **kwargs: Any) -> NoReturn:  # pickled by name: do not rename or move
    raise TypeError(
        "tune() would run its trials with the original loss and assigner. Call train() per trial, or first call "
        "restore_loss and restore_assigner"
    )


def _is_yolo_wrapper(model: Any) -> bool:
    return "trainer" in vars(model)


def _get_network(model: Any) -> Any:
    network = unwrap_model(model.model) if _is_yolo_wrapper(model) else model
    return getattr(network, "student_model", network)


def _check_model(model: Any, function_name: str) -> None:
    _check_version()
    network = _get_network(model)
    _check_network(network)
    if not _is_yolo_wrapper(model) and not hasattr(getattr(network, "args", None), "box"):
        raise TypeError(
            f"train() builds a new network, so pass the YOLO object to {function_name} and not its .model. "
            "For a custom training loop, first set the network's .args to ultralytics.cfg.get_cfg()"
        )


def _check_network(network: Any) -> None:
    ultralytics_bases = (base for base in type(network).__mro__ if base.__module__.startswith("ultralytics."))
    name = next(ultralytics_bases, type(network)).__name__
    if name not in _NETWORK_CLASS_NAMES:
        actual = f"the exported model {network}" if isinstance(network, str) else name
        tasks = "detection, OBB, segmentation or pose"
        raise TypeError(f"an Ultralytics model must be RT-DETR, or a YOLO for {tasks}; got {actual}")


def _check_version() -> None:
    version = sys.modules["ultralytics"].__version__
    if not _MIN_VERSION <= tuple(map(int, re.findall(r"\d+", version))) < _MAX_VERSION_EXCLUSIVE:
        lower, upper = (".".join(map(str, bound)) for bound in (_MIN_VERSION, _MAX_VERSION_EXCLUSIVE))
        raise ValueError(f"ioukit requires ultralytics>={lower},<{upper}; got {version}")
