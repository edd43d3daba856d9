"""Arithmetic on per-coordinate tensors, with finite gradients."""
