"""Cuts DOTA's labels into overlapping tiles, and compares NMS with merging at restoring the objects.

A simulated detector reports, in each tile, the smallest rotated box around the visible part of each object. It makes no
other error, so every loss of AP comes from the tiles. Its scores are random, or higher for a more visible object.
"""

from functools import partial
from itertools import product
from pathlib import Path

import harness
import numpy as np
import shapely

import ioukit
from ioukit.datasets import read_annotations

FORMAT = "cxcywh_rad"
TILINGS = (1024, 200), (512, 100), (256, 64)  # the side of a tile and its overlap with the next, in pixels
MIN_VISIBLE_FRACTION = 0.1  # of an object's area, for the detector to report it

type Image = dict[str, np.ndarray]


def suppress_duplicates(image: Image, kind: str) -> Image:
    kept = ioukit.nms(image["boxes"], image["scores"], 0.5, labels=image["labels"], fmt=FORMAT, kind=kind)
    return {key: values[kept] for key, values in image.items()}


def merge_duplicates(image: Image, kind: str, method: str) -> Image:
    merged = ioukit.merge_detections(
        image["boxes"], image["scores"], 0.5, method=method, labels=image["labels"], fmt=FORMAT, kind=kind
    )
    return {"boxes": merged.shapes, "scores": merged.scores, "labels": merged.labels}


POSTPROCESSORS = {
    "None": lambda image: image,
    "NMS, `iou`": partial(suppress_duplicates, kind="iou"),
    "NMS, `ios`": partial(suppress_duplicates, kind="ios"),
    "Weighted, `ios`": partial(merge_duplicates, kind="ios", method="weighted"),
    "Enclosing, `ios`": partial(merge_duplicates, kind="ios", method="enclosing"),
}


def read_targets(data_directory: Path) -> list[Image]:
    """Return each image's objects, as the smallest rotated boxes around DOTA's quadrilaterals."""
    nested_directory = data_directory / "dota_examples"
    annotations = read_annotations((nested_directory if nested_directory.is_dir() else data_directory) / "labelTxt")
    boxes = ioukit.convert(annotations.shapes, annotations.fmt, FORMAT)
    images, labels = (np.array(table.list_shape_names()) for table in (annotations.images, annotations.classes))
    return [{"boxes": boxes[images == name], "labels": labels[images == name]} for name in np.unique(images)]


def cut_into_tiles(target: Image, tile_size: int, overlap: int) -> tuple[Image, np.ndarray]:
    """Return the detections of all tiles without scores, and the visible fraction of each one's object."""
    polygons = shapely.polygons(ioukit.convert(target["boxes"], FORMAT, "polygon"))
    starts = (np.arange(0, max(end - overlap, 1), tile_size - overlap) for end in shapely.total_bounds(polygons)[2:])
    tiles = np.array([shapely.box(x, y, x + tile_size, y + tile_size) for x, y in product(*starts)])
    tile_indices, indices = shapely.STRtree(polygons).query(tiles)
    parts = shapely.intersection(polygons[indices], tiles[tile_indices])
    fractions = shapely.area(parts) / shapely.area(polygons[indices])
    is_detected = fractions >= MIN_VISIBLE_FRACTION
    corners = shapely.get_coordinates(shapely.oriented_envelope(parts[is_detected])).reshape(-1, 5, 2)[:, :4]
    detections = {"boxes": ioukit.convert(corners, "polygon", FORMAT), "labels": target["labels"][indices[is_detected]]}
    return detections, fractions[is_detected]


def compute_pooled_ap(predictions: list[Image], targets: list[Image]) -> list[float]:
    """Return AP50 and AP75 of all objects as one class. In a mean over classes, a few rare objects would dominate."""
    pooled = ([x | {"labels": np.zeros(len(x["boxes"]), int)} for x in images] for images in (predictions, targets))
    evaluation = ioukit.evaluate_detections(
        *pooled, protocol="dota", fmt=FORMAT, iou_thresholds=[0.5, 0.75], recall_points=np.inf
    )
    return [evaluation.metrics["map_50"], evaluation.metrics["map_75"]]


def assign_scores(tiled_images: list[tuple[Image, np.ndarray]], uses_visibility: bool, seed: int) -> list[Image]:
    rng = np.random.default_rng(seed)
    return [
        image | {"scores": rng.uniform(0.5, 1, len(fractions)) * (fractions if uses_visibility else 1)}
        for image, fractions in tiled_images
    ]


def print_table(targets: list[Image], tile_size: int, overlap: int, seed_count: int) -> None:
    tiled_images = [cut_into_tiles(target, tile_size, overlap) for target in targets]
    fractions = np.concatenate([fractions for _, fractions in tiled_images])
    print(
        f"\nTiles of {tile_size} pixels that overlap by {overlap}: {sum(len(x['boxes']) for x in targets):,} objects, "
        f"{len(fractions):,} detections, {(fractions < 0.999).sum():,} of them cut; mean over {seed_count} seeds\n"
    )
    print("| Method | AP50, random | AP75, random | AP50, by visibility | AP75, by visibility |\n|---|--:|--:|--:|--:|")
    for name, postprocess in POSTPROCESSORS.items():
        means = []
        for uses_visibility in False, True:
            trials = (map(postprocess, assign_scores(tiled_images, uses_visibility, i)) for i in range(seed_count))
            means.extend(np.mean([compute_pooled_ap(list(predictions), targets) for predictions in trials], 0))
        print(f"| {name} | {' | '.join(f'{mean:.3f}' for mean in means)} |", flush=True)


def main(data_directory: Path, seed_count: int) -> None:
    targets = read_targets(data_directory)
    for tile_size, overlap in TILINGS:
        print_table(targets, tile_size, overlap, seed_count)


if __name__ == "__main__":
    harness.run_script(main, __doc__, seed_count=10)
