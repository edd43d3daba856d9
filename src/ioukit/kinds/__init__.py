"""The kinds (IoU variants), one family per module. docs/kinds.md gives each one's formula and source.

The keyword-only parameters of a kind's functions are its public options.
"""
