"""Utilities shared by the experiments, the training harness and the command line."""
