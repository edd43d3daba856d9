"""Exact intersections, convex hulls and fits."""
