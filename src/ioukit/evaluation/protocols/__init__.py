"""The evaluation protocols. Each module has one benchmark's filters, matching rule and integration rule."""

from .base import Protocol
from .coco import Coco
from .icdar import Icdar2015
from .kitti import Kitti
from .lvis import Lvis
from .omni3d import Omni3d
from .voc import Dota, Voc07, Voc12

__all__ = ["PROTOCOLS", "Coco", "Protocol"]

PROTOCOLS: dict[str, type[Protocol]] = {
    protocol.name: protocol for protocol in (Coco, Lvis, Voc07, Voc12, Dota, Kitti, Omni3d, Icdar2015)
}
