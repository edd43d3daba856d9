"""Times a training step of YOLOX, and writes the result to the docs."""

import warnings

from torch.nn.functional import pad
from yolox.config import YoloxNano

from benchmarks.detector_steps import HEADER, make_batch, measure_row, write_step_report


def measure_steps():
    """Median of 15 rounds"""
    images, boxes = make_batch()
    labels = pad(boxes, (1, 0))
    yield HEADER
    detector = YoloxNano().get_model()
    yield measure_row("YOLOX-Nano", detector, lambda model: model(images, labels)["total_loss"], rounds=15)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*torch.cuda.amp.autocast")
    write_step_report(measure_steps, "pixeltable-yolox", "frameworks/yolox.md")
