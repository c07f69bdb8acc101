"""Click's flags for the options in `corral/runtime/options/table.py`.

This module imports nothing slow, since `--help` needs it.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import cloup
from typing_extensions import override

from corral.cli.completion import complete_env
from corral.runtime.options.declaration import Group, Kind, Option
from corral.runtime.options.table import OPTIONS

if TYPE_CHECKING:
    from corral.runtime.request import RunRequest

FILE = click.Path(path_type=Path, readable=False)
CONFIG = click.Argument(["config"], required=False, type=FILE)

_HIDDEN_GROUPS = (Group.OBSOLETE, Group.INTERNAL)


class NumberRange(click.FloatRange):
    """Refuses NaN, which is outside no range."""

    @override
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


def flags_of(command: str) -> list[click.Parameter]:
    """Declare the flags that the table gives to a command, in their groups.

    The command gets each value under the option's keyword, and those of `--set` as `assignments`.
    """
    groups = {group: cloup.OptionGroup(group.value) for group in Group}
    options = [option for option in OPTIONS.values() if command in option.commands]
    return [_declare(option, command, groups[option.group]) for option in options]


def read_request(**values: Any) -> "RunRequest":
    """Build a request from what click parsed for `CONFIG` and `flags_of`."""
    from corral.runtime.request import RunRequest

    config = values.pop("config")
    assignments = values.pop("assignments")
    return RunRequest.from_flags(config, assignments, values)


def _declare(option: Option, command: str, group: cloup.OptionGroup) -> click.Option:
    help_text = option.help
    if default := option.other_defaults.get(command, option.default):
        help_text += f"  [default: {default}]"
    shared: dict[str, Any] = {
        "help": help_text,
        "metavar": option.metavar,
        "group": group,
        "hidden": option.group in _HIDDEN_GROUPS,
    }
    if option.flag == "--env":
        shared["shell_complete"] = complete_env
    match option.kind:
        case Kind.SWITCH:
            return cloup.Option([option.flag], is_flag=True, **shared)
        case Kind.SWITCH_PAIR:
            return cloup.Option([f"{option.flag}/{option.negative_flag}"], default=None, **shared)
        case Kind.ASSIGNMENTS:
            return cloup.Option([option.flag, "assignments"], multiple=True, **shared)
    return cloup.Option([option.flag], type=_click_type(option), **shared)


def _click_type(option: Option) -> Any:
    if option.kind is Kind.PATH:
        # The shell completes a path. It stays text, since it may be builtin:NAME or on a node.
        return click.Path(readable=False)
    if option.key is not None or option.choices:
        return click.STRING  # `read_options` reads a number as a YAML file would, such as 1e3.
    if option.kind is Kind.INTEGER:
        has_limit = option.minimum is not None or option.maximum is not None
        return click.IntRange(option.minimum, option.maximum) if has_limit else click.INT
    if option.kind is Kind.NUMBER:
        return click.FLOAT
    return click.STRING


def read_named_numbers(
    _context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> list[tuple[str, float]]:
    """Read each `NAME=NUMBER`. If the metavar has the name in brackets, the name may be ""."""
    needs_name = not str(option.metavar).startswith("[")
    pairs = []
    for text in texts:
        name, _, number = text.rpartition("=")
        if not is_finite_number(number) or (needs_name and not name):
            raise click.BadParameter(f"{text!r} should be like {option.metavar}.")
        pairs.append((name, float(number)))
    return pairs


def is_finite_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
