"""The losses of other libraries. A library that is not installed is omitted."""

import os
from functools import cache
from importlib.util import find_spec

os.environ["YOLO_OFFLINE"] = "true"

CIOU_PEERS, _PROBIOU_PEERS = {}, {}
if find_spec("ultralytics"):
    from ultralytics.utils.metrics import bbox_iou, probiou

    CIOU_PEERS["Ultralytics"] = lambda pred, target: compute_ultralytics_ciou_losses(pred, target).mean()
    _PROBIOU_PEERS["Ultralytics"] = lambda pred, target: (1 - probiou(pred, target)).mean()
if find_spec("torchvision"):
    from torchvision.ops import complete_box_iou_loss

    CIOU_PEERS["torchvision"] = lambda pred, target: complete_box_iou_loss(pred, target, "mean")
if HAS_MGIOU := find_spec("mgiou"):
    import mgiou


def compute_ultralytics_ciou_losses(pred, target):
    """Return Ultralytics' unreduced CIoU loss of the `xyxy` boxes `pred` and `target`."""
    return 1 - bbox_iou(pred, target, xywh=False, CIoU=True).squeeze(-1)


def compute_mgiou_collision_loss(trajectories):
    """Return the `mgiou` package's collision loss of `trajectories`, `(agents, steps, 5)`, summed over the steps."""
    return sum(map(_get_mgiou_module("MGIoU2DMinus", trajectories.device), trajectories.unbind(1)))


def _make_mgiou_peers(class_name):
    if not HAS_MGIOU:
        return {}
    return {"`mgiou` package": lambda pred, target: _get_mgiou_module(class_name, pred.device)(pred, target)}


@cache
def _get_mgiou_module(class_name, device):
    return getattr(mgiou, class_name)(fast_mode=True).to(device)


# (kind, fmt) -> {peer name: loss function}
LOSS_PEERS = {
    ("ciou", "xyxy"): CIOU_PEERS,
    ("n-ciou", "xyxy"): CIOU_PEERS,
    ("mgiou", "cxcywh_rad"): _make_mgiou_peers("MGIoU2D"),
    ("iou", "cxcywh_rad"): _make_mgiou_peers("MGIoU2D"),
    ("probiou", "cxcywh_rad"): _PROBIOU_PEERS,
    ("mgiou", "polygon"): _make_mgiou_peers("MGIoU2DPlus"),
    ("mgiou", "corners3d"): _make_mgiou_peers("MGIoU3D"),
}
