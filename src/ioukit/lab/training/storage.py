"""The output directory of a comparison: how it is selected, and its manifest `comparison.json`."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from filelock import FileLock

from ...datasets import Dataset
from ..common.directories import iterate_output_directories
from ..common.loss_spec import LossSpec, parse_options
from . import format_1
from .digests import FileSnapshot, hash_content, hash_image
from .fingerprints import compute_fingerprint, is_same_loss
from .runs import Run, TrainingConfig, read_json, write_json

_STORED_FORMAT = 2
_MANIFEST = "comparison.json"


@dataclass
class ComparisonRequest:
    """The arguments of one command, with the digests of its files."""

    config: TrainingConfig
    setting_texts: Sequence[str]  # the arguments of --set
    data: Dataset
    losses: list[LossSpec]
    seeds: Sequence[int]
    input_digests: dict[str, str]  # of the model, and of each setting that names files
    image_files: FileSnapshot
    list_format_1_data: Callable[[], list[Dataset]]  # the ways in which that release may have read the same files

    @cached_property
    def image_digests(self) -> list[list[str]]:
        return [[hash_image(image, self.image_files) for image in split] for split in (self.data.train, self.data.val)]

    @property
    def data_digest(self) -> str:
        return hash_content([self.data.class_names, *map(sorted, self.image_digests)])


class RunPlan(NamedTuple):
    directory: Path
    runs: list[list[Run]]  # by loss, then by seed
    notes: list[str]


def claim_directory(request: ComparisonRequest, directory: Path | None) -> RunPlan:
    """Record `request` in `directory` and return its runs. None selects the first compatible default directory."""
    for candidate in [directory] if directory else _list_default_directories(request):
        if not _find_conflict(candidate, request):
            with FileLock(candidate / "comparison.lock"):
                if not _find_conflict(candidate, request):  # another command may have claimed it meanwhile
                    return _plan_runs(candidate, request)
    raise ValueError(f"{_find_conflict(candidate, request)}. Pass another --out")


def _list_default_directories(request: ComparisonRequest) -> Iterable[Path]:
    """Compatible comparisons come first, so that a gap in the numbers does not hide their runs."""
    directories = (path.parent for path in Path().glob(f"*/{_MANIFEST}"))
    existing = [path for path in directories if re.fullmatch(r"ioukit-train(-\d+)?", path.name)]
    existing.sort(key=lambda path: (len(path.name), path))  # in numeric order
    conflicts = {path: _find_conflict(path, request) for path in existing}
    compatible = [path for path, conflict in conflicts.items() if not conflict]
    if conflicts and not compatible:
        print(*conflicts.values(), sep="\n", file=sys.stderr)
    return chain(compatible, iterate_output_directories("train"))


def _find_conflict(directory: Path, request: ComparisonRequest) -> str | None:
    """Return the reason why the runs in `directory` are not comparable with the request's, if there is one."""
    stored = read_json(directory / _MANIFEST, None)
    if stored is None:
        return f"{directory} has runs but no {_MANIFEST}" if any(directory.glob("runs/*/history.json")) else None
    differences = min((_list_differences(stored, variant) for variant in _iterate_variants(stored, request)), key=len)
    return f"{directory} holds a comparison with {'; '.join(differences)}" if differences else None


def _iterate_variants(stored: dict[str, Any], request: ComparisonRequest) -> Iterator[ComparisonRequest]:
    """Yield `request`, and for a comparison that began in format 1, its settings and data as that release read them."""
    yield request
    if stored["format"] == 1 or "format_1_losses" in stored:
        lowercased = replace(request.config, settings=parse_options(request.setting_texts, format_1.parse_value))
        for data, config in product([request.data, *request.list_format_1_data()], [request.config, lowercased]):
            yield replace(request, config=config, data=data)


def _list_differences(stored: dict[str, Any], request: ComparisonRequest) -> list[str]:
    if stored["format"] == 1:
        identity = asdict(request.config) | {"data": format_1.hash_data(request.data)}
    else:
        identity = _build_identity(request)
    expected = json.loads(json.dumps(identity))
    return [f"{key} {stored.get(key)}, not {value}" for key, value in expected.items() if stored.get(key) != value]


def _build_identity(request: ComparisonRequest) -> dict[str, Any]:
    """Return the manifest's fields that identify a comparison: the config with digests for paths, and the data's."""
    digests = dict(request.input_digests)
    content = replace(request.config, model=digests.pop("model"), settings=request.config.settings | digests)
    return {"format": _STORED_FORMAT, **asdict(content), "data": request.data_digest}


def _plan_runs(directory: Path, original: ComparisonRequest) -> RunPlan:
    """Update the manifest and return the runs. The caller holds the lock of `directory` and has found no conflict."""
    stored, request = read_json(directory / _MANIFEST, None), original
    manifest: dict[str, Any] = {"model_name": request.config.model, "max_detections": None, "losses": {}}
    if stored:
        request = next(x for x in _iterate_variants(stored, original) if not _list_differences(stored, x))
        manifest |= format_1.get_migration_fields(directory, request.data) if stored["format"] == 1 else stored
    manifest, config = manifest | _build_identity(request), request.config
    data, runs, notes = _restore_image_order(directory, request), [], []
    lowercased_values = [f"--set {config.settings}"] if config != original.config else []
    runs_directory, max_detections = directory.absolute() / "runs", manifest["max_detections"]
    for loss in request.losses:
        if loss.name in manifest.get("format_1_losses", ()):
            requested_loss, loss = loss, LossSpec.from_string(loss.name, format_1.parse_value)
            lowercased_values += [f"{loss.kind} with {loss.options}"] if loss != requested_loss else []
        version = _register_loss(manifest["losses"].setdefault(loss.name, []), loss, data)
        pattern = f"{quote(loss.name, '=+')}_seed{{}}" + (f"_v{version}" if version > 1 else "")
        if len(manifest["losses"][loss.name]) > 1:
            notes.append(f"{loss.name} has had several definitions. The current one is in runs/{pattern.format('N')}.")
        make_run = partial(Run, config, data, loss, max_detections=max_detections, image_files=request.image_files)
        runs.append([make_run(seed, runs_directory / pattern.format(seed)) for seed in request.seeds])
    if "format_1_losses" in manifest:
        notes += format_1.describe_migration(data, lowercased_values, request.data is not original.data)
    write_json(directory / _MANIFEST, manifest)
    return RunPlan(directory, runs, notes)


def _register_loss(fingerprints: list[list[float]], loss: LossSpec, data: Dataset) -> int:
    """Return the version of the loss's definition, counted from 1. A new one is appended to `fingerprints`."""
    fingerprint = compute_fingerprint(loss, data.fmt)
    for version, stored in enumerate(fingerprints, 1):
        if is_same_loss(stored, fingerprint):
            return version
    fingerprints.append(fingerprint)
    return len(fingerprints)


def _restore_image_order(directory: Path, request: ComparisonRequest) -> Dataset:
    """Return `request.data` with its images in the order that the first command stored in `directory`.

    Renaming files can reorder them, and the batches of a seed must be the same in every run.
    """
    path = directory / "image_order.json"
    if not path.exists():
        write_json(path, request.image_digests)
    splits, stored_orders = (request.data.train, request.data.val), read_json(path, None)
    ordered_splits = []
    for images, digests, order in zip(splits, request.image_digests, stored_orders, strict=True):
        by_digest = dict(zip(digests, images, strict=True))
        ordered_splits.append([by_digest[digest] for digest in order])
    return request.data._replace(train=ordered_splits[0], val=ordered_splits[1])
