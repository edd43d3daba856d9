"""`use_nms`, whose callbacks replace `postprocess` in each predictor and validator that a model creates."""

import sys
import weakref
from functools import partial
from typing import Any

from ..rebinding import Proxy, can_rebind, rebind_global
from . import _check_version
from .suppression import is_reproduced, suppress_predictions

_TASKS = "detect", "obb", "segment", "pose"
_BASE_CLASS_NAMES = "DetectionPredictor", "DetectionValidator"  # their `postprocess` runs the NMS of all those tasks
_CALLBACK_REMOVERS = "reset_callbacks", "clear_callback"
_INSTALLED_FLAG = "_ioukit_has_nms"


def use_nms[Model](model: Model) -> Model:
    """Make an Ultralytics `model` post-process with `postprocess_detections`, and return `model`.

    It applies to `predict`, `track`, `val` and the validation in `train`. Axis-aligned results do not change. Rotated
    boxes get greedy NMS by the exact IoU, in place of Fast NMS by ProbIoU. That keeps more boxes at the same `iou`, so
    the best threshold is usually lower.

    Args:
        model: A `YOLO` object for detection, OBB, segmentation or pose, also of an exported file. It is unchanged if
            the call raises.

    Raises:
        TypeError: If `model` is not such an object.
        ValueError: If the installed version of Ultralytics is outside the supported range.
        RuntimeError: If that version's NMS has an unknown parameter, or gives another result on a test scene.
    """
    _check_model(model)
    _add_callbacks(model)
    return model


def restore_nms[Model](model: Model) -> Model:
    """Undo `use_nms` in place, and return `model`. `use_loss` and `use_assigner` remain."""
    _check_is_wrapper(model)
    _remove_callbacks(model)
    return model


def _add_callbacks(model: Any) -> None:
    for event, callback in _CALLBACKS.items():
        if callback not in model.callbacks[event]:
            model.callbacks[event].insert(0, callback)  # first, since a tracker's callback may wrap `postprocess`
    if not vars(model).get(_INSTALLED_FLAG):
        vars(model).update({name: partial(_call_and_keep_callbacks, model, name) for name in _CALLBACK_REMOVERS})
        vars(model).update({_INSTALLED_FLAG: True, "predictor": None})


def _remove_callbacks(model: Any) -> None:
    for event, callback in _CALLBACKS.items():
        model.callbacks[event] = [x for x in model.callbacks[event] if x is not callback]
    if vars(model).pop(_INSTALLED_FLAG, False):
        model.predictor = None
        for name in _CALLBACK_REMOVERS:
            del vars(model)[name]


def _call_and_keep_callbacks(model: Any, method_name: str, /, *args: Any, **kwargs: Any) -> None:  # pickled by name
    getattr(type(model), method_name)(model, *args, **kwargs)
    _add_callbacks(model)


def _override_postprocess(runner: Any) -> None:  # pickled by name: do not rename or move
    """Install the NMS in `runner`, a predictor or a validator, which may be reused with other arguments."""
    if runner.args.task == "obb" and getattr(runner.args, "tile", False):
        raise ValueError(
            f"with tile={runner.args.tile!r}, Ultralytics merges the tiles by ProbIoU, which would undo the exact NMS "
            "of use_nms. Pass tile=False, or first call restore_nms(model)"
        )
    if not vars(runner).get(_INSTALLED_FLAG):
        if "postprocess" in vars(runner):
            raise _make_bypass_error(type(runner))
        vars(runner).update({_INSTALLED_FLAG: True, "postprocess": _Postprocessor(runner)})


def _prepare_training(trainer: Any) -> None:  # pickled by name: do not rename or move
    """Reject unsupported arguments before the first epoch rather than after it."""
    if trainer.validator is not None:  # older versions validate only on rank 0
        _override_postprocess(trainer.validator)


_CALLBACKS = {
    "on_predict_start": _override_postprocess,
    "on_val_start": _override_postprocess,
    "on_train_start": _prepare_training,
}


class _Postprocessor:
    """The `postprocess` method of `runner`, with another `non_max_suppression`.

    Subclasses reach the method that runs NMS through `super()`. So they run on a view of `runner`, whose class has a
    copy of that method directly before the original in its MRO. The runner keeps its class, which `predict` compares.
    """

    def __init__(self, runner: Any) -> None:
        runner_class, base = type(runner), _find_base_class(type(runner))
        nms_module = base.postprocess.__globals__["nms"]
        method = rebind_global(base.postprocess, "nms", Proxy(nms_module, non_max_suppression=self._suppress))
        patched = type(base.__name__, (base,), {"postprocess": method})
        self._view_class: Any = patched if runner_class is base else type(base.__name__, (runner_class, patched), {})
        self._runner = weakref.proxy(runner)  # a cycle would keep the runner's device memory until a collection
        self._original, self._has_run = nms_module.non_max_suppression, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        view = object.__new__(self._view_class)
        view.__dict__ = self._runner.__dict__
        results = self._view_class.postprocess(view, *args, **kwargs)
        if not self._has_run:
            raise _make_bypass_error(self._runner.__class__)
        return results

    def _suppress(self, *args: Any, **kwargs: Any) -> Any:
        self._has_run = True
        return suppress_predictions(self._original, *args, **kwargs)


def _find_base_class(runner_class: type) -> Any:
    for base in runner_class.__mro__:
        is_base = base.__name__ in _BASE_CLASS_NAMES and base.__module__.startswith("ultralytics.")
        if is_base and can_rebind(vars(base).get("postprocess"), "nms"):
            return base
    raise _make_bypass_error(runner_class)


def _make_bypass_error(runner_class: type) -> TypeError:
    return TypeError(
        f"{runner_class.__name__}.postprocess does not reach the NMS of {' or '.join(_BASE_CLASS_NAMES)} through "
        "super(), so use_nms cannot replace it. If it runs its own NMS, call ioukit.postprocess_detections there"
    )


def _check_is_wrapper(model: Any) -> None:
    if not any(base.__module__ == "ultralytics.engine.model" for base in type(model).__mro__):
        raise TypeError(
            f"model must be an Ultralytics YOLO object, and not its .model; got {type(model).__name__}. "
            "For another detector, call ioukit.postprocess_detections on its output"
        )


def _check_model(model: Any) -> None:
    _check_is_wrapper(model)
    _check_version()
    if model.task not in _TASKS:
        raise TypeError(f"use_nms needs a model whose task is one of {', '.join(_TASKS)}; got {model.task!r}")
    for role in "predictor", "validator":
        base = _find_base_class(model.task_map[model.task][role])
    error = RuntimeError(
        f"use_nms does not reproduce the non_max_suppression of ultralytics {sys.modules['ultralytics'].__version__}: "
        "that version has other parameters or rules, or the function was modified"
    )
    try:
        if not is_reproduced(base.postprocess.__globals__["nms"].non_max_suppression):
            raise error
    except (KeyError, TypeError, ValueError) as cause:
        raise error from cause
