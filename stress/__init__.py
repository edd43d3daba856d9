"""Stress tests: ioukit under load and on malformed input, using the generators and references in `testing`."""
