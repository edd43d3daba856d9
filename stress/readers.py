"""Each corrupted file gives a valid result, or a short error message that names the cause, within seconds."""

import json
import math
import random
import signal
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import ioukit
from ioukit.cli.scoring import score_files
from ioukit.datasets import load_dataset, read_annotations
from ioukit.lab.demo import read_ground_truth
from ioukit.lab.experiments import read_pairs
from testing.fixtures.annotation_files import (
    SQUARE,
    TextDirectory,
    convert_to_rotated,
    make_dota_class_directory,
    make_text_directory,
    save_annotations,
)
from testing.fixtures.dataset_directories import DATASET_WRITERS, format_voc_xml, make_splits
from testing.references.coco import convert_to_coco, make_scenes

from .harness import CheckResult
from .mutations import mutate_content

_TIMEOUT_SECONDS = 5  # of CPU time
_MAX_MESSAGE_LENGTH = 1000
_POLYGON_ROW, _POSE_ROW = "0 .1 .4 .3 .2 .6 .3 .5 .8\n", "1 .5 .5 .2 .2 .45 .45 2 0 0 0\n"
_KITTI_ROW = "Car 0.00 0 -1.58 587 173 614 200 1.5 1.6 4 -0.6 1.7 46 0"


def run_checks(short: bool) -> Iterator[CheckResult]:
    for name, (is_valid, *contents) in _make_samples().items():
        paths = [Path(save_annotations(f"{name} {index}", content)) for index, content in enumerate(contents)]
        yield fuzz_reader(name, is_valid, paths, trial_count=50 if short else 2000)
    for write_dataset in DATASET_WRITERS:
        path = write_dataset(Path(write_dataset.__name__.removeprefix("write_")), make_splits(1, 1))
        yield fuzz_reader(f"training on {path}", _has_finite_boxes, [path], trial_count=10 if short else 500)


