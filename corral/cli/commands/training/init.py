"""`corral init`: look at a scene, and write a configuration that trains it."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import yaml

from corral.cli import mlagents_flags, run_flags
from corral.runtime.options.values import overrides
from corral.runtime.playing import running_players
from trainer_service.config.loading import load_configuration
from trainer_service.config.network import MIN_IMAGE_SIDES
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.logs import printable
from trainer_service.core.specs import BehaviorSpec
from workers.evaluation.survey import SeenBehavior, Survey

log = logging.getLogger(__name__)


@click.command(
    cls=mlagents_flags.Command,
    params=run_flags.flags_of("init"),
    short_help="Look at a scene, and write a configuration for it.",
    help="Play a build or the Editor with random actions, print each behavior's sensors and "
    "actions, and write CONFIG, which must not exist yet.  [default: config.yaml]",
)
@click.argument("config", type=run_flags.FILE, default="config.yaml")
@click.option(
    "--seconds",
    type=run_flags.NumberRange(min=0),
    default=3,
    show_default=True,
    help="How long to go on after the first behavior, for those that appear later.",
)
@click.pass_context
def init(context: click.Context, /, config: Path, seconds: float, **values: Any) -> None:
    if config.exists():
        raise CorralError(f"{config} exists already. Name a new file, as in: corral init b.yaml")
    settings = load_configuration(None, overrides(values)).settings.with_seed()
    survey = Survey(settings.env_settings.seed)
    end_s = math.inf

    def has_seen_enough() -> bool:
        nonlocal end_s
        if survey.behaviors:
            end_s = min(end_s, time.monotonic() + seconds)
        return time.monotonic() >= end_s

    with running_players(settings, context.obj) as players:
        players.play_until(has_seen_enough, survey.step)
    if not (seen := list(survey.behaviors.values())):
        raise CorralError("No agent has asked for a decision. Does it have a Decision Requester?")
    for each in seen:
        click.echo("\n  ".join([printable(each.spec.name), *_describe(each.spec)]))
    config.parent.mkdir(parents=True, exist_ok=True)
    with config.open("x", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in _configuration(seen))
    flags = ["--env", values["env"]] if values["env"] else []
    flags += ["--no-graphics"] if values["no_graphics"] else []
    flags += ["--env-args", *arguments] if (arguments := settings.env_settings.env_args) else []
    command = command_line(["corral", "train", str(config), *flags])
    log.info("Wrote %s. Train with: %s", config, command)
    context.exit(players.stop.exit_code)


def _describe(spec: BehaviorSpec) -> list[str]:
    sensors = [f"sensor {each.name} {each.describe()}" for each in spec.observations]
    return [printable(line).replace("\n", " ") for line in (*sensors, spec.actions.describe())]


def _configuration(behaviors: Sequence[SeenBehavior]) -> Iterator[str]:
    has_teams = len({team for each in behaviors for team in each.teams}) > 1
    yield "# These settings are for every behavior, also one that appears later in the game."
    yield "default_settings:"
    yield "  auto: true  # corral chooses the network's size and the hyperparameters."
    yield "  max_steps: 2000000  # Ctrl-C saves and stops sooner."
    yield "  summary_freq: 10000"
    yield "  reward_signals:"
    yield "    extrinsic:"
    yield "      gamma: 0.99  # The agent looks about 1 / (1 - gamma) decisions ahead."
    yield "    # curiosity: {strength: 0.02}  # if rewards are rare"
    yield "  # network_settings: {memory: {}}  # if the agent must remember what it has seen"
    yield "\nbehaviors:"
    for each in behaviors:
        name = yaml.safe_dump(each.spec.name, default_style='"', allow_unicode=True, width=math.inf)
        yield f"  {name.strip()}:"
        yield from (f"    # {line}" for line in _describe(each.spec))
        yield from (f"    {line}" for line in _behavior_settings(each, has_teams=has_teams))


def _behavior_settings(behavior: SeenBehavior, *, has_teams: bool) -> Iterator[str]:
    if behavior.has_groups:
        yield "trainer_type: poca  # Its agents are in groups."
    else:
        yield "trainer_type: ppo"
    if has_teams:
        yield "self_play: {window: 10}  # It has several teams. Remove this if they are allies."
    sides = [min(each.shape[1:]) for each in behavior.spec.observations if each.is_image]
    if sides and min(sides) < MIN_IMAGE_SIDES["simple"]:
        encoder = "match3" if min(sides) >= MIN_IMAGE_SIDES["match3"] else "fully_connected"
        yield f"network_settings: {{vis_encode_type: {encoder}}}  # for its small image"
