"""Wrote the core's files in `format_1/`, with ioukit at commit 8e7904f.

Do not run it with later code: the files would no longer test backward compatibility.
"""

import pickle
from pathlib import Path

import torch

import ioukit

DIRECTORY = Path(__file__).parent / "format_1"


class Operators(torch.nn.Module):
    """Calls each custom operator, with each formula class that has a key."""

    def __init__(self):
        super().__init__()
        self.loss = ioukit.IoULoss("wiou-v3").eval()

    def forward(self, boxes, rotated, corners, scores):
        return {
            "mean": ioukit.iou_loss(*boxes, "n-ciou", n=5, weight=scores),
            "none": ioukit.iou_loss(*boxes, "mpdiou", image_size=(8, 8), reduction="none"),
            "running_mean": self.loss(*boxes),
            "statistic": ioukit.iou_loss(*boxes, "focal-eiou"),
            "matrix": ioukit.pairwise_iou(*boxes),
            "culled_matrix": ioukit.pairwise_iou(*rotated, fmt="cxcywh_rad"),
            "best_match": ioukit.best_match(*rotated, fmt="cxcywh_rad")[0].indices,
            "polyhedra": ioukit.iou(*corners, "mgiou", fmt="polyhedron", faces=ioukit.CUBOID_FACES),
            "collisions": ioukit.collision_loss(rotated[0], fmt="cxcywh_rad", scores=scores),
            "nms": ioukit.nms(corners[0], scores, 0.1, fmt="corners3d"),
            "nms_with_cutoff": ioukit.nms(rotated[0], scores, 0.3, fmt="cxcywh_rad", kind="probiou"),
            "soft_nms": ioukit.soft_nms(boxes[0], scores)[1],
        }


def write_program(inputs):
    program = torch.export.export(Operators(), inputs)
    for node in program.graph.nodes:  # this metadata contains absolute paths
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    with (DIRECTORY / "operators.pt2").open("wb") as file:
        torch.export.save(program, file)
    return program.module()(*inputs)


def write_loss(boxes):
    loss = ioukit.IoULoss("wiou-v3", reduction="sum", momentum=0.25)
    loss(*boxes)
    torch.save(loss.state_dict(), DIRECTORY / "loss_state_dict.pt")
    (DIRECTORY / "loss.pkl").write_bytes(pickle.dumps(loss))
    return loss(*boxes)


def write_metrics(boxes, rotated, scores):
    metrics = [ioukit.AveragePrecision(), ioukit.AveragePrecision(fmt="cxcywh_rad", max_detections=3, sizes=(5, 9))]
    for metric, shapes in zip(metrics, (boxes, rotated), strict=True):
        for image_id in 7, 3:
            labels = ["car", "van"] * 3
            prediction = {"boxes": shapes[1] + image_id * 0.02, "scores": scores, "labels": labels}
            target = {"boxes": shapes[1], "labels": labels, "image_id": image_id, "difficult": [1, 0, 0, 0, 0, 0]}
            metric.update([prediction], [target])
    (DIRECTORY / "average_precision.pkl").write_bytes(pickle.dumps(metrics))
    return [metric.compute().figures() for metric in metrics]


if __name__ == "__main__":
    torch.manual_seed(0)
    rotated = torch.rand(2, 6, 5) * 3 + torch.tensor([0, 0, 1, 1, 0])
    boxes, scores = ioukit.convert(rotated[..., :4], "cxcywh", "xyxy"), torch.rand(6)
    corners = ioukit.convert(torch.rand(2, 6, 7) * 2 + 1, "box3d", "corners3d") + torch.randn(2, 6, 8, 3) * 0.3
    inputs = boxes, rotated, corners, scores
    expected = {"program": write_program(inputs), "loss": write_loss(boxes)}
    expected |= {"metrics": write_metrics(boxes, rotated, scores), "inputs": inputs}
    torch.save(expected, DIRECTORY / "expected.pt")
