"""Validates the arguments of a public call, and converts them to a formula and its operands."""
