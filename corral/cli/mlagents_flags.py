"""The flags that override a key of the YAML file, nearly all of which are `mlagents-learn`'s."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import click
from typing_extensions import override

from trainer_service.config.loading import Flags
from trainer_service.config.parsing.document import Key
from trainer_service.config.run import RunSettings


class _Flag(NamedTuple):
    name: str
    metavar: str | None  # None for a switch
    help: str
    renamed: str | None = None

    @property
    def key(self) -> str:
        return self.renamed or self.name.removeprefix("--").replace("-", "_")


_FLAGS = {
    "env_settings": (
        _Flag(
            "--env",
            "PATH",
            "A Unity build, builtin:NAME or gym:ID. Without it: the Editor.",
            "env_path",
        ),
        _Flag("--env-args", "...", "Pass all remaining words to the build."),
        _Flag("--num-envs", "N", "How many players to launch."),
        _Flag("--num-areas", "N", "Training areas in each player's TrainingAreaReplicator."),
        _Flag("--base-port", "PORT", "Player n calls this port plus n. Without it: free ports."),
        _Flag("--seed", "N", "For the networks and the players; -1 picks one."),
        _Flag("--timeout-wait", "SECONDS", "How long a launched player may stay silent."),
        _Flag("--max-lifetime-restarts", "N", "Restarts allowed to a player. Without it: any."),
        _Flag("--restarts-rate-limit-n", "N", "The same, within one period."),
        _Flag("--restarts-rate-limit-period-s", "SECONDS", "That period. Without it: 60."),
        _Flag("--max-player-memory", "SIZE", "Restart a player that outgrows this, such as 4GB."),
    ),
    "checkpoint_settings": (
        _Flag("--run-id", "NAME", "The run's folder within the results folder."),
        _Flag("--results-dir", "PATH", "The results folder."),
        _Flag("--resume", None, "Continue the run from its newest checkpoint."),
        _Flag("--force", None, "Replace the run if it exists."),
        _Flag("--initialize-from", "RUN_ID", "Start at step 0 with another run's weights."),
        _Flag("--inference", None, "Only play: neither train, save nor stop."),
        _Flag("--checkpoint-seconds", "SECONDS", "The longest time between two saves."),
        _Flag("--load", None, "An old name for --resume.", "load_model"),
        _Flag("--train", None, "Obsolete: training is the default.", "train_model"),
    ),
    "engine_settings": (
        _Flag("--no-graphics", None, "Launch players without a window."),
        _Flag("--no-graphics-monitor", None, "Give a window to the first player only."),
        _Flag("--width", "PIXELS", "Of a player's window."),
        _Flag("--height", "PIXELS", "Of a player's window."),
        _Flag("--quality-level", "N", "Unity's QualitySettings level."),
        _Flag("--time-scale", "FACTOR", "Unity's Time.timeScale."),
        _Flag("--target-frame-rate", "N", "Unity's Application.targetFrameRate."),
        _Flag("--capture-frame-rate", "N", "Unity's Time.captureFramerate."),
    ),
    "torch_settings": (
        _Flag("--torch-device", "DEVICE", "The learner's. Without it: cuda, else cpu.", "device"),
        _Flag("--cuda-graphs", None, "Replay each gradient step as a CUDA graph."),
        _Flag("--tf32", None, "Let a GPU multiply matrices with fewer digits."),
        _Flag("--eager", None, "Never capture the gradient step."),
    ),
}


PLAYER_FLAGS = frozenset(
    {flag.name for flag in _FLAGS["env_settings"]} | {"--no-graphics", "--no-graphics-monitor"}
)
"""Those that say how players are started."""

_ONLY_CORRALS = {
    "--max-player-memory",
    "--checkpoint-seconds",
    "--cuda-graphs",
    "--tf32",
    "--eager",
}
_OF_MLAGENTS_LEARN = (
    {flag.name for flags in _FLAGS.values() for flag in flags} - _ONLY_CORRALS
) | {"--deterministic", "--debug", "--torch", "--tensorflow", "--help"}


class Command(click.Command):
    """Parses as `mlagents-learn` does, in two ways that click cannot declare.

    Its flags may be shortened, and `--env-args` takes all the words after it.
    """

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        declared = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        by_name = {name: option for option in declared for name in option.opts}
        spelled, words = list[str](), iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            if name not in by_name and name.startswith("--"):
                # corral's own flags do not compete, or each new one would break an abbreviation.
                matches = [flag for flag in _OF_MLAGENTS_LEARN if flag.startswith(name)]
                name = matches[0] if len(matches) == 1 else name
            if name == "--env-args" and name in by_name:
                unparsed = super().parse_args(ctx, spelled)
                ctx.params["env_args"] = [value] * bool(equals) + list(words)
                return unparsed
            spelled.append(name + equals + value)
            if word == "--":
                spelled += words
            elif name in by_name and not (by_name[name].is_flag or equals):
                spelled += islice(words, 1)
        return super().parse_args(ctx, spelled)


def options(wanted: Callable[[str], bool] = lambda _name: True) -> list[click.Parameter]:
    """Declare flags. Their values stay text, for the settings to check like the file's.

    Args:
        wanted: Says by its name whether the command has a flag.
    """
    declared: list[click.Parameter] = []
    for section, flags in _FLAGS.items():
        defaults = getattr(RunSettings(), section)
        for flag in (flag for flag in flags if wanted(flag.name)):
            default = getattr(defaults, flag.key, None)
            shown = f"  [default: {default}]" if flag.metavar and default else ""
            declared.append(
                click.Option(
                    [flag.name, flag.key],
                    is_flag=None if flag.metavar else True,  # False would make the value optional.
                    metavar=flag.metavar,
                    help=flag.help + shown,
                )
            )
    return declared


def overrides(values: Mapping[str, Any]) -> Flags:
    """Sort the flags that were given into their sections.

    Args:
        values: What click parsed for `options`.
    """
    sections = defaultdict[str, dict[str, Any]](dict)
    for section, flags in _FLAGS.items():
        for flag in flags:
            if (value := values.get(flag.key)) is not None and value is not False:
                sections[section][Key(flag.key, origin=flag.name)] = value
    return dict(sections)
