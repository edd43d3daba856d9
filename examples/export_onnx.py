"""Trains the detector of dense_detector.py, and exports it to ONNX together with its post-processing.

It then runs the file in ONNX Runtime, and prints the mAP of its detections beside PyTorch's.
"""

import argparse
from pathlib import Path

import dense_detector
import onnxruntime
import torch
from torch import Tensor, nn

import ioukit


class DeployedDetector(nn.Module):
    """Maps images to their padded `ioukit.Detections`."""

    def __init__(self, detector: dense_detector.DenseDetector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> ioukit.Detections:
        return ioukit.postprocess_detections(
            *self.detector(images), iou_threshold=0.5, score_threshold=0.001, max_detections=100, fmt=self.detector.fmt
        )


def export_detector(detector: dense_detector.DenseDetector, path: Path) -> None:
    """Write a model that takes any number of images, of any height and width that are divisible by 16."""
    torch.onnx.export(
        DeployedDetector(detector).eval(),
        (torch.zeros(2, 3, 64, 96),),
        path,
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
        output_names=ioukit.Detections._fields,
        external_data=False,
        verbose=False,
    )


def run_model(path: Path, images: Tensor) -> ioukit.Detections:
    """Return the exported model's detections as NumPy arrays."""
    return ioukit.Detections(*onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", choices=dense_detector.HEADS)
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="detector.onnx", help="default: %(default)s")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = dense_detector.HEADS[arguments.head](3)
    dense_detector.train_model(model, "diou", arguments.steps)
    export_detector(model, arguments.out)

    images, targets, target_labels = dense_detector.generate_batch(128, model.fmt)
    predictions = [
        {"boxes": shapes[:count], "scores": scores[:count], "labels": labels[:count]}
        for shapes, scores, labels, _, count in zip(*run_model(arguments.out, images), strict=True)
    ]
    objects = [{"boxes": t[c >= 0], "labels": c[c >= 0]} for t, c in zip(targets, target_labels, strict=True)]
    exported_ap = ioukit.average_precision(predictions, objects, fmt=model.fmt, sizes=()).ap
    original_ap = dense_detector.evaluate_model(model, images, targets, target_labels).ap
    print(f"AP {exported_ap:.3f} in ONNX Runtime, {original_ap:.3f} in PyTorch")
