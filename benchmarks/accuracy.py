"""Compares ioukit with the tests' independent references on real data, and writes the tables of docs/accuracy.md."""

import argparse
from functools import partial
from itertools import combinations, product
from pathlib import Path

import numpy as np
import torch

import ioukit
from benchmarks.report import write_report
from examples import real_data
from testing.convergence import measure_convergence_rate
from testing.references import exact, exact3d, projections


def measure_pair_errors(data_directory):
    """Overlap of pairs"""
    yield "Data", "`fmt`", "Kind", "Pairs", "Overlapping", "Maximum error, float32", "Maximum error, float64"
    references_2d = {"iou": exact.iou, "giou": exact.hull_giou, "mgiou": exact.mgiou}
    references_3d = {"iou": exact3d.iou, "mgiou": _compute_reference_mgiou}
    poses = real_data.read_lmo_pairs(data_directory)
    for dataset_name, fmt, pairs, references in [
        ("ICDAR 2015", "polygon", real_data.read_icdar_pairs(data_directory), references_2d),
        ("DOTA", "polygon", real_data.read_dota_pairs(data_directory), references_2d),
        ("KITTI", "box3d", real_data.read_kitti_pairs(data_directory), references_3d),
        ("LM-O", "cuboid", poses, references_3d),
        ("LM-O", "corners3d", ioukit.convert(poses, "cuboid", "corners3d"), {"iou": exact3d.iou}),
        ("Argoverse 2", "cuboid", _load_consecutive_cuboids(data_directory), references_3d),
    ]:
        a, b = np.asarray(pairs).astype(np.float32).swapaxes(0, 1)
        overlap_count = (ioukit.iou(a, b, fmt=fmt) > 0).sum()
        for kind, reference in references.items():
            expected = np.array([reference(*pair, fmt) for pair in zip(a.tolist(), b.tolist(), strict=True)])
            results = (ioukit.iou(a.astype(dtype), b.astype(dtype), kind, fmt=fmt) for dtype in ("float32", "float64"))
            errors = [_format_max_error(actual, expected) for actual in results]
            yield dataset_name, f"`{fmt}`", f"`{kind}`", f"{len(a):,}", f"{overlap_count:,}", *errors


def measure_collision_errors(data_directory):
    """Collision losses on Argoverse 2, in float32"""
    yield "`fmt`", "Kind", "Agents", "Colliding", "Misclassified", "Maximum error"
    logs = [log.float().numpy() for log in real_data.read_argoverse_logs(data_directory)]
    for fmt, coordinate_indices in ("cxcywh_rad", [0, 1, 3, 4, 10]), ("cuboid", range(10)):
        for kind in "mgiou-", "depth":
            actual, expected = [], []
            for log in logs:
                shapes, is_present = log[..., coordinate_indices], ~np.isnan(log[..., 0])
                losses = ioukit.collision_loss(shapes, kind, fmt=fmt, dim=0, mask=is_present, reduction="none")
                actual += list(losses.T[is_present.T])
                for frame, frame_mask in zip(log.swapaxes(0, 1), is_present.T, strict=True):
                    expected += _compute_reference_collision_losses(frame[frame_mask], coordinate_indices, fmt, kind)
            actual, expected = np.array(actual), np.array(expected)
            counts = len(actual), (expected > 0).sum(), ((actual > 0) != (expected > 0)).sum()
            yield f"`{fmt}`", f"`{kind}`", *(f"{count:,}" for count in counts), _format_max_error(actual, expected)


def measure_convergence():
    """MGIoU+: fraction of 200 quadrilaterals that converge to IoU 0.95"""
    learning_rates = 0.01, 0.02, 0.05
    yield "Initial shape", "Derived from", "Convexity term", *(f"Learning rate {rate}" for rate in learning_rates)
    settings = (True, False), (True, True), (False, False)
    for initial_shape, (is_near_target, published) in product(("bow-tie", "dart"), settings):
        measure_fraction = partial(measure_convergence_rate, initial_shape, published=published)
        cells = [f"{measure_fraction(rate, is_near_target):.0%}" for rate in learning_rates]
        source = "Noisy target" if is_near_target else "Unrelated shape"
        yield initial_shape, source, "Published" if published else "Default", *cells


def _load_consecutive_cuboids(data_directory):
    """Return each Argoverse track's cuboids in two consecutive frames, at every 20th frame, as `(pairs, 2, 10)`."""
    logs = [log.numpy()[..., :10] for log in real_data.read_argoverse_logs(data_directory)]
    pairs = np.concatenate([np.stack([log[:, 1::20], log[:, :-1:20]], 2).reshape(-1, 2, 10) for log in logs])
    return pairs[~np.isnan(pairs).any((1, 2))]


def _compute_reference_mgiou(a, b, fmt):
    return projections.mgiou(projections.Shape(a, fmt), projections.Shape(b, fmt))


def _compute_reference_collision_losses(agents, coordinate_indices, fmt, kind):
    """Return the loss of each of `agents` in one frame. `coordinate_indices` selects the coordinates of `fmt`."""
    losses = [0.0] * len(agents)
    shapes = [projections.Shape(coordinates, fmt) for coordinates in agents[:, coordinate_indices]]
    radii = np.linalg.norm(agents[:, 3:6], axis=1) / 2
    is_near = np.linalg.norm(agents[:, None, :2] - agents[:, :2], axis=-1) < radii[:, None] + radii
    for i, j in combinations(range(len(agents)), 2):
        if is_near[i, j]:
            pair_loss = projections.compute_collision_loss(shapes[i], shapes[j], kind)
            losses[i] += pair_loss
            losses[j] += pair_loss
    return losses


def _format_max_error(actual, expected):
    return f"{np.abs(actual - expected).max():.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains the datasets that docs/accuracy.md lists")
    directory = parser.parse_args().directory
    tables = partial(measure_pair_errors, directory), partial(measure_collision_errors, directory), measure_convergence
    introduction = f"Measured with torch {torch.__version__.partition('+')[0]} on the Numba backend."
    write_report(introduction, tables, "accuracy.md")


if __name__ == "__main__":
    main()
