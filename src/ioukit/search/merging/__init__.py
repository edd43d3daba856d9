"""Greedy grouping of one list of shapes, which also combines each group into one shape."""
