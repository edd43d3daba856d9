"""Installation hints for optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

_INSTALL_COMMANDS = {
    "matplotlib": 'pip install ".[plot]" in a clone of ioukit, for its plot extra',
    **dict.fromkeys(["torchvision", "filelock"], 'pip install ".[train]" in a clone of ioukit, for its train extra'),
    "ultralytics": "pip install ultralytics",
    "transformers": "pip install transformers timm",
    "torchmetrics": "pip install torchmetrics",
    "mmdet": "pip install onedl-mmdetection, with an MMCV that suits your PyTorch",
}


def get_install_hint(package: str) -> str:
    """Return a message with the command that installs the top-level module `package`."""
    return f"{package} is not installed. Run {_INSTALL_COMMANDS[package]}"


@contextmanager
def add_install_hint() -> Iterator[None]:
    """Re-raise the `ModuleNotFoundError` of an optional dependency with its installation hint."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _INSTALL_COMMANDS:
            raise
        raise ModuleNotFoundError(get_install_hint(error.name), name=error.name) from None
