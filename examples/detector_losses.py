"""Compares CIoU, N-CIoU and MGIoU by training the anchor-based detector of dense_detector.py on BCCD.

The design was fixed before the first run, after a pilot with seeds from 1000:

- Each seed trains all of `ARMS`, with the same initial weights, batches and augmentation. Seeds start at 0.
- The learning rate is constant after the warmup. Weights are averaged over each of `WINDOW_COUNT` windows of epochs.
- The outcome is the AP of the last window's average on the `val` and `test` images. Each arm is compared with CIoU by
  a paired 95% t-interval over the seeds. AP50, AP75 and the earlier windows are secondary.
- Training has converged if each arm's mean AP changes by less than 0.5 points between the last two windows.
- The experiment stops after 12 seeds or 82 minutes, whichever is first. Only seeds with all arms finished count.

Each finished run is saved under `detector-losses/`. To resume, or to add seeds, run the command again.
"""

import hashlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from itertools import compress, product
from pathlib import Path
from typing import Any, NamedTuple

import dense_detector
import harness
import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional
from torch.optim import swa_utils
from tqdm import tqdm

import ioukit
from ioukit.datasets import AnnotatedImage, load_dataset

IMAGE_SIZE = (160, 120)  # a quarter of BCCD's width and height
PADDING = 4  # rows above and below, so that the height is divisible by 16
MAX_SHIFT = 8
BATCH_SIZE = 8
LEARNING_RATE = 0.015
WEIGHT_DECAY = 0.05
WARMUP_STEPS = 50
WINDOW_COUNT = 5
BOX_GAIN = 5
GRADIENT_RATIO = 7  # the pilot's `measure_gradient_ratio` for N-CIoU, which was 6.8 to 7.3 throughout training
ARMS = {
    "CIoU": ("ciou", BOX_GAIN),
    "N-CIoU": ("n-ciou", BOX_GAIN),
    "N-CIoU, matched gain": ("n-ciou", BOX_GAIN * GRADIENT_RATIO),
    "MGIoU": ("mgiou", BOX_GAIN),
}
METRICS = {"AP": "ap", "AP50": "ap50", "AP75": "ap75"}

type Run = dict[str, Any]


class Split(NamedTuple):
    images: Tensor
    boxes: Tensor  # padded, as cxcywh
    labels: Tensor


def load_split(images: list[AnnotatedImage]) -> Split:
    pixels = torch.from_numpy(np.stack([image.load_pixels().resize(IMAGE_SIZE) for image in images])).float()
    pixels = (pixels - pixels.mean((1, 2), keepdim=True)) / 32
    boxes = [image.objects["boxes"] / image.coordinate_scale * (IMAGE_SIZE * 2) + (0, PADDING) * 2 for image in images]
    targets = dense_detector.pad_targets(
        [ioukit.convert(torch.tensor(corners).float(), "xyxy", "cxcywh") for corners in boxes],
        [torch.tensor(image.objects["labels"]) for image in images],
    )
    return Split(functional.pad(pixels, (0, 0, 0, 0, PADDING, PADDING)).permute(0, 3, 1, 2), *targets)


def sample_batches(split: Split) -> Iterator[Split]:
    """Yield one epoch of batches. Each image is randomly flipped, and shifted by up to `MAX_SHIFT` pixels."""
    height, width = split.images.shape[2:]
    size = torch.tensor([width, height])
    for indices in torch.randperm(len(split.images)).tensor_split(math.ceil(len(split.images) / BATCH_SIZE)):
        images, boxes, labels = (tensor[indices] for tensor in split)
        flips = torch.rand(len(indices), 1, 2) < 0.5
        shifts = torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, flips.shape)
        for image, [flip], [(x, y)] in zip(images, flips.tolist(), shifts.tolist(), strict=True):
            image[:] = functional.pad(image.flip(list(compress((2, 1), flip))), (x, -x, y, -y))
        centers = torch.where(flips, size - boxes[..., :2], boxes[..., :2]) + shifts
        corners = ioukit.convert(torch.cat([centers, boxes[..., 2:]], 2), "cxcywh", "xyxy")
        boxes = ioukit.convert(corners.clamp(min=0).minimum(size.repeat(2)), "xyxy", "cxcywh")
        yield Split(images, boxes, labels.where(boxes[..., 2:].amin(2) >= 2, -1))


def train_detector(
    train: Split, class_count: int, kind: str, gain: float, seed: int, window_epoch_count: int
) -> Iterator[dense_detector.AnchorBasedDetector]:
    """Train a detector, and yield the average of its weights after each window of `window_epoch_count` epochs."""
    torch.manual_seed(seed)
    model = dense_detector.AnchorBasedDetector(class_count).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARMUP_STEPS, total_iters=WARMUP_STEPS)
    for _ in range(WINDOW_COUNT):
        average = swa_utils.AveragedModel(model)
        for _ in range(window_epoch_count):
            for batch in sample_batches(train):
                box_loss, score_loss = model.compute_losses(*batch, kind)
                (gain * box_loss + score_loss).backward()
                optimizer.step()
                optimizer.zero_grad()
                warmup.step()
                average.update_parameters(model)
        swa_utils.update_bn(sample_batches(train), average)
        yield average.module


