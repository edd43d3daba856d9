"""A compact dense detector that uses ioukit for every overlap step: assignment, loss, NMS and mAP.

As a script, it trains on generated images of rectangles, and prints the mAP on new ones.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import ioukit

STRIDES = (8, 16)
ANCHOR_SIZES = (((10, 10), (20, 26), (28, 24)), ((36, 36), (48, 44), (56, 60)))  # (w, h) in pixels, per stride
PRIOR_LOGIT = -4.6  # an initial score of 0.01, so that the background does not dominate the first steps


def create_block(input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    padding = (kernel_size - stride + 1) // 2
    convolution = nn.Conv2d(input_channels, output_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True))


class DenseDetector(nn.Module):
    """A backbone and a two-level feature pyramid. Subclasses decode its output and assign its targets.

    `forward` maps images `(B, 3, H, W)`, with H and W divisible by 16, to shapes `(B, A, 4 or 5)` in `fmt` and class
    scores `(B, A, C)`. `compute_losses` takes targets `(B, G, 4 or 5)` and labels `(B, G)`, which are -1 for padding.
    """

    def __init__(self, fmt: str, anchors_per_cell: int, shape_size: int, logit_count: int) -> None:
        super().__init__()
        self.fmt, self.anchors_per_cell, self.shape_size = fmt, anchors_per_cell, shape_size
        self.stage8 = nn.Sequential(create_block(3, 16, 4, 4), create_block(16, 32, stride=2), create_block(32, 32))
        self.stage16 = nn.Sequential(create_block(32, 64, stride=2), create_block(64, 64), create_block(64, 64))
        self.neck = nn.Sequential(create_block(96, 32, 1), create_block(32, 32))
        bias = torch.tensor([0.0] * shape_size + [PRIOR_LOGIT] * logit_count).repeat(anchors_per_cell)
        self.outputs = nn.ModuleList(nn.Conv2d(channels, len(bias), 1) for channels in (32, 64))
        for output in self.outputs:
            output.bias = nn.Parameter(bias.clone())

    def predict_raw(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the undecoded outputs `(B, A, K)`, and each anchor's cell center `(A, 2)` and stride `(A, 1)`."""
        fine = self.stage8(images)
        coarse = self.stage16(fine)
        fine = self.neck(torch.cat([fine, functional.interpolate(coarse, scale_factor=2.0)], 1))
        raw, points, strides = [], [], []
        for output, features, stride in zip(self.outputs, (fine, coarse), STRIDES, strict=True):
            rows, columns = (torch.arange(size, device=images.device) for size in features.shape[2:])
            cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2).flatten(0, 1)
            raw.append(output(features).permute(0, 2, 3, 1).unflatten(3, (self.anchors_per_cell, -1)).flatten(1, 3))
            points.append((cells.repeat_interleave(self.anchors_per_cell, 0) + 0.5) * stride)
            strides.append(torch.full_like(points[-1][:, :1], stride))
        return torch.cat(raw, 1), torch.cat(points), torch.cat(strides)


