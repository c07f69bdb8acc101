"""What the table says about an option, and how the table is read."""

import os
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints


class Group(Enum):
    """The headings of `--help` and of the manual's table, in the order in which they appear."""

    COMMON = "Common options"
    RESULTS = "Saving and resuming"
    TRANSFER = "Starting from another run"
    PLAYERS = "Players"
    ENGINE = "Unity's window and clock"
    LEARNING = "Learning"
    HARDWARE = "Hardware"
    NETWORK = "Network and security"
    CLUSTER = "Ray cluster"
    OBSOLETE = "Obsolete options"  # The manual lists these options, and `--help` does not.
    INTERNAL = "Internal options"  # Neither lists these options.


class Kind(Enum):
    """What an option takes. It follows from the option's type."""

    SWITCH = "bool"
    SWITCH_PAIR = "bool | None"  # such as --auto and --no-auto
    INTEGER = "int"
    NUMBER = "float"
    TEXT = "str"
    PATH = "os.PathLike"
    WORDS = "Sequence"  # the rest of the command line
    ASSIGNMENTS = "Mapping"  # KEY=VALUE, any number of times


@dataclass(frozen=True)
class Option:
    """One flag of the commands, and the keyword of `corral.train` that has the same name.

    Attributes:
        help: Whole sentences, for `--help` and the manual.
        metavar: What `--help` calls the value.
        commands: The commands that have the flag.
        key: The dotted YAML key that the option overrides. `RunSettings` has that key's limits.
            A key under `default_settings` is overridden in every behaviour too.
        default: What holds without the option, in words. It is only shown.
        other_defaults: Replaces `default` in the help of the commands that it names.
        minimum: The least value of an integer that has no `key`.
        maximum: The greatest value of an integer that has no `key`.
        is_remembered: Whether a resume keeps the value from the run's earlier commands.
        is_forwarded: Whether `corral submit` puts the flag on the job's command line, unless the
            option has a `key` and so reaches the job in the configuration.
        is_from_mlagents: Whether `mlagents-learn` has the flag, and so it may be abbreviated.
        details: More sentences for the manual, in Markdown.
        keyword: Such as `num_envs`. `read_table` fills in this attribute and the next two.
        kind: What the option takes.
        choices: The words that the option takes in place of a number, such as `auto`.
    """

    help: str
    group: Group
    metavar: str | None = None
    commands: Set[str] = frozenset({"train", "learner", "submit"})
    key: str | None = None
    default: str | None = None
    other_defaults: Mapping[str, str] = field(default_factory=dict)
    minimum: int | None = None
    maximum: int | None = None
    is_remembered: bool = False
    is_forwarded: bool = True
    is_from_mlagents: bool = False
    details: str = ""

    keyword: str = ""
    kind: Kind = Kind.TEXT
    choices: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return flag_name(self.keyword)

    @property
    def negative_flag(self) -> str:
        """The second flag of a `Kind.SWITCH_PAIR`."""
        return flag_name(f"no_{self.keyword}")

    @property
    def is_switch(self) -> bool:
        return self.kind in (Kind.SWITCH, Kind.SWITCH_PAIR)

    @property
    def section(self) -> str | None:
        """The section of the YAML file that holds `key`."""
        return self.key.partition(".")[0] if self.key else None

    @property
    def is_on_job_command_line(self) -> bool:
        return "submit" in self.commands and self.is_forwarded and self.key is None


def flag_name(keyword: str) -> str:
    """Turn `num_envs` into `--num-envs`."""
    return f"--{keyword.replace('_', '-')}"


def read_table(table: type) -> dict[str, Option]:
    """Collect the options of a `TypedDict` whose fields are `Annotated[type, Option(...)]`.

    Returns:
        The options by keyword, in the order of their groups.
    """
    options = []
    for keyword, annotation in get_type_hints(table, include_extras=True).items():
        value_type, option = get_args(annotation)
        kind = _kind_of(value_type)
        choices = tuple(_choices_of(value_type))
        options.append(replace(option, keyword=keyword, kind=kind, choices=choices))
    options.sort(key=lambda option: list(Group).index(option.group))
    return {option.keyword: option for option in options}


def _kind_of(value_type: Any) -> Kind:
    if value_type is bool:
        return Kind.SWITCH
    types = {get_origin(member) or member for member in _union_members(value_type)}
    # The first match counts, so a path may also be a `str`, and text may also be an `int`.
    kinds = {
        bool: Kind.SWITCH_PAIR,
        Mapping: Kind.ASSIGNMENTS,
        Sequence: Kind.WORDS,
        os.PathLike: Kind.PATH,
        str: Kind.TEXT,
        float: Kind.NUMBER,
        int: Kind.INTEGER,
    }
    for python_type, kind in kinds.items():
        if python_type in types:
            return kind
    raise TypeError(f"An option cannot have the type {value_type}.")


def _choices_of(value_type: Any) -> Iterator[str]:
    for member in _union_members(value_type):
        if get_origin(member) is Literal:
            yield from get_args(member)


def _union_members(value_type: Any) -> tuple[Any, ...]:
    is_union = get_origin(value_type) in (Union, UnionType)
    return get_args(value_type) if is_union else (value_type,)
