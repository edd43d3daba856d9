"""Translates a formula to LLVM IR or Triton source. It runs nothing."""
