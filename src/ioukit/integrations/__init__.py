"""Adapters that replace the box loss and the assigner of other frameworks' detectors.

Each imports its framework only when it is used.

A pickle of a whole model names the objects that an adapter installed. Those marked "pickled" must keep their module,
name and attributes, or migrate them on load.
"""

from typing import TYPE_CHECKING

from .dispatch import restore_assigner, restore_loss, use_assigner, use_loss
from .state import loss_state
from .ultralytics.nms import restore_nms, use_nms

__all__ = ["loss_state", "restore_assigner", "restore_loss", "restore_nms", "use_assigner", "use_loss", "use_nms"]

if TYPE_CHECKING:
    from .torchmetrics import MeanAveragePrecision as MeanAveragePrecision
else:

    def __getattr__(name: str) -> type:
        """Import TorchMetrics on demand. The class is not in `__all__`, so that `import *` does not need it."""
        if name != "MeanAveragePrecision":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .torchmetrics import MeanAveragePrecision

        return MeanAveragePrecision
