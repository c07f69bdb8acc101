"""The subcommands of `corral`: their flags and help.

`--help` and tab completion import every module here, so each imports its implementation inside
the command's body. A command's docstring is its help, and the first sentence is its summary.
"""
