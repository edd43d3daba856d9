"""The detectors of torchvision and transformers, behind one interface for the training loop."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection

from ... import convert
from ...datasets.files import list_visible_paths
from .digests import hash_content, hash_file


class Sample(NamedTuple):
    pixels: Tensor  # (3, height, width), uint8
    boxes: Tensor  # xyxy, in pixels
    labels: Tensor


class Detector(nn.Module, ABC):
    """Wraps a framework's `model`. Subclasses take its name, the class names, the image size and its settings."""

    model: Any
    # For `LoopSettings`, from the framework's reference training script. The keys are `--set` names: "lr0" is the base
    # learning rate, "clip" the maximum gradient norm, and "backbone_rate" the backbone's learning-rate multiplier.
    default_settings: ClassVar[dict[str, Any]]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @staticmethod
    @abstractmethod
    def hash_inputs(name: str, settings: dict[str, Any]) -> dict[str, str]:
        """Return the identity of the model under the key `"model"`, and the digest of each setting that names files."""

    @abstractmethod
    def raise_detection_limit(self, object_count: int) -> None:
        """Let `detect_objects` return at least `object_count` detections, unless a setting specifies the limit."""

    @abstractmethod
    def forward(self, samples: Sequence[Sample]) -> Tensor:
        """Return the sum of all loss terms for the batch `samples`."""

    @abstractmethod
    def detect_objects(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the `boxes`, `scores` and `labels` for one image, in the coordinates of `pixels`."""

    @abstractmethod
    def save_weights(self, directory: Path) -> None:
        """Save the model to `directory` in the framework's format."""


class TorchvisionDetector(Detector):
    """torchvision reserves class 0 for the background, so labels are shifted by 1 on input and output."""

    default_settings: ClassVar = {"optimizer": "SGD", "lr0": 0.01, "clip": 10, "backbone_rate": 1}

    def __init__(self, name: str, class_names: list[str], image_size: int | None, settings: dict[str, Any]) -> None:
        super().__init__()
        builder = models.get_model_builder(name)
        model_class = next(value for prefix, value in _TORCHVISION_CLASSES.items() if name.startswith(prefix))
        parameters = {*inspect.signature(builder).parameters, *inspect.signature(model_class).parameters}
        valid_keys = parameters - _RESERVED_PARAMETERS
        for key in settings.keys() - valid_keys:  # torchvision would ignore it
            choices = ", ".join(sorted(valid_keys))
            raise ValueError(f"unknown setting {key!r}. Besides the training loop's settings, {name} has: {choices}")
        if image_size and (size_keys := sorted(settings.keys() & {"min_size", "max_size"})):
            raise ValueError(
                f"--image-size {image_size} would override {' and '.join(size_keys)}; omit one or the other"
            )
        self.model = builder(num_classes=len(class_names) + 1, **settings)
        self._has_explicit_limit = bool(settings.keys() & {"detections_per_img", "box_detections_per_img"})
        if image_size:
            transform = self.model.transform
            transform.min_size, transform.max_size = (image_size,), image_size
            transform.fixed_size = transform.fixed_size and (image_size, image_size)

    @staticmethod
    def hash_inputs(name: str, settings: dict[str, Any]) -> dict[str, str]:
        return {"model": name}  # the builders take no paths, and the names of their weights are versioned

    def raise_detection_limit(self, object_count: int) -> None:
        head = getattr(self.model, "roi_heads", self.model)
        if not self._has_explicit_limit:
            head.detections_per_img = max(head.detections_per_img, object_count)

    def forward(self, samples: Sequence[Sample]) -> Tensor:
        images = [sample.pixels.to(self.device) / 255 for sample in samples]
        targets = [
            {"boxes": boxes.to(self.device), "labels": labels.to(self.device) + 1} for _, boxes, labels in samples
        ]
        return torch.stack([*self.model(images, targets).values()]).sum()

    def detect_objects(self, pixels: Tensor) -> dict[str, Tensor]:
        (detections,) = self.model([pixels.to(self.device) / 255])
        return {**detections, "labels": detections["labels"] - 1}

    def save_weights(self, directory: Path) -> None:
        torch.save(self.model.state_dict(), directory / "last.pt")


class TransformersDetector(Detector):
    default_settings: ClassVar = {"optimizer": "AdamW", "lr0": 1e-4, "clip": 0.1, "backbone_rate": 0.1}

    def __init__(self, name: str, class_names: list[str], image_size: int | None, settings: dict[str, Any]) -> None:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        super().__init__()
        self.processor = AutoImageProcessor.from_pretrained(name)
        if image_size:
            size_keys = ("height", "width") if self.processor.size.get("height") else ("shortest_edge", "longest_edge")
            self.processor = AutoImageProcessor.from_pretrained(name, size=dict.fromkeys(size_keys, image_size))
        id2label = dict(enumerate(class_names))
        label_maps = {"id2label": id2label, "label2id": {label: index for index, label in id2label.items()}}
        self.model = AutoModelForObjectDetection.from_pretrained(
            name, ignore_mismatched_sizes=True, **label_maps | settings
        )
        self._postprocess_options: dict[str, int] = {}

    @staticmethod
    def hash_inputs(name: str, settings: dict[str, Any]) -> dict[str, str]:
        from transformers.utils import cached_file

        hub_settings = {key: settings[key] for key in settings.keys() & _HUB_SETTINGS}
        # For a repository, this is in the snapshot that `from_pretrained` has downloaded.
        config_path = cached_file(name, "config.json", **hub_settings)
        digests = {"model": _hash_model_directory(Path(config_path).parent, settings)}
        for key, value in settings.items():
            if isinstance(value, str) and key not in _HUB_SETTINGS:
                if os.path.isfile(value):  # noqa: PTH113 (before Python 3.14, Path.is_file raises for a long string)
                    digests[key] = hash_file(Path(value))
                elif value and os.path.isfile(f"{value}/config.json"):  # noqa: PTH113
                    digests[key] = _hash_model_directory(Path(value), settings)
        return digests

    def raise_detection_limit(self, object_count: int) -> None:
        if top_k := inspect.signature(self.processor.post_process_object_detection).parameters.get("top_k"):
            self._postprocess_options = {"top_k": max(top_k.default, object_count)}

    def forward(self, samples: Sequence[Sample]) -> Tensor:
        annotations = [{"image_id": 0, "annotations": _convert_to_coco(sample)} for sample in samples]
        images = [sample.pixels for sample in samples]
        batch = self.processor(images, annotations=annotations, return_tensors="pt")
        labels = [target.to(self.device) for target in batch.pop("labels")]
        loss: Tensor = self.model(**batch.to(self.device), labels=labels).loss
        return loss

    def detect_objects(self, pixels: Tensor) -> dict[str, Tensor]:
        outputs = self.model(**self.processor(pixels, return_tensors="pt").to(self.device))
        (detections,) = self.processor.post_process_object_detection(
            outputs, threshold=0, target_sizes=[pixels.shape[1:]], **self._postprocess_options
        )
        return dict(detections)

    def save_weights(self, directory: Path) -> None:
        self.model.save_pretrained(directory)
        self.processor.save_pretrained(directory)


_TORCHVISION_CLASSES = {
    "fasterrcnn": detection.FasterRCNN,
    "retinanet": detection.RetinaNet,
    "fcos": detection.FCOS,
    "ssd": detection.ssd.SSD,
}
_RESERVED_PARAMETERS = {"kwargs", "num_classes", "backbone"}
_HUB_SETTINGS = {"cache_dir", "local_files_only", "revision", "subfolder", "token"}


def find_detector_class(name: str) -> type[TorchvisionDetector | TransformersDetector]:
    """Return the wrapper class for the model `name`: a torchvision name, or a transformers repository or directory."""
    prefixes = tuple(_TORCHVISION_CLASSES)
    torchvision_names = [model_name for model_name in models.list_models(detection) if model_name.startswith(prefixes)]
    if name in torchvision_names:
        return TorchvisionDetector
    if "/" not in name and not Path(name).is_dir():
        raise ValueError(
            f"unknown model {name!r}. Pass a .pt or .yaml file of Ultralytics, a repository or "
            f"directory of transformers, or one of torchvision's {', '.join(torchvision_names)}"
        )
    return TransformersDetector


def _hash_model_directory(directory: Path, settings: dict[str, Any]) -> str:
    """Return a digest of the files that `from_pretrained` reads, excluding model cards, logs and optimizer states."""
    use_safetensors = settings.get("use_safetensors") is not False
    safetensors_paths = list_visible_paths(directory, "*.safetensors") if use_safetensors else []
    paths = list_visible_paths(directory, "*config.json")
    paths += safetensors_paths or list_visible_paths(directory, "*model*.bin")
    paths += list_visible_paths(directory, "*.py") if settings.get("trust_remote_code") else []
    return hash_content({path.name: hash_file(path) for path in paths})


def _convert_to_coco(sample: Sample) -> list[dict[str, Any]]:
    rows = zip(convert(sample.boxes, "xyxy", "ltwh").tolist(), sample.labels.tolist(), strict=True)
    return [{"bbox": box, "category_id": label, "area": box[2] * box[3]} for box, label in rows]