def measure_gradient_ratio(model: dense_detector.AnchorBasedDetector, train: Split, kind: str) -> float:
    """Return the norm of CIoU's gradient in the weights of `model` over that of `kind`, each summed over one epoch."""
    norms = {"ciou": 0.0, kind: 0.0}
    for batch in sample_batches(train):
        for name in norms:
            box_loss, _ = model.train().compute_losses(*batch, name)
            norms[name] += torch.nn.utils.get_total_norm(torch.autograd.grad(box_loss, list(model.parameters()))).item()
    return norms["ciou"] / norms[kind]


def run_arm(train: Split, test: Split, class_count: int, arm: str, seed: int, window_epoch_count: int) -> Run:
    """Return one run's `METRICS` in percent for each window, its CPU time, and for CIoU the final gradient ratios."""
    start_time = time.process_time()
    run: Run = {metric: [] for metric in METRICS}
    for model in train_detector(train, class_count, *ARMS[arm], seed, window_epoch_count):
        scores = dense_detector.evaluate_model(model, *test)
        for metric, field in METRICS.items():
            run[metric].append(100 * getattr(scores, field))
    run["class_ap"] = [100 * class_scores.ap for class_scores in scores.classes.values()]
    if arm == "CIoU":
        run["gradient_ratios"] = {kind: measure_gradient_ratio(model, train, kind) for kind in ("n-ciou", "mgiou")}
    return run | {"cpu_seconds": time.process_time() - start_time}


def format_interval(differences: Sequence[float]) -> str:
    """Return the mean of `differences`, with its 95% t-interval if there are at least two."""
    text = f"{np.mean(differences):+.2f}"
    if len(differences) < 2:
        return text
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    return f"{text} ({low:+.2f} to {high:+.2f})"


def print_report(runs: dict[str, list[Run]], window_epoch_count: int) -> None:
    """Print Markdown tables of `runs`, which has one list of runs per arm, in the order of the seeds."""
    # Each metric is an array (arms, seeds, windows).
    metrics = {metric: np.array([[run[metric] for run in runs[arm]] for arm in ARMS]) for metric in METRICS}
    print(f"{len(runs['CIoU'])} seeds; mean ± standard deviation, and paired differences with 95% intervals")

    columns = {}
    for metric, values in metrics.items():
        final = values[..., -1]
        columns[metric] = [harness.format_mean_and_std(row) for row in final]
        columns[f"{metric} against CIoU"] = ["", *map(format_interval, final[1:] - final[0])]
    harness.print_table(ARMS, columns)

    ap = metrics["AP"]
    columns = {
        f"AP, epoch {(window + 1) * window_epoch_count}": [harness.format_mean_and_std(row) for row in ap[..., window]]
        for window in range(WINDOW_COUNT)
    }
    harness.print_table(ARMS, columns | {"Last change": list(map(format_interval, ap[..., -1] - ap[..., -2]))})

    print()
    for kind in runs["CIoU"][0]["gradient_ratios"]:
        ratio = harness.format_mean_and_std([run["gradient_ratios"][kind] for run in runs["CIoU"]])
        print(f"Gradient norm of ciou over {kind}, at the final weights of CIoU: {ratio}")
    print(f"CPU time: {sum(run['cpu_seconds'] for arm in ARMS for run in runs[arm]) / 60:.0f} minutes")


def main(data_directory: Path, seed_count: int, window_epoch_count: int) -> None:
    dataset_root = data_directory / "bccd" if (data_directory / "bccd").is_dir() else data_directory
    dataset = load_dataset(dataset_root, train="train", val=["val", "test"])
    train, test = load_split(dataset.train), load_split(dataset.val)
    # Runs are reused only if the code, the data and the epoch count are unchanged.
    sources = [Path(path).read_bytes() for path in (__file__, dense_detector.__file__)]
    digest = hashlib.sha256(b"".join(sources + [tensor.numpy().tobytes() for tensor in (*train, *test)])).hexdigest()
    output_directory = Path("detector-losses", f"{digest[:12]}-{WINDOW_COUNT * window_epoch_count}-epochs")
    output_directory.mkdir(parents=True, exist_ok=True)
    runs: dict[str, list[Run]] = {arm: [] for arm in ARMS}
    for seed, (arm, (kind, gain)) in tqdm(list(product(range(seed_count), ARMS.items())), "Runs", delay=1, leave=False):
        path = output_directory / f"{kind}_gain{gain}_seed{seed}.json"
        if not path.exists():
            run = run_arm(train, test, len(dataset.class_names), arm, seed, window_epoch_count)
            path.with_suffix(".partial").write_text(json.dumps(run))
            path.with_suffix(".partial").replace(path)  # atomic, so an interrupt leaves no truncated result
        runs[arm].append(json.loads(path.read_text()))
    print_report(runs, window_epoch_count)


if __name__ == "__main__":
    harness.run_script(main, __doc__, seed_count=12, window_epoch_count=20)
