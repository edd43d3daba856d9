"""A fork-safe pool of worker threads.

Numba's `parallel=True` is slower here, and its OpenMP runtime crashes forked DataLoader workers. `ThreadPoolExecutor`
rejects tasks once the main thread has returned, while a training thread may run on for hours.
"""

import os
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import Thread, current_thread, main_thread
from typing import Any

# Graph nodes times elements: about 0.2 seconds of one core with AVX2.
MAX_UNINTERRUPTIBLE_OPERATIONS = 2**33

type CancelFlag = array[int]  # one int64, which native code can read
_TaskQueue = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]

_idle_queues: list[_TaskQueue] = []  # one per idle worker
if hasattr(os, "register_at_fork"):  # a child process inherits the queues without their threads
    os.register_at_fork(after_in_child=_idle_queues.clear)


def run_parallel(task: Callable[[int, CancelFlag], None], thread_count: int, operation_count: int) -> None:
    """Run `task(thread_index, cancelled)` on `thread_count` threads at once, and wait for all of them.

    Python handles Ctrl-C only between bytecodes of the main thread. So if `operation_count` is large, that thread only
    waits, and on an exception it sets `cancelled[0]` and returns at once. `task` must keep its own buffers alive.
    """
    cancelled = array("q", [0])
    only_waits = operation_count > MAX_UNINTERRUPTIBLE_OPERATIONS and current_thread() is main_thread()
    if thread_count == 1 and not only_waits:
        task(0, cancelled)
        return
    try:
        futures = [submit(partial(task, index, cancelled)) for index in range(0 if only_waits else 1, thread_count)]
        if not only_waits:
            task(0, cancelled)
        for future in futures:
            future.result()
    except BaseException:
        cancelled[0] = 1
        raise


def submit[T](task: Callable[[], T]) -> Future[T]:
    """Start `task` on an idle worker, or else on a new one, and return its future."""
    try:
        queue = _idle_queues.pop()
    except IndexError:
        queue = SimpleQueue()
        Thread(target=_run_worker, args=(queue,), name="ioukit", daemon=True).start()
    future: Future[T] = Future()
    queue.put((partial(copy_context().run, task), future))  # a traced function may read a context variable
    return future


def _run_worker(queue: _TaskQueue) -> None:
    while True:
        task, future = queue.get()
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
        del task, future  # an idle worker must not keep tensors alive
        _idle_queues.append(queue)
