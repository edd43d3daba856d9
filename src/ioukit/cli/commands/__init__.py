"""One module per command, named after it.

A module's docstring is the command's help text. `add_arguments(parser)` declares its arguments, and `run` receives
them as keyword arguments.
"""
