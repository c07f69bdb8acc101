"""Laying out a command's help: the order of its groups of flags, and its examples."""

from collections.abc import Callable
from typing import TypeVar

import cloup

_Command = TypeVar("_Command", bound=cloup.Command)


def examples(*command_lines: str) -> str:
    r"""Return a command's `epilog`. click does not re-wrap a paragraph that starts with `\b`."""
    return "\n  ".join(["\b\nExamples:", *command_lines])


def groups_first(*titles: str) -> Callable[[_Command], _Command]:
    """Show these groups of flags first. By default, the groups that commands share come first."""

    def reorder(command: _Command) -> _Command:
        groups = {group.title: group for group in command.option_groups}
        first = [groups.pop(title) for title in titles]
        command.option_groups = [*first, *groups.values()]
        return command

    return reorder
