"""Emits a kernel as LLVM vector instructions. Importing a module here imports Numba."""
