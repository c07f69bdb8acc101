"""What `corral init` does: survey a scene, and write a first configuration for it."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from corral.runtime.playing import Players
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.specs import BehaviorSpec
from workers.evaluation.survey import SeenBehavior, Survey

_HEADER = """\
# These settings apply to every behavior, including any that appear later in the game.
default_settings:
  auto: true  # corral chooses the network's size and the hyperparameters.
  # max_steps: 2000000  # Without this line, training ends once the agent has stopped improving.
  summary_freq: 10000
  reward_signals:
    extrinsic: {}  # The rewards of your scene. corral chooses how far the agent looks ahead.
    # curiosity: {strength: 0.02}  # Uncomment this line if rewards are rare.
  # network_settings: {memory: {}}  # Uncomment this line if the agent must remember what it saw.

behaviors:
"""


def survey_scene(players: Players, seed: int, seconds: float) -> list[SeenBehavior]:
    """Play with random actions until `seconds` after the first behaviour has appeared."""
    survey = Survey(seed)
    end_s = math.inf

    def has_seen_enough() -> bool:
        nonlocal end_s
        if survey.behaviors:
            end_s = min(end_s, time.monotonic() + seconds)
        return time.monotonic() >= end_s

    players.play_until(has_seen_enough, survey.step)
    if not survey.behaviors:
        raise CorralError(
            "No agent has asked for a decision. Check that your agent has a Decision Requester."
        )
    return list(survey.behaviors.values())


def describe_behavior(spec: BehaviorSpec) -> str:
    return "\n  ".join([printable(spec.name), *_describe_spec(spec)])


def write_config(path: Path, behaviors: Sequence[SeenBehavior]) -> None:
    """Write a new YAML file, with a section for each behaviour."""
    teams = {team for behavior in behaviors for team in behavior.teams}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(_HEADER)
        for behavior in behaviors:
            file.write(f"  {_quote(behavior.spec.name)}:\n")
            for line in _describe_spec(behavior.spec):
                file.write(f"    # {line}\n")
            for line in _behavior_settings(behavior, has_teams=len(teams) > 1):
                file.write(f"    {line}\n")


def _quote(name: str) -> str:
    return yaml.safe_dump(name, default_style='"', allow_unicode=True, width=math.inf).strip()


def _describe_spec(spec: BehaviorSpec) -> list[str]:
    lines = [f"sensor {sensor.name} {sensor.describe()}" for sensor in spec.observations]
    lines.append(spec.actions.describe())
    # A line break in a sensor's name would end a YAML comment.
    return [printable(line).replace("\n", " ") for line in lines]


def _behavior_settings(behavior: SeenBehavior, *, has_teams: bool) -> Iterator[str]:
    if behavior.has_groups:
        yield "trainer_type: poca  # This behavior's agents are in groups."
    else:
        yield "trainer_type: ppo"
    if has_teams:
        yield "self_play: {}  # Remove this line if the scene's teams are allies."