def fuzz_reader(name: str, is_valid: Callable[..., bool], paths: list[Path], trial_count: int) -> CheckResult:
    """Fuzz a reader: mutate one file under `paths` and call `is_valid(*paths)`, `trial_count` times.

    `is_valid` reads the files or directories and returns whether the result is valid.
    """
    assert is_valid(*paths)
    files = [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    outcome_counts, failures = Counter(), {}
    for _ in range(trial_count):
        file = random.choice(files)
        original = file.read_bytes()
        mutated = mutate_content(original, is_json=original.startswith((b"{", b"[")))
        file.write_bytes(mutated)
        outcome = _run_trial(partial(is_valid, *paths))
        outcome_counts[outcome] += 1
        if outcome not in ("accepted", "rejected"):
            failures.setdefault(outcome, f"{outcome} on {file}: {mutated!r:.400}")
        file.write_bytes(original)
    summary = f"{outcome_counts['accepted']:,} accepted and {outcome_counts['rejected']:,} rejected of {trial_count:,}"
    return CheckResult(name, "\n        ".join([summary, *failures.values()]), not failures)


def _run_trial(is_valid: Callable[[], bool]) -> str:
    """Return "accepted", "rejected", or a description of the failure."""
    signal.signal(signal.SIGPROF, _raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, _TIMEOUT_SECONDS)
    try:
        with warnings.catch_warnings(action="error"):
            outcome = "accepted" if is_valid() else "an invalid result"
    except OSError as error:  # the operating system may reject a path from the file
        outcome = "rejected" if error.filename else repr(error)
    except Exception as error:
        outcome = _classify_error(error)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return outcome


def _classify_error(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"{frame.filename}:{frame.lineno}"
    is_in_package = Path(frame.filename).is_relative_to(Path(ioukit.__file__).parent)
    # Only ioukit's explicit errors count. A ValueError from inside NumPy would not tell a user the cause.
    if not (isinstance(error, ValueError) and is_in_package and frame.line.startswith("raise")):
        return f"{error!r:.60} from {location}"
    is_readable = len(str(error)) <= _MAX_MESSAGE_LENGTH and str(error).isprintable()
    return "rejected" if is_readable else f"an unreadable message from {location}"


def _raise_timeout(*_: object) -> None:
    raise RuntimeError(f"over {_TIMEOUT_SECONDS} s of CPU")


def _make_samples() -> dict[str, tuple]:
    """Return, by sample name, the `is_valid` argument of `fuzz_reader`, followed by the content of each path."""
    detections, targets = make_scenes(random.randrange(2**32), image_count=2, max_object_count=3)
    (dataset, results), rotated = convert_to_coco(detections, targets), convert_to_coco(detections, targets)
    convert_to_rotated(rotated[0]["annotations"] + rotated[1], "cxcywh_rad")
    results_dataset = json.loads(json.dumps(dataset)) | {"annotations": results}
    yolo, obb, dota = (
        [make_text_directory(images, syntax) for images in (targets, detections)] for syntax in ("yolo", "obb", "dota")
    )
    classes_file = {"classes.txt": "\n".join("abcdefgh")}
    box_pairs = TextDirectory({"pairs.csv": "x1,y1,x2,y2,x1,y1,x2,y2\n" + "0,0,1.5,1,0,0,2,1e0\n" * 3})
    polygon_pairs = TextDirectory({"pairs.csv": "0 0 4 0 4 4 " * 2})
    named_pairs = TextDirectory({"pairs.csv": "id,xmin,xmax,ymin,ymax,gt_x1,gt_x2,gt_y1,gt_y2\na,0,4,1,2,1,4,1,5\n"})
    voc = TextDirectory({"a.xml": format_voc_xml([(0, [0, 1, 29, 39])] * 2)})
    dota_square, corners = TextDirectory({"a.txt": f"{SQUARE} ship 0"}), SQUARE.replace(" ", ",")
    icdar = TextDirectory({"gt_img_1.txt": f"{corners},a,b\n{corners},###"}), TextDirectory({"res_img_1.txt": corners})
    ids = {"image_id": 1, "category_id": 1}
    cvat_entry = ids | {"bbox": [0, 0, 4, 2], "attributes": {"rotation": 90.0}}
    obb_entry = ids | {"score": 0.9, "rbox": [2, 1, 4, 2, 1.57], "poly": [1, -1, 3, -1, 3, 3, 1, 3]}
    return {
        "COCO results": (_has_valid_metrics, dataset, results),
        "COCO datasets": (_has_valid_metrics, dataset, results_dataset),
        "rotated COCO": (_has_valid_metrics, *rotated),
        "YOLO": (_has_valid_metrics, *(TextDirectory(files | classes_file) for files in yolo)),
        "YOLO OBB": (_has_valid_metrics, *obb),
        "DOTA": (_has_valid_metrics, *dota),
        "DOTA by class": (_has_valid_metrics, dota[0], make_dota_class_directory(detections)),
        "YOLO polygons and poses": (_has_finite_shapes, TextDirectory({"a.txt": _POLYGON_ROW + _POSE_ROW})),
        "YOLO with a header": (_has_finite_shapes, TextDirectory({"a.txt": "class score cx cy w h\n0 .9 .5 .5 .2 .2"})),
        "VOC": (_has_valid_metrics, voc, TextDirectory({"comp4_det_val_cat.txt": "a 0.9 1 2 30 40\n" * 2})),
        "DOTA Task 2": (_has_valid_metrics, dota_square, TextDirectory({"Task2_ship.txt": "a 0.9 0 0 10 10\n" * 2})),
        "KITTI": (_has_valid_metrics, *(TextDirectory({"0.txt": _KITTI_ROW + score}) for score in ("", " 0.9"))),
        "ICDAR": (_has_valid_metrics, *icdar),
        "CVAT and Ultralytics OBB": (_has_valid_metrics, [cvat_entry], [obb_entry]),
        "named pairs": (partial(_has_valid_pairs, fmt="xyxy"), named_pairs),
        "the demo's labels": (lambda path: bool(read_ground_truth(path).boxes.isfinite().all()), rotated[0]),
        "pairs of boxes": (partial(_has_valid_pairs, fmt="xyxy"), box_pairs),
        "pairs of polygons": (partial(_has_valid_pairs, fmt="polygon"), polygon_pairs),
    }


def _has_valid_metrics(ground_truth_path: Path, detections_path: Path) -> bool:
    report = score_files(ground_truth_path, detections_path, allow_unknown=True)
    return all(0 <= value <= 1 or math.isnan(value) for value in report.scores.figures().values())


def _has_finite_shapes(path: Path) -> bool:
    return bool(np.isfinite(read_annotations(path).shapes).all())


def _has_finite_boxes(dataset_path: Path) -> bool:
    data = load_dataset(dataset_path)
    return all(np.isfinite(image.objects["boxes"]).all() for image in data.train + data.val)


def _has_valid_pairs(directory: Path, fmt: str) -> bool:
    pred, target = read_pairs(directory / "pairs.csv", fmt)
    return pred.shape == target.shape and bool((pred.isfinite() & target.isfinite()).all())
