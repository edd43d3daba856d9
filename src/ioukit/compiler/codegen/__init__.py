"""Code generators, which share one traversal of a schedule."""
