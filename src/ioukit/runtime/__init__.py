"""Runs a formula on tensors, eagerly or as a compiled kernel."""
