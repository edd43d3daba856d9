"""Error hints for names from papers and other libraries, for which the closest spelling would be the wrong kind."""

import re
from collections.abc import Mapping

from .kind import Kind

RIOU_HINT = "'riou' is Rectified IoU, not the rotated IoU, which is 'iou' with a rotated fmt such as 'cxcywh_rad'"

_ROTATED_IOU_PATTERN = r"rotat|skew|orient|obb|^(r|rot)-?iou$"
_MODIFIER_EXAMPLES = {"inner": "inner=0.7", "focaler": "focaler=True"}
_WISE_IOU_NAMES = "wiou", "wise-iou", "wiseiou"


def find_name_hint(name: str, kinds: Mapping[str, Kind]) -> str | None:
    """Return what to use in place of `name`, which is not in `kinds`, or None if there is no specific advice."""
    name = name.lower().replace("_", "-").replace(" ", "-")
    if re.search(_ROTATED_IOU_PATTERN, name):
        return f"Use 'iou', and select the shape with fmt. Note that {RIOU_HINT}"
    if name in _WISE_IOU_NAMES:
        return "Use 'wiou-v3', the latest version of Wise-IoU, or else 'wiou-v1' or 'wiou-v2'"
    modifiers = []
    while modifier := next((x for x in _MODIFIER_EXAMPLES if name.startswith(x)), None):
        modifiers.append(modifier)
        name = name.removeprefix(modifier).removeprefix("-")
    base = kinds.get("wiou-v3" if name in _WISE_IOU_NAMES else name or "iou")
    if not modifiers or not base or any(modifier not in base.options for modifier in modifiers):
        return None
    arguments = ", ".join(example for modifier, example in _MODIFIER_EXAMPLES.items() if modifier in modifiers)
    return f"Inner-IoU and Focaler-IoU are options of the base kind: use {base.name!r} with, for example, {arguments}"
