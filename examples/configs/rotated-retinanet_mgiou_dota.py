"""MMRotate's RetinaNet with the MGIoU loss, and anchors assigned by ioukit's exact rotated IoU."""

_base_ = "mmrotate::rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota.py"
custom_imports = {"imports": ["ioukit.integrations.mmdet"]}

model = {
    "bbox_head": {
        "reg_decoded_bbox": True,
        "loss_bbox": {
            "_delete_": True,
            "type": "mmdet.IoUKitLoss",
            "kind": "mgiou",
            "fmt": "cxcywh_rad",
            "loss_weight": 1.0,
        },
    },
    "train_cfg": {"assigner": {"iou_calculator": {"type": "mmdet.IoUKitOverlaps", "kind": "iou", "fmt": "cxcywh_rad"}}},
}