class AnchorBasedDetector(DenseDetector):
    """YOLOv3's head: one anchor per target, an objectness score, and independent class scores."""

    anchor_sizes: Tensor

    def __init__(self, class_count: int) -> None:
        super().__init__("cxcywh", len(ANCHOR_SIZES[0]), 4, 1 + class_count)
        self.register_buffer("anchor_sizes", torch.tensor(ANCHOR_SIZES, dtype=torch.float32))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        boxes, logits = self.predict_boxes(images)
        return boxes, logits[..., :1].sigmoid() * logits[..., 1:].sigmoid()

    def predict_boxes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        raw, points, strides = self.predict_raw(images)
        levels = zip(self.anchor_sizes, STRIDES, strict=True)
        anchor_sizes = torch.cat([sizes.repeat(images.shape[2] * images.shape[3] // s**2, 1) for sizes, s in levels])
        centers = points + (raw[..., :2].sigmoid() - 0.5) * strides
        return torch.cat([centers, anchor_sizes * raw[..., 2:4].exp()], 2), raw[..., 4:]

    def assign_anchors(self, targets: Tensor, height: int, width: int) -> Tensor:
        """Return, for each of `targets` `(N, 4)`, the index of the best-fitting anchor in the cell of its center."""
        centered = [functional.pad(sizes, (2, 0)) for sizes in (targets[:, 2:], self.anchor_sizes.flatten(0, 1))]
        best_size = ioukit.best_match(*centered, fmt=self.fmt)[0].indices
        level, strides = best_size // self.anchors_per_cell, best_size.new_tensor(STRIDES)
        x, y = targets[:, 0].clamp(0, width - 1), targets[:, 1].clamp(0, height - 1)
        column, row = x.long() // strides[level], y.long() // strides[level]
        cell_counts = height * width // strides**2
        cell = (cell_counts.cumsum(0) - cell_counts)[level] + row * (width // strides[level]) + column
        return cell * self.anchors_per_cell + best_size % self.anchors_per_cell

    def compute_losses(self, images: Tensor, targets: Tensor, labels: Tensor, kind: str) -> tuple[Tensor, Tensor]:
        """Return the box loss of `kind` and the classification loss, each per target."""
        boxes, logits = self.predict_boxes(images)
        mask = labels >= 0
        positives = mask.nonzero()[:, 0], self.assign_anchors(targets[mask], *images.shape[2:])
        box_loss = ioukit.iou_loss(boxes[positives], targets[mask], kind, fmt=self.fmt)

        objectness = torch.zeros_like(logits[..., 0]).index_put(positives, logits.new_ones(()))
        # An unassigned prediction that overlaps a target with IoU > 0.5 is ignored, not treated as background.
        best_ious = ioukit.best_match(boxes.detach(), targets.where(mask[..., None], 0), fmt=self.fmt)[0].values
        weight = objectness.maximum(best_ious <= 0.5)
        classes = functional.one_hot(labels[mask], logits.shape[2] - 1).float()
        score_loss = functional.binary_cross_entropy_with_logits(logits[..., 0], objectness, weight, reduction="sum")
        score_loss += functional.binary_cross_entropy_with_logits(logits[positives][:, 1:], classes, reduction="sum")
        return box_loss, score_loss / mask.sum().clamp(min=1)


class AnchorFreeDetector(DenseDetector):
    """One prediction per cell, with task-aligned assignment. `fmt` is `cxcywh`, or `cxcywh_rad` for rotated boxes."""

    def __init__(self, class_count: int, fmt: str = "cxcywh") -> None:
        super().__init__(fmt, 1, {"cxcywh": 4, "cxcywh_rad": 5}[fmt], class_count)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        shapes, logits, _ = self.predict_shapes(images)
        return shapes, logits.sigmoid()

    def predict_shapes(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        raw, points, strides = self.predict_raw(images)
        centers, sizes = points + raw[..., :2] * strides, 2 * strides * raw[..., 2:4].exp()
        angles = raw[..., 4 : self.shape_size]  # empty for axis-aligned boxes
        return torch.cat([centers, sizes, angles], 2), raw[..., self.shape_size :], points

    def compute_losses(self, images: Tensor, targets: Tensor, labels: Tensor, kind: str) -> tuple[Tensor, Tensor]:
        """Return the box loss of `kind` and the classification loss, each divided by the sum of the soft labels."""
        shapes, logits, points = self.predict_shapes(images)
        assignment = ioukit.assign_task_aligned(
            shapes, logits.sigmoid(), points, targets, labels, mask=labels >= 0, fmt=self.fmt
        )
        positives = (assignment.indices >= 0).nonzero(as_tuple=True)
        matches, weights = (positives[0], assignment.indices[positives]), assignment.weights[positives]
        box_loss = ioukit.iou_loss(
            shapes[positives], targets[matches], kind, fmt=self.fmt, weight=weights, reduction="sum"
        )
        soft_labels = torch.zeros_like(logits).index_put((*positives, labels[matches]), weights)
        score_loss = functional.binary_cross_entropy_with_logits(logits, soft_labels, reduction="sum")
        total_weight = weights.sum().clamp(min=1)
        return box_loss / total_weight, score_loss / total_weight


def pad_targets(shapes: Sequence[Tensor], labels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return per-image `shapes` and `labels` as a padded batch."""
    pad = nn.utils.rnn.pad_sequence
    return pad(list(shapes), batch_first=True), pad(list(labels), batch_first=True, padding_value=-1)


@torch.no_grad()
def detect_objects(model: DenseDetector, images: Tensor) -> list[dict[str, Tensor]]:
    """Return each image's 100 best detections after class-wise NMS."""
    result = ioukit.postprocess_detections(
        *model.eval()(images), iou_threshold=0.5, score_threshold=0.001, max_detections=100, fmt=model.fmt
    )
    return [
        {"boxes": shapes[:count], "scores": scores[:count], "labels": labels[:count]}
        for shapes, scores, labels, _, count in zip(*result, strict=True)
    ]


def evaluate_model(model: DenseDetector, images: Tensor, targets: Tensor, labels: Tensor) -> ioukit.Scores:
    """Return COCO's metrics of `model` on `images`."""
    detections = [detection for batch in images.split(16) for detection in detect_objects(model, batch)]
    objects = [{"boxes": t[c >= 0], "labels": c[c >= 0]} for t, c in zip(targets, labels, strict=True)]
    return ioukit.average_precision(detections, objects, fmt=model.fmt, sizes=())


def generate_batch(image_count: int, fmt: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return noisy 64 x 64 images, their targets and their labels. A rectangle's label is its color channel."""
    low, high = torch.tensor([[12, 12, 18, 9, -0.7], [52, 52, 32, 16, 0.7]])[:, : 5 if fmt == "cxcywh_rad" else 4]
    targets = low + (high - low) * torch.rand(image_count, 3, len(low))
    labels = torch.arange(3).where(torch.rand(image_count, 3) < 0.7, -1)
    pixels = torch.stack(torch.meshgrid(torch.arange(64), torch.arange(64), indexing="xy"), 2) + 0.5
    is_inside = ioukit.contains_points(targets[:, :, None, None], pixels, fmt=fmt) & (labels >= 0)[..., None, None]
    return is_inside + 0.2 * torch.randn(is_inside.shape), targets, labels


def train_model(model: DenseDetector, kind: str, step_count: int) -> None:
    """Train `model` on `step_count` generated batches, with the box loss `kind`."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        box_loss, score_loss = model.compute_losses(*generate_batch(8, model.fmt), kind)
        optimizer.zero_grad()
        (5 * box_loss + score_loss).backward()
        optimizer.step()
        scheduler.step()


HEADS: dict[str, Callable[[int], DenseDetector]] = {
    "anchor-based": AnchorBasedDetector,
    "anchor-free": AnchorFreeDetector,
    "rotated": partial(AnchorFreeDetector, fmt="cxcywh_rad"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", choices=HEADS)
    parser.add_argument("--kind", default="diou", help="the box loss; default: %(default)s")
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    detector = HEADS[arguments.head](3)
    train_model(detector, arguments.kind, arguments.steps)
    result = evaluate_model(detector, *generate_batch(128, detector.fmt))
    print(f"AP {result.ap:.3f}, AP50 {result.ap50:.3f}, AP75 {result.ap75:.3f}")
