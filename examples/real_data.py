"""Readers of real shape pairs and tracks, in ioukit's formats.

Each reader's `data_directory` is the dataset's directory or its parent. docs/accuracy.md describes the datasets.
"""

import csv
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import product, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import yaml
from scipy.spatial.transform import Rotation
from torch import Tensor

import ioukit
from ioukit.datasets import read_annotations


class MissingDataError(ValueError):
    """The directory does not contain the dataset."""


class Word(NamedTuple):
    quad: np.ndarray  # (4, 2)
    is_legible: bool


class TrackedObject(NamedTuple):
    class_name: str  # in lowercase
    box: np.ndarray  # in `box3d`, with z up
    score: float  # NaN for ground truth


def read_icdar_images(data_directory: Path) -> Iterator[tuple[list[Word], list[Word]]]:
    """Yield the detections and the ground truth of each ICDAR 2015 image."""

    def parse_word(line: str) -> Word:
        fields = line.split(",")
        return Word(_parse_quad(fields), fields[8:9] != ["###"])

    for label_path in _find_files(data_directory, "icdar2015", "gt/gt_*.txt"):
        detection_path = label_path.parents[1] / "detections" / label_path.name.replace("gt_", "res_")
        yield _parse_lines(detection_path, parse_word), _parse_lines(label_path, parse_word)


def read_icdar_pairs(data_directory: Path) -> Tensor:
    """Return each pair of a detected and a ground-truth word whose bounding boxes intersect, as `(pairs, 2, 4, 2)`."""
    pairs = ((a.quad, b.quad) for image in read_icdar_images(data_directory) for a, b in product(*image))
    return _stack_shapes([pair for pair in pairs if _has_intersecting_bounds(*pair)], data_directory)


def read_dota_pairs(data_directory: Path) -> Tensor:
    """Return each DOTA object paired with itself and with each object whose bounding box it intersects."""
    pairs = []
    for label_path in _find_files(data_directory, "dota_examples", "labelTxt/*.txt"):
        quads = _parse_lines(label_path, lambda line: _parse_quad(line.split()), header_prefixes=("imagesource", "gsd"))
        pairs += [(a, b) for index, a in enumerate(quads) for b in quads[index:] if _has_intersecting_bounds(a, b)]
    return _stack_shapes(pairs, data_directory)


def read_kitti_frames(data_directory: Path) -> Iterator[tuple[list[TrackedObject], list[TrackedObject]]]:
    """Yield the tracker's output and the ground truth of each KITTI frame, without the `DontCare` regions."""
    for label_path in _find_files(data_directory, "kitti_tracking", "label_02/*.txt"):
        frames = defaultdict(lambda: ([], []))
        for source_index, path in enumerate([label_path.parents[1] / "tracker_output" / label_path.name, label_path]):
            source = read_annotations(path, fmt="box3d")
            names, scores = source.classes.list_shape_names(), source.attributes.get("scores", repeat(math.nan))
            for frame, name, box, score in zip(source.images.shape_ids, names, source.shapes, scores, strict=False):
                frames[frame][source_index].append(TrackedObject(name.lower(), box, float(score)))
        yield from (frames[frame] for frame in sorted(frames))


def read_kitti_pairs(data_directory: Path) -> Tensor:
    """Return each tracked object paired with each ground-truth object within 3 m, in `box3d`."""

    def is_nearby(detection: TrackedObject, ground_truth: TrackedObject) -> bool:
        bottom_centers = [box[:3] - (0, 0, box[5] / 2) for box in (detection.box, ground_truth.box)]
        return math.dist(*bottom_centers) < 3

    pairs = [
        (a.box, b.box) for frame in read_kitti_frames(data_directory) for a, b in product(*frame) if is_nearby(a, b)
    ]
    return _stack_shapes(pairs, data_directory)


def read_lmo_pairs(data_directory: Path) -> Tensor:
    """Return each LM-O object's highest-scoring pose estimate paired with its ground truth, in `cuboid`."""
    (info_path,) = _find_files(data_directory, "lmo_poses", "models_info.yml")
    with _add_error_location(info_path):
        models = yaml.safe_load(info_path.read_bytes())
        sizes = {int(key): [float(model[f"size_{axis}"]) for axis in "xyz"] for key, model in models.items()}

    def parse_pose(row: dict[str, str]) -> tuple[float, tuple[int, int, int], np.ndarray]:
        key = int(row["scene_id"]), int(row["im_id"]), int(row["obj_id"])
        quaternion = Rotation.from_matrix(_parse_numbers(row["r"].split(), 9).reshape(3, 3)).as_quat()[[3, 0, 1, 2]]
        return float(row["score"]), key, np.r_[_parse_numbers(row["t"].split(), 3), sizes[key[2]], quaternion]

    def read_best_poses(file_name: str) -> dict[tuple[int, int, int], np.ndarray]:
        poses = sorted(_parse_csv(info_path.with_name(file_name), parse_pose), key=lambda pose: pose[0])
        return {key: cuboid for _, key, cuboid in poses}

    estimates, ground_truth = read_best_poses("megapose_estimates.csv"), read_best_poses("ground_truth.csv")
    pairs = [(estimates[key], ground_truth[key]) for key in sorted(estimates.keys() & ground_truth.keys())]
    return _stack_shapes(pairs, data_directory)


