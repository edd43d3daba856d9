"""The public functions, which select the adapter for a model's framework."""

from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from ..kinds.shadowing import reject_shadowed_options
from .config import AssignerConfig, LossConfig

# Each names an adapter module of this package. It defines `install_loss(model, config)`, `uninstall_loss(model)`,
# and likewise `install_assigner` and `uninstall_assigner`.
_FRAMEWORKS = "torchvision", "ultralytics", "transformers", "yolox"
_CONFIG_FILE_FRAMEWORKS = {"mmdet", "mmrotate"}


@reject_shadowed_options
def use_loss[Model](
    model: Model,
    kind: str,
    *,
    gain: float = 1.0,
    matcher: str | None = None,
    matcher_options: dict[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Replace the box loss of `model` in place, and return `model`. A second call replaces the first.

    Args:
        model: A detector of torchvision, Ultralytics, transformers or YOLOX. It is unchanged if the call raises.
        kind: The IoU variant: one of `list_kinds(fmt)` for the model's box format.
        gain: Multiplies the loss, in addition to the framework's weight for its box term.
        matcher: The kind that replaces the framework's IoU in target assignment. By default, assignment is unchanged.
        matcher_options: The options of `matcher`.
        **options: The options of `kind`, such as `n=5`.
    """
    detector = unwrap_model(model)
    _import_adapter(detector).install_loss(detector, LossConfig(kind, options, gain, matcher, matcher_options or {}))
    return model


def restore_loss[Model](model: Model) -> Model:
    """Restore the original loss and matcher of `model` in place, and return `model`. `use_assigner` remains."""
    detector = unwrap_model(model)
    _import_adapter(detector).uninstall_loss(detector)
    return model


@reject_shadowed_options
def use_assigner[Model](model: Model, kind: str | None = None, **options: Any) -> Model:
    """Replace the target assignment of `model` in place with a faster one, and return `model`.

    By default the result is the framework's own assignment. It combines with `use_loss` in either order, and a second
    call replaces the first.

    Args:
        model: A detector of torchvision, Ultralytics, transformers or YOLOX. It is unchanged if the call raises.
        kind: The IoU variant that ranks the anchors or queries: one of `list_kinds(fmt)` for the model's box format.
            The default is the `matcher` of `use_loss` if there is one, and otherwise the framework's own.
        **options: The options of `kind`, such as `n=5`.

    Raises:
        RuntimeError: If the installed version of the framework assigns a test scene differently.
    """
    detector = unwrap_model(model)
    _import_adapter(detector).install_assigner(detector, AssignerConfig(kind, options))
    return model


def restore_assigner[Model](model: Model) -> Model:
    """Undo `use_assigner` in place, and return `model`. The loss and the matcher of `use_loss` remain."""
    detector = unwrap_model(model)
    _import_adapter(detector).uninstall_assigner(detector)
    return model


def unwrap_model(model: Any) -> Any:
    """Return `model` without its `DistributedDataParallel`, `DataParallel` and `torch.compile` wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap_model(model.module)
    return unwrap_model(model._orig_mod) if "_orig_mod" in getattr(model, "_modules", ()) else model


def _import_adapter(model: Any) -> ModuleType:
    packages = [base.__module__.partition(".")[0] for base in type(model).__mro__]
    if _CONFIG_FILE_FRAMEWORKS.intersection(packages):
        raise TypeError(
            "MMDetection and MMRotate take a loss and an assigner from their config; see ioukit.integrations.mmdet"
        )
    for package in packages:
        if package in _FRAMEWORKS:
            return import_module(f"{__package__}.{package}")
    raise TypeError(
        f"model must be a detector of {', '.join(_FRAMEWORKS)}; got {type(model).__name__}. If it wraps a detector, "
        "pass that detector; otherwise call ioukit.iou_loss in its training step"
    )
