"""Triton kernels of the searches."""
