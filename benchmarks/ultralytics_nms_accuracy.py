"""Measures the effect of `use_nms` on AP with the cars of HIT-UAV: the same weights and images under both NMS."""

import argparse
import copy
import shutil
import tempfile
from functools import partial
from pathlib import Path

import ioukit
from benchmarks.report import write_report
from ioukit.datasets import load_dataset
from ioukit.datasets.yolo_export import write_data_yaml, write_split
from ioukit.integrations import use_nms
from testing.fixtures.ultralytics_models import import_ultralytics_offline

IOU_THRESHOLDS = 0.7, 0.5, 0.3, 0.1  # the first two are the defaults of `val` and `predict`
MIN_SCORE, MAX_DETECTIONS = 0.01, 300  # the defaults of `val` for rotated boxes
ARGUMENTS = {"imgsz": 256, "device": "cpu", "verbose": False}
TRAINING_ARGUMENTS = {"batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.003, "warmup_bias_lr": 0, "mosaic": 0}


def train_model(ultralytics, dataset, epoch_count, directory):
    """Train YOLOv8n-OBB from scratch with Ultralytics' own loss, and return the path of its last weights."""
    write_split(directory, "train", dataset.train)
    write_split(directory, "val", dataset.val)
    write_data_yaml(data := directory / "data.yaml", dataset.class_names)
    model = ultralytics.YOLO("yolov8n-obb.yaml")
    options = {"save_dir": str(directory / "run"), "cache": True, "val": False, "plots": False, "amp": False}
    model.train(data=str(data), epochs=epoch_count, **ARGUMENTS, **TRAINING_ARGUMENTS, **options)
    return model.trainer.last


def predict_detections(model, images, iou_threshold):
    pixels = [image.load_pixels() for image in images]
    results = model.predict(pixels, conf=MIN_SCORE, iou=iou_threshold, max_det=MAX_DETECTIONS, **ARGUMENTS)
    return [{"boxes": x.obb.xyxyxyxy, "scores": x.obb.conf, "labels": x.obb.cls.long()} for x in results]


def compare_accuracy(original, images):
    """The original NMS → `use_nms`. AP is in percent, and each difference has its paired 95% interval"""
    yield "`iou`", "Kept boxes", "AP", "Difference", "AP50", "Difference"
    models, targets = (original, use_nms(copy.deepcopy(original))), [image.objects for image in images]
    evaluate = partial(ioukit.evaluate_detections, targets=targets, fmt="polygon", max_detections=MAX_DETECTIONS)
    for iou_threshold in IOU_THRESHOLDS:
        detections = [predict_detections(model, images, iou_threshold) for model in models]
        cells = [" → ".join(f"{sum(len(image['scores']) for image in x):,}" for x in detections)]
        for match_thresholds in None, 0.5:
            baseline, exact = (evaluate(x, iou_thresholds=match_thresholds) for x in detections)
            cells.append(" → ".join(f"{100 * x.metrics['map']:.1f}" for x in (baseline, exact)))
            cells.append("{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in exact.estimate_interval(baseline))))
        yield str(iou_threshold), *cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds rotated_train.json, rotated_val.json and images/")
    parser.add_argument(
        "weights", type=Path, help="a .pt file. If it does not exist, a model is trained and saved there"
    )
    parser.add_argument("--epochs", type=int, default=20, help="default: %(default)s")
    arguments = parser.parse_args()
    splits = {"train": "rotated_train.json", "val": "rotated_val.json"}
    dataset = load_dataset(arguments.data_directory, **splits, classes=["car"])
    with tempfile.TemporaryDirectory() as directory, import_ultralytics_offline(Path(directory)) as ultralytics:
        if not arguments.weights.exists():
            arguments.weights.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(train_model(ultralytics, dataset, arguments.epochs, Path(directory)), arguments.weights)
        object_count = sum(len(image.objects["labels"]) for image in dataset.val)
        introduction = f"{len(dataset.val)} images with {object_count} cars, ultralytics {ultralytics.__version__}."
        write_report(introduction, [partial(compare_accuracy, ultralytics.YOLO(arguments.weights), dataset.val)])


if __name__ == "__main__":
    main()
