"""MMDetection's RetinaNet with the N-CIoU loss."""

_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
custom_imports = {"imports": ["ioukit.integrations.mmdet"]}

model = {
    "bbox_head": {
        "reg_decoded_bbox": True,
        "loss_bbox": {"_delete_": True, "type": "mmdet.IoUKitLoss", "kind": "n-ciou", "n": 9, "loss_weight": 1.0},
    },
    # "iou" reproduces MMDetection's assignment. Another kind changes it.
    "train_cfg": {"assigner": {"iou_calculator": {"type": "mmdet.IoUKitOverlaps", "kind": "iou"}}},
}
