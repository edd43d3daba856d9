"""Compiles and launches Triton kernels. Triton is imported only when a kernel is needed."""
