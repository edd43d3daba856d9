"""Native search routines, which find candidate pairs in a bounding-volume hierarchy and call traced kernels on them."""
