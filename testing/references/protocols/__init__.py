"""Adapters from `evaluate_detections`' per-image dicts to each protocol's reference tool. None imports ioukit.

Each returns a `ReferenceResult` with ioukit's metric names. A `prepare_` function only converts the input, and returns
the function that runs the tool, so that a benchmark can time the tool alone.
"""
