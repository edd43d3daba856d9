"""Compiles, caches and launches CPU kernels. Numba is imported only on a cache miss."""
