"""Parsing a command line as `mlagents-learn` parses it."""

from itertools import islice

import click
import cloup
from typing_extensions import override

from corral.runtime.options.table import OPTIONS

# Not corral's own flags, or a new one could make an abbreviation ambiguous.
_ABBREVIABLE_FLAGS = [
    "--help",
    *(option.flag for option in OPTIONS.values() if option.is_from_mlagents),
]
_ENV_ARGS = OPTIONS["env_args"]


class Command(cloup.Command):
    """A command that parses like `mlagents-learn`, in two ways that click cannot declare.

    The flags of `mlagents-learn` may be abbreviated, and `--env-args` takes all remaining words.
    """

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        declared = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        by_flag = {flag: option for option in declared for flag in option.opts}
        expanded: list[str] = []
        words = iter(args)
        for word in words:
            flag, equals, value = word.partition("=")
            if flag not in by_flag and flag.startswith("--"):
                flag = _expand_abbreviation(flag)
            if flag == _ENV_ARGS.flag and flag in by_flag:
                unparsed = super().parse_args(ctx, expanded)
                ctx.params[_ENV_ARGS.keyword] = [value, *words] if equals else list(words)
                return unparsed
            expanded.append(flag + equals + value)
            if word == "--":
                expanded += words
            elif flag in by_flag and not by_flag[flag].is_flag and not equals:
                expanded += islice(words, 1)  # The flag's value is never an abbreviation.
        return super().parse_args(ctx, expanded)


def _expand_abbreviation(flag: str) -> str:
    matches = [whole for whole in _ABBREVIABLE_FLAGS if whole.startswith(flag)]
    return matches[0] if len(matches) == 1 else flag
