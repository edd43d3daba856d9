"""The coordinate formats and the geometry of a pair of shapes, as branch-free formulas on one tensor per coordinate."""
