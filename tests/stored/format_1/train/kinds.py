import ioukit

ioukit.register_kind("custom", curve=lambda iou, *, mode="linear": iou * iou if mode == "square" else iou)
