"""Reductions over pairs of shapes. It sees shapes only through formulas."""
