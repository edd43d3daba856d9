"""A plain PyTorch training loop for the detectors of torchvision and transformers. Implements `Trainer`."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.multiprocessing.spawn import spawn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.transforms.functional import pil_to_tensor
from tqdm import tqdm

from ...datasets import Dataset
from ...datasets.images import AnnotatedImage
from ...integrations import loss_state
from ..common.loss_spec import LossSpec
from .detectors import Detector, Sample, find_detector_class
from .runs import Run, TrainingConfig, install_loss, write_atomically


@dataclass(frozen=True)
class LoopSettings:
    """The names for `--set` that the loop reads; all others go to the model. They follow Ultralytics where possible."""

    optimizer: str
    lr0: float  # the base learning rate
    clip: float  # the maximum gradient norm; 0 disables clipping
    backbone_rate: float  # the backbone's learning-rate multiplier; 0 freezes it
    momentum: float = 0.9
    weight_decay: float = 1e-4
    warmup_epochs: float = 1
    fliplr: float = 0.5  # the probability of a horizontal flip
    workers: int = 0

    def __post_init__(self) -> None:
        if str(self.optimizer).lower() not in ("sgd", "adamw"):
            raise ValueError(f"optimizer must be SGD or AdamW; got {self.optimizer!r}")
        for name, value in vars(self).items():
            if name != "optimizer" and not (isinstance(value, int | float) and value >= 0):
                raise ValueError(f"{name} must be a non-negative number; got {value!r}")


def validate_inputs(config: TrainingConfig, data: Dataset, losses: Sequence[LossSpec]) -> None:
    if data.fmt != "xyxy":
        raise ValueError(
            f"{config.model} predicts axis-aligned boxes; rotated boxes need an OBB model such as yolo11n-obb.pt"
        )
    if len(data.train) < config.batch:
        raise ValueError(f"--batch {config.batch} needs as many training images; there are {len(data.train)}")
    detector, _ = _build_detector(config, data)
    for loss in losses:
        install_loss(detector.model, loss)


def hash_inputs(config: TrainingConfig) -> dict[str, str]:
    return find_detector_class(config.model).hash_inputs(config.model, config.settings)


def train_model(run: Run, device: str | None) -> None:
    devices = _parse_devices(device)
    if run.config.batch % len(devices):
        raise ValueError(f"--batch {run.config.batch} is not divisible by the number of devices, {len(devices)}")
    if len(devices) == 1:
        _train_epochs(run, devices[0])
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        spawn(_run_worker, (run, devices, Path(temporary_directory, "rendezvous")), len(devices))


def _parse_devices(text: str | None) -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if text is None:
        return [accelerator or torch.device("cpu")]
    try:
        devices = [torch.device(f"cuda:{name}" if name.isdecimal() else name) for name in text.lower().split(",")]
        for device in devices:
            torch.empty(0, device=device)  # raises if the device is unavailable
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {text!r}: {error}") from None
    return devices


def _build_detector(config: TrainingConfig, data: Dataset) -> tuple[Detector, LoopSettings]:
    detector_class = find_detector_class(config.model)
    model_settings = detector_class.default_settings | config.settings
    loop_keys = [field.name for field in fields(LoopSettings) if field.name in model_settings]
    loop_settings = LoopSettings(**{key: model_settings.pop(key) for key in loop_keys})
    try:
        return detector_class(config.model, data.class_names, config.image_size, model_settings), loop_settings
    except ModuleNotFoundError:
        raise
    except (TypeError, ImportError) as error:  # transformers raises ImportError if timm is missing
        raise ValueError(f"cannot build {config.model}: {error}") from None


def _run_worker(rank: int, run: Run, devices: list[torch.device], rendezvous_file: Path) -> None:
    if devices[rank].type == "cuda":
        torch.cuda.set_device(devices[rank])
    backend = distributed.get_default_backend_for_device(devices[rank])
    distributed.init_process_group(backend, rendezvous_file.as_uri(), world_size=len(devices), rank=rank)
    _train_epochs(run, devices[rank], rank, len(devices))
    distributed.destroy_process_group()


def _train_epochs(run: Run, device: torch.device, rank: int = 0, world_size: int = 1) -> None:
    torch.manual_seed(run.seed)
    detector, settings = _build_detector(run.config, run.data)
    install_loss(detector.to(device).model, run.loss)
    if run.max_detections is None:  # otherwise the stored runs were evaluated with the model's default limit
        detector.raise_detection_limit(max(len(image.objects["boxes"]) for image in run.data.val))
    dataset: Any = run.data.train
    # Without drop_last the sampler pads, and the step count would depend on the number of devices.
    sampler: Any = DistributedSampler(dataset, world_size, rank, seed=run.seed, drop_last=True)
    loader: Any = DataLoader(
        dataset,
        run.config.batch // world_size,
        sampler=sampler,
        num_workers=settings.workers,
        collate_fn=_AugmentingCollator(settings.fliplr),
        drop_last=True,  # batch normalization raises for a batch of one image
    )
    optimizer = _make_optimizer(detector, settings)
    scheduler = _make_scheduler(optimizer, settings.warmup_epochs * len(loader), run.config.epochs * len(loader))
    checkpointed: dict[str, Any] = {"model": detector.model, "loss": loss_state(detector.model)}
    checkpointed |= {"optimizer": optimizer, "schedule": scheduler}
    if run.checkpoint_path.exists():
        for key, state in torch.load(run.checkpoint_path, "cpu").items():
            checkpointed[key].load_state_dict(state)
    network = nn.parallel.DistributedDataParallel(detector, find_unused_parameters=True) if world_size > 1 else detector
    # In format 1, a run on several devices may have taken one more step per epoch.
    first_epoch = min(scheduler.last_epoch // len(loader), len(run.read_history()))
    scheduler.last_epoch = first_epoch * len(loader)
    for epoch in range(first_epoch, run.config.epochs):
        torch.manual_seed(hash((run.seed, epoch, rank)))  # so that a resumed run draws the same random numbers
        sampler.set_epoch(epoch)
        network.train()
        skipped_step_count = 0
        for samples in tqdm(loader, f"epoch {epoch + 1}", leave=False, disable=True if rank else None):
            network(samples).backward()
            if nn.utils.clip_grad_norm_(detector.parameters(), settings.clip or math.inf).isfinite():
                optimizer.step()
            else:
                skipped_step_count += 1
            optimizer.zero_grad()
            scheduler.step()
        if rank == 0:
            (run.directory / "weights").mkdir(exist_ok=True)
            detector.save_weights(run.directory / "weights")
            run.record_skipped_steps(epoch, skipped_step_count)
            run.record_epoch(epoch, _predict_detections(detector, run.data.val))
            with write_atomically(run.checkpoint_path) as temporary_path:
                torch.save({key: component.state_dict() for key, component in checkpointed.items()}, temporary_path)


@dataclass
class _AugmentingCollator:
    """Decodes a batch of images, and flips each horizontally with `flip_probability`."""

    flip_probability: float

    def __call__(self, images: list[AnnotatedImage]) -> list[Sample]:
        return [self._load_sample(image) for image in images]

    def _load_sample(self, image: AnnotatedImage) -> Sample:
        pixels, boxes = pil_to_tensor(image.load_pixels()), torch.tensor(image.objects["boxes"])
        if torch.rand(()) < self.flip_probability:
            pixels, boxes[:, [2, 0]] = pixels.flip(-1), image.size[0] - boxes[:, [0, 2]]
        return Sample(pixels, boxes.float(), torch.tensor(image.objects["labels"]))


def _make_optimizer(detector: Detector, settings: LoopSettings) -> torch.optim.Optimizer:
    backbone = [parameter for name, parameter in detector.named_parameters() if ".backbone." in name]
    head = [parameter for name, parameter in detector.named_parameters() if ".backbone." not in name]
    if not settings.backbone_rate:
        nn.ParameterList(backbone).requires_grad_(False)
    groups: Any = [{"params": head}, {"params": backbone, "lr": settings.lr0 * settings.backbone_rate}]
    if settings.optimizer.lower() == "sgd":
        return torch.optim.SGD(groups, settings.lr0, settings.momentum, weight_decay=settings.weight_decay)
    return torch.optim.AdamW(groups, settings.lr0, (settings.momentum, 0.999), weight_decay=settings.weight_decay)


def _make_scheduler(optimizer: torch.optim.Optimizer, warmup_steps: float, total_steps: int) -> LambdaLR:
    """Return a linear warmup over `warmup_steps`, multiplied by a cosine decay over `total_steps`."""

    def compute_factor(step: int) -> float:
        return min((step + 1) / (warmup_steps + 1), 1) * (1 + math.cos(math.pi * step / total_steps)) / 2

    return LambdaLR(optimizer, compute_factor)


@torch.no_grad()
def _predict_detections(detector: Detector, images: list[AnnotatedImage]) -> Iterator[dict[str, Tensor]]:
    detector.eval()
    for image in images:
        yield detector.detect_objects(pil_to_tensor(image.load_pixels()))
