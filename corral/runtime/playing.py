"""Running players from a command that has no learner."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from corral.runtime.signals import StopRequest, catch_signals
from trainer_service.config.run import RunSettings
from trainer_service.core.protocol import Lesson, Notice
from trainer_service.core.simulation import Tick
from trainer_service.learner.curriculum import Curriculum
from trainer_service.runs.metadata import CurriculumState
from workers.envs.environment import PlayerLeftError
from workers.envs.player import Player
from workers.envs.player_group import PlayerGroup, player_seeds, standalone_group

log = logging.getLogger(__name__)

AnswerTick = Callable[[Player, Tick, Lesson], None]
"""Replies to the tick at which a player waits."""


@dataclass(frozen=True)
class Players:
    """Running players that stay in one lesson. A player that crashes is not restarted."""

    group: PlayerGroup
    lesson: Lesson
    stop: StopRequest

    def play_until(self, is_done: Callable[[], bool], answer: AnswerTick) -> bool:
        """Call `answer` for each tick. Return False after a signal or the Editor's Stop.

        Raises:
            PlayerLostError: A player has crashed or hung.
        """
        try:
            while self.stop.received is None:
                for player in self.group.players:
                    player.poll(self.lesson, self.group.check_cameras)
                    if player.tick is not None:
                        answer(player, player.tick, self.lesson)
                if is_done():
                    return True
                self.group.wait()
        except PlayerLeftError as refusal:
            if str(refusal):
                log.warning("%s", refusal)
        return False


@contextmanager
def running_players(settings: RunSettings, environ: Mapping[str, str]) -> Iterator[Players]:
    """Start players in the first lesson, or raise `CorralError`. The settings must have a seed."""
    env = settings.env_settings
    lesson = Curriculum(settings.environment_parameters, env.seed, CurriculumState()).current
    with catch_signals() as stop, standalone_group(settings, environ, log_notice) as group:
        group.start(player_seeds(env.seed, env.player_numbers), settings.engine, lesson)
        yield Players(group, lesson, stop)


def log_notice(notice: Notice) -> None:
    log.log(notice.level, "%s", notice.text)
