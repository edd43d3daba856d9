"""Several threads in one call, concurrent calls, and forks."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import ioukit
from testing.assertions import compute_value_and_gradients
from testing.generators import make_boxes, make_loss
from testing.processes import run_python


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("batch_shapes", [((200_003,), (200_003,)), ((401, 1), (499,))], ids=str)
def test_result_does_not_depend_on_the_thread_count(batch_shapes, reduction, threads):
    pair, results = [make_boxes("xyxy", *shape) for shape in batch_shapes], []
    for thread_count in 1, 3:
        threads(thread_count)
        results.append(compute_value_and_gradients(make_loss("iou", reduction=reduction), *pair))
    assert_close(*results, rtol=2e-7, atol=0)


def test_eight_threads_compile_and_call_concurrently(threads):
    threads(2)
    ioukit.register_kind("uncompiled", curve=lambda u: u * (2 - u))
    pairs, loss = make_boxes("xyxy", 8, 2, 70_000), make_loss("uncompiled", reduction="mean")
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(lambda pair: compute_value_and_gradients(loss, *pair), pairs))
    with ioukit.backend("eager"):
        assert_close(actual, [compute_value_and_gradients(loss, *pair) for pair in pairs])


def test_backend_choice_is_thread_local():
    with ioukit.backend("eager"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(ioukit.current_backend).result() == "numba"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_run_inherited_kernels_and_compile_new_ones():
    process = run_python("""
        import numpy as np, torch, ioukit
        a, b = (np.tile(box, (100_000, 1)) for box in ([0.0, 0, 1, 1], [0.0, 0, 1, 4]))

        def compute_mean_ious(_):
            torch.set_num_threads(2)
            return [float(ioukit.iou(a, b, kind).mean().round(9)) for kind in kinds]

        kinds = ["iou"]
        compute_mean_ious(0)
        kinds.append("dice")
        print(*torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=compute_mean_ious, multiprocessing_context="fork", timeout=120
        ))
    """)
    assert process.stdout.strip() == "[0.25, 0.4] [0.25, 0.4]"


@pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3), reason="these versions cannot start a thread during shutdown"
)
def test_kernel_runs_after_the_main_thread_has_returned():
    process = run_python("""
        import threading, torch, ioukit

        def train():
            threading.main_thread().join()
            torch.set_num_threads(2)
            print(ioukit.iou_loss(*torch.ones(2, 100_000, 4), "iou", fmt="ltwh").item())

        threading.Thread(target=train).start()
    """)
    assert process.stdout.strip() == "0.0", process.stderr


def test_caller_modes_do_not_affect_the_trace():
    ioukit.register_kind("untraced", curve=lambda u: u * u)
    pair = make_boxes("xyxy", 2, 9)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        actual = ioukit.iou(*pair, "untraced")
    assert_close(actual, ioukit.iou(*pair) ** 2)
