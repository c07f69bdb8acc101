"""The examples that end each command's help."""


def examples(*command_lines: str) -> str:
    r"""Return a command's `epilog`. click does not re-wrap a paragraph that starts with `\b`."""
    return "\n  ".join(["\b\nExamples:", *command_lines])
