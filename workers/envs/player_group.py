"""Starting, waiting for and stopping players, for every command and for `corral.envs`."""

import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from trainer_service.config.run import RunSettings
from trainer_service.core.protocol import Engine, Lesson, Notice
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Tick
from trainer_service.core.specs import BehaviorSpec
from workers.envs.environment import PlayerSetup
from workers.envs.player import Player
from workers.envs.registry import is_build, kind_of
from workers.envs.selector import WakeableSelector
from workers.envs.unity.channels import SideChannel
from workers.plan import PlayerHistory, PlayerPlan

_POLL_INTERVAL_S = 0.1  # how often an idle caller gets to check for dead players
_TRIM_INTERVAL_S = 1.0
_EXIT_TIMEOUT_S = 10.0
# Unity does not say which image sensors are cameras. Sensors with these names need no rendering.
_NOT_RENDERED = re.compile("grid|match3", re.IGNORECASE)


class PlayerGroup:
    """The players that one thread steps.

    Attributes:
        players: Empty before `start` and after `stop`.
        selector: Serves the players' sockets. Another thread may wake it to end a `wait`.
    """

    def __init__(
        self,
        plan: PlayerPlan,
        notify: Callable[[Notice], None],
        *,
        survives_crashes: bool = True,
        channels: Sequence[SideChannel] = (),
    ) -> None:
        """Make a group that has no players yet.

        Args:
            notify: Shows the user a line.
            survives_crashes: Restart a crashed build, and wait for a crashed Editor to come back.
            channels: Side channels besides those that the plan names.
        """
        self.plan = plan
        self.players: list[Player] = []
        self.selector = WakeableSelector()
        self._notify = notify
        self._survives_crashes = survives_crashes
        self._channels = channels
        self._trimmed_s = time.monotonic()
        self._checked_behaviors: set[str] = set()

    def start(
        self,
        seeds: Mapping[int, int],
        engine: Engine,
        lesson: Lesson,
        history: PlayerHistory | None = None,
    ) -> None:
        """Start one player for each seed, without waiting for any player's first tick.

        Args:
            seeds: By player number.
            lesson: The environment parameters of the first episodes.
            history: From the workers that ran these players before.

        Raises:
            CorralError: A player cannot be started. `stop` ends the players that did start.
        """
        for number, seed in seeds.items():
            setup = PlayerSetup(
                plan=self.plan,
                number=number,
                seed=seed,
                engine=engine,
                selector=self.selector,
                notify=self._notify,
                survives_crashes=self._survives_crashes,
                channels=self._channels,
            )
            self.players.append(Player(setup, lesson, history or PlayerHistory()))

    def wait(self) -> None:
        """Sleep until a player may have a tick, for a short time at most, and cap the log files."""
        self.selector.wait(_POLL_INTERVAL_S)
        now_s = time.monotonic()
        if now_s - self._trimmed_s >= _TRIM_INTERVAL_S:
            self._trimmed_s = now_s
            for player in self.players:
                player.trim_logs()

    def check_cameras(self, tick: Tick) -> None:
        """Tell the user, once for each behaviour, of cameras in players that render nothing.

        The learner's `constant-observation` finding misses this while any other player renders.
        """
        for brain, entries in tick.decisions.items():
            if brain.behavior not in self._checked_behaviors:
                self._checked_behaviors.add(brain.behavior)
                if self._has_headless_build():
                    self._mention_cameras(entries.spec)

    def stop(self) -> None:
        """End the players, which may be in any state, under one shared deadline."""
        players = self.players
        self.players = []
        for player in players:
            player.request_stop()
        deadline_s = time.monotonic() + _EXIT_TIMEOUT_S
        for player in players:
            player.close(max(0.0, deadline_s - time.monotonic()))

    def close(self) -> None:
        self.stop()
        self.selector.close()

    def _has_headless_build(self) -> bool:
        is_any_headless = any(self.plan.is_headless(player.number) for player in self.players)
        return is_any_headless and is_build(self.plan.env.env_path)

    def _mention_cameras(self, spec: BehaviorSpec) -> None:
        for sensor in spec.observations:
            if sensor.is_image and not _NOT_RENDERED.search(sensor.name):
                text = (
                    f"{spec.name!r} has the image sensor {sensor.name!r}. If that is a camera, "
                    "it sees nothing under --no-graphics. Use a display or xvfb-run instead."
                )
                self._notify(Notice(text))


def player_seeds(seed: int, numbers: Sequence[int]) -> dict[int, int]:
    """Return, by player number, the seeds with which a run that has `seed` starts its players."""
    return {number: derive_seed(seed, number) for number in numbers}


@contextmanager
def standalone_group(
    settings: RunSettings,
    environ: Mapping[str, str],
    notify: Callable[[Notice], None],
    channels: Sequence[SideChannel] = (),
) -> Iterator[PlayerGroup]:
    """Make a group for playing without a learner. Its logs are temporary, and a crash is an error.

    Raises:
        CorralError: The settings cannot work, for example because the build does not exist.
    """
    with tempfile.TemporaryDirectory(prefix="corral-logs-") as logs:
        plan = PlayerPlan.of(settings, Path(logs), Path.cwd(), environ)
        kind_of(plan.env.env_path).check(plan)
        with closing(PlayerGroup(plan, notify, survives_crashes=False, channels=channels)) as group:
            yield group
