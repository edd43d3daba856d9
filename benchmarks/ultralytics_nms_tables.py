"""`use_nms` through Ultralytics' `predict()` and `val()`. See `benchmarks.report` for the form of a table."""

import copy
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
import ultralytics

from benchmarks.formatting import format_ratio
from benchmarks.postprocessing_tables import make_raw_output
from ioukit.integrations import use_nms
from testing.fixtures.ultralytics_models import write_dataset
from testing.fixtures.ultralytics_outputs import inject_output

IMAGE_COUNT = 4  # in the dataset of `write_dataset`
ARGUMENTS = {"imgsz": 640, "rect": False, "device": "cpu", "verbose": False}


def compare_ultralytics_nms():
    """`use_nms` in YOLO11n at 640 px with 80 classes: CPU time per image, in ms"""
    yield "Boxes", "Objects", "Call", "`postprocess`", "With `use_nms`", "Speedup", "Whole call", "With `use_nms`"
    with tempfile.TemporaryDirectory() as directory:
        data = write_dataset(Path(directory), "0 0.25 0.3 0.75 0.3 0.75 0.7 0.25 0.7")["data"]
        image = np.zeros((640, 640, 3), np.uint8)
        calls = {
            "`predict`": (lambda model: model.predict(image, **ARGUMENTS), 1, 9),
            "`val`": (lambda model: model.val(data=data, project=directory, plots=False, **ARGUMENTS), IMAGE_COUNT, 3),
        }
        for is_rotated, object_count in product([False, True], [7, 300]):
            output = make_raw_output(IMAGE_COUNT, object_count, is_rotated)
            original = ultralytics.YOLO("yolo11n-obb.yaml" if is_rotated else "yolo11n.yaml")
            inject_output(original, lambda count, *_, output=output: output[:count])
            timers = [Timer(model) for model in (original, use_nms(copy.deepcopy(original)))]
            for name, (call, image_count, round_count) in calls.items():
                samples = [[timer.measure_call(call) for timer in timers] for _ in range(1 + round_count)]
                steps, totals = 1e3 / image_count * np.median(samples[1:], 0).T  # the first round is a warm-up
                cells = "Rotated" if is_rotated else "Axis-aligned", str(object_count), name
                speedup = format_ratio(steps[0] / steps[1])
                yield *cells, *(f"{x:.2f}" for x in steps), speedup, *(f"{x:.0f}" for x in totals)


class Timer:
    """Measures the CPU time of calls to `model`, and the part of it that is spent in `postprocess`."""

    def __init__(self, model):
        self.model, self.runner, self.postprocess_seconds = model, None, 0
        for event in "on_predict_start", "on_val_start":
            model.add_callback(event, self.wrap_postprocess)

    def wrap_postprocess(self, runner):
        torch.set_num_threads(1)  # Ultralytics resets the count when it selects the device
        if runner is self.runner:
            return
        self.runner, postprocess = runner, runner.postprocess

        def run_postprocess(*args):
            start = time.process_time()
            results = postprocess(*args)
            self.postprocess_seconds += time.process_time() - start
            return results

        runner.postprocess = run_postprocess

    def measure_call(self, call):
        self.postprocess_seconds, start = 0, time.process_time()
        call(self.model)
        return self.postprocess_seconds, time.process_time() - start
