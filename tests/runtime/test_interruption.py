"""Ctrl-C ends the wait for a kernel or a compile, and leaves the process usable."""

import os

import pytest
import torch
from torch.testing import assert_close

import ioukit
from ioukit.runtime import thread_pool as thread_pool
from ioukit.runtime.cpu import launcher
from testing.assertions import compute_value_and_gradients
from testing.generators import make_boxes, make_loss
from testing.processes import run_python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")


@pytest.mark.slow
def test_long_calls_are_interrupted_and_their_workers_stop():
    """Each call would take hours, so a failure is the subprocess's timeout."""
    process = run_python("""
        import gc, signal, threading, time, ioukit
        from ioukit.runtime import thread_pool

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        calls = [
            lambda x: ioukit.nms(x, x[:, 0], 1.0, fmt="cxcywh_rad"),
            lambda x: ioukit.soft_nms(x, x[:, 0], sigma=1e9, fmt="cxcywh_rad"),
            lambda x: ioukit.best_match(x, x, fmt="cxcywh_rad"),
            lambda x: ioukit.collision_loss(x, fmt="cxcywh_rad"),
        ]
        for call in calls:
            call(torch.rand(200, 5).double() + 1)  # compiles
            shapes = torch.rand(1_000_000, 5).double() + 1
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            try:
                call(shapes)
            except KeyboardInterrupt:
                del shapes
            gc.collect()
            while len(thread_pool._idle_queues) < sum(thread.name == "ioukit" for thread in threading.enumerate()):
                time.sleep(0.01)
            print("stopped")
    """)
    assert process.stdout.split() == ["stopped"] * 4


@pytest.mark.slow
def test_child_forked_after_an_interrupted_compile_can_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("IOUKIT_CACHE_DIR", str(tmp_path))
    process = run_python("""
        import os, signal, threading, time, ioukit
        from numba.core.compiler_lock import global_compiler_lock
        from ioukit.runtime.cpu import jit

        def build():
            with global_compiler_lock:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(1)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        try:
            jit.get_or_compile("key", "a test", build)
        except KeyboardInterrupt:
            if not os.fork():
                signal.alarm(100)
                print(ioukit.iou([0, 0, 1, 1], [0, 0, 1, 2]), ioukit.current_backend(), flush=True)
                os._exit(0)
            os.wait()
    """)
    assert process.stdout.split() == ["0.5", "numba"]


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_chunked_launch_matches_a_single_launch(reduction, thread_count, threads, monkeypatch):
    pair, loss = (make_boxes("xyxy", 401, 1), make_boxes("xyxy", 499)), make_loss("iou", reduction=reduction)
    scores = torch.rand(499)
    expected = compute_value_and_gradients(loss, *pair), ioukit.nms(pair[1], scores, 0.5)
    threads(thread_count)
    for module in launcher, thread_pool:
        monkeypatch.setattr(module, "MAX_UNINTERRUPTIBLE_OPERATIONS", 2**20)
    monkeypatch.setattr(launcher, "_get_plan", launcher.LaunchPlan)
    assert_close(
        (compute_value_and_gradients(loss, *pair), ioukit.nms(pair[1], scores, 0.5)), expected, rtol=3e-7, atol=0
    )
