"""Measures the memory that a call allocates."""

import tracemalloc

import torch


def measure_peak_megabytes(call):
    """Return the sum of PyTorch's and NumPy's peak allocations during `call`."""
    tracemalloc.start()
    call()
    numpy_peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    byte_deltas = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    return float(byte_deltas.cumsum(0).max() + numpy_peak_bytes) / 1e6
