"""Running players from a command that has no learner."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from corral.runtime.signals import StopRequest, catch_signals
from trainer_service.config.run import RunSettings
from trainer_service.core.protocol import Lesson, Notice
from trainer_service.core.seeds import derive_seed
from trainer_service.learner.curriculum import Curriculum
from trainer_service.runs.metadata import CurriculumState
from trainer_service.transport.tokens import without_token
from workers.envs.environment import PlayerLeftError, PlayerSetup
from workers.envs.player import Player, stop_players
from workers.envs.registry import kind_of
from workers.envs.selector import WakeableSelector
from workers.plan import PlayerHistory, PlayerPlan

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.1


class Players:
    """Running players in the settings' first lesson. One that crashes is not restarted."""

    def __init__(self, settings: RunSettings, stop: StopRequest) -> None:
        parameters = settings.environment_parameters
        seed = settings.env_settings.seed
        self._lesson = Curriculum(parameters, seed, CurriculumState()).current
        self._settings = settings
        self.stop = stop
        self._selector = WakeableSelector()
        self._players: list[Player] = []

    def start(self, plan: PlayerPlan) -> None:
        engine = self._settings.engine
        for number in plan.env.player_numbers:
            seed = derive_seed(plan.env.seed, number)
            setup = PlayerSetup(
                plan, number, seed, engine, self._selector, log_notice, restarts=False
            )
            self._players.append(Player(setup, self._lesson, PlayerHistory()))

    def play_until(
        self, is_done: Callable[[], bool], step: Callable[[Player, Lesson], None]
    ) -> bool:
        """Call `step` for each player in turn. Return False after a signal or the Editor's Stop.

        Raises:
            PlayerLostError: A player has crashed or hung.
        """
        try:
            while self.stop.received is None:
                for player in self._players:
                    step(player, self._lesson)
                if is_done():
                    return True
                self._selector.wait(_POLL_INTERVAL_S)
        except PlayerLeftError as refusal:
            if str(refusal):
                log.warning("%s", refusal)
        return False

    def close(self) -> None:
        stop_players(self._players)
        self._selector.close()


@contextmanager
def running_players(settings: RunSettings, environ: Mapping[str, str]) -> Iterator[Players]:
    """Start the players of settings that have a seed, or raise `CorralError`."""
    with tempfile.TemporaryDirectory(prefix="corral-logs-") as log_folder, catch_signals() as stop:
        plan = PlayerPlan.of(settings, Path(log_folder), Path.cwd(), without_token(environ))
        kind_of(plan.env.env_path).check(plan)
        with closing(Players(settings, stop)) as players:
            players.start(plan)
            yield players


def log_notice(notice: Notice) -> None:
    log.log(notice.level, "%s", notice.text)
