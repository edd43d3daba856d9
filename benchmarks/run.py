"""Benchmarks ioukit against its peers, and rewrites the suite's section of docs/benchmark-tables.md."""

import argparse
import platform
import tempfile
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.report import write_report
from testing.fixtures.ultralytics_models import import_ultralytics_offline

PAGE = "benchmark-tables.md"


def load_loss_suite(arguments):
    from benchmarks import loss_tables, shape_tables

    tables = {
        "peers": loss_tables.compare_with_peers,
        "partial_peers": partial(shape_tables.compare_with_partial_peers, arguments.pytorch3d),
        "collisions": shape_tables.measure_collisions,
        "threads": loss_tables.measure_thread_scaling,
        "first_call": loss_tables.measure_first_call,
        "memory": loss_tables.measure_memory,
        "compiled": loss_tables.compare_with_torch_compile,
        "kinds": loss_tables.measure_kinds,
        "formats": shape_tables.measure_formats,
        "vertices": shape_tables.measure_vertex_scaling,
    }
    return tables, ["numba", "torchvision", "ultralytics", "mgiou", "shapely"]


def load_detection_suite(arguments):
    from benchmarks import evaluation_tables, search_tables

    tables = {
        "matrices": search_tables.compare_matrices,
        "culling": search_tables.measure_culling,
        "best_match": search_tables.compare_best_match,
        "nms": search_tables.compare_nms,
        "nms_scaling": search_tables.measure_nms_scaling,
        "matching": evaluation_tables.compare_matching,
    }
    if arguments.data:
        tables["real_nms"] = partial(search_tables.compare_nms_on_datasets, arguments.data)
    return tables, ["numba", "torchvision", "powerboxes", "lsnms", "scipy"]


def load_assignment_suite(arguments):
    from benchmarks import assignment_tables, criterion_tables

    tables = {
        "task_aligned": assignment_tables.compare_task_aligned,
        "anchors": assignment_tables.compare_anchor_assigners,
        "simota": assignment_tables.compare_simota,
        "large": assignment_tables.measure_large_assignment,
        "criterion": criterion_tables.compare_yolo_criterion,
        "detr": criterion_tables.compare_detr_matching,
    }
    return tables, ["numba", "torchvision", "ultralytics", "transformers"]


def load_postprocessing_suite(arguments):
    from benchmarks import merging_tables, postprocessing_tables, ultralytics_nms_tables

    tables = {
        "ultralytics": ultralytics_nms_tables.compare_ultralytics_nms,
        "batches": postprocessing_tables.compare_postprocessing,
        "threads": postprocessing_tables.measure_postprocessing_threads,
        "fusion": merging_tables.compare_fusion,
        "tiles": merging_tables.compare_tile_merging,
        "merge_scaling": merging_tables.measure_merge_scaling,
    }
    return tables, ["numba", "ultralytics", "ensemble_boxes", "sahi"]


def load_evaluation_suite(arguments):
    from benchmarks import evaluation_tables, protocol_tables

    tables = {
        "coco": evaluation_tables.compare_coco_evaluation,
        "command": evaluation_tables.compare_evaluation,
        "dota": evaluation_tables.compare_dota_evaluation,
        "lvis": evaluation_tables.compare_lvis_evaluation,
        "kitti": evaluation_tables.compare_kitti_evaluation,
        "growth": evaluation_tables.measure_evaluation_growth,
    }
    if arguments.data:
        tables["real_evaluation"] = partial(protocol_tables.compare_protocols_on_datasets, arguments.data)
    return tables, ["numba", "hotcoco", "pycocotools", "lvis", "dotadevkit", "mmdet3d", "mmeval", "shapely"]


def load_interface_suite(arguments):
    from benchmarks import interface_tables

    tables = {
        "variants": interface_tables.compare_variants,
        "functions": interface_tables.compare_functions,
        "formats": interface_tables.measure_formats,
        "kinds": interface_tables.measure_kinds,
    }
    if arguments.data:
        tables["real_losses"] = partial(interface_tables.measure_dataset_losses, arguments.data)
    return tables, ["numba", "torchvision", "ultralytics", "mgiou", "powerboxes"]


def load_reading_suite(arguments):
    from benchmarks import reading_tables

    return {"coco": reading_tables.compare_coco_reading}, ["msgspec", "hotcoco"]


def load_gpu_suite(arguments):
    from benchmarks import gpu_tables, postprocessing_tables

    tables = {
        "losses": gpu_tables.compare_losses,
        "large_losses": gpu_tables.compare_large_losses,
        "matrices": gpu_tables.compare_matrices,
        "nms": gpu_tables.compare_nms,
        "postprocessing": partial(postprocessing_tables.compare_postprocessing, "cuda"),
        "collisions": gpu_tables.compare_collisions,
    }
    return tables, ["triton", "torchvision", "ultralytics", "mgiou"]


# A loader returns its suite's tables by name, and the packages whose versions to report. It imports its modules itself,
# so that a suite needs only its own peers.
CPU_SUITES = {
    "losses": load_loss_suite,
    "detection": load_detection_suite,
    "assignment": load_assignment_suite,
    "postprocessing": load_postprocessing_suite,
    "evaluation": load_evaluation_suite,
    "interfaces": load_interface_suite,
    "reading": load_reading_suite,
}


def describe_environment(device, packages):
    """Return a sentence that names the hardware of `device` and the versions of the installed `packages`."""
    if device == "cuda":
        processor = torch.cuda.get_device_name()
    else:
        from ultralytics.utils.torch_utils import get_cpu_info

        processor = f"{get_cpu_info()} with {torch.backends.cpu.get_cpu_capability()}"
    versions = ", ".join(f"{name} {version(name)}" for name in filter(find_spec, ["torch", *packages]))
    return f"Measured on {processor}, {platform.system()}, Python {platform.python_version()}, {versions}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=CPU_SUITES, default="losses", help="default: %(default)s")
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="add the tables for the datasets in DIRECTORY")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda selects the GPU suite")
    parser.add_argument("--only", nargs="+", metavar="TABLE", help="print these tables and write nothing")
    parser.add_argument("--pytorch3d", metavar="PYTHON", help="also time PyTorch3D, using this interpreter")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, but torch.cuda.is_available() is False")
    suite = "gpu" if arguments.device == "cuda" else arguments.suite
    tables, packages = (CPU_SUITES | {"gpu": load_gpu_suite})[suite](arguments)
    torch.set_num_threads(1)
    if unknown_names := sorted(set(arguments.only or ()) - tables.keys()):
        parser.error(f"--only must name tables among {', '.join(tables)}; got {', '.join(unknown_names)}")
    introduction = describe_environment(arguments.device, packages)
    selected_tables = [tables[name] for name in arguments.only or tables]
    write_report(introduction, selected_tables, page=None if arguments.only else PAGE, section=suite)


if __name__ == "__main__":
    with ExitStack() as stack:
        if find_spec("ultralytics"):  # it must be offline, and have none of the user's settings
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(import_ultralytics_offline(Path(directory)))
        main()
