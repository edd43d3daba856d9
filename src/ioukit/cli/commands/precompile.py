"""Compile CPU kernels into the cache ahead of time, for example in a container image build."""

from argparse import ArgumentParser
from typing import Any

from ..precompiling import CALLS, fill_cache


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("kinds", metavar="KINDS", help="comma-separated kinds, with options as in n-ciou:inner=0.8")
    add("--fmt", default="xyxy", help="format of the shapes (default: %(default)s)")
    add("--calls", nargs="+", choices=CALLS, default=["iou_loss"], help="functions to compile (default: iou_loss)")
    add("--dtype", choices=["float32", "float64"], default="float32", help="float32 also covers float16 and bfloat16")
    add("--vertices", type=int, default=4, help="vertices per polygon; 9 covers all larger counts (default: 4)")


def run(vertices: int, **arguments: Any) -> None:
    has_compiled = fill_cache(vertex_count=vertices, **arguments)
    print("The kernels are now in the cache" if has_compiled else "The kernels were in the cache already")
