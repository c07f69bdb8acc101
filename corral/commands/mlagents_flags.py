"""The flags that override a key of the YAML file, nearly all of which are `mlagents-learn`'s."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import click
from typing_extensions import override

from trainer_service.config.document import Key
from trainer_service.config.loading import Flags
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


class Command(click.Command):
    """Gives `--env-args` all the words after it, which click has no way to declare."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for index, word in enumerate(args):
            name, equals, first = word.partition("=")
            if name == "--env-args":
                unparsed = super().parse_args(ctx, args[:index])
                ctx.params["env_args"] = ([first] if equals else []) + args[index + 1 :]
                return unparsed
        return super().parse_args(ctx, args)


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
