"""Click options for the flags that override YAML keys, parsed as `mlagents-learn` parses them."""

from collections.abc import Callable
from itertools import islice

import click
import cloup
from typing_extensions import override

from corral.cli.completion import complete_env
from corral.runtime.setting_flags import SETTING_FLAGS
from trainer_service.config.run import RunSettings

_ENV_FLAGS = {flag.name for flag in SETTING_FLAGS["env_settings"]}
PLAYER_FLAGS = frozenset(_ENV_FLAGS | {"--no-graphics", "--no-graphics-monitor"})
"""The flags that control how players are launched."""

_CORRAL_ONLY = {
    "--max-player-memory",
    "--checkpoint-seconds",
    "--cuda-graphs",
    "--tf32",
    "--eager",
    "--bf16",
    "--keep-lesson",
    "--changed-at",
}
_MLAGENTS_LEARN_FLAGS = (
    {flag.name for flags in SETTING_FLAGS.values() for flag in flags} - _CORRAL_ONLY
) | {"--deterministic", "--debug", "--torch", "--tensorflow", "--help"}


class Command(cloup.Command):
    """A command that parses like `mlagents-learn`, in two ways that click cannot declare.

    The flags of `mlagents-learn` may be abbreviated, and `--env-args` takes all remaining words.
    """

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        declared = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        by_name = {name: option for option in declared for name in option.opts}
        expanded: list[str] = []
        words = iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            if name not in by_name and name.startswith("--"):
                # Skip corral's own flags, or a new one could make an abbreviation ambiguous.
                matches = [flag for flag in _MLAGENTS_LEARN_FLAGS if flag.startswith(name)]
                name = matches[0] if len(matches) == 1 else name
            if name == "--env-args" and name in by_name:
                unparsed = super().parse_args(ctx, expanded)
                ctx.params["env_args"] = [value] * bool(equals) + list(words)
                return unparsed
            expanded.append(name + equals + value)
            if word == "--":
                expanded += words
            elif name in by_name and not (by_name[name].is_flag or equals):
                expanded += islice(words, 1)
        return super().parse_args(ctx, expanded)


def options(include: Callable[[str], bool] = lambda _name: True) -> list[click.Parameter]:
    """Declare the setting flags whose names `include` accepts.

    The values stay text, so that `RunSettings` validates them like values from the YAML file.
    """
    declared: list[click.Parameter] = []
    for section, flags in SETTING_FLAGS.items():
        defaults = getattr(RunSettings(), section)
        for flag in (flag for flag in flags if include(flag.name)):
            default = getattr(defaults, flag.yaml_key or flag.keyword, None)
            help = flag.help + (f"  [default: {default}]" if flag.metavar and default else "")
            is_flag = None if flag.metavar else True  # False would make the value optional.
            option = click.Option(
                [flag.name],
                is_flag=is_flag,
                metavar=flag.metavar,
                help=help,
                shell_complete=complete_env if flag.name == "--env" else None,
            )
            declared.append(option)
    return declared
