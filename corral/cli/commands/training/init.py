"""`corral init`: look at a scene, and write a configuration that trains it."""

import logging
from pathlib import Path
from typing import Any

import click
import cloup

from corral.cli import mlagents_flags, run_flags
from corral.cli.help_layout import examples
from corral.runtime.options.declaration import flag_name
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line

log = logging.getLogger(__name__)


@click.command(
    cls=mlagents_flags.Command,
    params=run_flags.flags_of("init"),
    epilog=examples("corral init", "corral init tag.yaml --env Builds/Tag --no-graphics"),
)
@cloup.argument(
    "config",
    type=run_flags.FILE,
    default="config.yaml",
    help="The YAML file to write, which must not exist yet.  [default: config.yaml]",
)
@cloup.option(
    "--seconds",
    type=run_flags.NumberRange(min=0),
    default=3,
    show_default=True,
    metavar="SECONDS",
    help="Keep playing this long after the first behavior appears, to find later behaviors.",
)
@click.pass_context
def init(context: click.Context, /, config: Path, seconds: float, **values: Any) -> None:
    """Look at a scene, and write a configuration for it.

    This command plays your game with random actions for a few seconds, and prints each behavior's
    sensors and actions. Without --env, it waits for you to press Play in the Editor.
    """
    from corral.cli.actions.starter_config import describe_behavior, survey_scene, write_config
    from corral.runtime.options.values import overrides
    from corral.runtime.playing import running_players
    from trainer_service.config.loading import load_configuration

    if config.exists():
        raise CorralError(f"{config} exists already. Name a new file, as in: corral init b.yaml")
    settings = load_configuration(None, overrides(values)).settings.with_seed()
    with running_players(settings, context.obj) as players:
        behaviors = survey_scene(players, settings.env_settings.seed, seconds)
    for behavior in behaviors:
        click.echo(describe_behavior(behavior.spec))
    write_config(config, behaviors)

    train_command = ["corral", "train", str(config)]
    for keyword in ("env", "base_port", "timeout_wait"):
        if values[keyword] is not None:
            train_command += [flag_name(keyword), str(values[keyword])]
    if values["no_graphics"]:
        train_command.append("--no-graphics")
    if settings.env_settings.env_args:
        train_command += ["--env-args", *settings.env_settings.env_args]
    log.info("Wrote %s. Train with: %s", config, command_line(train_command))
    context.exit(players.stop.exit_code)
