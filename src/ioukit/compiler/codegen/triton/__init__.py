"""Emits a kernel as Triton source."""