def read_argoverse_logs(data_directory: Path) -> Iterator[Tensor]:
    """Yield each Argoverse 2 log as `(tracks, frames, 11)`: a `cuboid` and its yaw, or NaN where a track is absent."""
    columns = "track", "frame", "x", "y", "z", "length", "width", "height", "qw", "qx", "qy", "qz", "yaw"

    def parse_row(row: dict[str, str]) -> np.ndarray:
        return _parse_numbers([row[column] for column in columns], len(columns))

    for log_path in _find_files(data_directory, "argoverse2_tracks", "*.csv"):
        rows = _stack_shapes(_parse_csv(log_path, parse_row), log_path)
        track_indices = rows[:, 0].unique(return_inverse=True)[1]
        frame_indices = (rows[:, 1] - rows[:, 1].min()).long()
        tracks = rows.new_full((int(track_indices.max()) + 1, int(frame_indices.max()) + 1, 11), math.nan)
        tracks[track_indices, frame_indices] = rows[:, 2:]
        yield tracks


# The reader and the format of each dataset of detections paired with ground truth.
PAIR_DATASETS = {
    "icdar2015": (read_icdar_pairs, "polygon"),
    "kitti_tracking": (read_kitti_pairs, "box3d"),
    "lmo_poses": (read_lmo_pairs, "cuboid"),
}


def read_available_pairs(
    data_directory: Path, names: Iterable[str], min_iou: float = 0
) -> dict[str, tuple[Tensor, str]]:
    """Return the pairs with an IoU of at least `min_iou`, and their format, for each dataset in `names` that exists.

    Raises `MissingDataError` if none exists.
    """
    datasets, errors = {}, []
    for name in names:
        read_pairs, fmt = PAIR_DATASETS[name]
        try:
            pairs = read_pairs(data_directory)
        except MissingDataError as error:
            errors.append(str(error))
        else:
            datasets[name] = pairs[ioukit.iou(*pairs.unbind(1), fmt=fmt) >= min_iou], fmt
    if not datasets:
        raise MissingDataError("; ".join(errors))
    return datasets


def _find_files(data_directory: Path, dataset_name: str, pattern: str) -> list[Path]:
    if paths := sorted((data_directory / dataset_name).glob(pattern)) or sorted(data_directory.glob(pattern)):
        return paths
    raise MissingDataError(f"{data_directory} contains neither {dataset_name}/{pattern} nor {pattern}")


@contextmanager
def _add_error_location(location: object) -> Iterator[None]:
    """Convert a parsing error to a `ValueError` that starts with `location`."""
    try:
        yield
    except KeyError as error:
        hint = ". A CSV file must start with its column names" if ".csv" in str(location) else ""
        raise ValueError(f"{location}: {error} is missing{hint}") from None
    except (ValueError, IndexError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise ValueError(f"{location} is not in the dataset's published format: {error}") from None


def _parse_lines[T](path: Path, parse_line: Callable[[str], T], header_prefixes: tuple[str, ...] = ()) -> list[T]:
    """Return `parse_line` of each line of `path` that is not blank and does not start with one of `header_prefixes`."""
    with _add_error_location(path):
        lines = path.read_text("utf-8-sig").splitlines()
    items = []
    for line_number, line in enumerate(lines, 1):
        if line.strip(", \t") and not line.lower().startswith(header_prefixes):
            with _add_error_location(f"{path}, line {line_number}"):
                items.append(parse_line(line))
    return items


def _parse_csv[T](path: Path, parse_row: Callable[[dict[str, str]], T]) -> list[T]:
    """Return `parse_row` of each row of `path`, which it receives as a dict keyed by lowercase column name."""
    header: list[str] = []

    def parse_line(line: str) -> list[T]:
        cells = next(csv.reader([line]))
        if header:
            return [parse_row(dict(zip(header, cells, strict=False)))]
        header.extend(cell.strip().lower() for cell in cells)
        return []

    return [item for items in _parse_lines(path, parse_line) for item in items]


def _parse_numbers(fields: list[str], count: int) -> np.ndarray:
    numbers = np.array(fields, float)
    if len(numbers) != count or not np.isfinite(numbers).all():
        raise ValueError(f"expected {count} finite numbers; got {fields}")
    return numbers


def _parse_quad(fields: list[str]) -> np.ndarray:
    return _parse_numbers(fields[:8], 8).reshape(4, 2)


def _stack_shapes(shapes: list, source: Path) -> Tensor:
    if not shapes:
        raise ValueError(f"{source} contains no shapes to compare")
    return torch.tensor(np.array(shapes))


def _has_intersecting_bounds(a: np.ndarray, b: np.ndarray) -> bool:
    return bool((np.maximum(a.min(0), b.min(0)) <= np.minimum(a.max(0), b.max(0))).all())
